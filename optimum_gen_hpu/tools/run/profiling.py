"""One torch.profiler trace of the timed calls."""

import argparse
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .parallel import is_first_rank

logger = logging.getLogger(__name__)


def trace_folder(args: argparse.Namespace) -> str | None:
    """None if this process records no trace."""
    if not args.profiling_steps or not is_first_rank(args):
        return None
    return os.path.join(args.output_dir or "", "hpu_profile", "generate")


class ProfilerSteps:
    """What `generate` takes as its profiler. The trace spans several calls, so none starts or stops it."""

    def __init__(self, profile: Any) -> None:
        self.step = profile.step

    def start(self) -> None:
        pass

    def stop(self) -> None:
        pass


@contextmanager
def tracing(args: argparse.Namespace, emulated: bool) -> Iterator[ProfilerSteps | None]:
    folder = trace_folder(args)
    if folder is None:
        yield None
        return
    from torch import profiler

    kinds = profiler.ProfilerActivity
    skipped = args.profiling_warmup_steps
    recorded = args.profiling_steps
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Profiler won't be using warmup")  # which is the flag's default
        schedule = profiler.schedule(wait=0, warmup=skipped, active=recorded, repeat=1)
    with profiler.profile(
        activities=[kinds.CPU] if emulated else [kinds.CPU, kinds.HPU],
        schedule=schedule,
        on_trace_ready=profiler.tensorboard_trace_handler(folder),
        record_shapes=args.profiling_record_shapes,
    ) as profile:
        yield ProfilerSteps(profile)
    if profile.step_num > args.profiling_warmup_steps:
        logger.info("The trace is in %s. The times reported include profiling.", folder)
    else:
        logger.warning("No step was traced: --profiling_warmup_steps covers all %d", profile.step_num)
