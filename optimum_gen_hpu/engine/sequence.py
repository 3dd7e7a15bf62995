"""One sequence's progress, as the scheduler sees it. No tensors and no text."""

from __future__ import annotations

import functools
from collections import abc
from typing import TYPE_CHECKING

from optimum_gen_hpu.cache.groups import MAIN
from optimum_gen_hpu.cache.pool import BlockTable
from optimum_gen_hpu.cache.tree import Block
from optimum_gen_hpu.execution.planner import SequenceState

if TYPE_CHECKING:  # these need torch, and the scheduler does not
    from optimum_gen_hpu.models.media import Media
    from optimum_gen_hpu.params import TokenSet
    from optimum_gen_hpu.sampling.rows import Row
    from optimum_gen_hpu.text.grammars.matcher import Matcher

Line = tuple[int, abc.Hashable]


class Sequence(SequenceState):
    def __init__(
        self,
        row: Row,
        media: Media | None = None,
        matcher: Matcher | None = None,
        runs_ahead: bool = True,
        *,
        request_id: str = "",
        keys: abc.Sequence[int] | None = None,
        lora: abc.Hashable = None,
        allowed: TokenSet | None = None,
        priority: int = 0,
    ) -> None:
        super().__init__(row, media, matcher, runs_ahead)
        self.request_id = request_id
        self.lora = lora
        self.allowed = allowed
        self.priority = priority  # the lower goes first
        self._prompt_keys = keys
        self.group: abc.Hashable = None  # the sequences that share one turn
        self.seniority = 0  # its place in the order in which sequences were first offered a slot
        self.started: float | None = None  # when its first chunk was launched
        self.cached = 0  # prompt tokens that were reused when it first started
        self.preemptions = 0
        self.unscored = len(self.prompt)  # the first token of the prompt whose log-probability is wanted

        # While it waits: another sequence that is computing a prefix of its tokens, and that prefix's length.
        self.awaits: tuple[Sequence, int] | None = None

        # While it runs. After a preemption, its prefill covers the new tokens too.
        self.table: BlockTable
        self.resumed = 0  # leading tokens that it has started after
        self.snapshot_points: set[int] = set()  # where its prefill takes snapshots of recurrent states
        self.snapshots_in_flight: dict[int, Block] = {}  # by the end of their chunk
        self.prefill_key = b""  # the tokens to prefill, until they are known to be stored
        self.prefill_end = 0
        self.prefilled = 0  # launched or reused
        self.awaited = 0  # leading tokens that a waiting sequence will reuse
        self.stored = 0  # leading tokens whose keys and values are known to be stored and finite
        self.tainted = False  # the rest may hold NaN
        self.is_leaving = False  # it gives up its slot once its results are back
        self.chunks_in_flight = 0

    @functools.cached_property
    def keys(self) -> list[int]:
        """What the prefix cache knows the tokens by. An image's placeholders have a number of their own."""
        return self.tokens if self._prompt_keys is None else list(self._prompt_keys[: len(self.tokens)])

    @property
    def line(self) -> Line:
        """A group takes its turns among those of the same priority."""
        return self.priority, self.group

    def extend(self, tokens: abc.Sequence[int]) -> None:
        if self.keys is not self.tokens:
            self.keys.extend(tokens)
        super().extend(tokens)

    def read_table(self) -> None:
        """Whenever the table has changed, or the pool has moved its blocks."""
        table = self.table
        pages = table.page_ids(MAIN)
        self.block_ids = pages[:1] * table.firsts[MAIN] + pages
        self.windows = [
            (first, table.page_ids(group)) for group, first in enumerate(table.firsts) if group != MAIN
        ]

    @property
    def is_running(self) -> bool:
        return self.slot >= 0

    @property
    def reusable(self) -> int:
        """The most tokens that a cached prefix may supply. Those whose logits are needed are computed."""
        return (self.unscored if self.unscored < len(self.prompt) else len(self.tokens)) - 1

    @property
    def is_prefilling(self) -> bool:
        return not self.ended and self.prefilled < self.prefill_end

    @property
    def is_decoding(self) -> bool:
        stays = not (self.ended or self.is_leaving)
        return stays and self.prefilled == self.prefill_end and self.max_tokens > 0

    @property
    def needs_step(self) -> bool:
        return self.is_decoding and self.generated + self.draws_in_flight < self.max_tokens
