"""Decides what runs next. It holds no tensors and knows no model.

A group's tasks are admitted in order of arrival, and groups take turns. When the pool runs dry, or a group
has more than its share of the slots, the newest task of the largest group gives way, and is recomputed later.
The oldest always advances, and fits the pool alone, so nobody starves.
"""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from typing import Generic, TypeVar

from optimum_gen_hpu.cache.blocks import WORTH_REUSING, Block, BlockPool
from optimum_gen_hpu.cache.prefixes import TOKEN_BYTES, PrefixIndex, as_key
from optimum_gen_hpu.execution.buckets import PASS_OVERHEAD
from optimum_gen_hpu.execution.plans import Chunk, Prefill, Step, StepRow, blocks_read
from optimum_gen_hpu.execution.shapes import cut_before_groups

from .sequence import Task
from .sizes import EngineSizes

T = TypeVar("T", bound=Task)


class WaitingQueue(Generic[T]):
    def __init__(self) -> None:
        # A line for each group. The group that has gone longest without a turn is first.
        self._lines: OrderedDict[Hashable, OrderedDict[T, None]] = OrderedDict()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def append(self, task: T) -> None:
        self._lines.setdefault(task.group, OrderedDict())[task] = None
        self._count += 1

    def put_back(self, task: T) -> None:
        """A preempted task has not had its whole turn."""
        self.append(task)
        self._lines[task.group].move_to_end(task, last=False)
        self._lines.move_to_end(task.group, last=False)

    def discard(self, task: T) -> None:
        line = self._lines.get(task.group)
        if line is None or task not in line:
            return
        del line[task]
        self._count -= 1
        if not line:
            del self._lines[task.group]

    def end_turn(self, group: Hashable) -> None:
        if group in self._lines:
            self._lines.move_to_end(group)

    def in_turns(self, held: Counter[Hashable]) -> Iterator[T]:
        """Each is of the group that would then hold the fewest slots. The cost follows the tasks taken."""
        lines = ((held[group], iter(line)) for group, line in self._lines.items())
        for level in itertools.count():
            unfinished = []
            for slots, line in lines:
                if slots <= level:
                    if (task := next(line, None)) is None:
                        continue
                    yield task
                unfinished.append((slots, line))
            if not unfinished:
                return
            lines = (pair for pair in unfinished)


T = TypeVar("T", bound=Task)


class Scheduler(Generic[T]):
    def __init__(self, sizes: EngineSizes) -> None:
        self.sizes = sizes
        self.pool = BlockPool(sizes.blocks, sizes.block_size)
        self.waiting: WaitingQueue[T] = WaitingQueue()
        self.running: dict[int, T] = {}  # by slot
        self.preemptions = 0
        self._prefill_shapes = sizes.prefill_shapes
        self._step_shapes = sizes.step_shapes
        self._free_slots = list(reversed(range(sizes.slots)))
        self._prefilling: dict[T, None] = {}
        self._leaving: dict[T, None] = {}  # those that have ended or give way, and still hold a slot
        self._unverified: PrefixIndex[Task] = PrefixIndex()  # the prefills under way
        self._seniorities = itertools.count(1)
        self._oldest_is_owed = False

    @property
    def has_prefills(self) -> bool:
        """Whether the next step may run one."""
        return bool(self._prefilling or (self.waiting and self._free_slots))

    def add(self, task: T, group: Hashable = None) -> None:
        task.group = group
        self.waiting.append(task)

    def end(self, task: T) -> None:
        task.ended = True
        self.waiting.discard(task)
        if task.slot is not None:
            self.waiting.end_turn(task.group)
            self._leave(task)

    def retire(self) -> None:
        """Free what leaving tasks hold, once their last result is back and has shown that it is finite."""
        for task in list(self._leaving):
            if not (task.chunks_in_flight or task.draws_in_flight):
                self._vacate(task)

    def reset(self) -> None:
        """Drop the running tasks after a failure. Nobody knows what the blocks hold now."""
        for task in self.running.values():
            task.ended = True
            task.slot = None
        self.running.clear()
        self.pool = BlockPool(self.sizes.blocks, self.sizes.block_size, dirty=True)
        self._free_slots = list(reversed(range(self.sizes.slots)))
        self._prefilling.clear()
        self._leaving.clear()
        self._unverified = PrefixIndex()

    # Blocks for decoding

    def grow(self) -> bool:
        """Give the running tasks the blocks for their next step, before new tasks take any."""
        size = self.sizes.block_size
        reach = 1 + 2 * self.sizes.drafts  # past the known tokens, with a step in flight
        # Most are far from the end of their blocks, and this test is all that they cost.
        near = [task for task in self.running.values() if len(task.tokens) + reach > len(task.blocks) * size]
        return all(self._reserve(task) for task in near if task.needs_step)

    def preempt_until_grown(self) -> None:
        """Nothing may be in flight."""
        tasks = [task for _, task in self._by_claim()]
        for task in list(tasks):
            while task.slot is not None and task.needs_step and not self._reserve(task):
                weakest = tasks.pop()
                self._leave(weakest)
                self._vacate(weakest)

    def _by_claim(self) -> list[tuple[int, T]]:
        """The tasks that stay, each after its number in its group. The last is the first to give way."""
        counts: Counter[Hashable] = Counter()
        numbered = []
        for task in sorted(self.running.values(), key=_seniority):
            if not task.is_leaving:
                counts[task.group] += 1
                numbered.append((counts[task.group], task))
        return sorted(numbered, key=lambda pair: pair[0])

    def _reserve(self, task: T) -> bool:
        tokens = self._step_row(task, self.sizes.drafts).last + 1
        if tokens <= len(task.blocks) * self.sizes.block_size:
            return True
        grown = self.pool.extend(task.blocks, tokens)
        self._set_blocks(task, task.blocks)
        return grown

    def _leave(self, task: T) -> None:
        """Nothing more is launched for it."""
        task.is_leaving = True
        self._leaving[task] = None
        self._prefilling.pop(task, None)
        self._stop_offering(task)

    def _vacate(self, task: T) -> None:
        """One that has not ended is preempted."""
        assert task.slot is not None
        self._publish(task, task.verified)  # the last block, which is only partly filled
        self.pool.release(task.blocks, task.verified if task.tainted else None)
        del self.running[task.slot]
        self._free_slots.append(task.slot)
        task.slot = None
        task.block_ids = []
        del self._leaving[task]
        task.is_leaving = False
        if not task.ended:
            task.preemptions += 1
            self.preemptions += 1
            self.waiting.put_back(task)

    # Prefill

    def next_prefills(self) -> list[Prefill]:
        """Passes of at most `chunk_size` tokens in all, padding included. They are marked as launched."""
        self._admit_waiting()
        if not self._prefilling:
            return []
        oldest = min(self._prefilling, key=_seniority)
        tasks = sorted(self._prefilling, key=lambda task: (not self._is_owed(task, oldest), _urgency(task)))
        rank = {task.slot: place for place, task in enumerate(tasks)}
        prefills = self._prefill_shapes.group(self._choose_chunks(tasks))
        prefills.sort(key=lambda prefill: min(rank[chunk.slot] for chunk in prefill.chunks))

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

    def _is_owed(self, task: T, oldest: T) -> bool:
        return task is oldest and self._oldest_is_owed

    def _choose_chunks(self, tasks: Sequence[T]) -> list[Chunk]:
        planner = self._prefill_shapes
        room = self.sizes.chunk_size
        chunks = []
        for task in tasks:
            size = task.prefill_end - task.prefilled
            if size > planner.widest or planner.width(size) > room:
                # Part of a prompt fills its bucket, and is large enough to be worth a pass.
                size = max((width for width in planner.widths() if width <= room), default=0)
                if size < min(PASS_OVERHEAD, planner.widest):
                    continue
                size = cut_before_groups(task.prefilled + size, task.spans) - task.prefilled
                if size <= 0:
                    continue
            assert task.slot is not None
            end = task.prefilled + size
            tokens = task.tokens[task.prefilled : end]
            is_last = end == task.prefill_end and task.max_tokens > 0
            chunk = Chunk(task.slot, task.block_ids, tokens, task.prefilled, is_last)
            chunks.append(chunk.scoring(task.prompt, task.unscored))
            room -= planner.width(size)
            if room < planner.width(1):
                break
        return chunks

    def _mark_launched(self, chunk: Chunk) -> None:
        task = self.running[chunk.slot]
        task.prefilled += len(chunk.tokens)
        task.chunks_in_flight += 1
        task.unscored += len(chunk.targets)
        task.draws_in_flight += chunk.is_last
        if task.prefilled == task.prefill_end:
            del self._prefilling[task]

    def _admit_waiting(self) -> None:
        """A task that waits for a prefix keeps its claim to a slot, but lets later ones go ahead."""
        if not self.waiting:
            return
        held = Counter(task.group for task in self.running.values() if not task.is_leaving)
        free = len(self._free_slots)
        coming = len(self._leaving)
        # No more can get a slot, since no group gives up its only one.
        in_turns = list(itertools.islice(self.waiting.in_turns(held), self.sizes.slots - len(held)))
        for place, task in enumerate(in_turns):
            if place >= free + coming and not self._make_way(task, held):
                return
            held[task.group] += 1
            if place >= free:
                continue
            task.seniority = task.seniority or next(self._seniorities)
            if _is_still_coming(task.awaits):
                continue
            key = as_key(task.keys) if self.sizes.reuses_prefixes else b""
            reusable = key[: task.reusable * TOKEN_BYTES]
            prefix = self.pool.find(reusable)
            leader, shared = self._unverified.nearest(reusable)
            if leader is not None and shared >= max(prefix.tokens + WORTH_REUSING, leader.verified + 1):
                task.awaits = leader, shared
                leader.awaited = shared
                continue
            # With all its room from the start, it is never preempted.
            tokens = max(task.positions if self.sizes.exact_prompts else 0, len(task.tokens))
            blocks = self.pool.allocate(prefix, tokens)
            if blocks is None:
                held[task.group] -= 1
                if not self._leaving:
                    self._make_way(task, held)
                return
            self._start(task, key, prefix.tokens)
            self._set_blocks(task, blocks)

    def _make_way(self, task: T, held: Counter[Hashable]) -> bool:
        """The largest group gives up a task for this one, unless it would then be the smaller of the two."""
        if self.sizes.exact_prompts:
            return False
        too_many = held[task.group] + 2
        # `held` is quick to ask, but also counts tasks that only have a claim to a slot.
        if max(held.values()) < too_many or not (staying := self._by_claim()):
            return False
        number, weakest = staying[-1]
        if number < too_many:
            return False
        held[weakest.group] -= 1
        self._leave(weakest)
        return True

    def _start(self, task: T, key: bytes, reused: int) -> None:
        self.waiting.discard(task)
        self.waiting.end_turn(task.group)
        task.awaits = None
        task.slot = self._free_slots.pop()
        task.prefill_key = key
        task.prefill_end = len(task.tokens)
        task.prefilled = reused
        task.verified = reused
        if not task.preemptions:
            task.cached = reused
        self.running[task.slot] = task
        self._prefilling[task] = None
        if key:
            self._unverified.add(key, task)

    def _stop_offering(self, task: T) -> None:
        if task.prefill_key:
            self._unverified.remove(task.prefill_key, task)
            task.prefill_key = b""

    # Decoding

    def next_steps(self, drafts: int = 0) -> list[Step]:
        """One more token for each decoding task, and so many drafts. The steps are marked as launched."""
        # One that has only just been prefilled may find no block. The next `grow` sees to it.
        tasks = [task for task in self.running.values() if task.needs_step and self._reserve(task)]
        rows = [self._step_row(task, drafts) for task in tasks]
        for task in tasks:
            task.draws_in_flight += 1
        if not rows:
            return []
        shape = self._step_shapes.usual_shape(rows, 1 + drafts)
        usual = self._line_up(tasks, rows, shape.blocks) if shape and shape.in_place else rows
        return [Step(usual, shape)] if shape and usual else self._step_shapes.split(rows, 1 + drafts)

    def _line_up(self, tasks: Sequence[T], rows: Sequence[StepRow], room: int) -> list[StepRow] | None:
        """The same rows, for a step that reads the pool's first `room` blocks in place."""
        spans = [blocks_read(row, self.sizes.block_size, self.sizes.window) for row in rows]
        reads = [task.blocks[span.start : span.stop] for task, span in zip(tasks, spans, strict=True)]
        own_blocks = self.pool.line_up(reads, room)
        if own_blocks is None:
            return None
        for task in self.running.values():
            self._set_blocks(task, task.blocks)  # any of them may have moved
        lined_up = []
        for task, row, span, own in zip(tasks, rows, spans, own_blocks, strict=True):
            ids = task.block_ids.copy()
            ids[span.start : span.stop] = [block.id for block in own]
            lined_up.append(StepRow(row.slot, ids, row.first, row.last))
        return lined_up

    def _step_row(self, task: T, drafts: int) -> StepRow:
        assert task.slot is not None
        first = len(task.tokens) + task.draws_in_flight - 1
        last = first + task.draws_in_flight * self.sizes.drafts + drafts
        return StepRow(task.slot, task.block_ids, first, min(last, task.positions - 1))

    # Results

    def answer_chunk(self, task: T, end: int, finite: bool) -> None:
        task.chunks_in_flight -= 1
        task.tainted = task.tainted or not finite
        if task.tainted:
            return
        start = task.verified
        task.verified = end
        self._publish(task, start)
        if end == task.prefill_end:
            self._stop_offering(task)

    def answer_draw(self, task: T, tokens: Sequence[int], valid: bool = True) -> None:
        """There are no tokens if the device had already stopped the row."""
        task.draws_in_flight -= 1
        task.tainted = task.tainted or not valid
        if task.tainted:
            return
        task.extend(tokens)
        start = task.verified
        task.verified = len(task.tokens) - 1
        if task.verified // self.sizes.block_size > start // self.sizes.block_size:
            self._publish(task, start)

    def _publish(self, task: T, start: int) -> None:
        if self.sizes.reuses_prefixes:
            self.pool.publish(task.blocks, task.keys, start, task.verified)
            self._set_blocks(task, task.blocks)

    @staticmethod
    def _set_blocks(task: Task, blocks: list[Block]) -> None:
        task.blocks = blocks
        task.block_ids = [block.id for block in blocks]


def _seniority(task: Task) -> int:
    return task.seniority


def _urgency(task: Task) -> int:
    """Tokens until it, or a task that waits for its prefix, can go on."""
    goal = task.awaited if task.prefilled < task.awaited else task.prefill_end
    return goal - task.prefilled


def _is_still_coming(awaits: tuple[Task, int] | None) -> bool:
    if awaits is None:
        return False
    leader, tokens = awaits
    return bool(leader.prefill_key) and not leader.ended and leader.verified < tokens
