"""The flags that say how to read a prompt file."""

import argparse
import contextlib
from collections.abc import Callable

from optimum_gen_hpu.tools.prompt_file.reader import FORMATS

from . import values


def add_file_arguments(add: Callable[..., object]) -> None:
    add("--column_name", type=values.words, help="the prompts' column or key (default: chosen, and logged)")
    # A script that hands its parser to `setup_parser` may have flags of its own by these names.
    with contextlib.suppress(argparse.ArgumentError):
        add("--input_format", choices=FORMATS, help="default: from the file's name and first line")
    with contextlib.suppress(argparse.ArgumentError):
        add(
            "--encoding",
            type=values.encoding,
            help="the file's, such as cp1252 (default: UTF-8, or its BOM's)",
        )
