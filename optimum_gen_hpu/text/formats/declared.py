"""What transformers 5 parses, by a response template: the checkpoint's own, or ours for Qwen's XML."""

import json
import re
from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from optimum_gen_hpu.text.backend import added_tokens, tokenize

from .parts import Json, Kind, Piece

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


class DeclaredParser:
    """A call comes whole, when it ends. From one that does not parse, the rest of the reply is text."""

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
        """A special token that the text leaves out, such as EOS, and that delimits nothing."""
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


def _calls(value: Any) -> list[Piece]:
    pieces = []
    for call in value if isinstance(value, list) else [value]:
        function = call["function"]
        arguments = function["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        # An escape may have spelt half of a surrogate pair, which no response can carry.
        name, text = (str(part).encode(errors="replace").decode() for part in (function["name"], text))
        pieces += [Piece(Kind.CALL, name), Piece(Kind.ARGUMENTS, text)]
    return pieces
