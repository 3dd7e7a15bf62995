"""The command's flags, and which scenarios they select."""

import argparse
import importlib.util
import os
import shutil
from pathlib import Path

from optimum_gen_hpu.cli import values
from optimum_gen_hpu.cli.bench.scenarios import GROUPS, SCENARIOS, SECOND_MODEL
from optimum_gen_hpu.cli.bench.spec import PEERS
from optimum_gen_hpu.cli.errors import UsageError
from optimum_gen_hpu.cli.loading import check_folder
from optimum_gen_hpu.params import MAX_DRAFT_TOKENS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(*names: str, help: str, **options: object) -> None:
        suffix = " (default: %(default)s)" if options.get("default") is not None else ""
        parser.add_argument(*names, help=help + suffix, **options)  # type: ignore[arg-type]

    size = values.positive_int
    smol = "HuggingFaceTB/SmolLM2-135M-Instruct"
    add("--model_name_or_path", "--model", default=smol, type=values.non_empty, help="Hub id or folder")
    add("--second_model", default="openai-community/gpt2", type=values.non_empty, help="or `none`")
    add("--device", "-d", choices=["auto", "hpu", "cpu"], default="auto", help="cpu is the emulator")
    add("--execution_mode", choices=["auto", "lazy", "eager"], default="auto", help="our mode")
    add("--bf16", action="store_true", help="every contender loads bfloat16, not float32")
    add("--use_flash_attention", action="store_true", help="for us and for optimum-habana")
    add("--latest_python", metavar="PYTHON", help="an interpreter with transformers 5 and this package")
    add("--threads", type=size, default=len(os.sched_getaffinity(0)), help="of each contender")
    names = [*GROUPS, *SCENARIOS]
    add("--only", nargs="+", choices=names, metavar="NAME", help=f"some of: {', '.join(names)}")
    add("--skip", nargs="+", choices=names, metavar="NAME", help="scenarios or groups to leave out")
    add("--peers", nargs="*", choices=PEERS, metavar="PEER", help=f"some of: {', '.join(PEERS)}")
    add("--repeats", type=size, default=5, help="timed rounds")
    add("--peer_repeats", type=size, help="fewer rounds for all peers")
    add("--slow_peer_repeats", type=size, help="fewer rounds for peers over 15%% behind the fastest peer")
    add("--prompt_tokens", type=size, default=128, help="per row")
    add("--new_tokens", type=values.ranged(int, "2 or more", lambda n: n >= 2), default=64, help="per row")
    add("--requests", type=size, default=32, help="in the engine's load")
    width = values.ranged(int, f"1 to {MAX_DRAFT_TOKENS}", lambda n: 1 <= n <= MAX_DRAFT_TOKENS)
    add("--prompt_lookup_num_tokens", type=width, default=7, help="the width of a draft")
    add("--timeout", type=values.positive_number, default=1800, help="seconds that one call may take")
    add("--output_dir", type=Path, default=Path("reports/bench"), help="rows of earlier runs are kept")


def uses_card(args: argparse.Namespace) -> bool:
    """As `init` decides, but without starting a runtime that would hold the card."""
    if args.device != "auto":
        return bool(args.device == "hpu")
    try:
        return importlib.util.find_spec("habana_frameworks") is not None
    except ValueError:  # the emulator's stand-in has no spec
        return False


def plan(args: argparse.Namespace) -> list[tuple[str, list[str]]]:
    """Each model with the names of its scenarios."""
    if args.latest_python and not shutil.which(args.latest_python):
        raise UsageError(f"--latest_python: there is no program {args.latest_python}")
    check_folder("--model_name_or_path", args.model_name_or_path)
    check_folder("--second_model", args.second_model)
    wanted = _expand(args.only or ["counts", "speed", "speculation", "scaling"]) - _expand(args.skip or [])
    if not wanted:
        raise UsageError("--only and --skip leave no scenario")
    names = [name for name in SCENARIOS if name in wanted]
    if args.second_model in ("none", args.model_name_or_path):
        return [(args.model_name_or_path, names)]
    first = [name for name in names if name != "prefill-memory"]
    second = [name for name in names if name in SECOND_MODEL]
    return [pair for pair in [(args.model_name_or_path, first), (args.second_model, second)] if pair[1]]


def _expand(names: list[str]) -> set[str]:
    return {scenario for name in names for scenario in GROUPS.get(name, [name])}
