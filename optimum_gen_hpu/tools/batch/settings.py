"""What a run's flags say about each of its requests."""

import argparse
import os
from typing import Any

from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.params import SamplingParams
from optimum_gen_hpu.tools.engine_loading import lora_paths
from optimum_gen_hpu.tools.prompt_file.columns import RESERVED_NAMES, plain_name
from optimum_gen_hpu.tools.prompt_file.reader import PromptFile

from .lines import SETTINGS, LineParser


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
