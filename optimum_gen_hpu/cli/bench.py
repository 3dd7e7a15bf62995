"""`optimum-gen-hpu bench`: this package against its peers, in one run. See docs/benchmark.md."""

import argparse
import os
import shutil
from contextlib import closing
from pathlib import Path

from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.tools.bench import report
from optimum_gen_hpu.tools.bench.loads import Loads
from optimum_gen_hpu.tools.bench.results import ResultsFolder
from optimum_gen_hpu.tools.bench.rounds import compare
from optimum_gen_hpu.tools.bench.scenarios import GROUPS, SCENARIOS, plan
from optimum_gen_hpu.tools.bench.spec import PEERS
from optimum_gen_hpu.tools.loading import check_folder

from . import values


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(*names: str, help: str, **options: object) -> None:
        suffix = " (default: %(default)s)" if options.get("default") is not None else ""
        parser.add_argument(*names, help=help + suffix, **options)  # type: ignore[arg-type]

    size = values.positive_int
    smol = "HuggingFaceTB/SmolLM2-135M-Instruct"
    add("--model_name_or_path", "--model", default=smol, type=values.non_empty, help="Hub id or folder")
    add(
        "--second_model",
        default="openai-community/gpt2",
        type=values.non_empty,
        help="also runs the decode scenarios; or none",
    )
    add("--beam_model", default="google/flan-t5-small", type=values.non_empty, help="for beam-search")
    add("--device", "-d", choices=["auto", "hpu", "cpu"], default="auto", help="cpu is the emulator")
    add("--execution_mode", choices=["auto", "lazy", "eager"], default="auto", help="our mode")
    add("--bf16", action="store_true", help="every contender loads bfloat16, not float32")
    add("--use_flash_attention", action="store_true", help="for us and for optimum-habana")
    add("--latest_python", metavar="PYTHON", help="an interpreter with transformers 5 and this package")
    add("--threads", type=size, default=len(os.sched_getaffinity(0)), help="CPU threads of each contender")
    names = [*GROUPS, *SCENARIOS]
    add("--only", nargs="+", choices=names, metavar="NAME", help=f"some of: {', '.join(names)}")
    add("--skip", nargs="+", choices=names, metavar="NAME", help="scenarios or groups to leave out")
    add("--peers", nargs="*", choices=PEERS, metavar="PEER", help=f"some of: {', '.join(PEERS)}")
    add("--repeats", type=size, default=5, help="timed rounds")
    add("--peer_repeats", type=size, help="fewer rounds for all peers")
    add("--slow_peer_repeats", type=size, help="fewer rounds for peers over 15%% behind the fastest peer")
    # Sizes that fill a bucket exactly would flatter us, so neither the prompt nor the whole row does.
    add("--prompt_tokens", type=size, default=100, help="tokens in each prompt")
    add(
        "--new_tokens",
        type=values.ranged(int, "2 or more", lambda n: n >= 2),
        default=50,
        help="tokens made for each",
    )
    add("--requests", type=size, default=32, help="requests in the mixed load")
    add("--timeout", type=values.positive_number, default=1800, help="seconds that one call may take")
    add(
        "--output_dir",
        type=Path,
        default=Path("reports/bench"),
        help="for the results; earlier rows are kept",
    )


def execute(args: argparse.Namespace) -> None:
    if args.latest_python and not shutil.which(args.latest_python):
        raise UsageError(f"--latest_python: there is no program {args.latest_python}")
    for flag in ("model_name_or_path", "second_model", "beam_model"):
        check_folder(f"--{flag}", getattr(args, flag))
    selected = plan(args)
    results = ResultsFolder(args)
    loads = {model: Loads(args, model) for model, _ in selected}  # so that a wrong name fails now
    for model, names in selected:
        scenarios = {name: SCENARIOS[name](loads[model]) for name in names}
        with closing(compare(args, model, scenarios)) as rows:
            for row in rows:
                results.add(row)
                print(report.section(row), flush=True)
    print(report.summary(results.rows))
    print(f"Results are in {args.output_dir}.")
    if results.faults:
        raise RuntimeError(f"no valid result for {', '.join(results.faults)}")
