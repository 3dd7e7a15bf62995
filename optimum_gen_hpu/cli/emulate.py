"""`optimum-gen-hpu emulate SCRIPT [ARGS]`: run an unchanged Gaudi script on the CPU."""

import argparse
import os
import runpy
import sys
import threading
import traceback

from optimum_gen_hpu.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s SCRIPT [ARGS]"
    # One list, so that every word after the script reaches it as typed.
    parser.add_argument(
        "words", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]", help="a Python file, and its arguments"
    )


def execute(args: argparse.Namespace) -> None:
    if not args.words:
        raise UsageError("name the script to run")
    if not os.path.isfile(args.words[0]):
        raise UsageError(f"there is no file {args.words[0]}")
    os.environ.setdefault("PT_HPU_AUTOLOAD", "0")  # or importing torch may load a real bridge
    from optimum_gen_hpu.emulator.posing import emulated_card

    with emulated_card() as ledger:
        status = _run_script(args.words)
        _wait_for_threads()
    sys.stdout.flush()
    print(f"\n{ledger.summary()}", file=sys.stderr)
    raise SystemExit(status)


def _run_script(words: list[str]) -> int:
    """Run it as `python` would, and return its exit status."""
    script = os.path.abspath(words[0])
    sys.argv = list(words)
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except (Exception, KeyboardInterrupt) as error:
        _print_traceback(error, script)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _print_traceback(error: BaseException, script: str) -> None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != script:
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)


def _wait_for_threads() -> None:
    """Do what Python does first at exit. Unlike `join`, this also stops the idle threads of executors."""
    threading._shutdown()  # type: ignore[attr-defined]
