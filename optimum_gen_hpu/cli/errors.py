"""Mistakes end in one line on stderr, and that line never holds an access token."""

import argparse
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from optimum_gen_hpu.errors import UsageError, first_line

TRACEBACK_VARIABLE = "OPTIMUM_GEN_HPU_TRACEBACK"
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{16,}")
_EXPECTED = (ValueError, TypeError, RuntimeError, OSError)


class OneLineParser(argparse.ArgumentParser):
    """A parser that reports a mistake without the usage text, and without the value of an unknown flag."""

    def parse_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        parsed, unknown = self.parse_known_args(args, namespace)
        if unknown:
            # What follows a misspelt --token is a secret.
            flags = [word.partition("=")[0] for word in unknown if word.startswith("-")]
            self.error(f"unrecognized arguments: {' '.join(flags or unknown)}")
        return parsed

    def error(self, message: str) -> NoReturn:
        message = re.sub(r"^(ambiguous option: [^=\s]+)=.*( could match )", r"\1\2", message, flags=re.DOTALL)
        self.exit(2, f"{self.prog}: error: {_hide(first_line(message), None)}\n")


def exit_status(action: Callable[[], None], prog: str, token: str | None = None) -> int:
    """Run `action`. Return 0, or print why it failed and return 2 for bad flags and 1 for the rest."""
    try:
        action()
        sys.stdout.flush()
    except KeyboardInterrupt:
        print(f"{prog}: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader has gone, as after `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if os.environ.get(TRACEBACK_VARIABLE) == "1":
            print(_hide(traceback.format_exc(), token), file=sys.stderr)
        print(f"{prog}: error: {_hide(_describe(error), token)}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    return 0


def _describe(error: Exception) -> str:
    line = first_line(error)
    if line and isinstance(error, _EXPECTED):
        return line
    return f"{type(error).__name__}: {line} (set {TRACEBACK_VARIABLE}=1 for the traceback)"


def _hide(text: str, token: str | None) -> str:
    if token and token.strip():
        text = text.replace(token.strip(), "***")
    return _HUB_TOKEN.sub("***", text)
