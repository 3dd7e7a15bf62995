"""Plans a call's prefill: little padding, and shapes that earlier calls have already compiled."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise, zip_longest
from typing import NamedTuple

from optimum_gen_hpu.execution.buckets import DEFAULT_CHUNK_SIZE, Buckets
from optimum_gen_hpu.execution.plans import Chunk, Prefill, Shape
from optimum_gen_hpu.execution.prefill_shapes import PrefillShapes, cost_of, unpadded
from optimum_gen_hpu.models.backends.base import ModelBackend
from optimum_gen_hpu.models.media import Media
from optimum_gen_hpu.sampling.rows import Row

# No running row waits for a prefill here, so a pass may be larger than the engine's.
_PASS_TOKENS = 4 * DEFAULT_CHUNK_SIZE
# What follows a whole chunk is a small part of its prompt, and needs few buckets.
_LATER_STEP = DEFAULT_CHUNK_SIZE // 4
_TIGHT_STEP = 8


class Span(NamedTuple):
    """Positions of a row's prompt."""

    slot: int
    start: int
    end: int


class PrefillPlans:
    """The first call in a bucket of rows and longest prompt gets the cheapest passes.

    Every mix of lengths has its own cheapest passes, and compiling them takes seconds. So later calls make
    do with the shapes of earlier ones, unless that would cost more than twice as much, and a chunk more.
    """

    def __init__(self) -> None:
        self._used: defaultdict[Hashable, set[tuple[Shape, bool]]] = defaultdict(set)

    def plan(
        self,
        rows: Sequence[Row],
        spans: Sequence[Span],
        media: Sequence[Media | None],
        chunk_size: int | None,
        backend: ModelBackend,
        buckets: Buckets,
        paged: bool,
    ) -> list[Prefill]:
        length = max(row.positions for row in rows)
        longest = buckets.prompt(length)
        widest = (chunk_size or DEFAULT_CHUNK_SIZE) if backend.takes_chunks else longest
        groups = [group for given in media if given for group in given.groups]
        cutting = PrefillShapes(buckets, widest, _PASS_TOKENS)
        cuts = {span.slot: [span.start] for span in spans}
        for own, span in zip(cuts.values(), spans, strict=True):
            while own[-1] < span.end:
                own.append(cutting.chunk_end(own[-1], span.end, groups))
        sizes = [end - start for own in cuts.values() for start, end in pairwise(own)]
        widest = max(widest, *(buckets.prompt(size) for size in sizes if size > widest), 0)
        rounds = list(_rounds(rows, cuts))
        heads = backend.query_heads if backend.uses_our_attention else 0
        shapes = PrefillShapes(buckets, widest, _PASS_TOKENS, query_heads=heads, longest_prompt=longest)
        if any(span.start for span in spans):
            # A turn's few new tokens are all of its prefill, and its rows start in different places.
            return [prefill for chunks in rounds for prefill in shapes.group(chunks)]
        shapes = replace(shapes, later_step=_LATER_STEP)
        if backend.model.config.is_encoder_decoder:
            # Row i attends to row i of the encoder's output.
            return [Prefill(rounds[0], shapes.shape(rounds[0]), is_last=True)]

        used = self._used[backend, shapes, paged, buckets.rows(len(spans)), longest]
        prefills: list[Prefill] = []
        for chunks in rounds:
            cheapest = shapes.group(chunks)
            if not used and len(rounds) == 1:
                cheapest = _tightened(cheapest, shapes)
            familiar = shapes.group_among(chunks, used)
            bearable = max(2 * cost_of(cheapest), cost_of(cheapest) + DEFAULT_CHUNK_SIZE)
            prefills += familiar if familiar and cost_of(familiar) <= bearable else cheapest
        used.update((prefill.shape.compiled, prefill.is_last) for prefill in prefills)
        return prefills


def exact_prefills(rows: Sequence[Row], together: bool) -> list[Prefill]:
    """With no padding and no chunks. Rows that go `together` have one length."""
    (prompts,) = _rounds(rows, {slot: [0, row.positions] for slot, row in enumerate(rows)})
    return [Prefill(prompts, Shape(len(rows), rows[0].positions), True)] if together else unpadded(prompts)


def _tightened(prefills: list[Prefill], shapes: PrefillShapes) -> list[Prefill]:
    """Prompts of one length are hardly padded, if that saves a whole chunk. Such lengths tend to repeat."""
    chunks = [chunk for prefill in prefills for chunk in prefill.chunks]
    if shapes.buckets.step > 0 or len({len(chunk.tokens) for chunk in chunks}) > 1:
        return prefills
    tight = replace(shapes, buckets=replace(shapes.buckets, step=_TIGHT_STEP)).group(chunks)
    return tight if cost_of(tight) + DEFAULT_CHUNK_SIZE <= cost_of(prefills) else prefills


def _rounds(rows: Sequence[Row], cuts: Mapping[int, Sequence[int]]) -> Iterator[list[Chunk]]:
    """Every row's first chunk, then every row's second, and so on. `cuts` is by slot."""
    by_row = []
    for slot, own in cuts.items():
        row = rows[slot]
        # With embeddings, only the number of tokens matters.
        prompt = row.history if len(row.history) == row.positions else [0] * row.positions
        by_row.append(
            [Chunk(slot, (), prompt[start:end], start, len(prompt) <= end) for start, end in pairwise(own)]
        )
    for chunks in zip_longest(*by_row):
        yield [chunk for chunk in chunks if chunk is not None]
