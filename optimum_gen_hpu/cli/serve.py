"""`optimum-gen-hpu serve`: put the engine behind OpenAI's API."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import ipaddress
import json
import logging
import os
import re
import signal
import socket
from pathlib import Path
from typing import TYPE_CHECKING, Any

from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.tools.engine_loading import (
    check_engine_arguments,
    follow,
    is_follower,
    join_ranks,
    load_for_engine,
    lora_paths,
    make_engine,
)
from optimum_gen_hpu.tools.loading import check_model_arguments, hub_options, start_runtime

from . import values
from .engine_flags import add_engine_arguments
from .model_flags import add_model_arguments

if TYPE_CHECKING:
    from transformers import GenerationConfig, PretrainedConfig, PreTrainedTokenizerBase

    from optimum_gen_hpu.runtime.ranks import Ranks
    from optimum_gen_hpu.server.front import Front
    from optimum_gen_hpu.server.service import Service

KEY_VARIABLE = "OPTIMUM_GEN_HPU_API_KEY"
_PACKAGES = ("fastapi", "uvicorn", "pydantic", "prometheus_client", "PIL")
_STALL_S = 180
_STALL_WHILE_COMPILING_S = 600  # without warm-up any step may compile, so wait as long as the driver does
_port = values.ranged(int, "a port from 0 to 65535", lambda value: 0 <= value < 2**16)
logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [options]"
    parser.add_argument("model", nargs="?", metavar="MODEL", type=values.non_empty, help="Hub id or folder")
    add = parser.add_argument_group("server").add_argument
    add("--host", type=values.non_empty, default="127.0.0.1", help="address to bind (default: 127.0.0.1)")
    add("--port", type=_port, default=8000, help="0 picks a free one (default: 8000)")
    add("--api_key", "--api-key", help=f"require this key; {KEY_VARIABLE} keeps it out of the process list")
    add("--served_model_name", type=values.words, help="the model's name in the API (default: MODEL)")
    add("--max_queue_size", type=values.count, default=256, help="samples that may wait (default: 256)")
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
    add("--warmup", action=argparse.BooleanOptionalAction, default=True, help="capture every graph first")
    add(
        "--chat_template",
        "--chat-template",
        type=values.chat_template,
        metavar="FILE",
        help="a Jinja template, or a file with one, in place of the checkpoint's",
    )
    add(
        "--separate_reasoning",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="return a model's reasoning in a field of its own (default: on; always with tools or a format)",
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


def execute(args: argparse.Namespace) -> None:
    if (args.model is None) == (args.model_name_or_path is None):
        raise UsageError("name the model once: serve MODEL")
    args.model_name_or_path = args.model or args.model_name_or_path
    check_model_arguments(args)
    check_engine_arguments(args)
    if _served_name(args) in lora_paths(args):
        raise UsageError(f"--lora: {_served_name(args)} is the model's own name")
    if missing := [name for name in _PACKAGES if importlib.util.find_spec(name) is None]:
        raise UsageError(f"{missing[0]} is not installed: pip install 'optimum-gen-hpu[serve]'")
    if is_follower(args):
        follow(args, _pass_signals_on)
        return
    api_key = _api_key(args)
    # Bound now, so that a port in use is reported before the model loads.
    with _bind(args.host, args.port) as listener:
        front = _listen(listener, args, api_key)
        try:
            service = _start(args, api_key, front)
        except BaseException:
            front.give_up()
            raise
        _stop_on_signals(service, args.drain_timeout)
        if ranks := join_ranks(args):
            ranks.on_failure = service.abandon
            ranks.heartbeat.on_stop = lambda: service.stop(args.drain_timeout)
        _announce(listener, args, api_key)
        service.run(listener)
    logger.info("Stopped.")


def _api_key(args: argparse.Namespace) -> str | None:
    """An empty key, as from an unset shell variable, must not leave the server open."""
    source = "--api_key"
    key = args.api_key
    if key is None:
        source = KEY_VARIABLE
        key = os.environ.get(KEY_VARIABLE)
    if key is None:
        return None
    key = key.strip()
    if not re.fullmatch("[!-~]+", key):
        raise UsageError(f"{source} must be one or more ASCII characters, without spaces")
    return key


def _bind(host: str, port: int) -> socket.socket:
    listener = None
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        try:
            listener.bind(address)
        except OSError:
            # A stopped server's connections linger. The option is a last resort, because until we listen,
            # it lets a second server bind this port too.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
    except OSError as error:
        if listener is not None:
            listener.close()
        raise OSError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    return listener


def _listen(listener: socket.socket, args: argparse.Namespace, api_key: str | None) -> Front:
    runtime = start_runtime(args)  # before anything imports torch
    from optimum_gen_hpu.server.connections import raise_open_file_limit
    from optimum_gen_hpu.server.front import Front

    raise_open_file_limit()
    front = Front(runtime.emulated, api_key, args.allowed_origins)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # for a quick restart
    listener.listen()
    front.start(listener)
    logger.info("Listening at %s while the model loads", _address(listener))
    return front


def _start(args: argparse.Namespace, api_key: str | None, front: Front) -> Service:
    from optimum_gen_hpu.server.chat_setup import ChatSetup, set_up_chats
    from optimum_gen_hpu.server.defaults import checkpoint_defaults
    from optimum_gen_hpu.server.service import Service
    from optimum_gen_hpu.server.stall import StallWatch

    chat = ChatSetup()

    def before_the_weights(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
        nonlocal chat
        chat = set_up_chats(args.model_name_or_path, hub_options(args), config, tokenizer, args.chat_template)

    logger.info("Loading %s", args.model_name_or_path)
    loaded = load_for_engine(args, before_the_weights)
    defaults = checkpoint_defaults(_stated_settings(args, loaded.model.generation_config))
    if defaults:
        logger.info("Defaults from the checkpoint: %s", json.dumps(defaults))
    engine = make_engine(args, loaded)
    if args.warmup:
        front.startup.stage = "warming up"
        logger.info("Warming up")  # a log file gets no bar
        engine.warmup()
    service = Service(
        engine,
        loaded.tokenizer,
        name=_served_name(args),
        vocab_size=loaded.model.config.get_text_config().vocab_size,
        emulated=loaded.runtime.emulated,
        defaults=defaults,
        max_queue_size=args.max_queue_size,
        api_key=api_key,
        adapters=list(lora_paths(args)),
        chat=dataclasses.replace(chat, separates_reasoning=args.separate_reasoning),
        front=front,
        stall=StallWatch(args.stall_timeout or (_STALL_S if args.warmup else _STALL_WHILE_COMPILING_S)),
    )
    if loaded.tokenizer.chat_template:
        logger.info("Tool calls: %s", service.tool_format)
    logger.info("Taking up to %d connections", service.connections.cap)
    return service


def _served_name(args: argparse.Namespace) -> str:
    return args.served_model_name or _as_text(args.model_name_or_path)


def _as_text(path: str) -> str:
    """JSON cannot hold the surrogates that stand for a path's bytes under an ASCII locale."""
    return path.encode(errors="surrogateescape").decode(errors="replace")


def _stated_settings(args: argparse.Namespace, generation_config: GenerationConfig) -> dict[str, Any]:
    """From the file, since transformers 4 cannot tell a stated `top_k: 50` from its own default."""
    from huggingface_hub import try_to_load_from_cache

    name = args.model_name_or_path
    file = "generation_config.json"
    path: object = os.path.join(name, file)
    if not os.path.isdir(name):
        path = try_to_load_from_cache(name, file, revision=args.model_revision)
    if isinstance(path, str) and os.path.isfile(path):
        return json.loads(Path(path).read_bytes())
    return generation_config.to_diff_dict()


def _stop_on_signals(service: Service, drain_s: float) -> None:
    """The first signal drains, and a second one ends the drain."""
    allowances = iter([drain_s])
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: service.stop(next(allowances, 0)))


def _pass_signals_on(ranks: Ranks) -> None:
    """Rank 0 needs this rank for its drain, and may be on a host that got no signal."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: ranks.heartbeat.ask_to_stop())


def _announce(listener: socket.socket, args: argparse.Namespace, api_key: str | None) -> None:
    host = listener.getsockname()[0]
    if api_key is None and not ipaddress.ip_address(host).is_loopback:
        logger.warning("Anyone who can reach %s can use this server. Set %s.", host, KEY_VARIABLE)
    name = args.served_model_name or args.model_name_or_path
    logger.info("Serving %s at %s/v1", name, _address(listener))


def _address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
