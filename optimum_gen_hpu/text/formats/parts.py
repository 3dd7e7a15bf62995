"""What a request wants of a reply, and the parts that a parser finds in it."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Json = dict[str, Any]
TOOL_NAME = "[A-Za-z0-9_.:/-]{1,128}"  # OpenAI's names, and MCP's


class Tool(NamedTuple):
    name: str
    schema: Json  # of its arguments
    origin: str  # its place in the request
    is_held: bool = True  # a grammar holds the arguments to the schema
    is_strict: bool = True  # it must do so whole, or the request is refused

    @property
    def held_schema(self) -> Json:
        return self.schema if self.is_held else {"type": "object"}


class Thinking(enum.Enum):
    """Whether the model may still reason when its prompt ends."""

    POSSIBLE = enum.auto()
    BEGUN = enum.auto()
    OVER = enum.auto()


@dataclass(frozen=True)
class Wanted:
    """What a request allows its reply to be. The grammar and the parser both follow from it."""

    tools: Sequence[Tool] = ()  # those that may be called
    must_call: bool = False
    parallel: bool = True
    checks_calls: bool = False  # a grammar must hold the calls to their names and schemas
    answer: Mapping[str, Any] | None = None  # from `checked_constraint`, for a reply without calls
    answer_origin: str = ""
    thinking: Thinking = Thinking.POSSIBLE
    boundary: str = ""  # from `ModelFormats.boundary`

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
