"""One run of `batch`: it reads the input, starts an engine if a line needs one, and writes the records."""

from __future__ import annotations

import argparse
import logging
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from optimum_gen_hpu import checks
from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.params import SamplingParams, checked_constraint
from optimum_gen_hpu.tools import loading
from optimum_gen_hpu.tools.prompt_file.reader import PromptFile, open_prompts
from optimum_gen_hpu.tools.prompt_file.rows import RESERVED_NAMES, plain_name

from . import records
from .lines import MAX_LINE_LENGTH, SETTINGS, BadLine, LineParser, ValidLine
from .output_file import OutputFile
from .records import Record
from .worklist import Worklist

if TYPE_CHECKING:
    from transformers import GenerationConfig

    from optimum_gen_hpu.engine.engine import Engine

_SUGGESTIBLE = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "no_repeat_ngram_size")
_LOG_SECONDS = 30  # between two lines of progress, where no bar can be drawn
logger = logging.getLogger(__name__)


@dataclass
class Tally:
    """The counts that close a run."""

    kept: int  # from earlier runs
    completed: int = 0
    failed: int = 0
    cut_short: int = 0
    tokens: int = 0
    first_failure: str = ""
    started: float = field(default_factory=time.perf_counter)

    def add(self, record: Record) -> None:
        if "error" in record:
            self.failed += 1
            self.first_failure = self.first_failure or f"line {record['line']}: {record['error']}"
            return
        self.completed += 1
        generated = [output for output in record["outputs"] if output["token_ids"]]  # not merely scored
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


def run_job(args: argparse.Namespace, settings: loading.EngineSettings) -> Tally:
    loading.join_ranks(settings.model)  # now, since the other ranks would not wait while a long file is read
    stored = _stored_settings(args)
    with (
        open_prompts(
            args.input, args.input_format, args.encoding, args.column_name, MAX_LINE_LENGTH
        ) as source,
        OutputFile(args.output, may_exist=args.resume or args.overwrite) as output,
        closing(Worklist(source, parser_for(source, args))) as worklist,
    ):
        if args.resume:
            worklist.take_over(output, None if args.allow_changed_settings else stored)
        worklist.survey()
        if args.overwrite and not worklist.runnable and (bad := worklist.first_bad):
            raise UsageError(f"no line is valid, so nothing is overwritten. Line {bad.line}: {bad.error}")
        worklist.report()
        lines = worklist.remaining()
        if worklist.runnable:
            results = _feed(_start_engine(args, settings), lines)
        else:
            loading.release_followers(settings.model)
            results = (records.failure(line, line.error) for line in lines if isinstance(line, BadLine))
        # The output changes only now that nothing else can refuse the run.
        worklist.prune(output)
        return _write(results, output, worklist, stored, args.progress)


def sampling_defaults(args: argparse.Namespace) -> dict[str, Any]:
    """The fields of `SamplingParams` that flags set."""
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
    return LineParser(source.format, sampling_defaults(args), args.use_chat_template, column, dict(args.lora))


def _stored_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The flags that decide what is generated, less those at their defaults. Each record stores them."""
    plain = SamplingParams()
    settings: dict[str, Any] = {"model": _absolute_if_folder(args.model_name_or_path)}
    if args.model_revision != "main":
        settings["model_revision"] = args.model_revision
    if args.column_name:
        settings["column_name"] = args.column_name
    if args.lora:
        settings["lora"] = {name: _absolute_if_folder(path) for name, path in args.lora}
    if args.quantization:
        settings["quantization"] = args.quantization
    if args.kv_cache_dtype != "auto":
        settings["kv_cache_dtype"] = args.kv_cache_dtype
    settings |= {flag: True for flag in ("bf16", "use_chat_template") if getattr(args, flag)}
    return settings | {
        key: value for key, value in sampling_defaults(args).items() if value != getattr(plain, key)
    }


def _absolute_if_folder(name: str) -> str:
    return os.path.realpath(name) if os.path.isdir(name) else name


def _start_engine(args: argparse.Namespace, settings: loading.EngineSettings) -> Engine:
    logger.info("Loading %s", settings.model.name)
    checkpoint = loading.read_for_engine(settings)
    _check_checkpoint(args, checkpoint)
    loaded, engine = loading.load_engine(checkpoint, settings)
    _mention_unused_settings(args, loaded.model.generation_config)
    _check_room(args, engine)
    return engine


def _check_checkpoint(args: argparse.Namespace, checkpoint: loading.Checkpoint) -> None:
    """Refuse the flags that the config or the tokenizer rules out, before the weights are fetched."""
    if args.use_chat_template and not checkpoint.tokenizer.chat_template:
        name = checkpoint.settings.name
        raise UsageError(f"--use_chat_template: the tokenizer of {name} has no chat template")
    try:
        for flag in ("logit_bias", "stop_token_ids"):
            ids = list(sampling_defaults(args).get(flag, ()))
            checks.token_ids(flag, ids, checkpoint.config.get_text_config().vocab_size)
        if "structured_outputs" in args:
            from optimum_gen_hpu.text.grammars.compiler import GrammarCompiler
            from optimum_gen_hpu.text.grammars.source import GrammarSource

            grammar = GrammarSource.of(checked_constraint(args.structured_outputs), "--structured_outputs")
            GrammarCompiler(checkpoint.tokenizer).compile(grammar)
    except ValueError as error:
        raise UsageError(str(error)) from None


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


def _check_room(args: argparse.Namespace, engine: Engine) -> None:
    """Only the engine knows whether its cache holds less than --max_model_len."""
    room = engine.max_sequence_len
    max_tokens = sampling_defaults(args).get("max_tokens") or 0
    if room < engine.max_model_len and max_tokens >= room:
        raise UsageError(
            f"--max_tokens leaves no room for a prompt in the {room} tokens that the KV cache holds: "
            "lower it, or raise --kv_cache_bytes"
        )


def _feed(engine: Engine, lines: Iterable[ValidLine | BadLine]) -> Iterator[Record]:
    """Yield a record for each line as it finishes, with a bounded number of requests in the engine."""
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


def _step(engine: Engine, in_flight: dict[str, ValidLine]) -> Iterator[Record]:
    for delta in engine.step():
        if delta.output is not None:
            yield records.result(in_flight.pop(delta.request_id), delta.output)


def _write(
    results: Iterable[Record], output: OutputFile, worklist: Worklist, stored: dict[str, Any], progress: bool
) -> Tally:
    tally = Tally(kept=worklist.done)
    next_line = 0.0
    try:
        with tqdm(
            total=worklist.total,
            initial=worklist.done,
            unit="line",
            disable=None if progress else True,  # with None, it draws only on a terminal
        ) as bar:
            for done, record in enumerate(results, worklist.done + 1):
                output.append(records.encode(record, stored))
                tally.add(record)
                bar.set_postfix(failed=tally.failed, refresh=False)
                bar.update()
                if progress and bar.disable and time.monotonic() >= next_line:
                    next_line = time.monotonic() + _LOG_SECONDS
                    logger.info("%d/%d lines, %d failed", done, worklist.total, tally.failed)
    except KeyboardInterrupt:
        logger.info("Finished lines are saved in %s. Pass --resume to run the rest.", output.path)
        raise
    return tally
