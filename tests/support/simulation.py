"""The host loop and the scheduler on a pretend device, whose cache cells hold the prefixes behind them."""

import math
from types import SimpleNamespace

from optimum_gen_hpu.cache.blocks import BlockMoves, blocks_for
from optimum_gen_hpu.engine.scheduler import Scheduler
from optimum_gen_hpu.engine.sequence import Sequence
from optimum_gen_hpu.engine.sizes import EngineSizes
from optimum_gen_hpu.execution.loop import HostLoop, SamplerSettings
from optimum_gen_hpu.execution.plans import blocks_read
from optimum_gen_hpu.execution.results import Prefilled, Sampled, Token
from optimum_gen_hpu.runtime import PassCounters
from optimum_gen_hpu.sampling.finish import Finish
from optimum_gen_hpu.sampling.rows import Row, Variant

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


def pending(result):
    return SimpleNamespace(wait=lambda: result)


class Simulation:
    """It is both the loop's runner and its caller. `checked=False` keeps no cells, for large loads."""

    def __init__(self, sizes, checked=True):
        self.sizes, self.scheduler, self.checked = sizes, Scheduler(sizes), checked
        self.loop = HostLoop(self, self.scheduler, PassCounters())
        self.cells, self.texts, self.finite = {}, {}, {}  # by block, by slot and by slot
        self.prefills, self.steps, self.ticks, self.most_running = [], [], 0, 0
        self.moves = 0
        self.prefill_shapes = set(sizes.prefill_shapes.all_shapes())
        self.step_shapes = set(sizes.step_shapes.all_shapes(1))

    @property
    def computed(self):
        return sum(len(chunk.tokens) for prefill in self.prefills for chunk in prefill.chunks)

    def add(self, prompt, max_tokens=3, group=None):
        sequence = Sequence(Row(prompt, len(prompt), max_tokens))
        self.scheduler.add(sequence, group)
        return sequence

    def tick(self):
        self.ticks += 1
        earlier = len(self.prefills)
        self.loop.turn(self)
        assert sum(p.shape.rows * p.shape.width for p in self.prefills[earlier:]) <= self.sizes.chunk_size
        self.most_running = max(self.most_running, len(self.scheduler.running))

    def run(self):
        while self.scheduler.waiting or self.scheduler.running:
            self.tick()
            assert self.ticks < 20_000, "somebody starves"
        assert self.scheduler.pool.available == self.sizes.blocks

    # The caller

    def launch(self, is_prefill):
        return None

    def lora_rows(self, sequences):
        return None

    def sampler_settings(self, sequences):
        return SamplerSettings(Variant())

    def take_prefill(self, plan, sequences, result):
        for sequence, finite in zip(sequences, result.finite, strict=True):
            if not finite and not sequence.ended:
                self.scheduler.end(sequence)

    def take_tokens(self, sequences, result):
        for sequence in sequences:
            if sequence.generated == sequence.max_tokens and not sequence.ended:
                self.scheduler.end(sequence)

    # The runner

    def insert(self, rows, variant, idle=(), padding=0):
        assert all(row.history == self.texts[slot] for slot, row in rows.items())

    def copy_blocks(self, copy, launch):
        if isinstance(copy, BlockMoves):
            self.moves += len(copy.sources)
            moved = [dict(self.cells.get(source, {})) for source in copy.sources]
            self.cells.update(zip(copy.targets, moved, strict=True))
            return
        source, target, count = copy
        self.cells[target] = {at: cell for at, cell in self.cells.get(source, {}).items() if at < count}

    def prefill(self, plan, launch):
        assert plan.shape in self.prefill_shapes
        self.prefills.append(plan)
        for chunk in plan.chunks:
            assert chunk.is_last == plan.is_last and len(chunk.tokens) <= plan.shape.width
            assert chunk.end <= (plan.shape.length or plan.shape.width)
            known = self.scheduler.running[chunk.slot].tokens
            self.texts[chunk.slot] = known[: chunk.start] + list(chunk.tokens)
            self._feed(chunk.slot, chunk.blocks, chunk.start)
        return pending(Prefilled([self.finite[chunk.slot] for chunk in plan.chunks], []))

    def step(self, plan, launch):
        assert plan.shape in self.step_shapes
        read = [row.blocks[at] for row in plan.rows for at in blocks_read(row, self.sizes.block_size, None)]
        if plan.shape.length:
            assert len(plan.rows) == 1 and plan.rows[0].last < plan.shape.length
        else:
            assert len(read) <= plan.shape.blocks
        if plan.shape.in_place:
            assert len(set(read)) == len(read) and max(read) < plan.shape.blocks
        self.steps.append(plan)
        for row in plan.rows:
            assert row.first == row.last == len(self.texts[row.slot]) - 1
            self._feed(row.slot, row.blocks, row.first)

    def sample(self, plan, launch, hooks=None, masked=()):
        tokens = []
        for draw in plan.draws:
            text = self.texts[draw.slot]
            text.append(next_token(text))
            assert len(text) < plan.longest
            tokens.append([Token(text[-1], Finish.RUNNING if self.finite[draw.slot] else Finish.INVALID)])
        return pending(Sampled(tokens, {}, {}))

    def _feed(self, slot, blocks, start):
        """Store the positions from `start` on, and check all that attention then reads."""
        size, text = self.sizes.block_size, self.texts[slot]
        finite = self.finite[slot] = not self.checked or POISON not in text
        if not self.checked:
            return
        for position in range(start, len(text)):
            cell = hash(tuple(text[: position + 1])) if finite else math.nan
            self.cells.setdefault(blocks[position // size], {})[position % size] = cell
        if finite:
            for position in {*range(0, len(text), 3), max(start - 1, 0)}:
                cell = self.cells[blocks[position // size]][position % size]
                assert cell == hash(tuple(text[: position + 1])), "the row attends to another's tokens"
            assert not any(math.nan in self.cells.get(block, {}).values() for block in blocks), "a stale NaN"
