"""From a sequence's text and tokens, as they come, to its reasoning, content and calls."""

from collections import deque
from collections.abc import Callable, Sequence

from optimum_gen_hpu.text.reader import TextReader

from .cursor import Cursor
from .format import Format
from .parts import Kind, Piece, Wanted
from .reading import read_reply


class FormatParser:
    """Reads one reply, with a sign in place of each mark's token. Each method returns what is now certain."""

    def __init__(self, format: Format, wanted: Wanted) -> None:
        self._format = format
        self._cursor = Cursor()
        self._reading = read_reply(format, self._cursor, wanted)

    def push(self, token: int | None, text: str) -> list[Piece]:
        """`text` is what the token shows. Without a token, it is the start of one that a stop string cut."""
        if token is not None and (sign := self._format.sign_of.get(token)):
            before = text.removesuffix(self._format.signs.spelt(sign))
            self._cursor.shown[ord(sign)] = text[len(before) :]
            text = before + sign
        self._cursor.text += text
        return self._advance()

    def ends_at(self, text: str) -> bool:
        """Whether the format itself ends a reply where this text begins."""
        return text.startswith(tuple(self._format.stop_strings))

    def close(self, is_cut: bool = False) -> list[Piece]:
        """`is_cut` says that the model did not end the reply itself."""
        self._cursor.is_closed = True
        self._cursor.is_cut = is_cut
        return self._advance()

    def _advance(self) -> list[Piece]:
        next(self._reading, None)
        pieces, self._cursor.pieces = self._cursor.pieces, []
        return pieces


class ReplyParser:
    """Finds each token's share of the engine's text, which lags behind them and ends at a stop string."""

    def __init__(
        self,
        parser: FormatParser,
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
        self._tokens: deque[tuple[int, str]] = deque()  # each with its text
        self._text = ""  # that no token has claimed yet
        self._count = 0
        self.reasoning_tokens = 0  # up to the last that added to the reasoning

    def push(self, text: str, token_ids: Sequence[int], finish_reason: str | None = None) -> list[Piece]:
        self._text += text
        for token in token_ids:
            is_shown = token in self._known and token not in self._hidden
            self._tokens.append((token, self._detokenizer.push(token) if is_shown else ""))
        pieces = []
        claimed = 0
        while self._tokens and claimed + len(self._tokens[0][1]) <= len(self._text):
            token, own = self._tokens.popleft()
            self._count += 1
            share = self._text[claimed : claimed + len(own)]
            pieces += self._counted(self._parser.push(token if token in self._known else None, share))
            claimed += len(own)
        self._text = self._text[claimed:]
        if finish_reason is not None:
            # An ordinary token is left only where a stop string has cut it off.
            is_stopped = any(token not in self._special for token, _ in self._tokens)
            stop = "".join(own for _, own in self._tokens)[len(self._text) :]
            is_cut = finish_reason == "length" or (is_stopped and not self._parser.ends_at(stop))
            pieces += self._counted(self._parser.push(None, self._text) + self._parser.close(is_cut))
        return pieces

    def _counted(self, pieces: list[Piece]) -> list[Piece]:
        if any(piece.kind is Kind.REASONING for piece in pieces):
            self.reasoning_tokens = self._count
        return pieces
