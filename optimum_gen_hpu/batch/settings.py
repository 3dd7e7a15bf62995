"""The sampling settings that a run's flags give."""

import argparse
import os
from typing import Any

from optimum_gen_hpu.batch.lines import SETTINGS
from optimum_gen_hpu.params import SamplingParams


def sampling_defaults(args: argparse.Namespace) -> dict[str, Any]:
    """The SamplingParams fields that flags set."""
    given = {name: getattr(args, name) for name in SETTINGS if name in args}
    if "logit_bias" in given:
        given["logit_bias"] = dict(given["logit_bias"])
    return given


def run_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The flags that decide what is generated, less those at their defaults. Records store them."""
    name = args.model_name_or_path
    plain = SamplingParams()
    settings = {"model": os.path.realpath(name) if os.path.isdir(name) else name}
    if args.model_revision != "main":
        settings["model_revision"] = args.model_revision
    settings |= {flag: True for flag in ("bf16", "use_chat_template") if getattr(args, flag)}
    return settings | {
        key: value for key, value in sampling_defaults(args).items() if value != getattr(plain, key)
    }
