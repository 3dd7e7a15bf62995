"""`optimum-gen-hpu run`: generate and time it, as optimum-habana's run_generation.py does."""

from __future__ import annotations

import argparse
import logging
import time
from typing import TYPE_CHECKING

from optimum_gen_hpu.tools.loading import LoadedModel, load_assistant, load_main
from optimum_gen_hpu.tools.run.observers import trace_folder
from optimum_gen_hpu.tools.run.parallel import as_worker, is_first_rank
from optimum_gen_hpu.tools.run.script_setup import prepare_for_scoring, record_choices, script_config
from optimum_gen_hpu.tools.run.timed_run import TimedRun
from optimum_gen_hpu.tools.run.workload import plan_workload

from . import report
from .checks import adopt_if_foreign, check_arguments
from .flags import add_arguments, fill_defaults

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

__all__ = ["add_arguments", "execute", "initialize_model", "setup_parser"]


def execute(args: argparse.Namespace) -> None:
    with as_worker(args):
        fill_defaults(args)
        check_arguments(args)
        _run(args)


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
    adopt_if_foreign(args)
    loaded, assistant = _start(args, logger)
    config = script_config(args, loaded)
    record_choices(args, loaded, config)
    prepare_for_scoring(args, loaded)
    return loaded.model, assistant, loaded.tokenizer, config


def _run(args: argparse.Namespace) -> None:
    output_dir = args.output_dir if is_first_rank(args) else None
    for flag, folder in (("--output_dir", output_dir), ("--profiling_steps", trace_folder(args))):
        if folder is not None:
            report.prepare_folder(flag, folder)
    workload = plan_workload(args)
    loaded, assistant = _start(args, logging.getLogger(__name__))
    result = TimedRun(args, loaded, assistant, workload).run(report.print_batch)
    # The file comes first, so that it is written even when the reader of stdout has gone.
    if output_dir is not None:
        report.write_results(output_dir, result, loaded)
    if not args.dataset_name:
        report.print_outputs(result.timed_calls[-1])
    report.print_stats(result, loaded, args)


def _start(args: argparse.Namespace, logger: logging.Logger) -> tuple[LoadedModel, PreTrainedModel | None]:
    started = time.perf_counter()
    logger.info("Loading %s", args.model_name_or_path)
    loaded = load_main(args)
    assistant = load_assistant(args, loaded)

    import torch
    from transformers import set_seed

    set_seed(args.seed)
    if args.sdp_on_bf16:
        # Despite its module, this switch governs the math kernel on every device.
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    if args.use_hpu_graphs is None:
        args.use_hpu_graphs = loaded.runtime.mode == "lazy"
    logger.info("Model initialization took %.3fs", time.perf_counter() - started)
    return loaded, assistant
