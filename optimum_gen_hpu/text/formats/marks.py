"""Marks: the text that gives a reply its structure, such as `<tool_call>` or `</arg_key><arg_value>`.

A mark is a string in which one character, a sign, stands for each control token. So where the vocabulary has
a token, only that token counts, and a model that quotes a user's `<tool_call>` calls nothing. A mark is
compared tag by tag, whatever blanks stand between its tags.
"""

import re
from collections.abc import Iterable

from optimum_gen_hpu.text.control_tokens import ControlTokens
from optimum_gen_hpu.text.grammars.source import GrammarSource, regex

from .parts import TOOL_NAME

# No decoded text holds half of a surrogate pair. High halves stand for tokens that are whole tags, and low
# halves for the others, such as the namespace within a tag.
_TAG_SIGNS, _PART_SIGNS = "\ud800-\udbff", "\udc00-\udfff"
SIGN = re.compile(f"([{_TAG_SIGNS}{_PART_SIGNS}])")
SLOT = "\ue000"  # within a mark: a word that varies, such as a call's id
INDEX = "\ue001"  # within a mark: the call's number
BLANKS = r"[ \n]{0,4}"  # for grammars: without a bound, a model that is held back writes blanks for ever
ANY_TEXT = "/(?s:.+)/"

_PLAIN = rf"(?:(?![{_PART_SIGNS}]<)[^\s<>\[\]{{}}(),{_TAG_SIGNS}])"
_TAG = re.compile(rf"\[/?[A-Z][A-Z_ ]+\]|[{_PART_SIGNS}]?<{_PLAIN}*>?|{_PLAIN}+>?|\S")
_NAMED_TAG = re.compile(rf"\s*[{_TAG_SIGNS}]\w+[{_TAG_SIGNS}]")  # tokens as the brackets around a name


class Signs:
    """Gives a sign to each control token that a format's marks have."""

    def __init__(self, controls: ControlTokens, special: Iterable[int]) -> None:
        self._controls = controls
        self._special = set(special)
        self._by_token: dict[int, str] = {}
        self.tokens: dict[str, int] = {}

    def mark(self, text: str) -> str:
        texts, tokens = self._controls.split(text)
        return (
            "".join(text + self._sign(token) for text, token in zip(texts, tokens, strict=False)) + texts[-1]
        )

    def spelt(self, mark: str) -> str:
        return SIGN.sub(lambda sign: self._controls.spellings[self.tokens[sign[0]]], mark)

    def is_special(self, mark: str) -> bool:
        """Whether the mark has a token that no answer has a use for, since decoding hides it."""
        return any(self.tokens[sign] in self._special for sign in SIGN.findall(mark))

    def lark(self, mark: str, before: str = "", after: str = "") -> str:
        """An expression for the mark. `before` and `after` are patterns for the text on each side.

        llguidance's lexer never goes back, so all the text between two tokens must be one lexeme.
        """
        pieces = SIGN.split(before + _joined(mark, BLANKS) + after)
        return " ".join(
            f"<[{self.tokens[piece]}]>" if number % 2 else regex(piece)
            for number, piece in enumerate(pieces)
            if piece
        )

    def text_through(self, source: GrammarSource, mark: str, after: str = "") -> str:
        """An expression for any text, up to and with its first such mark."""
        first = head(mark)
        lead = self.lark(first, before="(?s:.*)")
        if not SIGN.search(first):
            lead = source.rule(source.new_name("until"), lead, lazy=True)
        rest = mark.lstrip()[len(first) :]
        return f"{lead} {self.lark(rest, BLANKS if rest.strip() else '', after)}"

    def _sign(self, token: int) -> str:
        if token not in self._by_token:
            spelling = self._controls.spellings[token]
            is_tag = spelling[0] in "<[" and spelling[-1] in ">]"
            sign = chr(ord((_TAG_SIGNS if is_tag else _PART_SIGNS)[0]) + len(self._by_token))
            self._by_token[token], self.tokens[sign] = sign, token
        return self._by_token[token]


def tags(mark: str) -> list[re.Match[str]]:
    return list(_TAG.finditer(mark))


def head(mark: str) -> str:
    """The least of a mark by which it can be told from text."""
    if named := _NAMED_TAG.match(mark):
        return named[0].lstrip()
    end = next((tag.end() for tag in tags(mark) if SLOT not in tag[0]), len(mark))
    return mark[:end].lstrip()


def common_start(mark: str, other: str) -> str:
    """The tags that both begin with, as the first has them."""
    end = 0
    for ours, theirs in zip(tags(mark), tags(other), strict=False):
        if ours[0] != theirs[0]:
            break
        end = ours.end()
    return mark[:end]


def common_end(mark: str, other: str) -> str:
    start = len(mark)
    for ours, theirs in zip(reversed(tags(mark)), reversed(tags(other)), strict=False):
        if ours[0] != theirs[0]:
            break
        start = ours.start()
    return mark[start:]


def without_start(mark: str, other: str) -> str:
    return mark.removeprefix(common_start(mark, other))


def without_end(mark: str, other: str) -> str:
    return mark.removesuffix(common_end(mark, other))


def exact(mark: str) -> str:
    """A pattern for the whole mark."""
    return _joined(mark, r"\s*")


def exact_head(mark: str) -> str:
    return exact(head(mark))


def lenient(mark: str) -> str:
    """A pattern for what a model has written of a mark, which may be nothing."""
    return "".join(rf"(?:\s*{_escaped(tag[0])})?" for tag in tags(mark))


def escaped(text: str) -> str:
    """Unlike `re.escape`, this gives what llguidance reads too."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def _joined(mark: str, blanks: str) -> str:
    return blanks.join(_escaped(tag[0]) for tag in tags(mark))


def _escaped(tag: str) -> str:
    return escaped(tag).replace(SLOT, TOOL_NAME).replace(INDEX, "[0-9]{1,4}")
