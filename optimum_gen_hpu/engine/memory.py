"""Sizes the pool of blocks from the device's free memory, less what the passes need."""

import bisect
import dataclasses
from collections import Counter

from optimum_gen_hpu.attention.functions import QUERY_TILE, WORKSPACE_BYTES
from optimum_gen_hpu.attention.sparse import MOST_PRODUCTS
from optimum_gen_hpu.cache.groups import blocks_for
from optimum_gen_hpu.cache.offload import BYTES_IN_FLIGHT
from optimum_gen_hpu.execution.head_passes import STATES_KEPT
from optimum_gen_hpu.execution.passes import SCORED_AT_ONCE
from optimum_gen_hpu.execution.plans import Shape
from optimum_gen_hpu.execution.prefill_shapes import PREFILL_CONTEXT
from optimum_gen_hpu.execution.step_shapes import window_blocks
from optimum_gen_hpu.models.backends.base import ModelBackend, Speedup
from optimum_gen_hpu.models.inspect.tower import describe_tower
from optimum_gen_hpu.models.patches.rotary import LARGEST_SHIFT
from optimum_gen_hpu.params import MAX_BAD_WORD_TOKENS, MAX_RULES
from optimum_gen_hpu.runtime.device import QUEUED_BYTES

from .sizes import EngineSizes

_FLOAT32 = 4
_INT64 = 8
# Float32 copies of [rows, vocabulary] that the fullest sampler has at once.
_SAMPLER_COPIES = 20
_STATE_COPIES = 8
_READER_COPIES = 2
_SHORTEST_SCAN_RUN = 32
_LONGEST_SCAN_RUN = 256
# A card is reported to keep so much in a graph, for each block of 128 tokens that it reads in each layer.
_GRAPH_BYTES_PER_TOKEN = 20 * 2**10 // 128
# There is room for so many of the largest graphs. If all of them take more, `GraphCache` drops some.
_LARGEST_GRAPHS = 2
# Prefills get graphs, the smallest first, within this share of the free memory. Beyond so many tokens, the
# card is modelled to take longer for an 8B model's layer than the host does, even in FP8.
_PREFILL_GRAPHS_SHARE = 1 / 32
_MOST_CAPTURED_TOKENS = 1024
_LAYERS_IN_FLIGHT = 2  # of a paced prefill
# The bridge's allocator and recipes need room too, and nothing here can count that.
USABLE_SHARE = 0.9
# Snapshots for each slot. A conversation needs two, and one more while it runs. Where memory is short, they
# take from an eighth to a quarter of the pool's.
_FEWEST_SNAPSHOTS = 3
_MOST_SNAPSHOTS = 8
_MOST_SNAPSHOTS_OF_ALL = 4096


def with_prefill_graphs(backend: ModelBackend, sizes: EngineSizes, free_bytes: int) -> EngineSizes:
    """For an engine that captures HPU graphs."""
    candidates = (
        dataclasses.replace(sizes, captured_tokens=tokens)
        for tokens in reversed(sizes.prefill_shapes.widths())
        if tokens <= _MOST_CAPTURED_TOKENS
    )
    most = _PREFILL_GRAPHS_SHARE * free_bytes
    return next((each for each in candidates if _prefill_graph_bytes(backend, each) <= most), sizes)


def fit_pool(
    backend: ModelBackend,
    wanted: EngineSizes,
    kv_cache_bytes: int | None,
    free_bytes: int,
    draft: ModelBackend | None = None,
    row_tokens: int | None = None,
) -> EngineSizes:
    """`wanted` with the pages and snapshots that it gets, and a `max_length` that one sequence can reach.

    Sharing a cache costs each layer up to three collectives, so ranks do it only if they are short of room:
    for a full batch at its full length, or else for one such sequence and for rows of `row_tokens` each.
    """
    fitted = _fit_pages(backend, wanted, kv_cache_bytes, free_bytes, draft)
    needed = wanted.blocks
    if row_tokens is not None:
        batch = wanted.slots * wanted.pages_for(row_tokens, is_prefilling=False)
        needed = min(needed, max(batch, wanted.pages_for(wanted.max_length - 1)))
    if fitted.blocks >= needed or backend.sharing_ranks == wanted.ranks:
        return fitted
    return _fit_pages(backend, wanted.shared_by(backend.sharing_ranks), kv_cache_bytes, free_bytes, draft)


def _fit_pages(
    backend: ModelBackend,
    wanted: EngineSizes,
    kv_cache_bytes: int | None,
    free_bytes: int,
    draft: ModelBackend | None,
) -> EngineSizes:
    page_bytes = _page_bytes(wanted, draft)
    snapshot_bytes = wanted.state_bytes if wanted.reuses_prefixes else 0
    snapshots = _MOST_SNAPSHOTS * wanted.slots if snapshot_bytes else 0
    if kv_cache_bytes is not None:
        budget = kv_cache_bytes
    else:
        budget = _free_for_pool(backend, wanted, snapshots * snapshot_bytes, free_bytes, draft)
    if not backend.cache_shapes:
        # A page only stands for a sequence's tokens, and holds a draft model's keys and values. `ModelRunner`
        # checks that the states fit.
        left = max(budget - wanted.slots * page_bytes, 0)
        snapshots = left // (snapshot_bytes + page_bytes) if snapshot_bytes else 0
        snapshots = min(snapshots, _MOST_SNAPSHOTS_OF_ALL)
        return _with_snapshots(dataclasses.replace(wanted, blocks=wanted.slots + snapshots), snapshots)

    if snapshot_bytes and (
        kv_cache_bytes is not None or budget < wanted.blocks * page_bytes + snapshots * snapshot_bytes
    ):
        fitting = budget // snapshot_bytes
        snapshots = min(
            max(_FEWEST_SNAPSHOTS * wanted.slots, fitting // 8), fitting // 4, _MOST_SNAPSHOTS_OF_ALL
        )
        # They never shorten the longest sequence.
        left = budget - wanted.pages_for(wanted.max_length - 1) * page_bytes
        snapshots = max(min(snapshots, left // snapshot_bytes), 0)
    blocks = (budget - snapshots * snapshot_bytes) // page_bytes
    # The last new token is never fed, so it takes no room.
    longest = bisect.bisect_right(range(1, wanted.max_length), blocks, key=wanted.pages_for)
    if not blocks or blocks < wanted.pages_for(1):
        needed = wanted.pages_for(1) * page_bytes
        if kv_cache_bytes is not None:
            raise ValueError(
                f"`kv_cache_bytes={kv_cache_bytes}` is less than one block of {wanted.block_size} tokens, "
                f"which takes {needed} bytes."
            )
        needed += _beside_pool(backend, dataclasses.replace(wanted, blocks=1), draft)
        raise MemoryError(
            f"The passes alone need {needed / 2**30:.2f} GiB, but only {free_bytes / 2**30:.2f} GiB "
            "is free. Lower `max_batch_size`, `max_model_len` or `prefill_chunk_size`"
            + (", or `max_image_tokens`." if describe_tower(backend.model, wanted.image_tokens) else ".")
        )
    return _with_snapshots(dataclasses.replace(wanted, blocks=blocks, max_length=longest + 1), snapshots)


def _with_snapshots(sizes: EngineSizes, snapshots: int) -> EngineSizes:
    reuses_prefixes = sizes.reuses_prefixes and bool(snapshots or not sizes.state_bytes)
    return dataclasses.replace(sizes, snapshots=snapshots, reuses_prefixes=reuses_prefixes)


def _free_for_pool(
    backend: ModelBackend,
    wanted: EngineSizes,
    for_snapshots: int,
    free_bytes: int,
    draft: ModelBackend | None,
) -> int:
    """A step may read the whole pool, so the passes need more beside a larger one."""
    page_bytes = _page_bytes(wanted, draft)

    def left(blocks: int) -> int:
        return int(free_bytes * USABLE_SHARE) - _beside_pool(
            backend, dataclasses.replace(wanted, blocks=blocks), draft
        )

    beside_all = max(left(wanted.blocks), 0)
    if beside_all >= wanted.blocks * page_bytes:
        return min(beside_all, wanted.blocks * page_bytes + for_snapshots)
    # What fits beside the passes of too large a pool is a lower bound, which gives an upper one in turn.
    fewest = beside_all // page_bytes
    most = min(left(max(fewest, 1)) // page_bytes, wanted.blocks)
    more = bisect.bisect_left(
        range(fewest + 1, most + 1), True, key=lambda count: count * page_bytes > left(count)
    )
    return (fewest + more) * page_bytes


def graph_allowance(
    backend: ModelBackend, sizes: EngineSizes, free_bytes: int, draft: ModelBackend | None
) -> int:
    """What the model's graphs may hold: their share of `pass_bytes`, and whatever the pool has left over."""
    return _graph_bytes(backend, sizes) + max(left_over(backend, sizes, free_bytes, draft), 0)


def left_over(backend: ModelBackend, sizes: EngineSizes, free_bytes: int, draft: ModelBackend | None) -> int:
    """The bytes that the pool and the passes leave. It is negative if they do not fit."""
    pool = sizes.blocks * _page_bytes(sizes, draft) + sizes.snapshots * sizes.state_bytes
    return int(free_bytes * USABLE_SHARE) - pool - _beside_pool(backend, sizes, draft)


def _beside_pool(backend: ModelBackend, sizes: EngineSizes, draft: ModelBackend | None) -> int:
    """A draft model's passes take turns with the model's, but its graphs, tables and states stay."""
    own = pass_bytes(backend, sizes)
    if draft is None:
        return own
    return (
        own
        + _graph_bytes(draft, sizes.for_draft_model(draft))
        + _rotary_bytes(draft, sizes)
        + live_state_bytes(draft, sizes)
    )


def _page_bytes(sizes: EngineSizes, draft: ModelBackend | None) -> int:
    shapes = draft.cache_shapes if draft else ()
    return sizes.page_bytes + sizes.block_size * sum(shape.bytes_per_token for shape in shapes)


def live_state_bytes(backend: ModelBackend, sizes: EngineSizes) -> int:
    """Of the slots' recurrent states, which are no part of the pool."""
    return (sizes.cache_size.state_lines.spare + 1) * backend.state_bytes


def pass_bytes(backend: ModelBackend, sizes: EngineSizes) -> int:
    """An upper estimate, from shapes, of all that an engine holds beside the weights and the pool.

    A card runs each recipe in one workspace, which grows to the largest need and stays so. Beside that lie
    the lasting tables, the graphs, and the tensors of the prefill layers that are in flight.
    """
    rows = sizes.slots * (1 + sizes.drafts)
    logits = rows * backend.logits_size * _FLOAT32
    histories = rows * sizes.max_length * _INT64
    rules = rows * MAX_RULES * (MAX_BAD_WORD_TOKENS + 4) * _INT64
    # The logits have a buffer for each bucket of rows.
    tables = 3 * logits + histories + rules + live_state_bytes(backend, sizes) + _rotary_bytes(backend, sizes)
    if sizes.has_head:
        tables += (sizes.slots + 1) * STATES_KEPT * backend.text_config.hidden_size * _FLOAT32
    if sizes.host_bytes:  # what is on its way, and the graphs' own copy for each direction
        tables += min(BYTES_IN_FLIGHT, sizes.host_bytes) + 3 * (sizes.page_bytes + sizes.state_bytes)
    sampler = _SAMPLER_COPIES * logits + 7 * histories + 3 * rules
    # A tile's logits in the model's dtype and in float32, and their logarithms.
    scoring = 3 * SCORED_AT_ONCE * backend.logits_size * _FLOAT32
    step = layer = backend.copied_bytes + _scan_bytes(backend, sizes)
    masked = 0
    if backend.cache_shapes:
        step += _step_bytes(backend, sizes)
        layer += _prefill_bytes(backend, sizes)
        masked = _masked_attention_bytes(backend, sizes)
    else:
        layer += backend.layer_bytes(sizes.chunk_size)
    unpaced = min(backend.text_config.num_hidden_layers * layer, QUEUED_BYTES)
    in_flight = max(_LAYERS_IN_FLIGHT * layer, unpaced)
    if tower := describe_tower(backend.model, sizes.image_tokens):  # it takes turns with the passes
        masked = max(masked, tower.attention_bytes)
        in_flight = max(in_flight, _LAYERS_IN_FLIGHT * tower.layer_bytes)
    return tables + max(masked, step, sampler, scoring) + in_flight + _graph_bytes(backend, sizes)


def _scan_bytes(backend: ModelBackend, sizes: EngineSizes) -> int:
    """One recurrent layer's copies of its states: a few for each row, or for each run of a scan."""
    largest = max((shape.bytes for shape in backend.state_shapes.values()), default=0)
    copies = _STATE_COPIES * (sizes.slots * (1 + sizes.drafts) + sizes.chunk_size // _SHORTEST_SCAN_RUN)
    # A scan by heads relates each token to the others of its chunk.
    heads = max((shape.size[0] for shape in backend.state_shapes.values() if len(shape.size) == 3), default=0)
    pairs = _STATE_COPIES * sizes.chunk_size * _LONGEST_SCAN_RUN * heads * _FLOAT32
    return copies * largest + pairs


def _prefill_extent(sizes: EngineSizes) -> tuple[int, int, int]:
    """The most that a prefill has of tokens, of columns in one row, and of columns in all its rows."""
    shapes = sizes.prefill_shapes
    columns = shapes.buckets.max_length or 0
    context = min(max(PREFILL_CONTEXT, columns), sizes.slots * columns)
    if sizes.query_heads and not sizes.exact_prompts:  # it has only one tile of them at a time
        columns = min(columns, max(shapes.largest_tile(1, 1), shapes.widest))
        context = min(context, max(shape.rows * shape.length for shape in shapes.all_shapes()))
    return min(sizes.chunk_size, sizes.slots * shapes.widest), columns, context


def _is_fused(backend: ModelBackend) -> bool:
    has_softcap = getattr(backend.text_config, "attn_logit_softcapping", None)
    return backend.uses_our_attention and not has_softcap and Speedup.ATTENTION not in backend.turned_off


def _masked_attention_bytes(backend: ModelBackend, sizes: EngineSizes) -> int:
    """The workspace of FusedSDPA under a mask, which no count of tensors shows."""
    tokens, columns, _ = _prefill_extent(sizes)
    return (
        min(_FLOAT32 * backend.query_heads * tokens * columns, WORKSPACE_BYTES) if _is_fused(backend) else 0
    )


def _rotary_bytes(backend: ModelBackend, sizes: EngineSizes) -> int:
    """A table of cosines and one of sines, for each kind of layer."""
    positions = sizes.max_length + (LARGEST_SHIFT if backend.language_model else 0)
    return 2 * positions * _FLOAT32 * sum(shape.key_size for shape in set(backend.cache_shapes))


def _prefill_bytes(backend: ModelBackend, sizes: EngineSizes) -> int:
    """Of one layer."""
    tokens, columns, context = _prefill_extent(sizes)
    widest = sizes.prefill_shapes.widest
    # Pairs of a query and a key in one mask. Only unfused attention has scores for each of them.
    pairs = min(
        (min(QUERY_TILE, widest) if backend.uses_our_attention else widest) * context, tokens * columns
    )
    scores = 0 if _is_fused(backend) else _FLOAT32 * backend.query_heads * pairs
    if backend.uses_our_attention:
        scores = min(scores, WORKSPACE_BYTES)
    held = backend.layer_bytes(tokens) + _context_bytes(backend, sizes, context)
    if latents := [shape for shape in backend.cache_shapes if shape.is_latent]:  # which a tile expands
        held += context * backend.query_heads * latents[0].key_size * latents[0].dtype.itemsize
    if chosen := max(shape.chosen for shape in backend.cache_shapes):
        shapes = sizes.prefill_shapes.all_shapes()
        ranked = max(shape.tokens * (chosen + max(shape.length, shape.width)) for shape in shapes)
        # The best scores so far beside a tile's, with their places; then a mask for the tile.
        held += ranked * (3 * _FLOAT32 + 2 * _INT64) + _index_bytes(backend, ranked, is_prefill=True)
    return held + 2 * _FLOAT32 * pairs + 4 * scores


def _index_bytes(backend: ModelBackend, pairs: int, is_prefill: bool) -> int:
    """An indexer's products for so many pairs of a query and a token, and those with its heads' weights."""
    products = max(pairs * shape.index_heads // shape.stride for shape in backend.cache_shapes)
    return 3 * _FLOAT32 * (min(products, MOST_PRODUCTS) if is_prefill else products)


def _step_bytes(backend: ModelBackend, sizes: EngineSizes) -> int:
    width = 1 + sizes.drafts
    head_size = max(shape.key_size for shape in backend.cache_shapes)
    # Each reader of a block has scores, and a copy of its row's queries and results.
    per_head = sizes.block_size + head_size * sizes.ranks  # a shared block meets the heads of all ranks
    per_reader = _READER_COPIES * _FLOAT32 * backend.query_heads * width * per_head
    needs = []
    for shape in sizes.step_shapes.all_shapes(width):
        read = _blocks_by_layer(backend, sizes, shape)
        gathered = max(blocks * is_gathered for blocks, is_gathered in read)
        readers = max(shape.readers, gathered)
        scores = _index_bytes(backend, shape.tokens * shape.length // sizes.ranks, is_prefill=False)
        needs.append(
            _context_bytes(backend, sizes, gathered * sizes.block_size) + readers * per_reader + scores
        )
    return backend.layer_bytes(sizes.slots * width) + max(needs)


def _blocks_by_layer(backend: ModelBackend, sizes: EngineSizes, shape: Shape) -> Counter[tuple[int, bool]]:
    """How many layers read so many blocks in this step, with whether they gather them."""
    whole_rows = shape.rows * blocks_for(shape.length, sizes.block_size)
    counts: Counter[tuple[int, bool]] = Counter()
    widest = max((each.entry_bytes for each in backend.cache_shapes), default=1)
    for layer, layers in Counter(backend.cache_shapes).items():
        window = layer.window
        if layer.chosen:
            counts[blocks_for(shape.tokens * min(layer.chosen, shape.length), sizes.block_size), True] += (
                layers
            )
        elif layer.index_heads or layer.stride > 1:  # in blocks of the widest layer
            counts[blocks_for(whole_rows * layer.bytes_per_token, widest * sizes.ranks), True] += layers
        elif window and not shape.blocks and sizes.is_sparse:
            counts[
                min(whole_rows, shape.rows * blocks_for(window + shape.width, sizes.block_size)), True
            ] += layers
        elif window is None or window == sizes.window or not shape.blocks:
            counts[shape.blocks or whole_rows, not shape.in_place] += layers
        else:
            counts[window_blocks(shape, window, sizes.block_size), True] += layers
    return counts


def _graph_bytes(backend: ModelBackend, sizes: EngineSizes) -> int:
    """Each graph keeps the hidden states between its layers' recipes, and more for the keys that it reads."""
    if not sizes.has_hpu_graphs:
        return 0
    step_shapes = sizes.step_shapes
    shapes = [shape for width in sizes.step_widths for shape in step_shapes.all_shapes(width)]
    read = [
        sum(blocks * layers for (blocks, _), layers in _blocks_by_layer(backend, sizes, shape).items())
        for shape in shapes
    ]
    tokens = sizes.block_size // (1 if sizes.is_sparse else sizes.ranks)
    kept = min(sum(read), _LARGEST_GRAPHS * max(read)) * tokens * _GRAPH_BYTES_PER_TOKEN
    positions = sum(shape.tokens for shape in shapes)
    return positions * _hidden_bytes(backend) + kept + _prefill_graph_bytes(backend, sizes)


def _prefill_graph_bytes(backend: ModelBackend, sizes: EngineSizes) -> int:
    shapes = sizes.prefill_shapes.all_shapes() if sizes.captured_tokens else ()
    return sum(
        shape.tokens * _hidden_bytes(backend) + shape.rows * backend.logits_size * _FLOAT32
        for shape in shapes
        if not shape.length and shape.tokens <= sizes.captured_tokens
    )


def _hidden_bytes(backend: ModelBackend) -> int:
    """Of one position, after every layer."""
    config = backend.text_config
    return int(config.num_hidden_layers * config.hidden_size * backend.model.dtype.itemsize)


def _context_bytes(backend: ModelBackend, sizes: EngineSizes, tokens: int) -> int:
    """One layer's keys and values, gathered. A model's own attention repeats and widens them."""
    shape = max(backend.cache_shapes, key=lambda shape: shape.entry_bytes)
    codes = tokens * shape.entry_bytes if shape.in_fp8 else 0
    shape = shape._replace(in_fp8=False)  # a prefill widens them
    gathered = codes + 2 * tokens * shape.entry_bytes
    if sizes.by_blocks or sizes.is_sparse or not shape.value_size:
        return gathered
    return gathered + 2 * tokens * backend.query_heads * (shape.key_size + shape.value_size) * _FLOAT32
