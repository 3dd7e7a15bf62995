"""Which scenarios the flags select."""

import argparse
import shutil

from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.tools.loading import check_folder

from .scenarios import GROUPS, ON_BEAM_MODEL, ON_RANDOM_MODEL, SCENARIOS, SECOND_MODEL
from .spec import RANDOM_MODEL


def plan(args: argparse.Namespace) -> list[tuple[str, list[str]]]:
    """Each model with the names of its scenarios."""
    if args.latest_python and not shutil.which(args.latest_python):
        raise UsageError(f"--latest_python: there is no program {args.latest_python}")
    check_folder("--model_name_or_path", args.model_name_or_path)
    check_folder("--second_model", args.second_model)
    check_folder("--beam_model", args.beam_model)
    wanted = _expand(args.only or ["counts", "speed", "speculation", "scaling"]) - _expand(args.skip or [])
    if not wanted:
        raise UsageError("--only and --skip leave no scenario")
    first = [name for name in SCENARIOS if name in wanted and name not in (*ON_BEAM_MODEL, *ON_RANDOM_MODEL)]
    second = []
    if args.second_model not in ("none", args.model_name_or_path):
        second = [name for name in first if name in SECOND_MODEL]
        first = [name for name in first if name != "prefill-memory"]
    shares = [
        (args.model_name_or_path, first),
        (args.second_model, second),
        (args.beam_model, [name for name in ON_BEAM_MODEL if name in wanted]),
        (RANDOM_MODEL, [name for name in ON_RANDOM_MODEL if name in wanted]),
    ]
    return [(model, names) for model, names in shares if names]


def _expand(names: list[str]) -> set[str]:
    return {scenario for name in names for scenario in GROUPS.get(name, [name])}
