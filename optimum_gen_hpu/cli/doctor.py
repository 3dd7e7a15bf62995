"""`optimum-gen-hpu doctor`: what is installed, and whether the runtime behaves as we assume."""

import argparse
import json
from collections.abc import Mapping

from optimum_gen_hpu.tools.doctor.checkup import Findings, ProbeOutcome, TimingOutcome, examine

from .flags import add_runtime_arguments

_MARKS = {"passed": "ok", "failed": "FAILED", "skipped": "skipped"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON report, to attach to a bug")
    add_runtime_arguments(add)


def execute(args: argparse.Namespace) -> None:
    def show(text: str) -> None:
        if not args.json:
            print(text, flush=True)

    found = Findings()
    show(_describe_installation(found))
    examine(
        args,
        found,
        on_start=lambda: show(_describe_runtime(found)),
        on_outcome=lambda outcome: show(_describe_outcome(outcome)),
    )
    if found.timings:
        show("\nThis card, and what `estimate` assumes of one")
        show(_table({timing.name: _describe_timing(timing) for timing in found.timings}))
    print(json.dumps(found.as_dict(), indent=2) if args.json else _describe_totals(found))
    if not found.passed:
        raise RuntimeError(found.error or f"failed: {', '.join(found.names('failed'))}")


def _describe_installation(found: Findings) -> str:
    return _table(
        {name: version or "not installed" for name, version in found.versions.items()} | found.environment
    )


def _describe_runtime(found: Findings) -> str:
    return _table({name: found.runtime[name] for name in ("device", "mode")}) + "\n"


def _describe_outcome(outcome: ProbeOutcome) -> str:
    head = f"{_MARKS[outcome.status]:<8}{outcome.name:<26}"
    if outcome.status == "skipped":
        return f"{head}{outcome.detail}"
    if outcome.status == "passed":
        return f"{head}{outcome.assumption}"
    return (
        f"{head}{outcome.assumption}\n{'':8}Found: {outcome.detail}\n{'':8}Workaround: {outcome.workaround}"
    )


def _describe_timing(timing: TimingOutcome) -> str:
    found = (
        f"not timed ({timing.error})" if timing.measured is None else f"{timing.measured:.3g} {timing.unit}"
    )
    return f"{found}; assumed {timing.assumed:.3g} {timing.unit}"


def _describe_totals(found: Findings) -> str:
    totals = ", ".join(f"{len(found.names(status))} {status}" for status in _MARKS)
    caveat = " They ran on the emulator, so they say nothing about a Gaudi."
    return f"\nProbes: {totals}.{caveat if found.runtime.get('emulated') else ''}"


def _table(rows: Mapping[str, object]) -> str:
    return "\n".join(f"{name:<21} {value}" for name, value in rows.items())
