"""Sizes the pool of blocks from the device's free memory, less what the passes need."""

import dataclasses

from ..cache.attention import QUERY_TILE
from ..cache.blocks import blocks_for
from ..decoding.decoder import state_bytes
from ..decoding.planning import PREFILL_CONTEXT
from ..decoding.scoring import SCORED_AT_ONCE
from ..models.adapter import Adapter
from ..models.families import rank_count
from ..models.latent import HEADS_AT_ONCE
from ..params import MAX_BAD_WORD_TOKENS, MAX_RULES
from .sizes import EngineSizes

_FLOAT32 = 4
_INT64 = 8
# Float32 copies of [rows, vocabulary] that the fullest sampler has at once, with the logits' buffers.
_SAMPLER_COPIES = 20
_STATE_COPIES = 8
_SHORTEST_SCAN_RUN = 32
_LONGEST_SCAN_RUN = 256
# The bridge's allocator and recipes need room too, and nothing here can count that.
USABLE_SHARE = 0.9


def fit_pool(
    adapter: Adapter,
    wanted: EngineSizes,
    kv_cache_bytes: int | None,
    free_bytes: int,
    draft: Adapter | None = None,
) -> EngineSizes:
    """`wanted` with the blocks that it gets, and a `max_length` that one sequence can reach in them."""
    block_bytes = _block_bytes(adapter, wanted) + (_block_bytes(draft, wanted) if draft else 0)
    if not block_bytes:
        return wanted  # its layers are all recurrent, and `Decoder` checks that their states fit
    if kv_cache_bytes is not None:
        blocks = kv_cache_bytes // block_bytes
        if not blocks:
            raise ValueError(
                f"`kv_cache_bytes={kv_cache_bytes}` is less than one block of {wanted.block_size} tokens, "
                f"which takes {block_bytes} bytes."
            )
    else:
        headroom = pass_bytes(adapter, _within(wanted, free_bytes // block_bytes))
        if draft is not None:
            # Its passes take turns with the model's, but its graphs stay.
            headroom += _graph_bytes(draft, wanted.for_draft_model(draft))
        blocks = min(wanted.blocks, (int(free_bytes * USABLE_SHARE) - headroom) // block_bytes)
        if blocks < 1:
            raise MemoryError(
                f"The passes alone need {headroom / 2**30:.2f} GiB, but only {free_bytes / 2**30:.2f} GiB "
                "is free. Lower `max_batch_size`, `max_model_len` or `prefill_chunk_size`."
            )
    # The last new token is never fed, so it takes no room.
    max_length = min(wanted.max_length, blocks * wanted.block_size + 1)
    return dataclasses.replace(wanted, blocks=blocks, max_length=max_length)


def _within(sizes: EngineSizes, blocks: int) -> EngineSizes:
    """A step may read the whole pool, but no pool is larger than the memory."""
    return dataclasses.replace(sizes, blocks=max(min(sizes.blocks, blocks), 1))


def _block_bytes(adapter: Adapter, sizes: EngineSizes) -> int:
    return sizes.block_size * sum(shape.bytes_per_token for shape in adapter.cache_shapes)


def pass_bytes(adapter: Adapter, sizes: EngineSizes) -> int:
    """An upper estimate, from shapes, of all that an engine holds beside the weights and the pool."""
    rows = sizes.slots * (1 + sizes.drafts)
    logits = rows * adapter.logits_size * _FLOAT32
    histories = rows * sizes.max_length * _INT64
    rules = rows * MAX_RULES * (MAX_BAD_WORD_TOKENS + 4) * _INT64
    sampler = _SAMPLER_COPIES * logits + 8 * histories + 4 * rules
    # A tile's logits in the model's dtype and in float32, and their logarithms.
    scoring = 3 * SCORED_AT_ONCE * adapter.logits_size * _FLOAT32
    attention = (
        max(_prefill_bytes(adapter, sizes), _step_bytes(adapter, sizes)) if adapter.cache_shapes else 0
    )
    return (
        sampler
        + _recurrent_bytes(adapter, sizes)
        + adapter.copied_bytes
        + max(attention, _activation_bytes(adapter, sizes.chunk_size), scoring)
        + _graph_bytes(adapter, sizes)
    )


def _recurrent_bytes(adapter: Adapter, sizes: EngineSizes) -> int:
    """The states themselves, and one layer's copies: a few for each row, or for each run of a scan."""
    largest = max((shape.bytes for shape in adapter.state_shapes.values()), default=0)
    copies = _STATE_COPIES * (sizes.slots + sizes.chunk_size // _SHORTEST_SCAN_RUN)
    # A scan by heads relates each token to the others of its chunk.
    heads = max((shape.size[0] for shape in adapter.state_shapes.values() if len(shape.size) == 3), default=0)
    pairs = _STATE_COPIES * sizes.chunk_size * _LONGEST_SCAN_RUN * heads * _FLOAT32
    return state_bytes(adapter, sizes.slots) + copies * largest + pairs


def _prefill_bytes(adapter: Adapter, sizes: EngineSizes) -> int:
    planner = sizes.prefill_planner
    tokens = min(sizes.chunk_size, sizes.slots * planner.widest)
    columns = planner.buckets.max_length or 0
    context = min(max(PREFILL_CONTEXT, columns), sizes.slots * columns)
    queries = min(QUERY_TILE, planner.widest) if sizes.by_blocks else planner.widest
    # Pairs of a query and a key in one mask. Only unfused attention has scores for each of them.
    pairs = min(queries * context, tokens * columns)
    is_fused = sizes.by_blocks and not getattr(adapter.text_config, "attn_logit_softcapping", None)
    per_pair = 2 * _FLOAT32 if is_fused else 4 * _FLOAT32 * query_heads(adapter)
    return _activation_bytes(adapter, tokens) + _context_bytes(adapter, sizes, context) + pairs * per_pair


def _step_bytes(adapter: Adapter, sizes: EngineSizes) -> int:
    blocks = min(sizes.step_planner.most_blocks, sizes.slots * blocks_for(sizes.max_length, sizes.block_size))
    width = 1 + sizes.drafts
    head_size = max(shape.key_size for shape in adapter.cache_shapes)
    # Each block has scores, and a copy of its row's queries and results.
    per_block = 4 * _FLOAT32 * query_heads(adapter) * width * (sizes.block_size + head_size)
    context = _context_bytes(adapter, sizes, blocks * sizes.block_size)
    in_place = sizes.step_planner.pool_blocks * per_block
    return _activation_bytes(adapter, sizes.slots * width) + max(context + blocks * per_block, in_place)


def _graph_bytes(adapter: Adapter, sizes: EngineSizes) -> int:
    """A captured graph keeps the hidden states that pass from one layer's recipe to the next."""
    model = adapter.model
    per_position = (
        adapter.text_config.num_hidden_layers * adapter.text_config.hidden_size * model.dtype.itemsize
    )
    shapes = (shape for width in sizes.step_widths for shape in sizes.step_planner.all_shapes(width))
    return per_position * sum(shape.rows * shape.width for shape in shapes)


def _activation_bytes(adapter: Adapter, tokens: int) -> int:
    """Of one layer: a few of its widest projection's results, and of the hidden states."""
    model = adapter.model
    # A rank's share of the vocabulary is not the logits' size, and would pass for a projection's.
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    vocabulary = {weight for end in ends if end is not None for weight in end.parameters()}
    matrices = (weight for weight in model.parameters() if weight.dim() > 1 and weight not in vocabulary)
    sizes = (size for weight in matrices for size in weight.shape[-2:])
    hidden = adapter.text_config.hidden_size
    widest = max(size for size in sizes if size != adapter.logits_size or size == hidden)
    widest *= getattr(adapter.text_config, "num_experts_per_tok", None) or 1
    return tokens * (4 * widest * model.dtype.itemsize + 8 * hidden * _FLOAT32)


def _context_bytes(adapter: Adapter, sizes: EngineSizes, tokens: int) -> int:
    """One layer's keys and values, gathered. A model's own attention repeats and widens them."""
    shape = max(adapter.cache_shapes, key=lambda shape: shape.bytes_per_token)
    codes = tokens * shape.bytes_per_token if shape.in_fp8 else 0
    shape = shape._replace(in_fp8=False)  # a prefill widens them
    gathered = codes + 2 * tokens * shape.bytes_per_token
    if not shape.value_size:  # a latent, which a later chunk expands for some heads at a time
        return gathered + HEADS_AT_ONCE * tokens * shape.bytes_per_token
    if sizes.by_blocks:
        return gathered
    return gathered + 2 * tokens * query_heads(adapter) * (shape.key_size + shape.value_size) * _FLOAT32


def query_heads(adapter: Adapter) -> int:
    """This rank's. Some plans leave every head on every rank, and the cache then shows them all."""
    config = adapter.text_config
    groups = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    is_shared = all(shape.heads < groups for shape in adapter.cache_shapes if shape.value_size)
    return int(config.num_attention_heads) // (rank_count(adapter.model) if is_shared else 1)
