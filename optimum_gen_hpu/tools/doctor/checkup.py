"""Finds what is installed, and runs every probe so that one which crashes or hangs does not stop the rest.

Only `Examination` imports torch, so there is a report even where the bridge does not load.
"""

import argparse
import contextlib
import dataclasses
import functools
import os
import platform
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import optimum_gen_hpu
from optimum_gen_hpu.runtime import recipe_cache
from optimum_gen_hpu.tools.loading import installed_version, uses_card

from .isolation import ChildLost, Isolated

Status = Literal["pending", "passed", "failed", "skipped"]

_DISTRIBUTIONS = ("optimum-gen-hpu", "torch", "transformers", "optimum-habana", "habana-torch-plugin")
# The bridge's own switches only: the report is meant to be posted, and other variables may hold secrets.
_PREFIXES = ("PT_HPU", "PT_ENABLE_", "PT_COMPILE_", "HABANA_VISIBLE_")
_SECONDS_PER_PROBE = 600  # a card compiles a recipe for each new piece of work


def _versions() -> dict[str, str | None]:
    return {"python": platform.python_version()} | {name: installed_version(name) for name in _DISTRIBUTIONS}


def _bridge_settings() -> dict[str, str]:
    return {name: value for name, value in sorted(os.environ.items()) if name.startswith(_PREFIXES)}


@dataclass
class ProbeOutcome:
    name: str
    assumption: str
    workaround: str
    status: Status
    detail: str | None


@dataclass
class TimingOutcome:
    name: str
    unit: str
    assumed: float  # by `estimate`
    measured: float | None = None
    error: str | None = None


@dataclass
class Findings:
    versions: dict[str, str | None] = field(default_factory=_versions)
    environment: dict[str, str] = field(default_factory=_bridge_settings)
    runtime: dict[str, object] = field(default_factory=dict)
    probes: list[ProbeOutcome] = field(default_factory=list)
    timings: list[TimingOutcome] = field(default_factory=list)  # only on a card
    # Why the runtime did not start.
    error: str | None = None

    @property
    def passed(self) -> bool:
        return self.error is None and not self.names("failed")

    def names(self, status: str) -> list[str]:
        return [outcome.name for outcome in self.probes if outcome.status == status]

    def as_dict(self) -> dict[str, object]:
        return {"passed": self.passed, **dataclasses.asdict(self)}


class Examination:
    """The part of the doctor that touches the device. It lives in the child process."""

    def __init__(self, device: str, mode: str, recipe_folder: str | None = None) -> None:
        self._runtime = optimum_gen_hpu.init(device, mode=mode, recipe_cache=recipe_folder)
        # They import the bridge, which `init` has only now chosen.
        from .probes import PROBES
        from .timings import timings

        self._probes = PROBES
        self._timings = {} if self._runtime.emulated else timings(self._runtime)

    def describe_runtime(self) -> dict[str, object]:
        from .probes.graphs import wrapper_options

        runtime = self._runtime
        return {
            "device": runtime.device_name,
            "emulated": runtime.emulated,
            "mode": runtime.mode,
            "graph_options": wrapper_options() if runtime.mode == "lazy" else None,
        }

    def list_probes(self) -> list[ProbeOutcome]:
        outcomes = []
        for probe in self._probes.values():
            detail = probe.why_skipped(self._runtime)
            status: Status = "pending" if detail is None else "skipped"
            outcomes.append(ProbeOutcome(probe.name, probe.assumption, probe.workaround, status, detail))
        return outcomes

    def failure_of(self, name: str) -> str | None:
        return self._probes[name].failure(self._runtime)

    def list_timings(self) -> list[TimingOutcome]:
        return [TimingOutcome(name, each.unit, each.assumed) for name, each in self._timings.items()]

    def measure(self, name: str) -> float:
        return self._timings[name].measure()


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
                found.timings = [_measured(timing, child) for timing in child.call("list_timings")]
    except RuntimeError as error:
        found.error = str(error)


def _scratch_recipe_cache(args: argparse.Namespace) -> contextlib.AbstractContextManager[str | None]:
    """A folder to probe on a card, unless the user has configured the cache."""
    if uses_card(args.device) and not os.environ.get(recipe_cache.VARIABLE):
        return tempfile.TemporaryDirectory(prefix="recipes-")
    return contextlib.nullcontext()


def _measured(timing: TimingOutcome, child: Isolated) -> TimingOutcome:
    """A timing that fails is no fault of the machine: nothing but an estimate rests on it."""
    try:
        timing.measured = child.call("measure", timing.name)
    except RuntimeError as error:
        timing.error = str(error)
    return timing


def _complete(outcome: ProbeOutcome, child: Isolated) -> ProbeOutcome:
    if outcome.status == "pending":
        try:
            outcome.detail = child.call("failure_of", outcome.name)
        except ChildLost as error:
            outcome.detail = str(error)
        outcome.status = "passed" if outcome.detail is None else "failed"
    return outcome
