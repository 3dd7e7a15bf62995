"""The marks that give a reply its structure, such as `<tool_call>`."""

from collections.abc import Mapping
from typing import NamedTuple

from optimum_gen_hpu.text.grammars.source import literal

# No decoded text holds half of a surrogate pair, so one can stand for a token among the text.
_FIRST_SIGN = 0xD800


class Marker(NamedTuple):
    spelling: str
    sign: str  # what the parser looks for
    token: int | None = None

    @property
    def may_be_spelt(self) -> bool:
        return self.sign == self.spelling

    @property
    def lark(self) -> str:
        forms = [literal(self.spelling)] if self.may_be_spelt else []
        forms += [] if self.token is None else [f"<[{self.token}]>"]
        return f"({' | '.join(forms)})"


class Markers:
    """Where the vocabulary has a control token for a mark, only that token counts.

    So a model that quotes a user's `<tool_call>` calls nothing.
    """

    def __init__(self, controls: Mapping[int, str]) -> None:
        self._ids = {spelling: token for token, spelling in controls.items()}
        self.by_token: dict[int, Marker] = {}  # those that a format has asked for

    def __contains__(self, spelling: str) -> bool:
        return spelling in self._ids

    def marker(self, spelling: str, may_be_spelt: bool = False) -> Marker:
        token = self._ids.get(spelling)
        if token is None:
            return Marker(spelling, spelling)
        sign = spelling if may_be_spelt else chr(_FIRST_SIGN + len(self.by_token))
        return self.by_token.setdefault(token, Marker(spelling, sign, token))

    def ids(self, *spellings: str) -> list[int]:
        return [self._ids[spelling] for spelling in spellings if spelling in self._ids]
