"""`optimum-gen-hpu batch`: run a file of prompts through the engine."""

import argparse
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from tqdm import tqdm

from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.tools.batch import records
from optimum_gen_hpu.tools.batch.engine_setup import start_engine
from optimum_gen_hpu.tools.batch.feed import feed
from optimum_gen_hpu.tools.batch.lines import MAX_LINE_LENGTH, BadLine
from optimum_gen_hpu.tools.batch.output_file import OutputFile
from optimum_gen_hpu.tools.batch.settings import parser_for, run_settings
from optimum_gen_hpu.tools.batch.tally import Tally
from optimum_gen_hpu.tools.batch.worklist import Worklist
from optimum_gen_hpu.tools.engine_loading import follow, is_follower, join_ranks, release_followers
from optimum_gen_hpu.tools.prompt_file.reader import open_prompts

from .flags import add_arguments, check_arguments

__all__ = ["add_arguments", "execute"]

SOME_LINES_FAILED = 3
logger = logging.getLogger(__name__)


def execute(args: argparse.Namespace) -> None:
    check_arguments(args)
    if is_follower(args):
        follow(args)
        return
    join_ranks(args)  # the others would not wait while a long file is read
    settings = run_settings(args)
    with (
        open_prompts(
            args.input, args.input_format, args.encoding, args.column_name, MAX_LINE_LENGTH
        ) as source,
        OutputFile(args.output, may_exist=args.resume or args.overwrite) as output,
        closing(Worklist(source, parser_for(source, args))) as worklist,
    ):
        if args.resume:
            worklist.take_over(output, None if args.allow_changed_settings else settings)
        worklist.survey()
        if args.overwrite and not worklist.runnable and (bad := worklist.first_bad):
            raise UsageError(f"no line is valid, so nothing is overwritten. Line {bad.line}: {bad.error}")
        worklist.report()
        # The output changes only once nothing else can refuse the run.
        results = _results(args, worklist)
        worklist.prune(output)
        tally = _write(results, output, worklist, settings, args.progress)
    logger.info("%s", tally.summary(args.output))
    if tally.failed:
        raise SystemExit(SOME_LINES_FAILED)


def _results(args: argparse.Namespace, worklist: Worklist) -> Iterator[dict[str, Any]]:
    if not worklist.runnable:
        release_followers(args)
        return (
            records.failure(line, line.error) for line in worklist.remaining() if isinstance(line, BadLine)
        )
    return feed(start_engine(args), worklist.remaining())


def _write(
    results: Iterable[dict[str, Any]],
    output: OutputFile,
    worklist: Worklist,
    settings: dict[str, Any],
    progress: bool,
) -> Tally:
    tally = Tally(kept=worklist.done)
    next_line = 0.0
    try:
        with tqdm(
            total=worklist.total,
            initial=worklist.done,
            unit="line",
            disable=None if progress else True,  # with None, it draws only on a terminal
        ) as bar:
            for done, record in enumerate(results, worklist.done + 1):
                output.append(records.encode(record, settings))
                tally.add(record)
                bar.set_postfix(failed=tally.failed, refresh=False)
                bar.update()
                if progress and bar.disable and time.monotonic() >= next_line:
                    next_line = time.monotonic() + 30
                    logger.info("%d/%s lines, %d failed", done, worklist.total or "?", tally.failed)
    except KeyboardInterrupt:
        logger.info("Finished lines are saved in %s. Pass --resume to run the rest.", output.path)
        raise
    return tally
