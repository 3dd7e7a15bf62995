"""lm-eval's own command line, with our back end as its default model."""

import argparse
import sys
from collections.abc import Sequence

from lm_eval import utils
from lm_eval._cli import HarnessCLI
from lm_eval.config.evaluate_config import EvaluatorConfig

from .backend import NAME
from .model_args import start_with

_SUBCOMMANDS = ("run", "ls", "validate")


def run_harness(words: Sequence[str]) -> None:
    utils.setup_logging()
    harness = HarnessCLI()
    args = _parse(harness, words)
    if args.command == "run":
        _prepare_run(args)
    harness.execute(args)


def _parse(harness: HarnessCLI, words: Sequence[str]) -> argparse.Namespace:
    """The harness parses only `sys.argv`, so that is replaced for a moment."""
    subcommand = [] if words and words[0] in _SUBCOMMANDS else ["run"]
    before = sys.argv
    sys.argv = ["lm-eval", *subcommand, *words]
    try:
        return harness.parse_args()
    finally:
        sys.argv = before


def _prepare_run(args: argparse.Namespace) -> None:
    """Start the runtime now: the harness imports torch before it makes a model, which would fix the mode."""
    stored = EvaluatorConfig.load_yaml_config(args.config) if args.config else {}
    args.model = args.model or stored.get("model") or NAME
    if args.model != NAME:
        return
    args.device = args.device or stored.get("device") or "auto"
    model_args = args.model_args or stored.get("model_args") or {}
    if isinstance(model_args, str):
        model_args = utils.simple_parse_args_string(model_args)
    start_with({"device": args.device, **model_args})
