"""One run of `batch`: it reads the input, starts an engine if a line needs one, and writes the records."""

from __future__ import annotations

import argparse
import json
import logging
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from tqdm import tqdm

from optimum_gen_hpu import checks
from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.params import SamplingParams, checked_constraint
from optimum_gen_hpu.tools import loading
from optimum_gen_hpu.tools.prompt_file.reader import PromptFile, open_prompts
from optimum_gen_hpu.tools.prompt_file.rows import RESERVED_NAMES, plain_name

from . import records
from .api import Api
from .feeder import Feeder
from .lines import (
    MAX_LINE_LENGTH,
    MAX_OPENAI_LINE_LENGTH,
    BadLine,
    Json,
    LineParser,
    OpenAiParser,
    is_openai_file,
)
from .output_file import OutputFile
from .records import Outcome
from .settings import JobSettings, sampling_flags
from .worklist import Worklist

if TYPE_CHECKING:
    from transformers import GenerationConfig

    from optimum_gen_hpu.engine.engine import Engine

_SUGGESTIBLE = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "no_repeat_ngram_size")
# The flags that can be defaults for OpenAI's requests. The others belong in each body.
_OPENAI_DEFAULTS = (
    *_SUGGESTIBLE,
    "max_tokens",
    "min_tokens",
    "seed",
    "frequency_penalty",
    "presence_penalty",
)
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

    def add(self, outcome: Outcome) -> None:
        if outcome.error:
            self.failed += 1
            self.first_failure = self.first_failure or f"line {outcome.origin.line}: {outcome.error}"
            return
        self.completed += 1
        # A prompt that was merely scored has no tokens.
        generated = [each for output in outcome.outputs for each in output.outputs if each.token_ids]
        self.cut_short += any(
            each.finish_reason == "length" and each.stop_reason is None for each in generated
        )
        self.tokens += sum(len(each.token_ids) for each in generated)

    def summary(self, path: str) -> str:
        text = f"{path}: {self.completed} completed, {self.failed} failed"
        if self.kept:
            text += f", {self.kept} kept from before"
        if self.completed:
            text += f"; {self.tokens} new tokens in {time.perf_counter() - self.started:.1f}s"
        if self.cut_short:
            text += f"; {self.cut_short} ran into max_tokens or --max_model_len"
        return text + (f". First failure, {self.first_failure}" if self.failed else ".")


def run_job(args: argparse.Namespace, engine_settings: loading.EngineSettings) -> Tally:
    loading.join_ranks(engine_settings.model)  # now, since the other ranks would not wait for a long file
    with ExitStack() as stack:
        source = stack.enter_context(
            open_prompts(args.input, args.input_format, args.encoding, args.column_name, MAX_LINE_LENGTH)
        )
        output = stack.enter_context(OutputFile(args.output, may_exist=args.resume or args.overwrite))
        is_openai = not args.column_name and is_openai_file(source)
        settings = JobSettings(engine_settings, sampling_flags(args))
        if args.resume and (first := records.first_result(output.rows())):
            settings = settings.resuming(first)
        api = Api(settings.engine, [*args.served_model_name, settings.engine.model.name])
        parser = _openai_parser(source, args) if is_openai else parser_for(source, args, settings.sampling)
        worklist = stack.enter_context(closing(Worklist(source, parser, api.checked)))
        stored = settings.stored(args, is_openai)
        if args.resume:
            worklist.take_over(output, None if args.allow_changed_settings else stored)
        worklist.survey()
        if args.overwrite and not worklist.runnable and (bad := worklist.first_bad):
            raise UsageError(f"no line is valid, so nothing is overwritten. Line {bad.line}: {bad.error}")
        worklist.report()
        lines = worklist.remaining()
        if worklist.runnable:
            loaded, engine = _start_engine(args, settings, api)
            defaults = _api_defaults(loaded, settings.sampling) if is_openai else {}
            if not is_openai:
                _mention_unused_settings(args, loaded.model.generation_config)
            offline = (
                stack.enter_context(closing(api.start(loaded, engine, defaults))) if api.is_needed else None
            )
            outcomes = Feeder(engine, offline).run(lines)
            stored["dtype"], context = loaded.settings.dtype, engine.max_sequence_len
        else:
            loading.release_followers(engine_settings.model)
            outcomes = (Outcome(line, error=line.error) for line in lines if isinstance(line, BadLine))
            context = None
        # The output changes only now that nothing else can refuse the run.
        worklist.prune(output)
        encode = partial(records.encode, settings=stored, max_model_len=context, as_openai=is_openai)
        return _write(outcomes, encode, output, worklist, args.progress)


def parser_for(source: PromptFile, args: argparse.Namespace, defaults: Json) -> LineParser:
    # JSON rows are requests, in which every key must be known, unless a flag says that they are a dataset's.
    column = source.column() if args.column_name or source.format == "csv" else None
    if column and not args.column_name and plain_name(column) in RESERVED_NAMES:
        raise UsageError(
            f"{source.name} has no column of text but {column!r}: if it holds the prompts, pass --column_name"
        )
    return LineParser(source.format, defaults, args.use_chat_template, column, dict(args.lora))


def _openai_parser(source: PromptFile, args: argparse.Namespace) -> OpenAiParser:
    unfit = [name for name in sampling_flags(args) if name not in _OPENAI_DEFAULTS]
    if unfit or args.use_chat_template:
        flag = unfit[0] if unfit else "use_chat_template"
        raise UsageError(
            f"--{flag} does not apply to {source.name}: in OpenAI's format, each line decides that"
        )
    source.allow_lines_of(MAX_OPENAI_LINE_LENGTH)
    return OpenAiParser(source.format)


def _api_defaults(loaded: loading.LoadedModel, flags: Json) -> Json:
    """As in the server, the checkpoint's generation config comes before OpenAI's defaults."""
    from optimum_gen_hpu.server.service import checkpoint_defaults, stated_settings

    model = loaded.settings
    defaults = checkpoint_defaults(
        stated_settings(model.name, model.revision, loaded.model.generation_config)
    )
    if used := {name: value for name, value in defaults.items() if name not in flags}:
        logger.info("Defaults from the checkpoint: %s", json.dumps(used))
    if "max_tokens" in flags and flags["max_tokens"] is None:
        flags = flags | {"max_tokens": sys.maxsize}  # a default shrinks to fit, and None would mean the usual
    return defaults | flags


def _start_engine(
    args: argparse.Namespace, settings: JobSettings, api: Api
) -> tuple[loading.LoadedModel, Engine]:
    logger.info("Loading %s", settings.engine.model.name)
    checkpoint = loading.read_for_engine(settings.engine)
    from optimum_gen_hpu.models.families import static_limit

    if api.is_needed:
        api.set_up_chats(checkpoint)
    _check_checkpoint(args, checkpoint)
    sized = settings.for_model(static_limit(checkpoint.config))
    if api.has_images:  # otherwise no memory is set aside for a vision tower
        sized = replace(sized, options={**sized.options, "max_image_tokens": args.image_tokens})
    loaded, engine = loading.load_engine(checkpoint, sized)
    _check_room(args, engine)
    return loaded, engine


def _check_checkpoint(args: argparse.Namespace, checkpoint: loading.Checkpoint) -> None:
    """Refuse the flags that the config or the tokenizer rules out, before the weights are fetched."""
    if args.use_chat_template and not checkpoint.tokenizer.chat_template:
        name = checkpoint.settings.name
        raise UsageError(f"--use_chat_template: the tokenizer of {name} has no chat template")
    try:
        for flag in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            ids = list(sampling_flags(args).get(flag, ()))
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
    max_tokens = sampling_flags(args).get("max_tokens") or 0
    if room < engine.max_model_len and max_tokens >= room:
        raise UsageError(
            f"--max_tokens leaves no room for a prompt in the {room} tokens that the KV cache holds: "
            "lower it, or raise --kv_cache_bytes"
        )


def _write(
    outcomes: Iterable[Outcome],
    encode: Callable[[Outcome], bytes],
    output: OutputFile,
    worklist: Worklist,
    progress: bool,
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
            for done, outcome in enumerate(outcomes, worklist.done + 1):
                output.append(encode(outcome))
                tally.add(outcome)
                bar.set_postfix(failed=tally.failed, refresh=False)
                bar.update()
                if progress and bar.disable and time.monotonic() >= next_line:
                    next_line = time.monotonic() + _LOG_SECONDS
                    logger.info("%d/%d lines, %d failed", done, worklist.total, tally.failed)
    except KeyboardInterrupt:
        logger.info("Finished lines are saved in %s. Pass --resume to run the rest.", output.path)
        raise
    return tally
