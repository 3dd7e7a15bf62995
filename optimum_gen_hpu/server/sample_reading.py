"""One sample of a conversation, as reasoning, content and calls."""

import itertools

import pydantic_core

from optimum_gen_hpu.engine.outputs import Completion, Delta
from optimum_gen_hpu.text.formats.parts import Kind, Piece

from .submission import EncodedPrompt


class SampleReading:
    def __init__(self, prompt: EncodedPrompt, includes_reasoning: bool) -> None:
        self._parser = prompt.make_parser() if prompt.make_parser else None
        self._includes_reasoning = includes_reasoning
        self._has_stops = bool(prompt.params.stop)
        self._arguments: str | None = None  # of the latest call

    @property
    def has_called(self) -> bool:
        """Not if a stop string has ended the reply inside its last call."""
        if self._arguments is None or not self._has_stops:
            return self._arguments is not None
        try:
            pydantic_core.from_json(self._arguments)
        except ValueError:
            return False
        return True

    @property
    def reasoning_tokens(self) -> int:
        return self._parser.reasoning_tokens if self._parser else 0

    def new_call_id(self) -> str:
        assert self._parser is not None
        return self._parser.new_call_id()

    def pieces(self, part: Completion | Delta) -> list[Piece]:
        if self._parser is None:
            return [Piece(Kind.CONTENT, part.text)] if part.text else []
        found = self._parser.push(part.text, part.token_ids, part.finish_reason)
        pieces = []
        for kind, text in found:
            if kind is Kind.CALL:
                self._arguments = ""
            elif kind is Kind.ARGUMENTS and self._arguments is not None:
                self._arguments += text
        for kind, run in itertools.groupby(found, key=lambda piece: piece.kind):
            if kind is Kind.CALL:
                pieces += list(run)
            elif kind is not Kind.REASONING or self._includes_reasoning:
                pieces.append(Piece(kind, "".join(piece.text for piece in run)))
        return pieces
