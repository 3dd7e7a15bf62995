"""How the package tells a user that something is wrong, or is done another way than was asked."""

import logging


class UsageError(ValueError):
    """Flags that parse but cannot be honoured."""


class Refusal(Exception):
    """The step cannot run this model or this call. The message says why, and follows "because"."""


def first_line(message: object) -> str:
    return str(message).strip().partition("\n")[0]


logger = logging.getLogger("optimum_gen_hpu")
PLEASE_REPORT = "Please open an issue with this line and the output of `optimum-gen-hpu doctor --json`"


class Notices:
    """Says each message once."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.warning("optimum-gen-hpu: %s", message)
