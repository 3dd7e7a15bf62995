"""The parser of every command. It takes hyphens and underscores alike, and reports a mistake in one line."""

import argparse
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from optimum_gen_hpu.errors import UsageError, first_line

from .errors import hide_tokens


def underscored(word: str) -> str:
    """`--max-tokens=a-b` becomes `--max_tokens=a-b`. Any word but a long flag stays as it is."""
    return re.sub(r"(?<=^--)\w[\w-]*(?==|$)", lambda name: name[0].replace("-", "_"), word)


class CommandParser(argparse.ArgumentParser):
    # A command may turn other words into its own flags first. That raises UsageError for what it refuses.
    rewrite: Callable[[Sequence[str]], list[str]] = list

    def parse_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        try:
            words = self.rewrite(sys.argv[1:] if args is None else list(args))
        except UsageError as error:
            self.error(str(error))
        parsed, unknown = self.parse_known_args(words, namespace)
        if unknown:
            # What follows a misspelt --token is a secret, and so is a second key.
            flags = [word.partition("=")[0] for word in unknown if word.startswith("-")]
            others = ["***"] if getattr(parsed, "api_key", None) else unknown
            self.error(
                f"unrecognized arguments: {' '.join(flags or others)}. {self.epilog or ''}".rstrip(". ")
            )
        return parsed

    def error(self, message: str) -> NoReturn:
        message = re.sub(r"^(ambiguous option: [^=\s]+)=.*( could match )", r"\1\2", message, flags=re.DOTALL)
        self.exit(2, f"{self.prog}: error: {hide_tokens(first_line(message), None)}\n")

    def spelling(self, flag: str) -> str | None:
        """The flag as it was declared, or None if there is none such."""
        return next(
            (own for own in self._option_string_actions if underscored(own) == underscored(flag)), None
        )

    def _parse_optional(self, arg_string: str) -> Any:
        """argparse asks here whether a word is a flag. Values, and a script's own words, stay as typed."""
        flag, equals, value = arg_string.partition("=")
        if not (declared := self.spelling(flag)):  # it may still be an abbreviation
            declared = flag if flag.startswith("--no-") else underscored(flag)
        return super()._parse_optional(declared + equals + value)
