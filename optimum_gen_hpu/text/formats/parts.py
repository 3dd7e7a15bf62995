"""What a request wants of a reply, and the parts that a parser finds in it."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

Json = dict[str, Any]
TOOL_NAME = "[A-Za-z0-9_.:/-]{1,128}"  # OpenAI's names, and MCP's


class Tool(NamedTuple):
    name: str
    schema: Mapping[str, Any]  # that a grammar holds its arguments to
    origin: str  # its place in the request


class Thinking(enum.Enum):
    """Where the prompt leaves the model."""

    POSSIBLE = enum.auto()
    BEGUN = enum.auto()
    OVER = enum.auto()


@dataclass(frozen=True)
class Wanted:
    tools: Sequence[Tool] = ()  # that may be called
    must_call: bool = False
    parallel: bool = True
    checks_calls: bool = False  # by a grammar
    answer: Mapping[str, Any] | None = None  # as `checked_constraint` returns it, for a reply without calls
    answer_origin: str = ""
    thinking: Thinking = Thinking.POSSIBLE

    @property
    def needs_grammar(self) -> bool:
        return self.must_call or self.checks_calls or self.answer is not None


class Kind(enum.Enum):
    CONTENT = enum.auto()
    REASONING = enum.auto()
    CALL = enum.auto()  # its text is the tool's whole name
    ARGUMENTS = enum.auto()  # of the latest call


class Piece(NamedTuple):
    kind: Kind
    text: str


class TokenParser(Protocol):
    """Reads one reply. Each method returns what has become certain."""

    def push(self, token: int | None, text: str) -> list[Piece]:
        """`text` is what the token shows. Without a token, it is the start of one that a stop string cut."""

    def close(self, is_cut: bool) -> list[Piece]:
        """`is_cut` says that the model did not end the reply itself."""
