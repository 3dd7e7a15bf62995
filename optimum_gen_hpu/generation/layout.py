"""Decides where a call's keys and values go, and plans its passes. No device work happens here."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from ..cache.blocks import DEFAULT_BLOCK_SIZE, blocks_for
from ..decoding.buckets import DEFAULT_CHUNK_SIZE, Buckets
from ..decoding.decoder import cache_bytes
from ..decoding.planning import PrefillPlanner, StepPlanner
from ..decoding.plans import CacheSize, Chunk, Prefill, Shape, StepRow
from ..models.adapter import Adapter
from ..runtime.device import Runtime
from .request import GenerateRequest

_SMALL_CACHE = CacheSize(slots=8, capacity=256)  # all calls within this size share one
# No running row waits for a prefill here, so a pass may be larger than the engine's.
_PASS_TOKENS = 4 * DEFAULT_CHUNK_SIZE
# A dense cache is read in place. Blocks are read, written by the gather, and read again.
_BLOCK_TRAFFIC = 3


@dataclass
class CallLayout:
    needed: CacheSize
    allocated: CacheSize  # if no cache holds what is needed
    blocks: list[Sequence[int]]  # by row
    prefills: list[Prefill]
    buckets: Buckets
    step_planner: StepPlanner | None = None  # for a paged cache
    fixed_length: int = 0  # with `bucket_internal=False`

    def step_shape(self, rows: Sequence[StepRow], width: int) -> Shape:
        if self.step_planner is not None:
            return self.step_planner.shape(rows, width)
        # Drafts that have no place in the cache still count as columns for a model's own attention.
        columns = max(row.last for row in rows) + width
        length = min(self.buckets.length(columns), self.needed.capacity)
        return Shape(self.needed.slots, width, self.fixed_length or length)


def lay_out(request: GenerateRequest, adapter: Adapter, runtime: Runtime) -> CallLayout:
    """A dense cache, unless the rows are so uneven that blocks move fewer bytes or are needed to fit."""
    buckets = Buckets(request.options.bucket_size, adapter.max_length)
    dense = _dense(request, adapter, buckets)
    if dense.allocated == _SMALL_CACHE or not _may_page(request, adapter):
        return dense
    half_way = [row.positions + request.max_new_tokens // 2 for row in request.rows]
    dense_reads = dense.needed.slots * buckets.length(max(half_way))
    paged_reads = sum(blocks_for(length, DEFAULT_BLOCK_SIZE) for length in half_way) * DEFAULT_BLOCK_SIZE
    paged = _paged(request, adapter, buckets, runtime)
    is_large = cache_bytes(runtime, adapter, dense.needed) > runtime.memory_stats()["Limit"] // 2
    if _BLOCK_TRAFFIC * paged_reads < dense_reads or (is_large and paged.needed.tokens < dense.needed.tokens):
        return paged
    return dense


def _may_page(request: GenerateRequest, adapter: Adapter) -> bool:
    """Kernel and bucket options say how to attend over dense rows."""
    options = request.options
    asks_for_rows = options.model.kernel_options() or options.bucket_size > 0 or not options.bucket_internal
    return adapter.uses_our_attention and not asks_for_rows


def _fed_tokens(request: GenerateRequest) -> list[int]:
    """By row. The last new token is never fed, so it takes no room."""
    return [row.positions + request.max_new_tokens - 1 for row in request.rows]


def _dense(request: GenerateRequest, adapter: Adapter, buckets: Buckets) -> CallLayout:
    blocks: list[Sequence[int]] = [[slot] for slot in range(len(request.rows))]
    prefills = _plan_prefills(request, adapter, buckets, blocks)
    length = buckets.length(max(_fed_tokens(request)) + request.drafts)
    capacity = max(length, *(prefill.shape.length for prefill in prefills))
    slots = buckets.rows(len(blocks))
    needed = CacheSize(slots, capacity, source_length=_source_length(request, adapter, buckets))
    allocated = _SMALL_CACHE if _SMALL_CACHE.holds(needed) else needed
    fixed_length = 0 if request.options.bucket_internal else length
    return CallLayout(needed, allocated, blocks, prefills, buckets, fixed_length=fixed_length)


def _paged(request: GenerateRequest, adapter: Adapter, buckets: Buckets, runtime: Runtime) -> CallLayout:
    fed = _fed_tokens(request)
    ends = list(itertools.accumulate(blocks_for(tokens, DEFAULT_BLOCK_SIZE) for tokens in fed))
    blocks: list[Sequence[int]] = [range(start, end) for start, end in itertools.pairwise([0, *ends])]
    needed = CacheSize(buckets.rows(len(blocks)), max(fed), ends[-1], DEFAULT_BLOCK_SIZE)
    allocated = needed._replace(
        capacity=buckets.length(needed.capacity), blocks=buckets.blocks(needed.blocks, DEFAULT_BLOCK_SIZE)
    )
    with runtime.launch():
        planner = StepPlanner(buckets, DEFAULT_BLOCK_SIZE, window=adapter.windows_read[0])
    prefills = _plan_prefills(request, adapter, buckets, blocks)
    return CallLayout(needed, allocated, blocks, prefills, buckets, planner)


def _plan_prefills(
    request: GenerateRequest, adapter: Adapter, buckets: Buckets, blocks: list[Sequence[int]]
) -> list[Prefill]:
    """Every row's first chunk, then every row's second, and so on."""
    prompts = [row.history or [0] * row.positions for row in request.rows]
    widest = buckets.prompt(request.longest_prompt)
    if adapter.takes_chunks:
        widest = request.chunk_size or DEFAULT_CHUNK_SIZE
    planner = PrefillPlanner(buckets, widest, _PASS_TOKENS)
    prefills = []
    for start in range(0, request.longest_prompt, widest):
        end = start + widest
        chunks = [
            Chunk(slot, blocks[slot], prompt[start:end], start, is_last=len(prompt) <= end)
            for slot, prompt in enumerate(prompts)
            if len(prompt) > start
        ]
        if request.prompts.source is None:
            prefills += planner.group(chunks)
        else:
            # Row i attends to row i of the encoder's output.
            prefills.append(Prefill(chunks, planner.shape(chunks), is_last=True))
    return prefills


def _source_length(request: GenerateRequest, adapter: Adapter, buckets: Buckets) -> int:
    """The bucketed length of the encoder's output; 0 without an encoder."""
    source = request.prompts.source
    if source is None:
        return 0
    if not is_audio(adapter):
        return buckets.prompt(max(source.lengths))
    return source.real.shape[1] if request.prompts.encoded else adapter.model.config.max_source_positions


def is_audio(adapter: Adapter) -> bool:
    return adapter.model.main_input_name == "input_features"
