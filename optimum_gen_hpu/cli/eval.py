"""`optimum-gen-hpu eval`: lm-evaluation-harness's command, on the engine."""

import argparse
import re

from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.tools.loading import installed_version

from .parser import underscored

_LEAST_VERSION = (0, 4, 13)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # With no flags of our own, every word reaches lm-eval, --help too.
    parser.prefix_chars = ""
    parser.add_argument("words", nargs=argparse.REMAINDER, help="lm-eval's flags")


def execute(args: argparse.Namespace) -> None:
    version = installed_version("lm-eval")
    if version is None:
        raise UsageError("this needs the `eval` extra: pip install 'optimum-gen-hpu[eval]'")
    # optimum-habana's own evaluation script pins an older lm-eval, so that may be what is installed.
    if tuple(map(int, re.findall(r"\d+", version))) < _LEAST_VERSION:
        raise UsageError(f"lm-eval {version} is too old: pip install 'optimum-gen-hpu[eval]'")
    from optimum_gen_hpu.tools.eval.harness import run_harness

    run_harness([underscored(word) for word in args.words])
