"""Decides what runs next. It holds no tensors and knows no model.

A group's sequences are admitted in order of arrival, and groups take turns. When the pool runs dry, or a
group has more than its share of the slots, the newest sequence of the largest group gives way, and is
recomputed later. The oldest always advances, and fits the pool alone, so nobody starves.
"""

import itertools
import time
from collections import Counter, OrderedDict, abc
from collections.abc import Callable, Hashable, Iterator

from optimum_gen_hpu.cache.blocks import WORTH_REUSING, BlockCopy, BlockMoves, BlockPool
from optimum_gen_hpu.cache.prefixes import TOKEN_BYTES, PrefixIndex, as_key
from optimum_gen_hpu.execution.planner import Planner
from optimum_gen_hpu.execution.plans import Chunk, Prefill, Step, StepRow, blocks_read

from .sequence import Sequence
from .sizes import EngineSizes


class WaitingQueue:
    """The sequences that wait for a slot, and the order in which their groups take turns."""

    def __init__(self) -> None:
        # A line for each group. The group that has gone longest without a turn is first.
        self._lines: OrderedDict[Hashable, OrderedDict[Sequence, None]] = OrderedDict()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def append(self, sequence: Sequence) -> None:
        self._lines.setdefault(sequence.group, OrderedDict())[sequence] = None
        self._count += 1

    def put_back(self, sequence: Sequence) -> None:
        """A preempted sequence has not had its whole turn."""
        self.append(sequence)
        self._lines[sequence.group].move_to_end(sequence, last=False)
        self._lines.move_to_end(sequence.group, last=False)

    def discard(self, sequence: Sequence) -> None:
        line = self._lines.get(sequence.group)
        if line is None or sequence not in line:
            return
        del line[sequence]
        self._count -= 1
        if not line:
            del self._lines[sequence.group]

    def end_turn(self, group: Hashable) -> None:
        if group in self._lines:
            self._lines.move_to_end(group)

    def in_turns(self, held: Counter[Hashable]) -> Iterator[Sequence]:
        """Each is of the group that would then hold the fewest slots. Those not taken cost nothing."""
        lines = ((held[group], iter(line)) for group, line in self._lines.items())
        for level in itertools.count():
            unfinished = []
            for slots, line in lines:
                if slots <= level:
                    if (sequence := next(line, None)) is None:
                        continue
                    yield sequence
                unfinished.append((slots, line))
            if not unfinished:
                return
            lines = (pair for pair in unfinished)


class Scheduler(Planner[Sequence]):
    def __init__(self, sizes: EngineSizes) -> None:
        self.sizes = sizes
        self.pool = BlockPool(sizes.blocks, sizes.block_size)
        self.waiting = WaitingQueue()
        self.running: dict[int, Sequence] = {}  # by slot
        self.preemptions = 0
        self._prefill_shapes = sizes.prefill_shapes
        self._step_shapes = sizes.step_shapes
        self._free_slots = list(reversed(range(sizes.slots)))
        self._prefilling: dict[Sequence, None] = {}
        self._leaving: dict[Sequence, None] = {}  # those that have ended or give way, and still hold a slot
        self._under_way: PrefixIndex[Sequence] = PrefixIndex()  # the prefills under way
        self._seniorities = itertools.count(1)
        self._oldest_is_owed = False

    @property
    def has_prefills(self) -> bool:
        """Whether the next step may run one."""
        return bool(self._prefilling or (self.waiting and self._free_slots))

    def add(self, sequence: Sequence, group: Hashable = None) -> None:
        sequence.group = group
        self.waiting.append(sequence)

    def end(self, sequence: Sequence) -> None:
        sequence.ended = True
        self.waiting.discard(sequence)
        if sequence.is_running:
            self.waiting.end_turn(sequence.group)
            self._leave(sequence)

    def retire(self) -> None:
        """Free what leaving sequences hold, once their last result has shown whether it is finite."""
        for sequence in list(self._leaving):
            if not (sequence.chunks_in_flight or sequence.draws_in_flight):
                self._vacate(sequence)

    def reset(self) -> None:
        """Drop the running sequences after a failure. Nobody knows what the blocks hold now."""
        for sequence in self.running.values():
            sequence.ended = True
            sequence.slot = -1
        self.running.clear()
        self.pool = BlockPool(self.sizes.blocks, self.sizes.block_size, dirty=True)
        self._free_slots = list(reversed(range(self.sizes.slots)))
        self._prefilling.clear()
        self._leaving.clear()
        self._under_way = PrefixIndex()

    # Blocks for decoding

    def make_room(self, wait: Callable[[], None]) -> None:
        if not self._grow():
            wait()  # a sequence that has just finished may spare us a preemption
            self._preempt_until_grown()

    def take_copies(self) -> abc.Sequence[BlockCopy | BlockMoves]:
        return self.pool.take_copies()

    def _grow(self) -> bool:
        """Give the running sequences the blocks for their next step, before new sequences take any."""
        size = self.sizes.block_size
        reach = 1 + 2 * self.sizes.drafts  # past the known tokens, with a step in flight
        # Most are far from the end of their blocks, and this test is all that they cost.
        near = [
            sequence
            for sequence in self.running.values()
            if len(sequence.tokens) + reach > len(sequence.blocks) * size
        ]
        return all(self._reserve(sequence) for sequence in near if sequence.needs_step)

    def _preempt_until_grown(self) -> None:
        """Nothing may be in flight."""
        sequences = [sequence for _, sequence in self._by_claim()]
        for sequence in list(sequences):
            while sequence.is_running and sequence.needs_step and not self._reserve(sequence):
                weakest = sequences.pop()
                self._leave(weakest)
                self._vacate(weakest)

    def _by_claim(self) -> list[tuple[int, Sequence]]:
        """The sequences that stay, each after its number in its group. The last is the first to give way."""
        counts: Counter[Hashable] = Counter()
        numbered = []
        for sequence in sorted(self.running.values(), key=_seniority):
            if not sequence.is_leaving:
                counts[sequence.group] += 1
                numbered.append((counts[sequence.group], sequence))
        return sorted(numbered, key=lambda pair: pair[0])

    def _reserve(self, sequence: Sequence) -> bool:
        tokens = sequence.step_row(self.sizes.drafts, self.sizes.drafts).last + 1
        if tokens <= len(sequence.blocks) * self.sizes.block_size:
            return True
        grown = self.pool.extend(sequence.blocks, tokens)
        sequence.set_blocks(sequence.blocks)
        return grown

    def _leave(self, sequence: Sequence) -> None:
        """Nothing more is launched for it."""
        sequence.is_leaving = True
        self._leaving[sequence] = None
        self._prefilling.pop(sequence, None)
        self._stop_offering(sequence)

    def _vacate(self, sequence: Sequence) -> None:
        """One that has not ended is preempted."""
        self._publish(sequence, sequence.stored)  # the last block, which is only partly filled
        self.pool.release(sequence.blocks, sequence.stored if sequence.tainted else None)
        del self.running[sequence.slot]
        self._free_slots.append(sequence.slot)
        sequence.slot = -1
        sequence.block_ids = []
        del self._leaving[sequence]
        sequence.is_leaving = False
        if not sequence.ended:
            sequence.preemptions += 1
            self.preemptions += 1
            self.waiting.put_back(sequence)

    # Prefill

    def next_prefills(self) -> list[Prefill]:
        """Passes of at most `chunk_size` tokens in all, padding included. They are marked as launched."""
        self._admit_waiting()
        if not self._prefilling:
            return []
        oldest = min(self._prefilling, key=_seniority)
        sequences = sorted(
            self._prefilling, key=lambda sequence: (not self._is_owed(sequence, oldest), _urgency(sequence))
        )
        places = {sequence.slot: place for place, sequence in enumerate(sequences)}
        prefills = self._prefill_shapes.group(self._choose_chunks(sequences))
        prefills.sort(key=lambda prefill: min(places[chunk.slot] for chunk in prefill.chunks))

        before = oldest.prefilled
        room = self.sizes.chunk_size
        launched = []
        for prefill in prefills:
            tokens = prefill.shape.rows * prefill.shape.width
            if tokens <= room:
                room -= tokens
                launched.append(prefill)
                for chunk in prefill.chunks:
                    self._mark_launched(chunk)
        # Short prompts go first, but never in two steps running at the oldest one's expense.
        self._oldest_is_owed = (
            oldest.is_prefilling and 2 * (oldest.prefilled - before) < self.sizes.chunk_size
        )
        return launched

    def sampled_after(self, prefill: Prefill) -> list[Sequence]:
        return [self.running[chunk.slot] for chunk in prefill.chunks if chunk.is_last]

    def _is_owed(self, sequence: Sequence, oldest: Sequence) -> bool:
        return sequence is oldest and self._oldest_is_owed

    def _choose_chunks(self, sequences: abc.Sequence[Sequence]) -> list[Chunk]:
        shapes = self._prefill_shapes
        room = self.sizes.chunk_size
        chunks = []
        for sequence in sequences:
            start = sequence.prefilled
            end = shapes.chunk_end(
                start, sequence.prefill_end, sequence.media.groups if sequence.media else (), room
            )
            if end == start:
                continue
            is_last = end == sequence.prefill_end and sequence.max_tokens > 0
            chunk = Chunk(sequence.slot, sequence.block_ids, sequence.tokens[start:end], start, is_last)
            chunks.append(chunk.scoring(sequence.prompt, sequence.unscored))
            room -= shapes.width(end - start)
            if room < shapes.width(1):
                break
        return chunks

    def _mark_launched(self, chunk: Chunk) -> None:
        sequence = self.running[chunk.slot]
        sequence.prefilled += len(chunk.tokens)
        sequence.chunks_in_flight += 1
        sequence.unscored += len(chunk.scored)
        sequence.started = sequence.started or time.perf_counter()
        if sequence.prefilled == sequence.prefill_end:
            del self._prefilling[sequence]

    def _admit_waiting(self) -> None:
        """A sequence that waits for a prefix keeps its claim to a slot, but lets later ones go ahead."""
        if not self.waiting:
            return
        held = Counter(sequence.group for sequence in self.running.values() if not sequence.is_leaving)
        free = len(self._free_slots)
        coming = len(self._leaving)
        # No more can get a slot, since no group gives up its only one.
        in_turns = list(itertools.islice(self.waiting.in_turns(held), self.sizes.slots - len(held)))
        for place, sequence in enumerate(in_turns):
            if place >= free + coming and not self._make_way(sequence, held):
                return
            held[sequence.group] += 1
            if place >= free:
                continue
            sequence.seniority = sequence.seniority or next(self._seniorities)
            if _is_still_coming(sequence.awaits):
                continue
            key = as_key(sequence.keys) if self.sizes.reuses_prefixes else b""
            reusable = key[: sequence.reusable * TOKEN_BYTES]
            prefix = self.pool.find(reusable)
            leader, shared = self._under_way.nearest(reusable)
            if leader is not None and shared >= max(prefix.tokens + WORTH_REUSING, leader.stored + 1):
                sequence.awaits = leader, shared
                leader.awaited = shared
                continue
            # With all its room from the start, it is never preempted.
            tokens = max(sequence.positions if self.sizes.exact_prompts else 0, len(sequence.tokens))
            blocks = self.pool.allocate(prefix, tokens)
            if blocks is None:
                held[sequence.group] -= 1
                if not self._leaving:
                    self._make_way(sequence, held)
                return
            self._start(sequence, key, prefix.tokens)
            sequence.set_blocks(blocks)

    def _make_way(self, sequence: Sequence, held: Counter[Hashable]) -> bool:
        """The largest group gives up a slot for this sequence, unless it would then be the smaller one."""
        if self.sizes.exact_prompts:
            return False
        too_many = held[sequence.group] + 2
        # `held` is quick to ask, but also counts sequences that only have a claim to a slot.
        if max(held.values()) < too_many or not (staying := self._by_claim()):
            return False
        number, weakest = staying[-1]
        if number < too_many:
            return False
        held[weakest.group] -= 1
        self._leave(weakest)
        return True

    def _start(self, sequence: Sequence, key: bytes, reused: int) -> None:
        self.waiting.discard(sequence)
        self.waiting.end_turn(sequence.group)
        sequence.awaits = None
        sequence.slot = self._free_slots.pop()
        sequence.prefill_key = key
        sequence.prefill_end = len(sequence.tokens)
        sequence.prefilled = reused
        sequence.stored = reused
        if not sequence.preemptions:
            sequence.cached = reused
        self.running[sequence.slot] = sequence
        self._prefilling[sequence] = None
        if key:
            self._under_way.add(key, sequence)

    def _stop_offering(self, sequence: Sequence) -> None:
        if sequence.prefill_key:
            self._under_way.remove(sequence.prefill_key, sequence)
            sequence.prefill_key = b""

    # Decoding

    def decoding(self) -> list[Sequence]:
        return [sequence for sequence in self.running.values() if sequence.is_decoding]

    def next_steps(self, drafts: int) -> list[Step]:
        # One that has only just been prefilled may find no block. The next `make_room` sees to it.
        sequences = [
            sequence for sequence in self.running.values() if sequence.needs_step and self._reserve(sequence)
        ]
        rows = [sequence.step_row(drafts, self.sizes.drafts) for sequence in sequences]
        if not rows:
            return []
        shape = self._step_shapes.usual_shape(rows, 1 + drafts)
        usual = self._line_up(sequences, rows, shape.blocks) if shape and shape.in_place else rows
        return [Step(usual, shape)] if shape and usual else self._step_shapes.split(rows, 1 + drafts)

    def _line_up(
        self, sequences: abc.Sequence[Sequence], rows: abc.Sequence[StepRow], room: int
    ) -> list[StepRow] | None:
        """The same rows, for a step that reads the pool's first `room` blocks in place."""
        spans = [blocks_read(row, self.sizes.block_size, self.sizes.window) for row in rows]
        reads = [
            sequence.blocks[span.start : span.stop] for sequence, span in zip(sequences, spans, strict=True)
        ]
        own_blocks = self.pool.line_up(reads, room)
        if own_blocks is None:
            return None
        for sequence in self.running.values():
            sequence.set_blocks(sequence.blocks)  # any of them may have moved
        lined_up = []
        for sequence, row, span, own in zip(sequences, rows, spans, own_blocks, strict=True):
            ids = list(sequence.block_ids)
            ids[span.start : span.stop] = [block.id for block in own]
            lined_up.append(StepRow(row.slot, ids, row.first, row.last))
        return lined_up

    # Results

    def answer_chunk(self, sequence: Sequence, end: int, is_finite: bool) -> None:
        sequence.chunks_in_flight -= 1
        sequence.tainted = sequence.tainted or not is_finite
        if sequence.tainted:
            return
        start = sequence.stored
        sequence.stored = end
        self._publish(sequence, start)
        if end == sequence.prefill_end:
            self._stop_offering(sequence)

    def answer_draw(self, sequence: Sequence, tokens: abc.Sequence[int], is_valid: bool) -> None:
        sequence.tainted = sequence.tainted or not is_valid
        if sequence.tainted:
            return
        sequence.extend(tokens)
        start = sequence.stored
        sequence.stored = len(sequence.tokens) - 1
        if sequence.stored // self.sizes.block_size > start // self.sizes.block_size:
            self._publish(sequence, start)

    def _publish(self, sequence: Sequence, start: int) -> None:
        if self.sizes.reuses_prefixes:
            self.pool.publish(sequence.blocks, sequence.keys, start, sequence.stored)
            sequence.set_blocks(sequence.blocks)


def _seniority(sequence: Sequence) -> int:
    return sequence.seniority


def _urgency(sequence: Sequence) -> int:
    """Tokens until it, or a sequence that waits for its prefix, can go on."""
    goal = sequence.awaited if sequence.prefilled < sequence.awaited else sequence.prefill_end
    return goal - sequence.prefilled


def _is_still_coming(awaits: tuple[Sequence, int] | None) -> bool:
    if awaits is None:
        return False
    leader, tokens = awaits
    return bool(leader.prefill_key) and not leader.ended and leader.stored < tokens
