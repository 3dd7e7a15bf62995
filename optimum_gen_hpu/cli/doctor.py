"""`optimum-gen-hpu doctor`: what is installed, and whether the runtime behaves as we assume."""

import argparse
import functools
import json

from optimum_gen_hpu.cli.model_flags import add_runtime_arguments
from optimum_gen_hpu.doctor.environment import settings, versions
from optimum_gen_hpu.doctor.examination import Examination
from optimum_gen_hpu.doctor.findings import Findings, ProbeOutcome
from optimum_gen_hpu.doctor.isolation import ChildLost, Isolated

# Generous: a card compiles a recipe for each new piece of work.
_SECONDS_PER_PROBE = 600
_MARKS = {"passed": "ok", "failed": "FAILED", "skipped": "skipped"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON report, to attach to a bug")
    add_runtime_arguments(add)


def execute(args: argparse.Namespace) -> None:
    found = Findings(versions(), settings())
    show = (lambda text: None) if args.json else functools.partial(print, flush=True)
    show(describe_installation(found))
    try:
        with Isolated(
            functools.partial(Examination, args.device, args.execution_mode), _SECONDS_PER_PROBE
        ) as child:
            found.runtime = child.call("describe_runtime")
            show(describe_runtime(found))
            for outcome in child.call("list_probes"):
                found.probes.append(_complete(outcome, child))
                show(describe_outcome(outcome))
    except RuntimeError as error:
        found.error = str(error)
    print(json.dumps(found.as_dict(), indent=2) if args.json else describe_totals(found))
    if not found.passed:
        raise RuntimeError(found.error or f"failed: {', '.join(found.names('failed'))}")


def _complete(outcome: ProbeOutcome, child: Isolated) -> ProbeOutcome:
    if outcome.status == "pending":
        try:
            outcome.detail = child.call("failure_of", outcome.name)
        except ChildLost as error:
            outcome.detail = str(error)
        outcome.status = "passed" if outcome.detail is None else "failed"
    return outcome


def describe_installation(found: Findings) -> str:
    return _table(
        {name: version or "not installed" for name, version in found.versions.items()} | found.environment
    )


def describe_runtime(found: Findings) -> str:
    return _table({name: found.runtime[name] for name in ("device", "mode")}) + "\n"


def describe_outcome(outcome: ProbeOutcome) -> str:
    head = f"{_MARKS[outcome.status]:<8}{outcome.name:<26}"
    if outcome.status == "skipped":
        return f"{head}{outcome.detail}"
    if outcome.status == "passed":
        return f"{head}{outcome.assumption}"
    return (
        f"{head}{outcome.assumption}\n{'':8}Found: {outcome.detail}\n{'':8}Workaround: {outcome.workaround}"
    )


def describe_totals(found: Findings) -> str:
    totals = ", ".join(f"{len(found.names(status))} {status}" for status in _MARKS)
    caveat = " They ran on the emulator, so they say nothing about a Gaudi."
    return f"\nProbes: {totals}.{caveat if found.runtime.get('emulated') else ''}"


def _table(rows: dict[str, str]) -> str:
    return "\n".join(f"{name:<21} {value}" for name, value in rows.items())
