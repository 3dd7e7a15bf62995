"""Decides what runs next. It holds no tensors and knows no model.

A group's sequences are admitted in order of arrival, and groups take turns. When the pool runs dry, or a
group has more than its share of the slots, the newest sequence of the largest group gives way, and is
recomputed later. The oldest always advances, and fits the pool alone, so nobody starves.

All of that holds within one priority. A more urgent sequence is admitted and prefilled first, and takes its
slot and its blocks from less urgent ones.
"""

import itertools
import time
from collections import Counter, abc
from collections.abc import Callable, Hashable

from optimum_gen_hpu.cache.copies import Copy
from optimum_gen_hpu.cache.groups import MAIN, Reach, blocks_for
from optimum_gen_hpu.cache.pool import BlockPool
from optimum_gen_hpu.cache.prefixes import TOKEN_BYTES, KeyNumbers, PrefixIndex, as_key
from optimum_gen_hpu.cache.tree import WORTH_REUSING, CachedPrefix
from optimum_gen_hpu.execution.planner import Planner
from optimum_gen_hpu.execution.plans import Chunk, Prefill, Shape, Step, StepRow, blocks_read
from optimum_gen_hpu.execution.step_shapes import InPlaceShapes, tier_ends

from . import resume_points
from .sequence import Line, Sequence
from .sizes import EngineSizes
from .waiting import WaitingQueue


class Scheduler(Planner[Sequence]):
    def __init__(self, sizes: EngineSizes) -> None:
        self.sizes = sizes
        self.pool = BlockPool(sizes.pool_sizes)
        self.waiting = WaitingQueue()
        self.running: dict[int, Sequence] = {}  # by slot
        self.preemptions = 0
        self._prefill_shapes = sizes.prefill_shapes
        self._step_shapes = sizes.step_shapes
        self._state_lines = sizes.cache_size.state_lines
        self._has_windows = any(group.keeps.window for group in sizes.groups)
        self._free_slots = list(reversed(range(sizes.slots)))
        self._prefilling: dict[Sequence, None] = {}
        self._leaving: dict[Sequence, None] = {}  # those that have ended or give way, and still hold a slot
        self._under_way: PrefixIndex[Sequence] = PrefixIndex()  # the prefills under way
        self._first_keys = KeyNumbers()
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
            self.waiting.end_turn(sequence)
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
        self.pool = BlockPool(self.sizes.pool_sizes, dirty=True)
        self._free_slots = list(reversed(range(self.sizes.slots)))
        self._prefilling.clear()
        self._leaving.clear()
        self._under_way = PrefixIndex()

    # Blocks for decoding

    def make_room(self, wait: Callable[[], None]) -> None:
        if not self._grow():
            wait()  # a sequence that has just finished may spare us a preemption
            self._preempt_until_grown()

    def take_copies(self) -> abc.Sequence[Copy]:
        return self.pool.take_copies()

    def _grow(self) -> bool:
        """Give the running sequences the blocks for their next step, before new sequences take any."""
        size = self.sizes.block_size
        reach = 1 + 2 * self.sizes.drafts  # past the known tokens, with a step in flight
        # Most are far from the end of their blocks, and this test is all that they cost.
        near = [
            sequence
            for sequence in self.running.values()
            if len(sequence.tokens) + reach > len(sequence.block_ids) * size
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
        counts: Counter[Line] = Counter()
        numbered = []
        for sequence in sorted(self.running.values(), key=_seniority):
            if not sequence.is_leaving:
                counts[sequence.line] += 1
                numbered.append((counts[sequence.line], sequence))
        return sorted(numbered, key=lambda pair: (pair[1].priority, pair[0]))

    def _reserve(self, sequence: Sequence) -> bool:
        return self._extend(sequence, sequence.step_row(self.sizes.drafts, self.sizes.drafts).last + 1)

    def _extend(self, sequence: Sequence, tokens: int) -> bool:
        if tokens <= sequence.table.end(MAIN) * self.sizes.block_size:
            return True
        grown = self.pool.extend(sequence.table, tokens)
        sequence.read_table()
        return grown

    def _leave(self, sequence: Sequence) -> None:
        """Nothing more is launched for it."""
        sequence.is_leaving = True
        self._leaving[sequence] = None
        self._prefilling.pop(sequence, None)
        self._stop_offering(sequence)

    def _vacate(self, sequence: Sequence) -> None:
        """One that has not ended is preempted."""
        self._publish(sequence)  # the last block, which is only partly filled
        has_news = sequence.stored > sequence.resumed and not sequence.tainted
        if self.sizes.snapshots and has_news:
            snapshot = self.pool.take_snapshot(self._state_lines.after(sequence.slot, sequence.stored))
            if snapshot is not None:
                self.pool.publish_snapshot(sequence.table, self._keys(sequence), snapshot, sequence.stored)
        self.pool.close(sequence.table, sequence.stored if sequence.tainted else None)
        del sequence.table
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
        has_loaded = self._load_prefixes()
        oldest = min(self._prefilling, key=_seniority)
        sequences = sorted(
            self._prefilling,
            key=lambda sequence: (
                sequence.priority,
                not self._is_owed(sequence, oldest),
                _tokens_to_go(sequence),
            ),
        )
        places = {sequence.slot: place for place, sequence in enumerate(sequences)}
        prefills = self._prefill_shapes.group(self._choose_chunks(sequences))
        prefills.sort(key=lambda prefill: min(places[chunk.slot] for chunk in prefill.chunks))

        before = oldest.prefilled
        room = self.sizes.chunk_size
        launched = []
        for prefill in prefills:
            tokens = prefill.shape.tokens
            if tokens <= room:
                room -= tokens
                launched.append(prefill)
                for chunk in prefill.chunks:
                    self._mark_launched(chunk)
        if not launched and not has_loaded:
            self._break_deadlock()
        # Short prompts go first, but never in two steps running at the oldest one's expense.
        self._oldest_is_owed = (
            oldest.is_prefilling and 2 * (oldest.prefilled - before) < self.sizes.chunk_size
        )
        return launched

    def sampled_after(self, prefill: Prefill) -> list[Sequence]:
        return [self.running[chunk.slot] for chunk in prefill.chunks if chunk.is_last]

    def note_launched(self, prefill: Prefill) -> None:
        for chunk in prefill.chunks if self.sizes.snapshots else ():
            sequence = self.running[chunk.slot]
            is_wanted = chunk.end in sequence.snapshot_points
            if is_wanted or resume_points.takes_expendable_snapshot(chunk, bool(self.pool.snapshots.free)):
                line = self._state_lines.after(chunk.slot, chunk.end)
                if (snapshot := self.pool.take_snapshot(line, evicts_cached=is_wanted)) is not None:
                    sequence.snapshots_in_flight[chunk.end] = snapshot

    def _load_prefixes(self) -> bool:
        """Bring back a chunk's worth of what the host has kept, so that no step waits for more than that."""
        most = room = blocks_for(self.sizes.chunk_size, self.sizes.block_size)
        for sequence in (
            sorted(self._prefilling, key=_seniority) if self.pool.sizes.host_bytes else self._prefilling
        ):
            if not sequence.table.is_loaded:
                room -= self.pool.load(sequence.table, room)
                sequence.read_table()
        return room < most

    def _break_deadlock(self) -> None:
        """Prompts get their pages a chunk at a time. If each waits for another's, the weakest gives way."""
        running = self.running.values()
        if not any(each.is_decoding or each.is_leaving or each.chunks_in_flight for each in running):
            self._leave(self._by_claim()[-1][1])

    def _is_owed(self, sequence: Sequence, oldest: Sequence) -> bool:
        return sequence is oldest and self._oldest_is_owed

    def _choose_chunks(self, sequences: abc.Sequence[Sequence]) -> list[Chunk]:
        shapes = self._prefill_shapes
        room = self.sizes.chunk_size
        chunks = []
        for sequence in sequences:
            start = sequence.prefilled
            goal = min(
                (point for point in sequence.snapshot_points if point > start), default=sequence.prefill_end
            )
            end = shapes.chunk_end(start, goal, sequence.media.groups if sequence.media else (), room)
            if end == start or not sequence.table.is_loaded or not self._extend(sequence, end):
                continue
            is_last = end == sequence.prefill_end and sequence.max_tokens > 0
            tokens = sequence.tokens[start:end]
            chunk = Chunk(sequence.slot, sequence.block_ids, tokens, start, is_last, windows=sequence.windows)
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
        held = Counter(sequence.line for sequence in self.running.values() if not sequence.is_leaving)
        free = len(self._free_slots)
        coming = len(self._leaving)
        # No more can get a slot, since a group gives up its only one just to a more urgent sequence.
        first = self.waiting.first_priority
        kept = sum(priority <= first for priority, _ in held)
        in_turns = list(itertools.islice(self.waiting.in_turns(held), self.sizes.slots - kept))
        promised = None  # the pages that the prefills under way have yet to take
        for place, sequence in enumerate(in_turns):
            if place >= free + coming and not self._make_way(sequence, held):
                return
            held[sequence.line] += 1
            if place >= free:
                continue
            sequence.seniority = sequence.seniority or next(self._seniorities)
            if _is_still_coming(sequence.awaits):
                continue
            key = as_key(self._keys(sequence)) if self.sizes.reuses_prefixes else b""
            reusable = key[: sequence.reusable * TOKEN_BYTES]
            prefix = self.pool.find(reusable)
            if self._awaits_leader(sequence, reusable, prefix):
                continue
            # With all its room from the start, it is never preempted.
            tokens = max(sequence.positions if self.sizes.exact_prompts else 0, len(sequence.tokens))
            if promised is None:
                promised = sum(map(self._pages_to_go_on, self._prefilling))
            if (
                self.pool.pages_to_start(prefix, tokens, self.sizes.most_fed) + promised
                > self.pool.pages.available
            ):
                held[sequence.line] -= 1
                if not self._leaving:
                    self._make_way(sequence, held)
                return
            self._start(sequence, key, prefix)
            if self.sizes.exact_prompts:
                self._extend(sequence, tokens)
            promised += self._pages_to_go_on(sequence)

    def _pages_to_go_on(self, sequence: Sequence) -> int:
        return self.pool.pages_to_go_on(sequence.table, sequence.prefill_end, self.sizes.most_fed)

    def _awaits_leader(self, sequence: Sequence, reusable: bytes, prefix: CachedPrefix) -> bool:
        """Whether a prefill under way is about to offer more of these tokens than the pool does."""
        offers = [self._under_way.nearest(reusable)]
        if prefix.known > prefix.tokens:  # the one that shares the most may have passed that place
            known = reusable[: prefix.known * TOKEN_BYTES]
            offers += [
                (each, prefix.known) for each in self._prefilling if each.prefill_key.startswith(known)
            ]
        for leader, shared in offers:
            if leader is not None and shared >= max(prefix.tokens + WORTH_REUSING, leader.stored + 1):
                sequence.awaits = leader, shared
                leader.awaited = shared
                resume_points.add(leader, shared, bool(self.sizes.snapshots))
                return True
        return False

    def _make_way(self, sequence: Sequence, held: Counter[Line]) -> bool:
        """A less urgent sequence gives up its slot. Or the largest group does, if it stays no smaller."""
        if self.sizes.exact_prompts:
            return False
        too_many = held[sequence.line] + 2

        def gives_way(priority: int, slots: int) -> bool:
            return slots > 0 and (priority, slots) >= (sequence.priority, too_many)

        # `held` is quick to ask, but also counts sequences that only have a claim to a slot.
        if not any(gives_way(priority, slots) for (priority, _), slots in held.items()):
            return False
        if not (staying := self._by_claim()):
            return False
        number, weakest = staying[-1]
        if not gives_way(weakest.priority, number):
            return False
        held[weakest.line] -= 1
        self._leave(weakest)
        return True

    def _start(self, sequence: Sequence, key: bytes, prefix: CachedPrefix) -> None:
        self.waiting.discard(sequence)
        self.waiting.end_turn(sequence)
        sequence.awaits = None
        sequence.slot = self._free_slots.pop()
        sequence.prefill_key = key
        sequence.prefill_end = len(sequence.tokens)
        sequence.prefilled = sequence.stored = sequence.resumed = prefix.tokens
        if not sequence.preemptions:
            sequence.cached = prefix.tokens
        sequence.table = self.pool.open(prefix, self._state_lines.after(sequence.slot, prefix.tokens))
        self.pool.load(sequence.table, most_pages=0)
        sequence.read_table()
        resume_points.plan(sequence, prefix, bool(self.sizes.snapshots), len(key) // TOKEN_BYTES)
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
        shapes = self._step_shapes
        if not isinstance(shapes, InPlaceShapes):
            return shapes.split(rows, 1 + drafts)
        shape = shapes.whole_row(rows, 1 + drafts) or self._line_up(shapes, sequences, rows, 1 + drafts)
        rows = [
            row._replace(blocks=sequence.block_ids, windows=sequence.windows)
            for row, sequence in zip(rows, sequences, strict=True)
        ]
        return [Step(rows[start : start + shape.rows], shape) for start in range(0, len(rows), shape.rows)]

    def _line_up(
        self,
        shapes: InPlaceShapes,
        sequences: abc.Sequence[Sequence],
        rows: abc.Sequence[StepRow],
        width: int,
    ) -> Shape:
        """Move the rows' blocks to the front of the pool, those with the most readers first."""
        reach = Reach(self.sizes.window)
        read = []
        for sequence, row in zip(sequences, rows, strict=True):
            span = blocks_read(row, self.sizes.block_size, reach)
            first = sequence.table.firsts[MAIN]
            read += sequence.table.blocks[MAIN][span.start - first : span.stop - first]
        readers = Counter(read)
        shared = {block: count for block, count in readers.items() if count > 1}
        shape = shapes.shape(len(rows), width, len(readers), sorted(shared.values()))
        has_moved = False
        for few, end in tier_ends(shape):
            has_moved |= self.pool.line_up([block for block, count in shared.items() if count > few], end)
        if self.pool.line_up(list(readers), shape.blocks) or has_moved:
            for sequence in self.running.values():
                sequence.read_table()
        return shape

    # Results

    def answer_chunk(self, sequence: Sequence, end: int, is_finite: bool) -> None:
        sequence.chunks_in_flight -= 1
        sequence.tainted = sequence.tainted or not is_finite
        if not sequence.tainted:
            sequence.stored = end
            self._publish(sequence)
            self._slide(sequence)
            if end == sequence.prefill_end:
                self._stop_offering(sequence)
        if (snapshot := sequence.snapshots_in_flight.pop(end, None)) is not None:
            is_expendable = end not in sequence.snapshot_points
            self.pool.publish_snapshot(sequence.table, self._keys(sequence), snapshot, end, is_expendable)

    def answer_draw(self, sequence: Sequence, tokens: abc.Sequence[int], is_valid: bool) -> None:
        sequence.tainted = sequence.tainted or not is_valid
        if sequence.tainted:
            return
        sequence.extend(tokens)
        sequence.stored = len(sequence.tokens) - 1
        if sequence.stored // self.sizes.block_size > sequence.table.published // self.sizes.block_size:
            self._publish(sequence)
        self._slide(sequence)

    def _keys(self, sequence: Sequence) -> abc.Sequence[int]:
        """What the pool knows its positions by. With a prediction head, that is the token after each."""
        keys = sequence.keys
        if not self.sizes.has_head:
            return keys
        return self._first_keys.salted(keys[1:], str(keys[0])) if len(keys) > 1 else []

    def _publish(self, sequence: Sequence) -> None:
        if self.sizes.reuses_prefixes:
            keys = self._keys(sequence)
            self.pool.publish(sequence.table, keys, min(sequence.stored, len(keys)))
            sequence.read_table()

    def _slide(self, sequence: Sequence) -> None:
        """A head is one position behind the model."""
        if self._has_windows and self.pool.slide(sequence.table, sequence.stored - self.sizes.has_head):
            sequence.read_table()


def _seniority(sequence: Sequence) -> tuple[int, int]:
    return sequence.priority, sequence.seniority


def _tokens_to_go(sequence: Sequence) -> int:
    """Tokens until it, or a sequence that waits for its prefix, can go on."""
    goal = sequence.awaited if sequence.prefilled < sequence.awaited else sequence.prefill_end
    return goal - sequence.prefilled


def _is_still_coming(awaits: tuple[Sequence, int] | None) -> bool:
    if awaits is None:
        return False
    leader, tokens = awaits
    return bool(leader.prefill_key) and not leader.ended and leader.stored < tokens
