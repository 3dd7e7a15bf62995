"""The dispatcher. A command is a module of this package with `add_arguments(parser)` and `execute(args)`."""

import argparse
import codecs
import importlib
import io
import locale
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from types import ModuleType

from optimum_gen_hpu.runtime.process import block_sigpipe, note_failure
from optimum_gen_hpu.tools.loading import installed_version

from . import launcher
from .errors import exit_status
from .parser import CommandParser

PROGRAM = "optimum-gen-hpu"
_REQUEST_LOG = "optimum_gen_hpu.server.requests"

COMMANDS = {
    "run": "Generate text from prompts and time it, with the flags of optimum-habana's run_generation.py.",
    "batch": "Run a file of prompts through the engine, and write the results as JSON Lines.",
    "serve": "Serve a model over HTTP, with OpenAI's and Anthropic's APIs.",
    "eval": "Score a model with lm-evaluation-harness, on the engine. The flags are lm-eval's own.",
    "bench": "Measure this package against transformers and optimum-habana, side by side.",
    "estimate": "Model whether a model fits a card, and about how fast it runs, from its config.json alone.",
    "doctor": "Show versions, device and mode, and test each assumption that we make of the runtime.",
    "emulate": "Run an unchanged Gaudi script on the CPU, and count its captures, compilations and syncs.",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = CommandParser(prog=PROGRAM, description="Text generation on Intel Gaudi, or on its emulator.")
    parser.add_argument("--version", action="version", version=installed_version(PROGRAM) or "not installed")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    # Only the first word is parsed here, so that one command never imports another's dependencies.
    name = parser.parse_args(argv[:1]).command
    return run_command(name, argv[1:], prog=f"{PROGRAM} {name}")


def run_command(name: str, argv: Sequence[str], prog: str) -> int:
    """Run one command and return its exit status."""
    # An emulated script keeps Python's own streams and signals, and sets up its own logging.
    is_ours = name != "emulate"
    if is_ours:
        block_sigpipe()  # before a command's imports start any thread
        _let_streams_take_any_text()
        _let_files_default_to_utf8()
    args = make_parser(name, prog).parse_args(argv)

    def execute() -> None:
        if launcher.is_needed(args):
            from .flags import engine_settings  # it loads numpy, so not before SIGPIPE is blocked

            engine_settings(args)  # so that a mistake is reported once, not by every rank
            launcher.run_ranks(args.tensor_parallel_size, [name, *argv])
        else:
            launcher.exit_with_launcher()
            _command(name).execute(args)

    with _log_to_stderr(args) if is_ours else nullcontext():
        status = exit_status(execute, prog, token=getattr(args, "token", None))
    if status:
        note_failure(status)
    return status


def make_parser(name: str, prog: str = PROGRAM) -> CommandParser:
    parser = CommandParser(
        prog=prog,
        description=COMMANDS[name],
        usage="%(prog)s [options]",
        allow_abbrev=name == "run",  # optimum-habana's own examples rely on that
    )
    _command(name).add_arguments(parser)
    if name in ("serve", "batch"):
        from . import vllm_flags

        vllm_flags.accept(parser, is_server=name == "serve")
    return parser


def _command(name: str) -> ModuleType:
    return importlib.import_module(f"optimum_gen_hpu.cli.{name}")


def _let_streams_take_any_text() -> None:
    """Treat an ASCII locale as unset, and write UTF-8. In any other, escape what it cannot show."""
    for stream in (sys.stdout, sys.stderr):
        if not isinstance(stream, io.TextIOWrapper):
            continue
        if codecs.lookup(stream.encoding).name == "ascii" and not os.environ.get("PYTHONIOENCODING"):
            # The handler gives a path back the bytes that this locale could not decode.
            stream.reconfigure(encoding="utf-8", errors="surrogateescape")
        elif stream.errors == "strict":
            stream.reconfigure(errors="backslashreplace")


def _let_files_default_to_utf8() -> None:
    """torch opens its own UTF-8 files in the locale's encoding, so parts of it do not import under ASCII."""
    if codecs.lookup(locale.getpreferredencoding(False)).name == "ascii":
        with suppress(locale.Error):  # the system has no such locale
            locale.setlocale(locale.LC_CTYPE, "C.UTF-8")


@contextmanager
def _log_to_stderr(args: argparse.Namespace) -> Iterator[None]:
    """A server's lines, and uvicorn's among them, have a time and a level."""
    handler = logging.StreamHandler()
    levels = {"optimum_gen_hpu": logging.INFO}
    if "log_level" in args:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        warnings = max(args.log_level, logging.WARNING)
        requests = args.log_level if args.log_requests else warnings
        levels = {"optimum_gen_hpu": args.log_level, _REQUEST_LOG: requests, "uvicorn": warnings}
    with ExitStack() as undo:
        for name, level in levels.items():
            logger = logging.getLogger(name)
            undo.callback(logger.setLevel, logger.level)
            undo.callback(setattr, logger, "propagate", logger.propagate)
            undo.callback(logger.removeHandler, handler)
            logger.setLevel(level)
            logger.addHandler(handler)
            # A dependency may give the root logger a handler, which would print each line again.
            logger.propagate = False
        yield
