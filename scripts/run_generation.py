#!/usr/bin/env python
"""Generate text and time it, with optimum-habana's flags. The same as `optimum-gen-hpu run`."""

import sys

from optimum_gen_hpu.cli.main import run_command
from optimum_gen_hpu.cli.run import initialize_model, setup_parser

__all__ = ["initialize_model", "setup_parser"]

if __name__ == "__main__":
    sys.exit(run_command("run", sys.argv[1:], prog="run_generation.py"))
