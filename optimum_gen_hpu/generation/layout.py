"""Chooses a call's cache, gives each row its place in it, and plans the prefill."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from optimum_gen_hpu.cache.groups import DEFAULT_BLOCK_SIZE, MAIN, CacheGroup, RowPages, blocks_for
from optimum_gen_hpu.cache.layout import ring_size
from optimum_gen_hpu.execution.buckets import DEFAULT_CHUNK_SIZE, Buckets
from optimum_gen_hpu.execution.passes import layout_of
from optimum_gen_hpu.execution.plans import CacheSize, Prefill, Tier, positions_fed
from optimum_gen_hpu.execution.prefill_shapes import cut_before_groups
from optimum_gen_hpu.execution.runner import cache_bytes
from optimum_gen_hpu.models.backends.base import ModelBackend
from optimum_gen_hpu.runtime.device import Runtime

from .inputs import is_audio
from .prefills import Span, exact_prefills
from .ranks import free_memory
from .request import GenerateRequest
from .session import Session

_SMALL_CACHE = CacheSize(slots=8, capacity=256)  # all calls within this size share one
# Blocks take more kernels than dense rows do, so they must save much.
_WORTH_PAGING = 3
# Modelled for an 8B model on a Gaudi 2: those kernels cost a step as much as so many tokens cost a prefill,
# and a prefill of one token takes as long as so many steps need to read it.
_PAGED_STEP_TOKENS = 33
_READS_PER_PREFILL = 900
_CACHE_SHARE = 0.9  # of the memory that can be had; the passes need the rest


@dataclass(frozen=True)
class CallLayout:
    """Where a call's keys and values go, and the passes of its prefill, whose chunks have no blocks yet."""

    needed: CacheSize
    allocated: CacheSize  # if no cache holds what is needed
    rows: list[RowPages]
    prefills: list[Prefill]
    buckets: Buckets
    fixed_length: int = 0  # with `bucket_internal=False`
    shared_tokens: Sequence[int] = ()  # by row: those that the first of a prompt's copies stores for all
    shared: Tier | None = None  # their pages


def lay_out(
    request: GenerateRequest, backend: ModelBackend, session: Session, runtime: Runtime
) -> CallLayout:
    """A dense cache, unless blocks pay for shared prompts or for uneven rows, or only blocks fit."""
    buckets = Buckets(request.options.bucket_size, backend.max_length)
    if request.beams is not None:
        return _for_beams(request, backend, session, buckets)
    fed = [row.positions + request.max_new_tokens - 1 for row in request.rows]  # the last token takes no room
    backends = [backend, *([request.assistant.backend] if request.assistant else [])]
    dense = CacheSize(
        buckets.rows(len(fed)),
        buckets.length(max(fed) + request.drafts),
        source_length=_source_length(request, backend, buckets),
        drafts=request.drafts if any(each.state_shapes for each in backends) else 0,
    )
    dense = dense._replace(window_margin=_window_margin(request, backend, buckets, dense.capacity))
    if request.needs.exact_passes:
        return _dense(request, backend, session, buckets, dense._replace(slots=len(fed)))
    if _small_cache(dense).holds(dense) or not _may_page(request, backend):
        return _dense(request, backend, session, buckets, dense)

    shared = _shared_tokens(request)
    paged = dense._replace(capacity=max(fed), blocks=1, block_size=DEFAULT_BLOCK_SIZE)
    groups = list(layout_of(backend.cache_shapes, paged).groups)
    if request.assistant is not None:  # its keys and values lie in the main group's pages
        groups[MAIN] = CacheGroup()
    rows, pages, shared_pages = _give_pages(request, groups, paged.window_margin, shared)
    paged = paged._replace(blocks=pages)
    own = cache_bytes(runtime, backend, paged)
    drafting = sum(cache_bytes(runtime, each, paged.for_draft_model()) for each in backends[1:])
    room = _CACHE_SHARE * (free_memory(backend.model, runtime) + session.held()[1]) * own / (own + drafting)
    dense_fits = cache_bytes(runtime, backend, dense) <= max(room, own)
    if dense_fits and not _is_ragged(request, buckets) and not _is_worth_sharing(request, shared):
        return _dense(request, backend, session, buckets, dense)

    # With some blocks to spare, it serves later calls too.
    rounded = paged._replace(capacity=dense.capacity, blocks=buckets.blocks(pages, DEFAULT_BLOCK_SIZE))
    allocated = rounded if cache_bytes(runtime, backend, rounded) <= room else paged
    prefills = _prefills(session, request, backend, buckets, shared, paged=True)
    readers = dense.slots if len(rows) == request.copies else request.copies
    tier = Tier(buckets.blocks(shared_pages, DEFAULT_BLOCK_SIZE), readers) if shared_pages else None
    return CallLayout(paged, allocated, rows, prefills, buckets, shared_tokens=shared, shared=tier)


def _give_pages(
    request: GenerateRequest, groups: Sequence[CacheGroup], margin: int, shared: Sequence[int]
) -> tuple[list[RowPages], int, int]:
    """Each row's pages, their number, and how many of the first are shared. A window reuses a ring of them.

    The main group's are numbered in the order of their first use, so that a step reads the first in place.
    """
    size = DEFAULT_BLOCK_SIZE
    numbers = itertools.count()
    tables: list[list[list[int]]] = []  # by group, then by row
    shared_pages = 0
    for number, group in enumerate(groups):
        names = []  # by row and block: the row that it is stored for, its place in the ring, if it is shared
        first_use: dict[tuple[int, int, bool], tuple[bool, int]] = {}
        for slot, row in enumerate(request.rows):
            fed = row.positions + request.max_new_tokens - 1
            ring = group.keeps.most_blocks(fed, margin + 1, size)
            own = []
            for index in range(blocks_for(fed, size)):
                is_shared = index < shared[slot] // size
                own.append((slot - slot % request.copies * is_shared, index % ring, is_shared))
                first_use.setdefault(own[-1], (not is_shared, index * size - row.positions))
            names.append(own)
        in_order = sorted(first_use, key=first_use.__getitem__)
        pages = {name: list(itertools.islice(numbers, group.pages)) for name in in_order}
        tables.append([[page for name in own for page in pages[name]] for own in names])
        if number == MAIN:
            shared_pages = sum(is_shared for *_, is_shared in in_order)
    rows = [RowPages(main, [(0, pages) for pages in others]) for main, *others in zip(*tables, strict=True)]
    return rows, next(numbers), shared_pages


def _shared_tokens(request: GenerateRequest) -> list[int]:
    """By row: the whole blocks of a prompt that has copies. Each feeds the rest, for its logits."""
    rows = request.rows
    if request.copies == 1 or request.scorer or request.needs.exact_prompts or any(request.reused):
        return [0] * len(rows)
    shared = []
    for row, media in zip(rows, request.media or [None] * len(rows), strict=True):
        ends = range((row.positions - 1) // DEFAULT_BLOCK_SIZE * DEFAULT_BLOCK_SIZE, -1, -DEFAULT_BLOCK_SIZE)
        shared.append(
            next(end for end in ends if cut_before_groups(end, media.groups if media else ()) == end)
        )
    return shared


def _is_worth_sharing(request: GenerateRequest, shared: Sequence[int]) -> bool:
    saved = sum(shared) * (request.copies - 1) / request.copies
    steps = request.max_new_tokens - 1
    return saved * (1 + steps / _READS_PER_PREFILL) > steps * _PAGED_STEP_TOKENS


def _window_margin(request: GenerateRequest, backend: ModelBackend, buckets: Buckets, capacity: int) -> int:
    """0 unless that halves what a layer stores. A chunk is stored before it attends, so it needs room."""
    windows = [shape.window for shape in backend.cache_shapes if shape.window]
    if not windows or request.needs.exact_prompts:
        return 0
    chunk = request.chunk_size or DEFAULT_CHUNK_SIZE
    # No chunk ends inside any row's image, so images that overlap across rows count as one.
    groups = [group for media in request.media if media for group in media.groups]
    chunk += max((end - cut_before_groups(end - 1, groups) for _, end in groups), default=0)
    # The margin is also how far back the next turn can rewrite a cache that it is given.
    if not (request.turn and request.turn.keeps_cache):
        chunk = min(chunk, buckets.prompt(request.longest_prompt))
    margin = max(chunk, positions_fed(request.drafts) + 1)
    return margin if 2 * ring_size(min(windows), margin) <= capacity else 0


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
    """Whether a step half way through the call would read far less with blocks."""
    lengths = [row.positions + request.max_new_tokens // 2 for row in request.rows]
    dense_reads = buckets.rows(len(lengths)) * buckets.length(max(lengths))
    paged_reads = sum(blocks_for(length, DEFAULT_BLOCK_SIZE) for length in lengths) * DEFAULT_BLOCK_SIZE
    return _WORTH_PAGING * paged_reads < dense_reads


def _may_page(request: GenerateRequest, backend: ModelBackend) -> bool:
    """Kernel and bucket options say how to attend over dense rows."""
    options = request.options
    asks_for_rows = options.model.kernel_options() or options.bucket_size > 0 or not options.bucket_internal
    return backend.attends_by_blocks and not asks_for_rows


def _small_cache(needed: CacheSize) -> CacheSize:
    return _SMALL_CACHE._replace(drafts=needed.drafts)


def _dense(
    request: GenerateRequest, backend: ModelBackend, session: Session, buckets: Buckets, size: CacheSize
) -> CallLayout:
    rows = [RowPages([slot]) for slot in range(len(request.rows))]
    prefills = _prefills(session, request, backend, buckets, [0] * len(rows), paged=False)
    # A later chunk's padding may reach past the last position.
    lengths = (prefill.shape.length for prefill in prefills if not prefill.shape.tile)
    needed = size._replace(capacity=max([size.capacity, *lengths]))
    allocated = _small_cache(needed) if _small_cache(needed).holds(needed) else needed
    fixed_length = 0 if request.options.bucket_internal else size.capacity
    if not backend.cache_shapes:
        fixed_length = 1  # recurrent layers read no columns, so one graph serves every length
    return CallLayout(needed, allocated, rows, prefills, buckets, fixed_length)


def _prefills(
    session: Session,
    request: GenerateRequest,
    backend: ModelBackend,
    buckets: Buckets,
    shared: Sequence[int],
    paged: bool,
) -> list[Prefill]:
    """The first of a prompt's copies feeds the `shared` tokens. Then each row feeds the rest."""
    rows = request.rows
    if request.needs.exact_prompts:
        return exact_prefills(rows, together=bool(request.needs.exact_passes))
    once = [Span(slot, 0, end) for slot, end in enumerate(shared) if end and not slot % request.copies]
    rest = [
        Span(slot, max(shared[slot], request.reused[slot]), row.positions) for slot, row in enumerate(rows)
    ]
    return [
        prefill
        for spans in filter(None, (once, rest))
        for prefill in session.prefills.plan(
            rows, spans, request.media, request.chunk_size, backend, buckets, paged
        )
    ]


def _source_length(request: GenerateRequest, backend: ModelBackend, buckets: Buckets) -> int:
    """The bucketed length of the encoder's output; 0 without an encoder."""
    source = request.prompts.source
    if source is None:
        return 0
    if not is_audio(backend.model):
        return buckets.prompt(max(source.lengths))
    return source.real.shape[1] if request.prompts.encoded else backend.model.config.max_source_positions
