"""One sample of a conversation, as reasoning, content and calls."""

import itertools

from ..engine.outputs import Completion, Delta
from ..text.formats.parts import Kind, Piece
from .submission import EncodedPrompt


class SampleReading:
    def __init__(self, prompt: EncodedPrompt, includes_reasoning: bool) -> None:
        self._parser = prompt.make_parser() if prompt.make_parser else None
        self._includes_reasoning = includes_reasoning

    @property
    def reasoning_tokens(self) -> int:
        return self._parser.reasoning_tokens if self._parser else 0

    def new_call_id(self) -> str:
        assert self._parser is not None
        return self._parser.new_call_id()

    def pieces(self, part: Completion | Delta) -> list[Piece]:
        if self._parser is None:
            return [Piece(Kind.CONTENT, part.text)] if part.text else []
        found = self._parser.push(part.text, part.token_ids, is_last=part.finish_reason is not None)
        pieces = []
        for kind, run in itertools.groupby(found, key=lambda piece: piece.kind):
            if kind is Kind.CALL:
                pieces += list(run)
            elif kind is not Kind.REASONING or self._includes_reasoning:
                pieces.append(Piece(kind, "".join(piece.text for piece in run)))
        return pieces
