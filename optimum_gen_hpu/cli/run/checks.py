"""Combinations of flags that cannot work, or that would go unused, found before anything is loaded."""

import argparse
import logging

from optimum_gen_hpu.cli.errors import UsageError
from optimum_gen_hpu.cli.loading import has_transformers_4
from optimum_gen_hpu.cli.run.unsupported import refuse_unsupported

logger = logging.getLogger(__name__)


def check_arguments(args: argparse.Namespace) -> None:
    refuse_unsupported(args)
    _check_search(args)
    if args.do_sample and args.temperature == 0:
        raise UsageError("--temperature must be above 0 with --do_sample; drop --do_sample for greedy output")
    if (args.min_new_tokens or 0) > args.max_new_tokens:
        raise UsageError("--min_new_tokens cannot exceed --max_new_tokens")
    if args.stream and max(args.batch_size, args.num_return_sequences, args.num_beams) > 1:
        raise UsageError("--stream needs --batch_size, --num_return_sequences and --num_beams to be 1")
    if args.use_hpu_graphs and args.execution_mode == "eager":
        raise UsageError("--use_hpu_graphs needs lazy mode, not --execution_mode eager")
    _warn_of_unused(args)


def _check_search(args: argparse.Namespace) -> None:
    for name in ("penalty_alpha", "force_words"):
        if getattr(args, name) and not has_transformers_4():
            raise UsageError(f"--{name} needs transformers 4: version 5 no longer includes that search")
    if args.penalty_alpha and ((args.top_k or 0) < 2 or args.do_sample or args.num_beams > 1):
        raise UsageError("--penalty_alpha needs --top_k of 2 or more, one beam and no --do_sample")
    if args.force_words and (args.num_beams == 1 or args.do_sample):
        raise UsageError("--force_words needs --num_beams of 2 or more and no --do_sample")
    if args.num_return_sequences > args.num_beams and (args.num_beams > 1 or not args.do_sample):
        raise UsageError("--num_return_sequences needs as many --num_beams, or --do_sample with one beam")


def _warn_of_unused(args: argparse.Namespace) -> None:
    if not args.do_sample:
        names = ["temperature", "top_p", "min_p"] + ([] if args.penalty_alpha else ["top_k"])
        if unused := [f"--{name}" for name in names if getattr(args, name) is not None]:
            logger.warning("Unused without --do_sample: %s", ", ".join(unused))
    if len(args.prompt or ()) > args.batch_size:
        logger.warning(
            "Only the first %d of %d prompts will run: raise --batch_size", args.batch_size, len(args.prompt)
        )
