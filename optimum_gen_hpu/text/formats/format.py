"""The description of a format. Unless it says otherwise, each string in it is a mark, which may be empty."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .marks import SIGN, Signs, tags
from .parts import Thinking


class Frame(NamedTuple):
    opener: str = ""
    closer: str = ""


@dataclass(frozen=True)
class CallObject:
    """A call is one JSON object, such as `{"name": ..., "arguments": ...}`."""

    keys: Sequence[str]  # in their order, with any for an id
    name_key: str
    arguments_key: str


@dataclass(frozen=True)
class Pairs:
    """Arguments are written one by one, as `<parameter=city>Rome</parameter>` or as `city='Rome',`."""

    before_key: str
    before_value: str
    after_value: str
    separator: str
    quote: str  # around a string. Without one, only the schema tells the number 1 from the string "1".
    type_words: Mapping[str, str]  # by JSON type: the word in the slot of `before_value`
    wrapper: Frame  # around a string that has markup in it
    nests: bool  # the members of a value are written as pairs too
    sorts_keys: bool

    @property
    def padding(self) -> Frame:
        """The blanks around a value, which are no part of it."""
        before, after = self.before_value, self.after_value
        return Frame(before.removeprefix(before.rstrip()), after.removesuffix(after.lstrip()))


@dataclass(frozen=True)
class Calls:
    """`opener`, a call, then `between` and a call for each further one, and `closer`."""

    opener: str
    between: str | None  # None if a reply has one call at most
    closer: str
    body: CallObject | Pairs | None  # None is a name, `after_name`, and the arguments in JSON
    after_name: str = ""
    after_text: str = ""  # between a text and the opener
    is_bare: bool = False  # calls that begin a reply need no opener


@dataclass(frozen=True)
class Format:
    """A reply is a thought, a text and calls, in that order. Each may be missing."""

    name: str
    signs: Signs
    calls: Calls | None  # None for gpt-oss, whose replies `harmony` describes
    thought: Frame | None = None
    text: Frame = field(default_factory=Frame)
    stop_ids: Sequence[int] = ()  # these follow a call, and a generation config may leave them out
    stop_strings: Sequence[str] = ()
    header_marks: Sequence[str] = ()  # gpt-oss's

    @functools.cached_property
    def sign_of(self) -> dict[int, str]:
        """By token, for the tokens that the marks have. Any other is text to the parser."""
        marks: list[Iterable[object]] = [self.thought or (), self.text, self.header_marks]
        if self.calls is not None:
            marks += [vars(self.calls).values(), vars(self.calls.body or self.calls).values()]
        text = "".join(mark for group in marks for mark in group if isinstance(mark, str))
        return {self.signs.tokens[sign]: sign for sign in SIGN.findall(text)}

    @property
    def has_frames(self) -> bool:
        """Whether a reply without calls has anything to be parsed."""
        return self.calls is None or self.thought is not None or any(self.text)

    def thinking_after(self, cue: str) -> Thinking:
        """`cue` is the end of the prompt."""
        if self.calls is None:
            return Thinking.POSSIBLE
        if self.thought is None:
            return Thinking.OVER
        cue = "".join(cue.split())
        opener, closer, text_opener = (
            "".join(self.signs.spelt(mark).split()) for mark in (*self.thought, self.text.opener)
        )
        # A closer of several tags may also be what begins any turn.
        has_closed = cue.endswith(closer) and (opener in cue or len(tags(self.thought.closer)) == 1)
        if has_closed or (text_opener and cue.endswith(text_opener)):
            return Thinking.OVER
        return Thinking.BEGUN if cue.endswith(opener) else Thinking.POSSIBLE
