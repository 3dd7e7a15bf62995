"""Which scenarios the flags select, and where they run."""

import argparse
import shutil

from optimum_gen_hpu.bench.scenarios import GROUPS, SCENARIOS, SECOND_MODEL
from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.loading import check_folder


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
