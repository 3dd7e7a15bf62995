"""`optimum-gen-hpu bench`: this package against its peers, in one run. See docs/benchmark.md."""

import argparse
from contextlib import closing

from optimum_gen_hpu.tools.bench import markdown, selection
from optimum_gen_hpu.tools.bench.loads import Loads
from optimum_gen_hpu.tools.bench.results_folder import ResultsFolder
from optimum_gen_hpu.tools.bench.rounds import compare
from optimum_gen_hpu.tools.bench.scenarios import SCENARIOS

from . import flags

add_arguments = flags.add_arguments


def execute(args: argparse.Namespace) -> None:
    plan = selection.plan(args)
    results = ResultsFolder(args)
    loads = {model: Loads(args, model) for model, _ in plan}  # so that a wrong name fails now
    for model, names in plan:
        scenarios = {name: SCENARIOS[name](loads[model]) for name in names}
        with closing(compare(args, model, scenarios)) as rows:
            for row in rows:
                results.add(row)
                print(markdown.section(row), flush=True)
    print(markdown.summary(results.rows))
    print(f"Results are in {args.output_dir}.")
    if results.faults:
        raise RuntimeError(f"no valid result for {', '.join(results.faults)}")
