"""Runs every probe, so that one which crashes or hangs does not stop the rest."""

import argparse
import contextlib
import functools
import os
import tempfile
from collections.abc import Callable

from optimum_gen_hpu.runtime import recipe_cache
from optimum_gen_hpu.tools.loading import uses_card

from .examination import Examination
from .findings import Findings, ProbeOutcome
from .isolation import ChildLost, Isolated

# Generous: a card compiles a recipe for each new piece of work.
_SECONDS_PER_PROBE = 600


def examine(
    args: argparse.Namespace,
    found: Findings,
    on_start: Callable[[], None],
    on_outcome: Callable[[ProbeOutcome], None],
) -> None:
    """Fill in `found`. `on_start` is called once it describes the runtime."""
    try:
        with _scratch_recipe_cache(args) as folder:
            build = functools.partial(Examination, args.device, args.execution_mode, folder)
            with Isolated(build, _SECONDS_PER_PROBE) as child:
                found.runtime = child.call("describe_runtime")
                on_start()
                for outcome in child.call("list_probes"):
                    found.probes.append(_complete(outcome, child))
                    on_outcome(outcome)
    except RuntimeError as error:
        found.error = str(error)


def _scratch_recipe_cache(args: argparse.Namespace) -> contextlib.AbstractContextManager[str | None]:
    """A folder to probe on a card, unless the user has configured the cache."""
    if uses_card(args.device) and not os.environ.get(recipe_cache.VARIABLE):
        return tempfile.TemporaryDirectory(prefix="recipes-")
    return contextlib.nullcontext()


def _complete(outcome: ProbeOutcome, child: Isolated) -> ProbeOutcome:
    if outcome.status == "pending":
        try:
            outcome.detail = child.call("failure_of", outcome.name)
        except ChildLost as error:
            outcome.detail = str(error)
        outcome.status = "passed" if outcome.detail is None else "failed"
    return outcome
