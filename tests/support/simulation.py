"""The scheduler against a pretend device, on which each cache cell holds the whole prefix that made it."""

import math

from optimum_gen_hpu.cache.blocks import BlockMoves, blocks_for
from optimum_gen_hpu.engine.scheduler import Scheduler
from optimum_gen_hpu.engine.sequence import Task
from optimum_gen_hpu.engine.sizes import EngineSizes
from optimum_gen_hpu.execution.plans import blocks_read

POISON = 99  # a token whose keys and values are NaN


def next_token(text):
    return sum(text[-5:]) % 7


def alone(prompt, count):
    text = list(prompt)
    for _ in range(count):
        text.append(next_token(text))
    return text[len(prompt) :]


def make_sizes(slots=4, max_length=200, chunk_size=64, block_size=8, blocks=None, **others):
    blocks = blocks or slots * blocks_for(max_length, block_size)
    return EngineSizes(slots, max_length, blocks, block_size, chunk_size, **others)


class Simulation:
    """Results come back one tick late, as in the engine. `checked=False` keeps no cells, for large loads."""

    def __init__(self, sizes, checked=True):
        self.sizes, self.scheduler, self.checked = sizes, Scheduler(sizes), checked
        self.cells, self.texts, self.late = {}, {}, []
        self.prefills, self.steps, self.ticks, self.most_running = [], [], 0, 0
        self.moves = 0
        self.prefill_shapes = set(sizes.prefill_shapes.all_shapes())
        self.step_shapes = set(sizes.step_shapes.all_shapes(1))

    @property
    def computed(self):
        return sum(len(chunk.tokens) for prefill in self.prefills for chunk in prefill.chunks)

    def add(self, prompt, max_tokens=3, group=None):
        task = Task(prompt, max_tokens)
        self.scheduler.add(task, group)
        return task

    def tick(self):
        scheduler = self.scheduler
        self.ticks += 1
        if not scheduler.grow():
            self._read(len(self.late))
            scheduler.preempt_until_grown()
        due = len(self.late)
        prefills = scheduler.next_prefills()
        assert sum(p.shape.rows * p.shape.width for p in prefills) <= self.sizes.chunk_size
        self._copy()
        for prefill in prefills:
            self._prefill(prefill)
        steps = scheduler.next_steps()
        self._copy()
        for step in steps:
            self._step(step)
        self.most_running = max(self.most_running, len(scheduler.running))
        self._read(len(self.late) - sum(len(step.rows) for step in steps) if steps else due)

    def run(self):
        while self.scheduler.waiting or self.scheduler.running:
            self.tick()
            assert self.ticks < 20_000, "somebody starves"
        assert self.scheduler.pool.available == self.sizes.blocks

    def _read(self, count):
        due, self.late = self.late[:count], self.late[count:]
        for answer in due:
            answer()
        self.scheduler.retire()

    def _copy(self):
        for copy in self.scheduler.pool.take_copies():
            if isinstance(copy, BlockMoves):
                self.moves += len(copy.sources)
                moved = [dict(self.cells.get(source, {})) for source in copy.sources]
                self.cells.update(zip(copy.targets, moved, strict=True))
                continue
            source, target, count = copy
            self.cells[target] = {at: cell for at, cell in self.cells.get(source, {}).items() if at < count}

    def _prefill(self, prefill):
        assert prefill.shape in self.prefill_shapes
        self.prefills.append(prefill)
        for slot, blocks, tokens, start, is_last, *_ in prefill.chunks:
            task, end = self.scheduler.running[slot], start + len(tokens)
            assert is_last == prefill.is_last and len(tokens) <= prefill.shape.width
            assert end <= (prefill.shape.length or prefill.shape.width)
            text = self.texts[task] = task.tokens[:start] + list(tokens)
            finite = self._feed(blocks, text, start)
            self.late.append(lambda task=task, end=end, finite=finite: self._answer_chunk(task, end, finite))
            if is_last:
                self._draw(task, finite)

    def _step(self, step):
        assert step.shape in self.step_shapes
        read = [row.blocks[at] for row in step.rows for at in blocks_read(row, self.sizes.block_size, None)]
        if step.shape.length:
            assert len(step.rows) == 1 and step.rows[0].last < step.shape.length
        else:
            assert len(read) <= step.shape.blocks
        if step.shape.in_place:
            assert len(set(read)) == len(read) and max(read) < step.shape.blocks
        self.steps.append(step)
        for row in step.rows:
            task = self.scheduler.running[row.slot]
            assert row.first == row.last == len(self.texts[task]) - 1
            self._draw(task, self._feed(row.blocks, self.texts[task], row.first))

    def _feed(self, blocks, text, start):
        """Store the positions from `start` on, and check all that attention then reads."""
        if not self.checked:
            return True
        size, finite = self.sizes.block_size, POISON not in text
        for position in range(start, len(text)):
            cell = hash(tuple(text[: position + 1])) if finite else math.nan
            self.cells.setdefault(blocks[position // size], {})[position % size] = cell
        if finite:
            for position in {*range(0, len(text), 3), max(start - 1, 0)}:
                cell = self.cells[blocks[position // size]][position % size]
                assert cell == hash(tuple(text[: position + 1])), "the row attends to another's tokens"
            assert not any(math.nan in self.cells.get(block, {}).values() for block in blocks), "a stale NaN"
        return finite

    def _draw(self, task, finite):
        token = next_token(self.texts[task])
        self.texts[task].append(token)
        self.late.append(lambda: self._answer_draw(task, token, finite))

    def _answer_chunk(self, task, end, finite):
        self.scheduler.answer_chunk(task, end, finite)
        if not finite and not task.ended:
            self.scheduler.end(task)

    def _answer_draw(self, task, token, finite):
        self.scheduler.answer_draw(task, [token], finite)
        if task.generated == task.max_tokens and not task.ended:
            self.scheduler.end(task)
