"""`optimum-gen-hpu serve`: put the engine behind an HTTP API."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import ipaddress
import json
import logging
import math
import os
import re
import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING

from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.params import DEFAULT_IMAGE_TOKENS
from optimum_gen_hpu.tools.loading import (
    EngineSettings,
    follow,
    join_ranks,
    load_engine,
    read_for_engine,
    start_runtime,
)

from . import values
from .flags import PAIR, add_engine_arguments, add_model_arguments, engine_settings

if TYPE_CHECKING:
    from optimum_gen_hpu.runtime.ranks import Ranks
    from optimum_gen_hpu.server.front import Front
    from optimum_gen_hpu.server.service import Service

KEY_VARIABLE = "OPTIMUM_GEN_HPU_API_KEY"
_KEY_VARIABLES = (KEY_VARIABLE, "VLLM_API_KEY")
_PACKAGES = ("fastapi", "uvicorn", "pydantic", "prometheus_client", "PIL")
_SAME_SIGNAL_S = 1
_STALL_S = 180
_STALL_WHILE_COMPILING_S = 600  # without warm-up any step may compile, so wait as long as the driver does
_port = values.ranged(int, "a port from 0 to 65535", lambda value: 0 <= value < 2**16)
logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [options]"
    parser.add_argument("model", nargs="?", metavar="MODEL", type=values.non_empty, help="Hub id or folder")
    add = parser.add_argument_group("server").add_argument
    add("--config", metavar="FILE", help="a YAML file of flags, which the command line overrides")
    add("--host", type=values.non_empty, default="127.0.0.1", help="address to bind (default: 127.0.0.1)")
    add("--port", type=_port, default=8000, help="0 picks a free one (default: 8000)")
    add("--api_key", help=f"require this key; {KEY_VARIABLE} keeps it out of the process list")
    add(
        "--served_model_name",
        type=values.words,
        nargs="+",
        metavar="NAME",
        help="the model's names in the API; replies carry the first (default: MODEL)",
    )
    add("--max_queue_size", type=values.count, default=256, help="sequences that may wait (default: 256)")
    add(
        "--drain_timeout",
        type=values.non_negative_number,
        default=25,
        help="seconds that open requests get after SIGTERM (default: 25)",
    )
    add(
        "--stall_timeout",
        type=values.positive_number,
        help="seconds of work without a finished step after which /health fails "
        f"(default: {_STALL_S}, or {_STALL_WHILE_COMPILING_S} with --no-warmup)",
    )
    skips_warmup = os.environ.get("VLLM_SKIP_WARMUP", "").lower() in ("1", "true")
    add("--warmup", action=PAIR, default=not skips_warmup, help="capture every graph first")
    add(
        "--log_level",
        type=_log_level,
        default=os.environ.get("VLLM_LOGGING_LEVEL") or "info",
        metavar="LEVEL",
        help="debug, info (default), warning or error",
    )
    add("--log_requests", action=PAIR, default=True, help="log a line for each request (default: on)")
    add(
        "--generation_config",
        type=values.non_empty,
        default="auto",
        metavar="{auto,vllm,DIR}",
        help="whose sampling defaults to use: the checkpoint's (default), none, or those of a folder's file",
    )
    add(
        "--override_generation_config",
        type=values.json_object,
        default={},
        metavar="JSON",
        help="""sampling defaults that replace those, such as '{"temperature": 0.6}'""",
    )
    add(
        "--chat_template",
        type=values.chat_template,
        metavar="FILE",
        help="a Jinja template, or a file with one, in place of the checkpoint's",
    )
    add(
        "--separate_reasoning",
        action=PAIR,
        default=True,
        help="return a model's reasoning in a field of its own (default: on; always with tools or a format)",
    )
    add(
        "--max_image_tokens",
        type=values.option("max_image_tokens"),
        default=DEFAULT_IMAGE_TOKENS,
        metavar="N",
        help=f"of one image; 0 serves only text, and warms up sooner (default: {DEFAULT_IMAGE_TOKENS})",
    )
    add(
        "--allowed_origins",
        type=values.origin,
        nargs="+",
        default=[],
        metavar="ORIGIN",
        help="web pages that may call the server (CORS), or * for all (default: none)",
    )
    add_model_arguments(parser, for_engine=True)
    # The other commands require this flag. Here it is another way to give MODEL.
    flag = parser._option_string_actions["--model"]
    flag.required = False
    flag.help = "the same as MODEL"
    add_engine_arguments(parser)


def _log_level(name: str) -> int:
    level = logging.getLevelName(name.upper())
    if not isinstance(level, int):
        raise argparse.ArgumentTypeError(
            f"it, or VLLM_LOGGING_LEVEL, must be a level such as info, not {name!r}"
        )
    return level


def execute(args: argparse.Namespace) -> None:
    settings = engine_settings(args)
    if taken := settings.adapters.keys() & _served_names(args):
        raise UsageError(f"--lora: {min(taken)} is the model's own name")
    if missing := [name for name in _PACKAGES if importlib.util.find_spec(name) is None]:
        raise UsageError(f"{missing[0]} is not installed: pip install 'optimum-gen-hpu[serve]'")
    if settings.model.is_follower:
        follow(settings.model, _pass_signals_on)
        return
    api_key = _api_key(args)
    from optimum_gen_hpu.server.connections import bind, url_of

    # Bind now, so that a port in use is reported before the model loads.
    with bind(args.host, args.port) as listener:
        runtime = start_runtime(settings.model)  # before anything imports torch
        from optimum_gen_hpu.server.front import listen

        front = listen(listener, runtime.emulated, api_key, args.allowed_origins)
        logger.info("Listening at %s while the model loads", url_of(listener))
        try:
            service = _start(args, settings, front)
        except BaseException:
            front.give_up()
            raise
        _stop_on_signals(service, args.drain_timeout)
        if ranks := join_ranks(settings.model):
            ranks.on_failure = service.abandon
            ranks.heartbeat.on_stop = lambda: service.stop(args.drain_timeout)
        host = listener.getsockname()[0]
        if api_key is None and not ipaddress.ip_address(host).is_loopback:
            logger.warning("Anyone who can reach %s can use this server. Set %s.", host, KEY_VARIABLE)
        name = args.served_model_name[0] if args.served_model_name else args.model_name_or_path
        logger.info("Serving %s at %s/v1", name, url_of(listener))
        service.run(listener)
    logger.info("Stopped.")


def _api_key(args: argparse.Namespace) -> str | None:
    """An empty key, as from an unset shell variable, must not leave the server open."""
    sources = {"--api_key": args.api_key} | {name: os.environ.get(name) for name in _KEY_VARIABLES}
    source, key = next(((name, key) for name, key in sources.items() if key is not None), (None, None))
    if key is None:
        return None
    key = key.strip()
    if not re.fullmatch("[!-~]+", key):
        raise UsageError(f"{source} must be one or more ASCII characters, without spaces")
    return key


def _start(args: argparse.Namespace, settings: EngineSettings, front: Front) -> Service:
    from optimum_gen_hpu.server.chats import ChatSetup, set_up_chats
    from optimum_gen_hpu.server.engine_loop import StallWatch
    from optimum_gen_hpu.server.service import Service, checkpoint_defaults, stated_settings

    chosen = _chosen_defaults(args)
    logger.info("Loading %s", args.model_name_or_path)
    checkpoint = read_for_engine(settings)
    model = settings.model
    chat = set_up_chats(
        model.name, model.hub_options, checkpoint.config, checkpoint.tokenizer, args.chat_template
    )
    if chat.processor and not args.max_image_tokens:
        chat = ChatSetup(why_no_images="the server was started with --max_image_tokens 0")
    options = {**settings.options, "max_image_tokens": args.max_image_tokens if chat.processor else 0}
    loaded, engine = load_engine(checkpoint, dataclasses.replace(settings, options=options))
    stated = {}
    if args.generation_config == "auto":
        stated = stated_settings(args.model_name_or_path, args.model_revision, loaded.model.generation_config)
    defaults = checkpoint_defaults(stated) | chosen
    if defaults:
        logger.info("Defaults from the %s: %s", "flags" if chosen else "checkpoint", json.dumps(defaults))
    if args.warmup:
        front.stage = "warming up"
        logger.info("Warming up")  # a log file gets no progress bar
        engine.warmup()
    name, *aliases = _served_names(args)
    service = Service(
        engine,
        loaded.tokenizer,
        front,
        name=name,
        aliases=aliases,
        vocab_size=loaded.model.config.get_text_config().vocab_size,
        defaults=defaults,
        max_queue_size=args.max_queue_size,
        adapters=list(settings.adapters),
        chat=dataclasses.replace(chat, separates_reasoning=args.separate_reasoning),
        stall=StallWatch(args.stall_timeout or (_STALL_S if args.warmup else _STALL_WHILE_COMPILING_S)),
    )
    if loaded.tokenizer.chat_template:
        logger.info("Tool calls: %s", service.tool_format)
    logger.info("Taking up to %d connections", front.connections.cap)
    return service


def _chosen_defaults(args: argparse.Namespace) -> dict[str, object]:
    """The fields of `SamplingParams` that the flags give a default."""
    from optimum_gen_hpu.server.service import checkpoint_defaults

    overrides, stated = args.override_generation_config, {}
    try:
        if args.generation_config not in ("auto", "vllm"):
            file = Path(args.generation_config, "generation_config.json")
            stated = values.json_object(file.read_text("utf-8-sig"))
        for name in overrides.keys() - {"do_sample"}:
            if not checkpoint_defaults({name: overrides[name]}):
                raise ValueError(f"the server has no default for {name}")
        return checkpoint_defaults(stated) | checkpoint_defaults(overrides)
    except (OSError, ValueError, argparse.ArgumentTypeError) as error:
        raise UsageError(f"--generation_config or --override_generation_config: {error}") from None


def _served_names(args: argparse.Namespace) -> list[str]:
    # JSON cannot hold the surrogates that stand for a path's bytes under an ASCII locale.
    path = args.model_name_or_path.encode(errors="surrogateescape").decode(errors="replace")
    return list(dict.fromkeys(args.served_model_name or [path]))


def _stop_on_signals(service: Service, drain_s: float) -> None:
    """The first signal drains, and a later one ends the drain."""
    first = math.inf

    def stop(*_: object) -> None:
        nonlocal first
        first = min(first, time.monotonic())
        # One signal may arrive twice: from a service manager, and passed on by the ranks' launcher.
        service.stop(drain_s if time.monotonic() - first < _SAME_SIGNAL_S else 0)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)


def _pass_signals_on(ranks: Ranks) -> None:
    """Rank 0 needs this rank for its drain, and may be on a host that got no signal."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: ranks.heartbeat.ask_to_stop())
