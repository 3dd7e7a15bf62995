"""Mistakes end in one line on stderr, and that line never holds an access token."""

import os
import re
import sys
import traceback
from collections.abc import Callable

from optimum_gen_hpu.errors import UsageError, first_line

TRACEBACK_VARIABLE = "OPTIMUM_GEN_HPU_TRACEBACK"
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{16,}")
_EXPECTED = (ValueError, TypeError, RuntimeError, OSError)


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
            print(hide_tokens(traceback.format_exc(), token), file=sys.stderr)
        print(f"{prog}: error: {hide_tokens(_describe(error), token)}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    return 0


def _describe(error: Exception) -> str:
    line = first_line(error)
    if line and isinstance(error, _EXPECTED):
        return line
    return f"{type(error).__name__}: {line} (set {TRACEBACK_VARIABLE}=1 for the traceback)"


def hide_tokens(text: str, token: str | None) -> str:
    if token and token.strip():
        text = text.replace(token.strip(), "***")
    return _HUB_TOKEN.sub("***", text)
