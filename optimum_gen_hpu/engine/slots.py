"""Which slot holds which tokens, and so which prefix of a new prompt need not be computed. No tensors."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

WORTH_COPYING = 16  # tokens; a shorter prefix costs less to compute than to move


class Copy(NamedTuple):
    source: int
    target: int
    tokens: int


@dataclass
class Slot:
    index: int
    tokens: list[int] = field(default_factory=list)  # whose keys and values it is known to hold
    taken: bool = False
    last_used: int = 0


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


class Slots:
    """A free slot keeps its tokens, so the KV cache is the prefix cache too."""

    def __init__(self, count: int) -> None:
        self.all = [Slot(index) for index in range(count)]
        self._clock = itertools.count(1)

    @property
    def any_free(self) -> bool:
        return not all(slot.taken for slot in self.all)

    def reusable(self, prompt: Sequence[int]) -> tuple[int, Slot]:
        """The longest prefix held anywhere, and where. The last token is always computed, for its logits."""
        lengths = [shared_length(slot.tokens, prompt[:-1]) for slot in self.all]
        best = max(lengths)
        return best if best >= WORTH_COPYING else 0, self.all[lengths.index(best)]

    def take(self, prompt: Sequence[int]) -> tuple[Slot, list[Copy]]:
        """The lowest free slot, which keeps the batch small, and the copies that put the prefix there."""
        slot = next(slot for slot in self.all if not slot.taken)
        count, source = self.reusable(prompt)
        own = shared_length(slot.tokens, prompt[:count])
        copies = self._set_aside(slot, source) if len(slot.tokens) - own >= WORTH_COPYING else []
        if own < count:
            copies.append(Copy(source.index, slot.index, count))
        if count:
            # A source with little else in it is now a duplicate, and the first to be overwritten.
            source.last_used = next(self._clock) if len(source.tokens) - count >= WORTH_COPYING else 0
        slot.tokens, slot.taken = list(prompt[:count]), True
        return slot, copies

    def free(self, slot: Slot, keep: bool) -> None:
        slot.taken, slot.last_used = False, next(self._clock) if keep else 0
        slot.tokens = slot.tokens if keep else []

    def forget(self) -> None:
        for slot in self.all:
            slot.tokens = []

    def _set_aside(self, slot: Slot, source: Slot) -> list[Copy]:
        """Move what is about to be overwritten to the free slot unused for longest, if that is another."""
        others = (other for other in reversed(self.all) if not other.taken and other is not source)
        spare = min(others, key=lambda other: other.last_used, default=slot)
        if spare.last_used >= slot.last_used:
            return []
        spare.tokens, spare.last_used = slot.tokens, slot.last_used
        return [Copy(slot.index, spare.index, len(slot.tokens))]
