"""Tensor parallelism under torchrun: what it refuses, and which process reports."""

from __future__ import annotations

import argparse
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING

from optimum_gen_hpu.errors import UsageError

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedTokenizerBase

_TP = "--parallel_strategy tp"


def is_first_rank(args: argparse.Namespace) -> bool:
    return args.parallel_strategy != "tp" or os.environ.get("RANK", "0") == "0"


def check_parallel(args: argparse.Namespace) -> None:
    if args.parallel_strategy != "tp":
        return
    conflicts = {
        "--model_classes gaudi": args.model_classes == "gaudi",
        "--assistant_model": args.assistant_model,
        "--peft_model": args.peft_model,
    }
    if found := [flag for flag, given in conflicts.items() if given]:
        raise UsageError(f"{_TP} does not support {', '.join(found)}")
    if not {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys():
        raise UsageError(f"{_TP} needs a launcher: start the script with torchrun --nproc_per_node N")
    args.model_classes = "transformers"


def check_plan(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
    """Without a plan, transformers may load a whole copy into every process and say nothing."""
    text = config.get_text_config()
    processes = int(os.environ["WORLD_SIZE"])
    if not getattr(text, "base_model_tp_plan", None):
        raise UsageError(f"{_TP}: transformers has no tensor-parallel plan for {config.model_type}")
    for name in ("num_attention_heads", "num_key_value_heads"):
        if (heads := getattr(text, name, None)) and heads % processes:
            raise UsageError(f"{_TP}: {processes} processes cannot share the model's {name} of {heads}")


@contextmanager
def as_worker(args: argparse.Namespace) -> Iterator[None]:
    """Frame one process's part in a run. An error is raised past this, so any rank can report one."""
    if is_first_rank(args) or args.verbose_workers:
        yield
    else:
        with _silence():
            yield
    # Not after an error: the other ranks may be waiting in a collective, and the launcher ends them.
    if args.parallel_strategy == "tp":
        import torch.distributed

        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


@contextmanager
def keeping_streams() -> Iterator[None]:
    """On a card, transformers 4 points a worker's stdout and stderr at /dev/null while it loads."""
    streams = sys.stdout, sys.stderr
    try:
        yield
    finally:
        sys.stdout, sys.stderr = streams


@contextmanager
def _silence() -> Iterator[None]:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.disable(logging.WARNING)
    try:
        with (
            open(os.devnull, "w", encoding="utf-8") as sink,
            redirect_stdout(sink),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)
