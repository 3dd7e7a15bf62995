"""`optimum-gen-hpu bench`: this package against its peers, in one run. See docs/performance.md."""

import argparse
import time

from optimum_gen_hpu.bench import markdown, selection
from optimum_gen_hpu.bench.comparison import summarize
from optimum_gen_hpu.bench.loads import Loads
from optimum_gen_hpu.bench.processes import WorkerPool
from optimum_gen_hpu.bench.results_folder import ResultsFolder
from optimum_gen_hpu.bench.rounds import run_rounds
from optimum_gen_hpu.bench.scenarios import SCENARIOS
from optimum_gen_hpu.bench.spec import Scenario
from optimum_gen_hpu.cli.bench import flags

add_arguments = flags.add_arguments


def execute(args: argparse.Namespace) -> None:
    plan = selection.plan(args)
    results = ResultsFolder(args)
    loads = {model: Loads(args, model) for model, _ in plan}  # so that a wrong name fails now
    for model, names in plan:
        _run_model(args, model, {name: SCENARIOS[name](loads[model]) for name in names}, results)
    print(markdown.summary(results.rows))
    print(f"Results are in {args.output_dir}.")
    if results.faults:
        raise RuntimeError(f"no valid result for {', '.join(results.faults)}")


def _run_model(
    args: argparse.Namespace, model: str, scenarios: dict[str, Scenario], results: ResultsFolder
) -> None:
    with WorkerPool(args, model) as pool:
        pool.start(entry for scenario in scenarios.values() for entry in scenario.entries)
        for name, scenario in scenarios.items():
            started = time.perf_counter()
            row = {"name": name, "model": model, **summarize(scenario, run_rounds(scenario, pool, args))}
            row["wall_s"] = round(time.perf_counter() - started, 1)
            results.add(row)
            print(markdown.section(row), flush=True)
