"""`optimum-gen-hpu run`: generate and time it, as optimum-habana's run_generation.py does."""

from __future__ import annotations

import argparse
import logging
import os
from contextlib import nullcontext
from typing import TYPE_CHECKING

from optimum_gen_hpu.cli.flags import model_settings
from optimum_gen_hpu.runtime import process
from optimum_gen_hpu.tools.run.script_setup import prepare_for_scoring, record_choices, script_config
from optimum_gen_hpu.tools.run.startup import start
from optimum_gen_hpu.tools.run.timed_run import TimedRun
from optimum_gen_hpu.tools.run.workload import plan_workload

from . import report
from .checks import check_arguments, complete_arguments
from .flags import add_arguments, fill_defaults

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

__all__ = ["add_arguments", "execute", "initialize_model", "setup_parser"]


def execute(args: argparse.Namespace) -> None:
    is_first_rank = args.parallel_strategy != "tp" or process.is_first_rank()
    # An error is printed after this block has ended, so that any rank can report one.
    with nullcontext() if is_first_rank or args.verbose_workers else process.silenced():
        fill_defaults(args)
        check_arguments(args)
        _run(args, writes_files=is_first_rank)


def setup_parser(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Add this command's flags to another script's parser and parse, as optimum-habana's function does."""
    add_arguments(parser)
    args = parser.parse_args()
    fill_defaults(args)
    try:
        check_arguments(args)
    except ValueError as error:
        parser.error(str(error))
    return args


def initialize_model(
    args: argparse.Namespace, logger: logging.Logger
) -> tuple[PreTrainedModel, PreTrainedModel | None, PreTrainedTokenizerBase, GenerationConfig]:
    """Return the model, the assistant or None, the tokenizer and a generation config that holds the flags.

    `args` comes from this `setup_parser` or from optimum-habana's. The chosen device is written into it.
    """
    complete_arguments(args)
    loaded, assistant = start(args, model_settings(args), logger)
    config = script_config(args, loaded)
    record_choices(args, loaded, config)
    prepare_for_scoring(args, loaded)
    return loaded.model, assistant, loaded.tokenizer, config


def _run(args: argparse.Namespace, writes_files: bool) -> None:
    output_dir = args.output_dir if writes_files else None
    if output_dir is not None:
        report.prepare_folder("--output_dir", output_dir)
    trace_folder = None
    if writes_files and args.profiling_steps:
        trace_folder = os.path.join(args.output_dir or "", "hpu_profile", "generate")
        report.prepare_folder("--profiling_steps", trace_folder)
    workload = plan_workload(args)
    loaded, assistant = start(args, model_settings(args), logging.getLogger(__name__))
    result = TimedRun(args, loaded, assistant, workload).run(report.print_batch, trace_folder)
    # The file comes first, so that it is written even when the reader of stdout has gone.
    if output_dir is not None:
        report.write_results(output_dir, result, loaded)
    if not args.dataset_name:
        report.print_outputs(result.timed_calls[-1])
    report.print_stats(result, loaded, args)
