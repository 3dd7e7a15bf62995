"""`run` under torchrun: what it refuses, and which process reports."""

import argparse
from contextlib import AbstractContextManager, nullcontext

from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.runtime import process
from optimum_gen_hpu.tools.loading import TENSOR_PARALLEL


def is_first_rank(args: argparse.Namespace) -> bool:
    return args.parallel_strategy != "tp" or process.is_first_rank()


def check_parallel(args: argparse.Namespace) -> None:
    if args.parallel_strategy != "tp":
        return
    conflicts = {
        "--model_classes gaudi": args.model_classes == "gaudi",
        "--assistant_model": args.assistant_model,
        "--peft_model": args.peft_model,
    }
    if found := [flag for flag, given in conflicts.items() if given]:
        raise UsageError(f"{TENSOR_PARALLEL} does not support {', '.join(found)}")
    process.check_launched(TENSOR_PARALLEL)
    args.model_classes = "transformers"


def as_worker(args: argparse.Namespace) -> AbstractContextManager[None]:
    """Frame one process's part in a run. An error is raised past this, so any rank can report one."""
    return nullcontext() if is_first_rank(args) or args.verbose_workers else process.silenced()
