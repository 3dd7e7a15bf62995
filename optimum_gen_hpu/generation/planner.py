"""Decides where a call's keys and values go, and plans its passes. No device work happens here."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from optimum_gen_hpu.cache.blocks import DEFAULT_BLOCK_SIZE, blocks_for
from optimum_gen_hpu.execution.buckets import Buckets
from optimum_gen_hpu.execution.plans import CacheSize, Prefill, Shape, StepRow
from optimum_gen_hpu.execution.runner import cache_bytes
from optimum_gen_hpu.execution.shapes import StepShapes
from optimum_gen_hpu.models.backends.base import ModelBackend
from optimum_gen_hpu.runtime.device import Runtime

from .inputs import is_audio
from .prefills import exact_prefills
from .ranks import free_memory
from .request import GenerateRequest
from .session import Session

_SMALL_CACHE = CacheSize(slots=8, capacity=256)  # all calls within this size share one
# A dense cache is read in place. Blocks are read, written by the gather, and read again.
_BLOCK_TRAFFIC = 3
_CACHE_SHARE = 0.9  # of the memory that can be had; the passes need the rest


@dataclass
class CallLayout:
    needed: CacheSize
    allocated: CacheSize  # if no cache holds what is needed
    blocks: list[Sequence[int]]  # by row
    prefills: list[Prefill]
    buckets: Buckets
    step_shapes: StepShapes | None = None  # for a paged cache
    fixed_length: int = 0  # with `bucket_internal=False`
    drafts: int = 0

    def step_shape(self, rows: Sequence[StepRow], width: int) -> Shape:
        if self.step_shapes is not None:
            return self.step_shapes.shape(rows, width)
        # Drafts that have no place in the cache still count as columns for a model's own attention.
        columns = max(row.last for row in rows) + width
        length = min(self.buckets.length(columns), self.needed.capacity)
        return Shape(self.needed.slots, width, self.fixed_length or length, drafts=self.drafts)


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
    planner = StepShapes(buckets, DEFAULT_BLOCK_SIZE, window=backend.windows_read[0], drafts=request.drafts)
    return CallLayout(paged, allocated, blocks, prefills, buckets, planner)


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
    return CallLayout(
        needed, allocated, blocks, prefills, buckets, fixed_length=fixed_length, drafts=request.drafts
    )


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
