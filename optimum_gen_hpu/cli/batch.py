"""`optimum-gen-hpu batch`: run a file of prompts through the engine."""

import argparse
import dataclasses
import json
import logging
import os
from typing import Any

from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.params import DEFAULT_IMAGE_TOKENS, REQUEST_RANGES, SamplingParams
from optimum_gen_hpu.tools.batch.job import run_job
from optimum_gen_hpu.tools.batch.settings import sampling_flags
from optimum_gen_hpu.tools.loading import follow

from . import values
from .flags import PAIR, add_engine_arguments, add_file_arguments, add_model_arguments, engine_settings

SOME_LINES_FAILED = 3
logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s INPUT -o OUTPUT.jsonl --model MODEL [options]"
    _add_files(parser)
    add_model_arguments(parser, for_engine=True)
    add_engine_arguments(parser)
    _add_sampling(parser)


def execute(args: argparse.Namespace) -> None:
    settings = engine_settings(args)
    _check_arguments(args)
    if settings.model.is_follower:
        follow(settings.model)
        return
    tally = run_job(args, settings)
    logger.info("%s", tally.summary(args.output))
    if tally.failed:
        raise SystemExit(SOME_LINES_FAILED)


def _check_arguments(args: argparse.Namespace) -> None:
    if "adapter" in args and args.adapter not in dict(args.lora):
        raise UsageError(f"--adapter: no --lora has the name {args.adapter}")
    try:
        dataclasses.replace(SamplingParams(max_tokens=None), **sampling_flags(args))
    except ValueError as error:
        raise UsageError(str(error)) from None
    if args.max_model_len and getattr(args, "max_tokens", None) and args.max_tokens >= args.max_model_len:
        raise UsageError(f"--max_tokens leaves no room for a prompt in --max_model_len {args.max_model_len}")
    if args.allow_changed_settings and not args.resume:
        raise UsageError("--allow_changed_settings needs --resume")
    if args.output == "-" or (os.path.exists(args.output) and not os.path.isfile(args.output)):
        raise UsageError(f"the output must be a regular file, and {args.output} is not")
    if _is_input(args.output, args.input):
        raise UsageError(f"the output {args.output} is the input file: choose another name")


def _is_input(output: str, source: str) -> bool:
    try:
        return os.path.samestat(os.stat(output), os.stat(0 if source == "-" else source))
    except OSError:
        return False


def _add_files(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("files")
    add = group.add_argument
    add("input", metavar="INPUT", type=values.non_empty, help="text, JSON, CSV or OpenAI's; - is stdin")
    add("--output", "-o", required=True, type=values.non_empty, help="JSON Lines file to write (required)")
    add_file_arguments(add)
    add("--use_chat_template", action="store_true", help="send each text prompt as a user's chat message")
    add(
        "--served_model_name",
        type=values.words,
        nargs="+",
        default=[],
        metavar="NAME",
        help="other names for the model, which the lines of OpenAI's files may use",
    )
    add(
        "--max_image_tokens",
        dest="image_tokens",  # the engine gets it only if the input turns out to have images
        type=values.option("max_image_tokens"),
        default=DEFAULT_IMAGE_TOKENS,
        metavar="N",
        help=f"of one image, if a request has any (default: {DEFAULT_IMAGE_TOKENS})",
    )
    existing = group.add_mutually_exclusive_group().add_argument
    existing("--resume", action="store_true", help="keep the output's results; run missing and failed lines")
    existing("--overwrite", action="store_true", help="replace an existing output")
    add("--allow_changed_settings", action="store_true", help="resume with another model or other settings")
    add("--progress", action=PAIR, default=True, help="show the progress bar")


def _add_sampling(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "sampling",
        "Defaults, which a row overrides by the same names.",
        argument_default=argparse.SUPPRESS,
    ).add_argument

    def add_number(name: str, help: str) -> None:
        add(f"--{name}", type=values.option(name, REQUEST_RANGES), help=help)

    add(
        "--max_tokens",
        type=_max_tokens,
        help="new tokens, or none for as many as fit (default: none for a chat, and otherwise 16)",
    )
    add_number("min_tokens", help="new tokens before anything may stop a sequence")
    add_number("n", help="sequences for each prompt (default: 1)")
    add_number("temperature", help="0 is greedy (default: 1)")
    add_number("top_k", help="sample from this many tokens (default: all)")
    add_number("top_p", help="sample from this much probability (default: 1)")
    add_number("min_p", help="drop tokens below this share of the best one's probability")
    add_number("seed", help="every line's seed (default: a fresh one each)")
    add_number("repetition_penalty", help="1 is off")
    add_number("frequency_penalty", help="from -2 to 2")
    add_number("presence_penalty", help="from -2 to 2")
    add_number("no_repeat_ngram_size", help="0 is off")
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add("--logit_bias", type=values.token_bias, metavar="ID=BIAS", help="added to those logits", **several)
    add("--bad_words", type=values.words, metavar="WORD", help="never generate these", **several)
    add("--stop", type=values.words, metavar="TEXT", help="end a sequence at any of these", **several)
    add("--stop_token_ids", type=values.count, metavar="ID", help="end a sequence at any of these", **several)
    add("--allowed_token_ids", type=values.count, metavar="ID", help="generate only these", **several)
    add("--include_stop_str_in_output", action="store_true", help="keep the stop string in the text")
    add("--ignore_eos", action="store_true", help="go on past the end-of-sequence token")
    add_number("logprobs", help="record log-probabilities, with this many alternatives")
    add("--skip_special_tokens", action=PAIR, help="default: on")
    add_number("prompt_logprobs", help="score the prompt's tokens, with this many alternatives")
    add_number("prompt_logprobs_start", help="the first of them to score (default: 0)")
    add("--adapter", type=values.words, metavar="NAME", help="use this one of --lora (default: none)")
    add(
        "--structured_outputs",
        type=_json_value,
        metavar="JSON",
        help="""what each text must be, such as '{"choice": ["yes", "no"]}' or '{"json": SCHEMA}'""",
    )


def _json_value(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"it is not valid JSON: {error}") from None


def _max_tokens(text: str) -> float | None:
    """`SamplingParams` takes 0 only with `prompt_logprobs`, which `_check_arguments` makes sure of."""
    if text == "0":
        return 0
    return None if text.lower() == "none" else values.option("max_tokens")(text)
