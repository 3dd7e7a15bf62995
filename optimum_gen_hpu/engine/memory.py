"""Sizes the pool of blocks from the device's free memory, less what the passes need."""

import bisect
import dataclasses

from optimum_gen_hpu.attention.functions import QUERY_TILE, WORKSPACE_BYTES
from optimum_gen_hpu.cache.blocks import blocks_for
from optimum_gen_hpu.execution.passes import SCORED_AT_ONCE
from optimum_gen_hpu.execution.runner import state_bytes
from optimum_gen_hpu.execution.shapes import PREFILL_CONTEXT
from optimum_gen_hpu.models.backends.base import QUEUED_BYTES, ModelBackend, Speedup
from optimum_gen_hpu.models.backends.latent import HEADS_AT_ONCE
from optimum_gen_hpu.models.families import rank_count
from optimum_gen_hpu.models.patches.rotary import LARGEST_SHIFT
from optimum_gen_hpu.params import MAX_BAD_WORD_TOKENS, MAX_RULES

from .sizes import EngineSizes

_FLOAT32 = 4
_INT64 = 8
# Float32 copies of [rows, vocabulary] that the fullest sampler has at once.
_SAMPLER_COPIES = 20
_STATE_COPIES = 8
_SHORTEST_SCAN_RUN = 32
_LONGEST_SCAN_RUN = 256
# A card is reported to keep so much in a graph, for each block of 128 tokens that it reads in each layer.
_GRAPH_BYTES_PER_TOKEN = 20 * 2**10 // 128
# There is room for so many of the largest graphs. If all of them take more, `GraphCache` drops some.
_LARGEST_GRAPHS = 2
_LAYERS_IN_FLIGHT = 2  # of a paced prefill
# The bridge's allocator and recipes need room too, and nothing here can count that.
USABLE_SHARE = 0.9


def fit_pool(
    backend: ModelBackend,
    wanted: EngineSizes,
    kv_cache_bytes: int | None,
    free_bytes: int,
    draft: ModelBackend | None = None,
) -> EngineSizes:
    """`wanted` with the blocks that it gets, and a `max_length` that one sequence can reach in them."""
    block_bytes = _block_bytes(backend, wanted) + (_block_bytes(draft, wanted) if draft else 0)
    if not block_bytes:
        return wanted  # its layers are all recurrent, and `ModelRunner` checks that their states fit
    if kv_cache_bytes is not None:
        blocks = kv_cache_bytes // block_bytes
        if not blocks:
            raise ValueError(
                f"`kv_cache_bytes={kv_cache_bytes}` is less than one block of {wanted.block_size} tokens, "
                f"which takes {block_bytes} bytes."
            )
    else:

        def needed(blocks: int) -> int:
            """A step may read the whole pool, so the passes need more beside a larger one."""
            sizes = dataclasses.replace(wanted, blocks=blocks)
            return blocks * block_bytes + pass_bytes(backend, sizes) + _draft_bytes(draft, sizes)

        blocks = bisect.bisect_right(range(1, wanted.blocks + 1), free_bytes * USABLE_SHARE, key=needed)
        if not blocks:
            raise MemoryError(
                f"The passes alone need {needed(1) / 2**30:.2f} GiB, but only {free_bytes / 2**30:.2f} GiB "
                "is free. Lower `max_batch_size`, `max_model_len` or `prefill_chunk_size`."
            )
    # The last new token is never fed, so it takes no room.
    max_length = min(wanted.max_length, blocks * wanted.block_size + 1)
    return dataclasses.replace(wanted, blocks=blocks, max_length=max_length)


def graph_allowance(
    backend: ModelBackend, sizes: EngineSizes, free_bytes: int, draft: ModelBackend | None
) -> int:
    """What the steps' graphs may hold: their share of `pass_bytes`, and whatever the pool has left over."""
    pool = sizes.blocks * (_block_bytes(backend, sizes) + (_block_bytes(draft, sizes) if draft else 0))
    left_over = (
        int(free_bytes * USABLE_SHARE) - pool - pass_bytes(backend, sizes) - _draft_bytes(draft, sizes)
    )
    return _graph_bytes(backend, sizes) + max(left_over, 0)


def _draft_bytes(draft: ModelBackend | None, sizes: EngineSizes) -> int:
    """Its passes take turns with the model's, but its graphs and tables stay."""
    return _graph_bytes(draft, sizes.for_draft_model(draft)) + _rotary_bytes(draft, sizes) if draft else 0


def _block_bytes(backend: ModelBackend, sizes: EngineSizes) -> int:
    return sizes.block_size * sum(shape.bytes_per_token for shape in backend.cache_shapes)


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
    tables = (
        3 * logits + histories + rules + state_bytes(backend, sizes.slots) + _rotary_bytes(backend, sizes)
    )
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
    return tables + max(masked, step, sampler, scoring) + in_flight + _graph_bytes(backend, sizes)


def _scan_bytes(backend: ModelBackend, sizes: EngineSizes) -> int:
    """One recurrent layer's copies of its states: a few for each row, or for each run of a scan."""
    largest = max((shape.bytes for shape in backend.state_shapes.values()), default=0)
    copies = _STATE_COPIES * (sizes.slots + sizes.chunk_size // _SHORTEST_SCAN_RUN)
    # A scan by heads relates each token to the others of its chunk.
    heads = max((shape.size[0] for shape in backend.state_shapes.values() if len(shape.size) == 3), default=0)
    pairs = _STATE_COPIES * sizes.chunk_size * _LONGEST_SCAN_RUN * heads * _FLOAT32
    return copies * largest + pairs


def _prefill_extent(sizes: EngineSizes) -> tuple[int, int, int]:
    """The most that a prefill has of tokens, of columns in one row, and of columns in all its rows."""
    shapes = sizes.prefill_shapes
    columns = shapes.buckets.max_length or 0
    context = min(max(PREFILL_CONTEXT, columns), sizes.slots * columns)
    return min(sizes.chunk_size, sizes.slots * shapes.widest), columns, context


def _is_fused(backend: ModelBackend) -> bool:
    has_softcap = getattr(backend.text_config, "attn_logit_softcapping", None)
    return backend.uses_our_attention and not has_softcap and Speedup.ATTENTION not in backend.turned_off


def _masked_attention_bytes(backend: ModelBackend, sizes: EngineSizes) -> int:
    """The workspace of FusedSDPA under a mask, which no count of tensors shows."""
    tokens, columns, _ = _prefill_extent(sizes)
    return (
        min(_FLOAT32 * query_heads(backend) * tokens * columns, WORKSPACE_BYTES) if _is_fused(backend) else 0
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
    scores = 0 if _is_fused(backend) else _FLOAT32 * query_heads(backend) * pairs
    if backend.uses_our_attention:
        scores = min(scores, WORKSPACE_BYTES)
    held = backend.layer_bytes(tokens) + _context_bytes(backend, sizes, context)
    return held + 2 * _FLOAT32 * pairs + 4 * scores


def _step_bytes(backend: ModelBackend, sizes: EngineSizes) -> int:
    blocks = min(sizes.step_shapes.most_blocks, sizes.slots * blocks_for(sizes.max_length, sizes.block_size))
    width = 1 + sizes.drafts
    head_size = max(shape.key_size for shape in backend.cache_shapes)
    # Each block has scores, and a copy of its row's queries and results.
    per_block = 4 * _FLOAT32 * query_heads(backend) * width * (sizes.block_size + head_size)
    context = _context_bytes(backend, sizes, blocks * sizes.block_size)
    in_place = sizes.step_shapes.pool_blocks * per_block
    return backend.layer_bytes(sizes.slots * width) + max(context + blocks * per_block, in_place)


def _graph_bytes(backend: ModelBackend, sizes: EngineSizes) -> int:
    """Each graph keeps the hidden states between its layers' recipes, and more for the keys that it reads."""
    config = backend.text_config
    shapes = [shape for width in sizes.step_widths for shape in sizes.step_shapes.all_shapes(width)]
    per_position = config.num_hidden_layers * config.hidden_size * backend.model.dtype.itemsize
    read = [shape.blocks * sizes.block_size or shape.rows * shape.length for shape in shapes]
    kept = min(sum(read), _LARGEST_GRAPHS * max(read)) * len(backend.cache_shapes) * _GRAPH_BYTES_PER_TOKEN
    return int(per_position * sum(shape.rows * shape.width for shape in shapes) + kept)


def _context_bytes(backend: ModelBackend, sizes: EngineSizes, tokens: int) -> int:
    """One layer's keys and values, gathered. A model's own attention repeats and widens them."""
    shape = max(backend.cache_shapes, key=lambda shape: shape.bytes_per_token)
    codes = tokens * shape.bytes_per_token if shape.in_fp8 else 0
    shape = shape._replace(in_fp8=False)  # a prefill widens them
    gathered = codes + 2 * tokens * shape.bytes_per_token
    if not shape.value_size:  # a latent, which a later chunk expands for some heads at a time
        return gathered + HEADS_AT_ONCE * tokens * shape.bytes_per_token
    if sizes.by_blocks:
        return gathered
    return gathered + 2 * tokens * query_heads(backend) * (shape.key_size + shape.value_size) * _FLOAT32


def query_heads(backend: ModelBackend) -> int:
    """This rank's. Some plans leave every head on every rank, and the cache then shows them all."""
    config = backend.text_config
    groups = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    is_shared = all(shape.heads < groups for shape in backend.cache_shapes if shape.value_size)
    return int(config.num_attention_heads) // (rank_count(backend.model) if is_shared else 1)
