"""One run of `batch`: its settings, its engine, and the loop that feeds it."""

from __future__ import annotations

import argparse
import functools
import logging
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from optimum_gen_hpu import checks
from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.params import SamplingParams, checked_constraint
from optimum_gen_hpu.tools.loading import load_for_engine, lora_paths, make_engine
from optimum_gen_hpu.tools.prompt_file.reader import PromptFile
from optimum_gen_hpu.tools.prompt_file.rows import RESERVED_NAMES, plain_name

from . import records
from .lines import SETTINGS, BadLine, LineParser, ValidLine

if TYPE_CHECKING:
    from transformers import GenerationConfig, PretrainedConfig, PreTrainedTokenizerBase

    from optimum_gen_hpu.engine.engine import Engine


def sampling_defaults(args: argparse.Namespace) -> dict[str, Any]:
    """The SamplingParams fields that flags set."""
    given = {name: getattr(args, name) for name in SETTINGS if name in args}
    if "logit_bias" in given:
        given["logit_bias"] = dict(given["logit_bias"])
    return given


def parser_for(source: PromptFile, args: argparse.Namespace) -> LineParser:
    # JSON rows are requests, in which every key must be known, unless a flag says that they are a dataset's.
    column = source.column() if args.column_name or source.format == "csv" else None
    if column and not args.column_name and plain_name(column) in RESERVED_NAMES:
        raise UsageError(
            f"{source.name} has no column of text but {column!r}: if it holds the prompts, pass --column_name"
        )
    return LineParser(
        source.format, sampling_defaults(args), args.use_chat_template, column, lora_paths(args)
    )


def run_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The flags that decide what is generated, less those at their defaults. Records store them."""
    name = args.model_name_or_path
    plain = SamplingParams()
    settings: dict[str, Any] = {"model": os.path.realpath(name) if os.path.isdir(name) else name}
    if args.model_revision != "main":
        settings["model_revision"] = args.model_revision
    if args.column_name:
        settings["column_name"] = args.column_name
    if args.lora:
        settings["lora"] = lora_paths(args)
    if args.quantization:
        settings["quantization"] = args.quantization
    if args.kv_cache_dtype != "auto":
        settings["kv_cache_dtype"] = args.kv_cache_dtype
    settings |= {flag: True for flag in ("bf16", "use_chat_template") if getattr(args, flag)}
    return settings | {
        key: value for key, value in sampling_defaults(args).items() if value != getattr(plain, key)
    }


_SUGGESTIBLE = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "no_repeat_ngram_size")
logger = logging.getLogger(__name__)


def start_engine(args: argparse.Namespace) -> Engine:
    logger.info("Loading %s", args.model_name_or_path)
    loaded = load_for_engine(args, functools.partial(_check_checkpoint, args))
    _mention_unused_settings(args, loaded.model.generation_config)
    engine = make_engine(args, loaded)
    engine._keep_model_private()
    _check_room(args, engine)
    return engine


def _check_room(args: argparse.Namespace, engine: Engine) -> None:
    """Only the engine knows whether its cache holds less than --max_model_len."""
    room = engine.max_sequence_len
    max_tokens = sampling_defaults(args).get("max_tokens") or 0
    if room < engine.max_model_len and max_tokens >= room:
        raise UsageError(
            f"--max_tokens leaves no room for a prompt in the {room} tokens that the KV cache holds: "
            "lower it, or raise --kv_cache_bytes"
        )


def _check_checkpoint(
    args: argparse.Namespace, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> None:
    name = args.model_name_or_path
    if args.use_chat_template and not tokenizer.chat_template:
        raise UsageError(f"--use_chat_template: the tokenizer of {name} has no chat template")
    try:
        for flag in ("logit_bias", "stop_token_ids"):
            ids = list(sampling_defaults(args).get(flag, ()))
            checks.token_ids(flag, ids, config.get_text_config().vocab_size)
        if "structured_outputs" in args:
            _check_grammar(args.structured_outputs, tokenizer)
    except ValueError as error:
        raise UsageError(str(error)) from None


def _check_grammar(constraint: object, tokenizer: PreTrainedTokenizerBase) -> None:
    from optimum_gen_hpu.text.grammars.compiler import GrammarCompiler
    from optimum_gen_hpu.text.grammars.source import GrammarSource

    GrammarCompiler(tokenizer).compile(
        GrammarSource.of(checked_constraint(constraint), "--structured_outputs")
    )


def _mention_unused_settings(args: argparse.Namespace, generation_config: GenerationConfig) -> None:
    stated = generation_config.to_diff_dict()
    plain = SamplingParams()
    unused = [
        f"--{name} {stated[name]}"
        for name in _SUGGESTIBLE
        if name not in args and stated.get(name) not in (None, getattr(plain, name))
    ]
    if unused:
        logger.info("The checkpoint's generation config is not applied. It suggests %s", " ".join(unused))


def feed(engine: Engine, lines: Iterable[ValidLine | BadLine]) -> Iterator[dict[str, Any]]:
    """A record per input line, as each finishes."""
    # A batch in waiting refills every slot at once, and lets the engine prefill prompts together.
    limit = 2 * engine.max_batch_size
    in_flight: dict[str, ValidLine] = {}
    for line in lines:
        if isinstance(line, BadLine):
            yield records.failure(line, line.error)
            continue
        try:
            in_flight[engine.add_request(line.prompt, line.params, group="batch")] = line
        except (ValueError, TypeError) as error:
            # A chat template raises TypeError at a key of the wrong type.
            yield records.failure(line, str(error))
        while len(in_flight) >= limit:
            yield from _step(engine, in_flight)
    while in_flight:
        yield from _step(engine, in_flight)


def _step(engine: Engine, in_flight: dict[str, ValidLine]) -> Iterator[dict[str, Any]]:
    for delta in engine.step():
        if delta.output is not None:
            yield records.result(in_flight.pop(delta.request_id), delta.output)


@dataclass
class Tally:
    kept: int  # from earlier runs
    completed: int = 0
    failed: int = 0
    cut_short: int = 0
    tokens: int = 0
    first_failure: str = ""
    started: float = field(default_factory=time.perf_counter)

    def add(self, record: dict[str, Any]) -> None:
        if "error" in record:
            self.failed += 1
            self.first_failure = self.first_failure or f"line {record['line']}: {record['error']}"
            return
        self.completed += 1
        generated = [output for output in record["outputs"] if output["token_ids"]]  # or else only scored
        self.cut_short += any(
            output["finish_reason"] == "length" and output["stop_reason"] is None for output in generated
        )
        self.tokens += sum(len(output["token_ids"]) for output in record["outputs"])

    def summary(self, path: str) -> str:
        text = f"{path}: {self.completed} completed, {self.failed} failed"
        if self.kept:
            text += f", {self.kept} kept from before"
        if self.completed:
            text += f"; {self.tokens} new tokens in {time.perf_counter() - self.started:.1f}s"
        if self.cut_short:
            text += f"; {self.cut_short} ran into max_tokens"
        return text + (f". First failure, {self.first_failure}" if self.failed else ".")
