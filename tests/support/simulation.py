"""The host loop and the scheduler on a pretend device, whose cache cells hold the prefixes behind them."""

import math
from collections import Counter
from copy import deepcopy
from types import SimpleNamespace

from optimum_gen_hpu.cache.copies import Discard, Offload, PageCopy, PageMoves, Reload
from optimum_gen_hpu.cache.groups import Reach, blocks_for, pages_of
from optimum_gen_hpu.engine.scheduler import Scheduler
from optimum_gen_hpu.engine.sequence import Sequence
from optimum_gen_hpu.engine.sizes import EngineSizes
from optimum_gen_hpu.execution.loop import HostLoop, SamplerSettings
from optimum_gen_hpu.execution.plans import blocks_read
from optimum_gen_hpu.execution.results import Prefilled, Sampled, Token
from optimum_gen_hpu.execution.step_shapes import tier_ends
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
    others = {"query_heads": 32} | others
    return EngineSizes(slots, max_length, blocks, block_size, chunk_size, **others)


def assert_accounted_for(pool, host_bytes=None):
    """For an idle pool. Each page and line is free or cached, once, and all that is cached can be found."""
    nodes, blocks = [pool.root], []
    for node in nodes:
        assert not node.users and (node.blocks or node.children or node is pool.root)
        nodes += node.children._items
        blocks += node.blocks.values()
    assert all(not block.users and (block.pages or block.host_keys) for block in blocks)
    lines = pool.sizes.snapshot_lines or ()
    for allocator, places, is_snapshot in (
        (pool.pages, range(pool.sizes.pages), False),
        (pool.snapshots, lines, True),
    ):
        own = [block for block in blocks if block.is_snapshot == is_snapshot and block.pages]
        assert sorted([*allocator.free, *(page for block in own for page in block.pages)]) == list(places)
        assert {*allocator.cached, *allocator.expendable} == set(own) and allocator.available == len(places)
        assert allocator.owners == {page: block for block in own for page in block.pages}
    assert set(pool.host.evictable) == {block for block in blocks if not block.pages}
    sizes = pool.sizes
    kept = sum(
        len(b.host_keys) * (sizes.snapshot_bytes if b.is_snapshot else sizes.page_bytes) for b in blocks
    )
    assert kept == pool.host.bytes <= sizes.host_bytes and host_bytes in (None, kept)
    return {key for block in blocks for key in block.host_keys}


def pending(result):
    return SimpleNamespace(wait=lambda: result)


class Simulation:
    """It is both the loop's runner and its caller. `checked=False` keeps no cells, for large loads."""

    def __init__(self, sizes, checked=True):
        self.sizes, self.scheduler, self.checked = sizes, Scheduler(sizes), checked
        self.loop = HostLoop(self, self.scheduler, PassCounters())
        self.cells, self.texts, self.finite = {}, {}, {}  # by page, by slot and by slot
        self.states, self.on_host, self.copies = {}, {}, []  # the first two by line and by key
        self.prefills, self.steps, self.ticks, self.most_running = [], [], 0, 0
        self.moves = 0
        self.prefill_shapes = set(sizes.prefill_shapes.all_shapes())
        self.step_shapes = set(sizes.step_shapes.all_shapes(1))

    @property
    def computed(self):
        return sum(len(chunk.tokens) for prefill in self.prefills for chunk in prefill.chunks)

    def add(self, prompt, max_tokens=3, group=None, priority=0):
        sequence = Sequence(Row(prompt, len(prompt), max_tokens, repetition_penalty=2), priority=priority)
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
        self.loop.run_copies(self)
        assert assert_accounted_for(self.scheduler.pool) == self.on_host.keys()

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
        self.copies.append(copy)
        if isinstance(copy, PageMoves):
            self.moves += len(copy.sources)
            moved = [dict(self.cells.get(source, {})) for source in copy.sources]
            self.cells.update(zip(copy.targets, moved, strict=True))
        elif isinstance(copy, PageCopy):
            source = self.cells.get(copy.source, {})
            self.cells[copy.target] = {at: cell for at, cell in source.items() if at < copy.tokens}
        elif isinstance(copy, Offload):
            self.on_host[copy.key] = deepcopy(
                (self.states if copy.is_state else self.cells).get(copy.place, {})
            )
        elif isinstance(copy, Reload):
            (self.states if copy.is_state else self.cells)[copy.place] = deepcopy(self.on_host[copy.key])
        elif isinstance(copy, Discard):
            for key in list(self.on_host) if copy.keys is None else copy.keys:
                del self.on_host[key]
        else:
            self.states[copy.target] = self.states.get(copy.source)

    def prefill(self, plan, launch):
        shape = plan.shape
        assert shape.compiled in self.prefill_shapes
        self.prefills.append(plan)
        for chunk in plan.chunks:
            assert chunk.is_last == plan.is_last and len(chunk.tokens) <= shape.width
            assert shape.common <= chunk.start and chunk.end <= (shape.length or shape.width)
            known = self.scheduler.running[chunk.slot].tokens
            self.texts[chunk.slot] = known[: chunk.start] + list(chunk.tokens)
            self._feed(chunk, chunk.start, known[chunk.end : chunk.end + 1])
        return pending(Prefilled([self.finite[chunk.slot] for chunk in plan.chunks], []))

    def step(self, plan, launch):
        shape, size, reach = plan.shape, self.sizes.block_size, Reach(self.sizes.window)
        assert shape in self.step_shapes and len(plan.rows) <= shape.rows
        readers = Counter(row.blocks[at] for row in plan.rows for at in blocks_read(row, size, reach))
        if shape.length:
            assert len(plan.rows) == 1 and plan.rows[0].last < shape.length
        else:
            assert shape.in_place and max(readers) < shape.blocks
            assert shape.tiers or max(readers.values()) == 1
        for few, end in tier_ends(shape):
            assert all(page < end for page, count in readers.items() if count > few)
        self.steps.append(plan)
        for row in plan.rows:
            assert row.first == row.last == len(self.texts[row.slot]) - 1
            self._feed(row, row.first)

    def sample(self, plan, launch, hooks=None, masked=()):
        tokens = []
        for draw in plan.draws:
            text = self.texts[draw.slot]
            text.append(next_token(text))
            assert len(text) < plan.longest
            tokens.append([Token(text[-1], Finish.RUNNING if self.finite[draw.slot] else Finish.INVALID)])
        return pending(Sampled(tokens, {}, {}))

    def _feed(self, row, start, following=()):
        """Store the positions from `start` on, and check all that each kind of layer then reads."""
        size, text = self.sizes.block_size, self.texts[row.slot]
        finite = self.finite[row.slot] = not self.checked or POISON not in text
        if not self.checked:
            return
        whole = [*text, *(following or [next_token(text)])]  # a head's cell depends on the next token too
        if self.sizes.state_bytes:
            assert not start or self.states[row.slot] == text[:start], "the row goes on from another's state"
            self.states[row.slot] = list(text)
        for number, group in enumerate(self.sizes.groups):

            def cells(position, number=number, group=group):
                pages = pages_of(row, number, group.pages, range(position // size, position // size + 1))
                prefix = hash(tuple(whole[: position + 1 + self.sizes.has_head]))
                return [
                    (self.cells.setdefault(page, {}), (number, part, prefix))
                    for part, page in enumerate(pages)
                ]

            for position in range(start, len(text)):
                for page, cell in cells(position):
                    page[position % size] = cell if finite else math.nan
            oldest = group.keeps.oldest(start)
            for position in {*range(oldest, len(text), 3), max(start - 1, oldest)} if finite else ():
                assert all(page[position % size] == cell for page, cell in cells(position)), (
                    "another's tokens"
                )
            held = pages_of(row, number, group.pages, range(len(row.blocks))) if finite else ()
            assert not any(math.nan in self.cells.get(page, {}).values() for page in set(held)), "a stale NaN"
