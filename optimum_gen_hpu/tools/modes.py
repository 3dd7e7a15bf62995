"""The flags that decide between lazy mode with HPU graphs and eager mode with torch.compile."""

import argparse
import logging
import os

from optimum_gen_hpu.errors import UsageError

logger = logging.getLogger(__name__)


def settle_mode(args: argparse.Namespace) -> None:
    """Write what the compile flags imply into `args`, and refuse what contradicts it."""
    regional = getattr(args, "regional_compile", False)  # only `run` has this flag
    if regional and args.torch_compile is False:
        raise UsageError("--regional_compile contradicts --no-torch_compile")
    if args.torch_compile or regional:
        flag = "--torch_compile" if args.torch_compile else "--regional_compile"
        _require_eager(args, flag)
        if args.use_hpu_graphs:
            logger.warning("%s turns --use_hpu_graphs off: eager mode has no HPU graphs", flag)
        args.torch_compile = True
        args.use_hpu_graphs = False
    if args.use_hpu_graphs and args.execution_mode == "eager":
        raise UsageError("--use_hpu_graphs needs lazy mode, not --execution_mode eager")


def _require_eager(args: argparse.Namespace, flag: str) -> None:
    if args.execution_mode == "lazy":
        raise UsageError(f"{flag} needs eager mode, not --execution_mode lazy")
    if os.environ.get("PT_HPU_LAZY_MODE") == "1":
        raise UsageError(f"{flag} needs eager mode: unset PT_HPU_LAZY_MODE=1")
    args.execution_mode = "eager"
