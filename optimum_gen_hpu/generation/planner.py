"""`generate()`'s planner: a static batch, which has all its room from the start."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from optimum_gen_hpu.cache.blocks import DEFAULT_BLOCK_SIZE, blocks_for
from optimum_gen_hpu.execution.buckets import Buckets
from optimum_gen_hpu.execution.planner import Planner, SequenceState
from optimum_gen_hpu.execution.plans import CacheSize, Prefill, Shape, Step, StepRow
from optimum_gen_hpu.execution.runner import cache_bytes
from optimum_gen_hpu.execution.shapes import StepShapes
from optimum_gen_hpu.models.backends.base import ModelBackend
from optimum_gen_hpu.runtime.device import Runtime

from .inputs import is_audio
from .prefills import exact_prefills
from .ranks import free_memory
from .request import GenerateRequest
from .session import Session
from .stats import GenerationStats

_SMALL_CACHE = CacheSize(slots=8, capacity=256)  # all calls within this size share one
# A dense cache is read in place. Blocks are read, written by the gather, and read again.
_BLOCK_TRAFFIC = 3
_CACHE_SHARE = 0.9  # of the memory that can be had; the passes need the rest


@dataclass(frozen=True)
class CallLayout:
    """Where a call's keys and values go, and the passes of its prefill."""

    needed: CacheSize
    allocated: CacheSize  # if no cache holds what is needed
    blocks: list[Sequence[int]]  # by row
    prefills: list[Prefill]
    buckets: Buckets
    step_shapes: StepShapes | None = None  # for a paged cache
    fixed_length: int = 0  # with `bucket_internal=False`


class StaticBatch(Planner[SequenceState]):
    """Row i of the call has slot i, and is row i of every step, also after it has ended."""

    def __init__(self, request: GenerateRequest, layout: CallLayout, stats: GenerationStats) -> None:
        self._request = request
        self._layout = layout
        self._stats = stats
        self._variant = request.variant()
        self._prefills = list(map(self._completed, layout.prefills))
        self._has_started = False
        self._rehearsed: set[Shape] = set()
        # Python processors and criteria must see each token before the next one is chosen, and code in the
        # model that keeps state must see no surplus step.
        runs_ahead = not (request.host_processors.names() or request.needs.exact_passes)
        self.running = {}
        for slot, row in enumerate(request.rows):
            media = request.media[slot] if request.media else None
            matcher = request.matchers[slot] if request.matchers else None
            sequence = self.running[slot] = SequenceState(row, media, matcher, runs_ahead)
            sequence.slot, sequence.block_ids = slot, layout.blocks[slot]

    def next_prefills(self) -> list[Prefill]:
        """All of them at once, since no running row waits."""
        prefills = [] if self._has_started else self._prefills
        self._has_started = True
        return prefills

    def sampled_after(self, prefill: Prefill) -> list[SequenceState]:
        return list(self.running.values()) if prefill is self._prefills[-1] else []

    def decoding(self) -> list[SequenceState]:
        has_steps_left = self._has_started and self._stats.decode_steps < self._request.max_new_tokens - 1
        return [each for each in self.running.values() if not each.ended] if has_steps_left else []

    def next_steps(self, drafts: int) -> list[Step]:
        if not self.decoding():
            return []
        step = self._beam_step() if self._variant.beams else self._step(drafts)
        self._stats.decode_steps += 1
        return [step]

    def steps_to_rehearse(self, step: Step, draft_counts: Sequence[int]) -> list[Step]:
        """The text decides how many drafts a step checks, and a call with other text must not capture."""
        if step.shape in self._rehearsed:
            return []
        self._rehearsed.add(step.shape)
        return [self._step(drafts) for drafts in sorted({0, *draft_counts} - {step.shape.width - 1})]

    def _completed(self, prefill: Prefill) -> Prefill:
        request = self._request
        prefill = prefill._replace(batch_rows=self._layout.needed.slots)
        if request.scorer is not None:
            prefill = prefill._replace(chunks=list(map(request.scorer.scoring, prefill.chunks)))
        if request.prompts.embeds is not None:
            spans = [(chunk.slot, chunk.start, len(chunk.tokens)) for chunk in prefill.chunks]
            embeds = request.prompts.embeds.parts(spans, prefill.shape.rows, prefill.shape.width)
            prefill = prefill._replace(inputs={"inputs_embeds": embeds})
        return prefill

    def _step(self, drafts: int) -> Step:
        rows = [
            StepRow(slot, (), 0, 0) if sequence.ended else sequence.step_row(drafts, self._variant.drafts)
            for slot, sequence in self.running.items()
        ]
        return Step(rows, self._shape(rows, 1 + drafts))

    def _beam_step(self) -> Step:
        """A prompt's beams are the tokens that its row feeds, and each step stores a column for each."""
        beams = self._variant.beams
        columns = [row.positions + self._stats.decode_steps * beams for row in self._request.rows]
        rows = [StepRow(slot, [slot], column, column) for slot, column in enumerate(columns)]
        return Step(rows, self._shape(rows, beams)._replace(beam_length=self._variant.beam_length))

    def _shape(self, rows: Sequence[StepRow], width: int) -> Shape:
        layout = self._layout
        if layout.step_shapes is not None:
            return layout.step_shapes.shape(rows, width)
        # Drafts that have no place in the cache still count as columns for a model's own attention.
        columns = max(row.last for row in rows) + width
        length = min(layout.buckets.length(columns), layout.needed.capacity)
        return Shape(layout.needed.slots, width, layout.fixed_length or length, drafts=self._variant.drafts)


def lay_out(
    request: GenerateRequest, backend: ModelBackend, session: Session, runtime: Runtime
) -> CallLayout:
    """A dense cache, unless the rows are so uneven that blocks move fewer bytes, or only blocks fit."""
    buckets = Buckets(request.options.bucket_size, backend.max_length)
    if request.beams is not None:
        return _for_beams(request, backend, session, buckets)
    fed = [row.positions + request.max_new_tokens - 1 for row in request.rows]  # the last token takes no room
    dense = CacheSize(
        buckets.rows(len(fed)),
        buckets.length(max(fed) + request.drafts),
        source_length=_source_length(request, backend, buckets),
    )
    if request.needs.exact_passes:
        return _dense(request, backend, session, buckets, dense._replace(slots=len(fed)))
    if _SMALL_CACHE.holds(dense) or not _may_page(request, backend):
        return _dense(request, backend, session, buckets, dense)

    block_counts = [blocks_for(tokens, DEFAULT_BLOCK_SIZE) for tokens in fed]
    paged = CacheSize(dense.slots, max(fed), sum(block_counts), DEFAULT_BLOCK_SIZE)
    room = _CACHE_SHARE * (free_memory(backend.model, runtime) + session.held()[1])
    if request.assistant is not None:
        own, drafting = (cache_bytes(runtime, each, paged) for each in (backend, request.assistant.backend))
        room *= own / (own + drafting)
    dense_fits = cache_bytes(runtime, backend, dense) <= room
    if not _is_ragged(request, buckets) and (dense_fits or dense.tokens <= paged.tokens):
        return _dense(request, backend, session, buckets, dense)

    # With some blocks to spare, it serves later calls too.
    rounded = paged._replace(capacity=dense.capacity, blocks=buckets.blocks(paged.blocks, DEFAULT_BLOCK_SIZE))
    allocated = rounded if cache_bytes(runtime, backend, rounded) <= room else paged
    ends = itertools.accumulate(block_counts, initial=0)
    blocks: list[Sequence[int]] = [range(start, end) for start, end in itertools.pairwise(ends)]
    prefills = _prefills(session, request, blocks, backend, buckets, paged=True)
    steps = StepShapes(buckets, DEFAULT_BLOCK_SIZE, window=backend.windows_read[0], drafts=request.drafts)
    return CallLayout(paged, allocated, blocks, prefills, buckets, steps)


def _for_beams(
    request: GenerateRequest, backend: ModelBackend, session: Session, buckets: Buckets
) -> CallLayout:
    """A dense cache. Its rows may have more columns than the model has positions."""
    columns = dataclasses.replace(buckets, max_length=None)
    if backend.why_no_beams(columns.length(request.longest_row)):
        columns = buckets
    size = CacheSize(
        buckets.rows(len(request.rows)),
        columns.length(request.longest_row),
        source_length=_source_length(request, backend, buckets),
    )
    return dataclasses.replace(_dense(request, backend, session, buckets, size), buckets=columns)


def _is_ragged(request: GenerateRequest, buckets: Buckets) -> bool:
    """Whether a step half way through the call would move fewer bytes with blocks."""
    lengths = [row.positions + request.max_new_tokens // 2 for row in request.rows]
    dense_reads = buckets.rows(len(lengths)) * buckets.length(max(lengths))
    paged_reads = sum(blocks_for(length, DEFAULT_BLOCK_SIZE) for length in lengths) * DEFAULT_BLOCK_SIZE
    return _BLOCK_TRAFFIC * paged_reads < dense_reads


def _may_page(request: GenerateRequest, backend: ModelBackend) -> bool:
    """Kernel and bucket options say how to attend over dense rows."""
    options = request.options
    asks_for_rows = options.model.kernel_options() or options.bucket_size > 0 or not options.bucket_internal
    return backend.attends_by_blocks and not asks_for_rows


def _dense(
    request: GenerateRequest, backend: ModelBackend, session: Session, buckets: Buckets, size: CacheSize
) -> CallLayout:
    blocks: list[Sequence[int]] = [[slot] for slot in range(len(request.rows))]
    prefills = _prefills(session, request, blocks, backend, buckets, paged=False)
    # A later chunk's padding may reach past the last position.
    needed = size._replace(capacity=max(size.capacity, *(prefill.shape.length for prefill in prefills)))
    allocated = _SMALL_CACHE if _SMALL_CACHE.holds(needed) else needed
    fixed_length = 0 if request.options.bucket_internal else size.capacity
    if not backend.cache_shapes:
        fixed_length = 1  # recurrent layers read no columns, so one graph serves every length
    return CallLayout(needed, allocated, blocks, prefills, buckets, fixed_length=fixed_length)


def _prefills(
    session: Session,
    request: GenerateRequest,
    blocks: Sequence[Sequence[int]],
    backend: ModelBackend,
    buckets: Buckets,
    paged: bool,
) -> list[Prefill]:
    rows = request.rows
    if request.needs.exact_prompts:
        return exact_prefills(rows, blocks, together=bool(request.needs.exact_passes))
    return session.prefills.plan(
        rows, request.reused, request.media, blocks, request.chunk_size, backend, buckets, paged
    )


def _source_length(request: GenerateRequest, backend: ModelBackend, buckets: Buckets) -> int:
    """The bucketed length of the encoder's output; 0 without an encoder."""
    source = request.prompts.source
    if source is None:
        return 0
    if not is_audio(backend.model):
        return buckets.prompt(max(source.lengths))
    return source.real.shape[1] if request.prompts.encoded else backend.model.config.max_source_positions
