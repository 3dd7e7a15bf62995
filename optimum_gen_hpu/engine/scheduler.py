"""Decides what runs next. It holds no tensors and knows no model.

Sequences start in order of arrival. A slot has room for a whole sequence, so none is ever preempted.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from ..decoding.buckets import Buckets, all_buckets
from ..decoding.shapes import Chunk, Shape, step_shape
from .slots import WORTH_COPYING, Copy, Slot, Slots, shared_length

PASS_OVERHEAD = 32  # a pass's fixed cost, in tokens; padding up to this much beats a pass of its own


@dataclass(eq=False)
class Task:
    """One sequence's progress, as far as the host has launched it."""

    prompt: Sequence[int]
    max_tokens: int
    slot: Slot | None = field(default=None, init=False)
    cached: int = field(default=0, init=False)
    prefilled: int = field(default=0, init=False)
    launched: int = field(default=0, init=False)  # passes that give it tokens
    answered: int = field(default=0, init=False)  # of those, how many have come back
    produced: int = field(default=0, init=False)  # tokens in those
    newest: int | None = field(default=None, init=False)  # its keys and values come with the next step
    ended: bool = field(default=False, init=False)
    tainted: bool = field(default=False, init=False)  # its slot may hold NaN


T = TypeVar("T", bound=Task)


class Prefill(NamedTuple):
    copies: list[Copy]  # to launch first, in this order
    chunks: list[Chunk]
    shape: Shape


class Scheduler(Generic[T]):
    def __init__(self, slots: int, capacity: int, chunk_size: int, drafts: int = 0) -> None:
        self.buckets = Buckets(max_length=capacity, max_rows=slots, powers_of_two=True)
        self.slots = Slots(slots)
        self.waiting: OrderedDict[T, None] = OrderedDict()
        self.running: dict[int, T] = {}  # by slot, in order of admission
        self.capacity, self._chunk_size, self.drafts = capacity, chunk_size, drafts

    def add(self, task: T) -> None:
        self.waiting[task] = None

    def next_prefill(self) -> Prefill | None:
        """At most one chunk's worth of tokens, padding included, and marked as launched."""
        group = [task for task in self.running.values() if not task.launched and not task.ended][:1]
        sizes = [len(task.prompt) - task.prefilled for task in group]
        copies: list[Copy] = []
        while self.waiting and self.slots.any_free:
            task = next(iter(self.waiting))
            cached = self.slots.reusable(task.prompt)[0]
            if self._gains_by_waiting(task, cached) or not self._fits([*sizes, len(task.prompt) - cached]):
                break
            copies += self._admit(task)
            group.append(task)
            sizes.append(len(task.prompt) - cached)
        if not group:
            return None
        width = self.width(max(sizes))
        chunks = [self._next_chunk(task, width) for task in group]
        end = max(chunk.start for chunk in chunks) + width
        length = width if end == width else self.buckets.length(end)
        return Prefill(copies, chunks, Shape(self.buckets.rows(len(chunks)), length, width))

    def next_step(self, with_drafts: bool = True) -> tuple[dict[int, T], Shape] | None:
        """The sequences that a decode step advances, by slot, and marked as launched."""
        tasks = {i: t for i, t in self.running.items() if 0 < t.launched < t.max_tokens and not t.ended}
        if not tasks:
            return None
        longest = max(map(self._longest_possible, tasks.values()))
        for task in tasks.values():
            task.launched += 1
        return tasks, step_shape(self.buckets, max(tasks) + 1, longest, self.drafts * with_drafts)

    def answer(self, task: T, tokens: Sequence[int], valid: bool = True) -> None:
        """A launched pass has come back. It has no tokens if the device had already stopped the row."""
        assert task.slot is not None
        task.answered, task.produced = task.answered + 1, task.produced + len(tokens)
        task.tainted |= not valid
        for token in tokens:
            task.slot.tokens += task.prompt[len(task.slot.tokens) :] if task.newest is None else [task.newest]
            task.newest = token
        if task.tainted:
            task.slot.tokens = []

    def end(self, task: T) -> None:
        self.waiting.pop(task, None)
        task.ended = True

    def free_slots(self) -> list[int]:
        """Free the slots of ended sequences, and return those that must be erased.

        A slot waits for its last result, so that no late token or NaN can reach its next owner.
        """
        to_erase = []
        for index, task in list(self.running.items()):
            if task.ended and task.answered == task.launched:
                del self.running[index]
                unchecked = task.tainted or not task.answered
                self.slots.free(self.slots.all[index], keep=not unchecked)
                to_erase += [index] if unchecked else []
        return to_erase

    def width(self, tokens: int) -> int:
        return min(self.buckets.prompt(tokens), self._chunk_size)

    def prefill_sizes(self) -> list[tuple[int, int]]:
        """Every (rows, width) that `next_prefill` can give."""
        widths = {self.width(size) for size in all_buckets(self.buckets.prompt, self.capacity)}
        batches = all_buckets(self.buckets.rows, len(self.slots.all))
        sizes = [(rows, width) for rows in batches for width in widths if rows * width <= self._chunk_size]
        return sorted(sizes, reverse=True)

    def _longest_possible(self, task: T) -> int:
        in_flight = (task.launched - task.answered) * (1 + self.drafts)
        return len(task.prompt) + min(task.produced + in_flight, task.max_tokens - 1)

    def _fits(self, sizes: list[int]) -> bool:
        """Whether prompts with these many tokens left should share one pass."""
        if len(sizes) == 1:
            return True
        together = self.buckets.rows(len(sizes)) * self.buckets.prompt(max(sizes))
        apart = sum(self.width(size) + PASS_OVERHEAD for size in sizes) - PASS_OVERHEAD
        return together <= min(apart, self._chunk_size)

    def _gains_by_waiting(self, task: T, cached: int) -> bool:
        """Whether a prompt that is being computed now will give this one a longer prefix."""
        coming = (other.prompt for other in self.running.values() if not other.answered and not other.ended)
        return any(shared_length(prompt, task.prompt[:-1]) >= cached + WORTH_COPYING for prompt in coming)

    def _admit(self, task: T) -> list[Copy]:
        del self.waiting[task]
        task.slot, copies = self.slots.take(task.prompt)
        task.cached = task.prefilled = len(task.slot.tokens)
        self.running[task.slot.index] = task
        return copies

    def _next_chunk(self, task: T, width: int) -> Chunk:
        assert task.slot is not None
        # At the end of the cache the chunk starts earlier, since its padding needs positions too.
        start = min(task.prefilled, self.capacity - width)
        task.prefilled = min(start + width, len(task.prompt))
        task.launched = int(task.prefilled == len(task.prompt))
        return Chunk(task.slot.index, task.prompt[start : task.prefilled], start, is_last=bool(task.launched))
