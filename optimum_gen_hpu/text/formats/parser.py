"""From a sequence's text and tokens, as they come, to its reasoning, content and calls.

`ReplyParser` feeds one of two token parsers: `FormatParser` for our formats, or `DeclaredParser` for those
that transformers 5 parses.
"""

import json
import re
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from transformers import PreTrainedTokenizerBase

from optimum_gen_hpu.text.reader import TextReader
from optimum_gen_hpu.text.tokens import added_tokens, tokenize

from .cursor import Cursor
from .format import Format
from .parts import Json, Kind, Piece, Wanted

_KINDS = {
    "content": Kind.CONTENT,
    **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), Kind.REASONING),
}
_CUE_TOKENS = 256  # of the prompt's end, where the parser looks for what the template has begun

# Qwen3-Coder, Qwen3.5 and Nemotron. A value is raw text, and transformers casts it by the tool's schema.
XML_SIGNATURE = re.compile(r"<tool_call>\s*<function=")
XML_TEMPLATE: Json = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "content": {"content": "text"},
        "reasoning": {"open": "<think>", "close_pattern": r"\n*</think>", "content": "text"},
        "tool_calls": {
            "open_pattern": r"\s*<tool_call>\s*<function=(?P<tool>[^\s<>]+)>",
            "close_pattern": r"</function>\s*</tool_call>",
            "repeats": True,
            "content": "xml-inline",
            # One line break on each side belongs to the tags. Any other blank may be code's.
            "content_args": {"tag_pattern": r"<parameter=(?P<key>[^<>]+)>\n?(?P<value>.*?)\n?</parameter>"},
            "transform": {"function": {"name": "{tool}", "arguments": "{content}"}},
        },
    },
}


class TokenParser(Protocol):
    """Reads one reply. Each method returns the pieces that have become certain."""

    def push(self, token: int | None, text: str) -> list[Piece]:
        """`text` is what the token shows. Without a token, it is the start of one that a stop string cut."""

    def close(self, is_cut: bool) -> list[Piece]:
        """`is_cut` says that the model did not end the reply itself."""


class ReplyParser:
    """Finds each token's share of the engine's text, which lags behind them and ends at a stop string."""

    def __init__(
        self,
        parser: TokenParser,
        reader: TextReader,
        prompt: Sequence[int],
        skip_special_tokens: bool,
        new_call_id: Callable[[], str],
    ) -> None:
        self._parser = parser
        self.new_call_id = new_call_id
        self._known = reader.known
        self._special = reader.special
        self._hidden = reader.special if skip_special_tokens else {}
        self._detokenizer = reader.detokenizer(prompt)
        self._tokens: deque[tuple[int, int]] = deque()  # each with the length of its text
        self._text = ""  # that no token has claimed yet
        self._count = 0
        self.reasoning_tokens = 0  # up to the last that added to the reasoning

    def push(self, text: str, token_ids: Sequence[int], finish_reason: str | None = None) -> list[Piece]:
        self._text += text
        for token in token_ids:
            is_shown = token in self._known and token not in self._hidden
            self._tokens.append((token, len(self._detokenizer.push(token)) if is_shown else 0))
        pieces = []
        claimed = 0
        while self._tokens and claimed + self._tokens[0][1] <= len(self._text):
            token, length = self._tokens.popleft()
            self._count += 1
            share = self._text[claimed : claimed + length]
            pieces += self._counted(self._parser.push(token if token in self._known else None, share))
            claimed += length
        self._text = self._text[claimed:]
        if finish_reason is not None:
            # An ordinary token is left only where a stop string has cut it off.
            is_cut = finish_reason == "length" or any(token not in self._special for token, _ in self._tokens)
            pieces += self._counted(self._parser.push(None, self._text) + self._parser.close(is_cut))
        return pieces

    def _counted(self, pieces: list[Piece]) -> list[Piece]:
        if any(piece.kind is Kind.REASONING for piece in pieces):
            self.reasoning_tokens = self._count
        return pieces


class FormatParser:
    """Gives a format's parser the text, with a sign in place of each marker's token."""

    def __init__(self, format: Format, wanted: Wanted) -> None:
        self._markers = format.markers.by_token
        self._cursor = Cursor()
        self._reading = format.parse(self._cursor, wanted)
        self._shown: dict[int, str] = {}  # by sign: how its token reads where it is out of place

    def push(self, token: int | None, text: str) -> list[Piece]:
        if token in self._markers:
            marker = self._markers[token]
            before = text.removesuffix(marker.spelling)
            if not marker.may_be_spelt:
                self._shown[ord(marker.sign)] = text[len(before) :]
            text = before + marker.sign
        self._cursor.text += text
        return self._advance()

    def close(self, is_cut: bool = False) -> list[Piece]:
        self._cursor.is_closed = True
        self._cursor.is_cut = is_cut
        return self._advance()

    def _advance(self) -> list[Piece]:
        next(self._reading, None)
        pieces = [Piece(kind, text.translate(self._shown)) for kind, text in self._cursor.pieces]
        self._cursor.pieces.clear()
        return [piece for piece in pieces if piece.text]


class DeclaredParser:
    """Parses by a response template: the checkpoint's own, or ours for Qwen's XML.

    A call is returned whole, when it ends. If one does not parse, it and the rest of the reply become text.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template: Json,
        prompt: Sequence[int],
        tools: list[Json] | None,
    ) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._tokenizer = tokenizer
        self._added = added_tokens(tokenizer)
        cue = list(prompt[-_CUE_TOKENS:])
        if not tools:
            fields = {name: field for name, field in template["fields"].items() if name != "tool_calls"}
            template = template | {"fields": fields}
        self._delimiters = json.dumps(template, ensure_ascii=False).replace("\\", "")
        self._parser = ResponseParser(template, cue, tools=tools, tokenizer=tokenizer)
        self._has_failed = False
        self._unparsed = ""  # of the call that is open
        self._is_in_call = False
        self._follows_marker = False
        self._pieces(self._parser.initial_events)  # the prompt's own text is no part of the reply

    def push(self, token: int | None, text: str) -> list[Piece]:
        if self._has_failed:
            return [Piece(Kind.CONTENT, text)] if text else []
        if token is not None and not text and self._is_idle(token):
            return []
        try:
            return self._pieces(
                self._parser.feed(tokenize(self._tokenizer, text) if token is None else [token])
            )
        except (ValueError, LookupError, TypeError):
            return self._give_up(text)

    def close(self, is_cut: bool) -> list[Piece]:
        if is_cut and self._is_in_call and not self._has_failed:
            return []  # transformers would make a whole call of what there is
        try:
            return [] if self._has_failed else self._pieces(self._parser.finalize()[1])
        except (ValueError, LookupError, TypeError):
            return self._give_up("")

    def _is_idle(self, token: int) -> bool:
        """Whether this is a special token that delimits nothing, such as EOS."""
        added = self._added.get(token)
        return added is not None and added.content not in self._delimiters

    def _give_up(self, text: str) -> list[Piece]:
        self._has_failed = True
        return [Piece(Kind.CONTENT, self._unparsed + text)] if self._unparsed + text else []

    def _pieces(self, events: list[Json]) -> list[Piece]:
        pieces = []
        for event in events:
            kind = _KINDS.get(event["field"])
            self._is_in_call = event["field"] == "tool_calls" and event["type"] != "region_close"
            if kind is Kind.REASONING and event["type"] != "region_chunk":
                self._follows_marker = True
            elif event["type"] == "region_chunk" and kind is not None:
                # The line breaks that follow a marker of reasoning are no part of the text.
                text = event["text"].lstrip("\n") if self._follows_marker else event["text"]
                self._follows_marker &= not text
                pieces.append(Piece(kind, text))
            elif event["type"] == "region_chunk":
                self._unparsed += event["text"]
            elif event["type"] == "region_close" and event["field"] == "tool_calls":
                pieces += _calls(event["value"])
                self._unparsed = ""
        return [piece for piece in pieces if piece.text]


def _calls(value: Json | list[Json]) -> list[Piece]:
    pieces = []
    for call in value if isinstance(value, list) else [value]:
        function = call["function"]
        arguments = function["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        # An escape may have spelt half of a surrogate pair, which no response can carry.
        name, text = (str(part).encode(errors="replace").decode() for part in (function["name"], text))
        pieces += [Piece(Kind.CALL, name), Piece(Kind.ARGUMENTS, text)]
    return pieces
