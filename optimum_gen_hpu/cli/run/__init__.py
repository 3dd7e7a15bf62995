"""`optimum-gen-hpu run`: the prompt mode of optimum-habana's run_generation.py."""

import argparse
import copy
import logging
import time
from typing import Any

from optimum_gen_hpu.cli.loading import Loaded, load
from optimum_gen_hpu.cli.run import report
from optimum_gen_hpu.cli.run.benchmark import Benchmark
from optimum_gen_hpu.cli.run.checks import check_arguments
from optimum_gen_hpu.cli.run.flags import add_arguments, fill_defaults
from optimum_gen_hpu.cli.run.options import generate_options

__all__ = ["add_arguments", "execute", "initialize_model", "setup_parser"]


def execute(args: argparse.Namespace) -> None:
    fill_defaults(args)
    check_arguments(args)
    if args.output_dir is not None:
        report.prepare_folder(args.output_dir)
    loaded = _start(args, logging.getLogger(__name__))
    result = Benchmark(args, loaded).run()
    # The file comes first, so that it is written even when the reader of stdout has gone.
    if args.output_dir is not None:
        report.write_results(args.output_dir, result, loaded)
    report.print_outputs(result)
    report.print_stats(result, loaded, args.show_graphs_count)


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


def initialize_model(args: argparse.Namespace, logger: logging.Logger) -> tuple[Any, None, Any, Any]:
    """Return the model, no assistant, the tokenizer and a generation config that holds the flags."""
    loaded = _start(args, logger)
    config = copy.deepcopy(loaded.model.generation_config)
    for name, value in generate_options(args, loaded).items():
        setattr(config, name, value)
    return loaded.model, None, loaded.tokenizer, config


def _start(args: argparse.Namespace, logger: logging.Logger) -> Loaded:
    started = time.perf_counter()
    logger.info("Loading %s", args.model_name_or_path)
    loaded = load(args)

    import torch
    from transformers import set_seed

    set_seed(args.seed)
    if args.sdp_on_bf16:
        # Despite its module, this switch governs the math kernel on every device.
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    if args.use_hpu_graphs is None:
        args.use_hpu_graphs = loaded.runtime.mode == "lazy"
    logger.info("Model initialization took %.3fs", time.perf_counter() - started)
    return loaded
