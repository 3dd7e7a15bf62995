"""Arguments that optimum-habana's own `setup_parser` has parsed, for a script that swaps only the loader."""

import argparse

from .flag_checks import refuse_conflicts
from .flags import add_arguments, fill_defaults


def adopt_if_foreign(args: argparse.Namespace) -> None:
    """Give `args` the flags that it lacks, at their defaults, and the checks that it has missed."""
    if "execution_mode" in args and "model_classes" in args:
        return
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    defaults = parser.parse_args([f"--model_name_or_path={args.model_name_or_path}"])
    for name, value in vars(defaults).items():
        vars(args).setdefault(name, value)
    fill_defaults(args)
    refuse_conflicts(args)
