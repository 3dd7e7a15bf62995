"""`optimum-gen-hpu doctor`: what is installed, and whether the runtime behaves as we assume."""

import argparse
import functools
import json

from optimum_gen_hpu.cli.doctor import report
from optimum_gen_hpu.cli.doctor.environment import settings, versions
from optimum_gen_hpu.cli.doctor.examination import Examination
from optimum_gen_hpu.cli.doctor.isolation import Worker, WorkerLost
from optimum_gen_hpu.cli.loading import add_runtime_arguments

# Generous: a card compiles a recipe for each new piece of work.
_SECONDS_PER_PROBE = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON report, to attach to a bug")
    add_runtime_arguments(add)


def execute(args: argparse.Namespace) -> None:
    found = report.Report(versions(), settings())
    show = (lambda text: None) if args.json else functools.partial(print, flush=True)
    show(report.describe_installation(found))
    try:
        with Worker(
            functools.partial(Examination, args.device, args.execution_mode), _SECONDS_PER_PROBE
        ) as worker:
            found.runtime = worker.call("describe_runtime")
            show(report.describe_runtime(found))
            for outcome in worker.call("list_probes"):
                found.probes.append(_complete(outcome, worker))
                show(report.describe_outcome(outcome))
    except RuntimeError as error:
        found.error = str(error)
    print(json.dumps(found.as_dict(), indent=2) if args.json else report.describe_totals(found))
    if not found.passed:
        raise RuntimeError(found.error or f"failed: {', '.join(found.names('failed'))}")


def _complete(outcome: report.Outcome, worker: Worker) -> report.Outcome:
    if outcome.status == "pending":
        try:
            outcome.detail = worker.call("failure_of", outcome.name)
        except WorkerLost as error:
            outcome.detail = str(error)
        outcome.status = "passed" if outcome.detail is None else "failed"
    return outcome
