"""The forward passes over one KV cache. Each plan becomes one upload, which the pass takes apart again."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from optimum_gen_hpu.attention.access import CacheAccess, NewTokens
from optimum_gen_hpu.attention.beams import BeamAccess
from optimum_gen_hpu.attention.dense import FreshAccess, RowAccess
from optimum_gen_hpu.attention.paged import BlockListAccess
from optimum_gen_hpu.attention.tiled import TiledAccess
from optimum_gen_hpu.cache.layout import LayerShape, Layout
from optimum_gen_hpu.cache.recurrent import RecurrentStates, StateAccess
from optimum_gen_hpu.cache.storage import KVCache, PageTable
from optimum_gen_hpu.models.backends.base import Batch, ModelBackend, ModelOptions
from optimum_gen_hpu.models.backends.seq2seq import Source
from optimum_gen_hpu.models.families import rank_count
from optimum_gen_hpu.models.patches.head import HeadTap
from optimum_gen_hpu.runtime.collectives import all_reduce
from optimum_gen_hpu.runtime.compiled import Input, Repeated
from optimum_gen_hpu.runtime.device import Readback, Runtime
from optimum_gen_hpu.runtime.tracing import end_region, leaves_of
from optimum_gen_hpu.sampling.beams import newest_beam_tokens
from optimum_gen_hpu.sampling.draw import top_logprobs
from optimum_gen_hpu.sampling.state import State

from .buckets import round_up
from .head_passes import HeadPasses
from .packing import Packer
from .plans import CacheSize, Chunk, Prefill, Shape, Step

_HEADER = 5  # numbers before the tokens, in a line of a packed prefill
# Logits exist for so many positions at once. Computing them takes about as long as reading the head does.
SCORED_AT_ONCE = 128


class PrefillKind(NamedTuple):
    """All that decides a prefill's ops."""

    shape: Shape
    options: ModelOptions
    wants_logits: bool
    rehearsal: bool
    is_paced: bool
    extras: tuple[str, ...] = ()  # the names of the plan's `inputs`


def layout_of(shapes: Sequence[LayerShape], size: CacheSize) -> Layout:
    if not size.window_margin:
        return Layout.plain(shapes, size.block_size or size.capacity, size.ranks)
    if size.blocks:
        return Layout.with_groups(shapes, size.block_size)
    return Layout.with_rings(shapes, size.capacity, size.window_margin)


class Passes:
    def __init__(
        self,
        backend: ModelBackend,
        size: CacheSize,
        state: State,
        device: torch.device,
        one_rank_samples: bool,
    ) -> None:
        self._one_rank_samples = one_rank_samples
        self._backend = backend
        self._state = state
        self._device = device
        shapes = backend.cache_shapes
        states = RecurrentStates(backend.state_shapes, size.state_lines, device)
        pages, paged = size.blocks or size.slots, bool(size.blocks)
        self.cache = KVCache(
            shapes, layout_of(shapes, size), pages, paged, states, device, backend.cache_scales
        )
        self._packer = Packer(self.cache, size)
        self.source = Source(shapes, size.slots, size.source_length, device) if size.source_length else None
        self._windows = backend.windows_read
        self._rotary_tables = backend.rotary_tables(size.capacity)
        # By slot: how far images have moved a sequence's rotary positions. The last line is the spare slot's.
        self._shifts = None
        if backend.language_model is not None:
            self._shifts = torch.zeros(size.slots + 1, dtype=torch.long, device=device)
        self._head = (
            HeadPasses(backend, self.cache, state, self._rotary_tables) if backend.prediction_head else None
        )

    def pack_prefill(self, plan: Prefill) -> list[Tensor | Repeated]:
        """A line per row: start, count, slot, shift, following token, tokens, blocks. Then inputs, tiles."""
        shape = plan.shape
        is_tiled = self._is_tiled(shape)
        # Tiles bring their own blocks, so the table then has only those that are written.
        blocks = self._packer.table_blocks(
            shape.width if is_tiled else shape.length or shape.width, not is_tiled
        )
        packed = np.zeros((shape.rows, _HEADER + shape.width + self._packer.tables_width(blocks)), np.int64)
        packed[:, 2] = self._state.spare_slot
        packed[: len(plan.shifts), 3] = plan.shifts
        packed[: len(plan.following), 4] = plan.following
        for line, chunk in zip(packed, plan.chunks, strict=False):
            line[:3] = chunk.start, len(chunk.tokens), chunk.slot
            line[_HEADER : _HEADER + len(chunk.tokens)] = chunk.tokens
            line[_HEADER + shape.width :] = self._packer.pack_tables(chunk, chunk.start * is_tiled, blocks)
        # A graph may keep its inputs and write to them, which those made under inference_mode forbid.
        inputs = [values.clone() if values.is_inference() else values for values in plan.inputs.values()]
        tiles = self._packer.pack_tiles(plan.chunks, shape) if is_tiled else ()
        return [torch.from_numpy(packed), *inputs, *tiles]

    def _is_tiled(self, shape: Shape) -> bool:
        return bool(shape.length) and self._backend.uses_our_attention

    def prefill(
        self, kind: PrefillKind, tap: HeadTap | None, packed: Tensor, *extras: Input
    ) -> dict[str, Tensor]:
        """`finite` [B] says which rows stored no NaN. `logits` [B, V] follow each row's last token.

        The `extras` are the plan's inputs, and then the tiles.
        """
        width = kind.shape.width
        length = kind.shape.length
        sizes = [1] * _HEADER + [width, packed.shape[1] - _HEADER - width]
        start, count, slots, shifts, following, tokens, blocks = packed.split(sizes, dim=1)
        tables = self._packer.tables(blocks)
        media = dict(zip(kind.extras, leaves_of(extras), strict=False))
        embeds = media.pop("inputs_embeds", None)
        new = NewTokens.of_chunks(start, count, width)
        if "ends" in media:
            new = new._replace(ends=dict(zip(self._windows, media["ends"], strict=True)))
        position_ids = None
        if self._shifts is not None:
            self._shifts.index_copy_(0, slots[:, 0], shifts[:, 0])
            position_ids = media.get("position_ids", new.positions + shifts)
        access: CacheAccess
        if self._is_tiled(kind.shape):
            tilings = self._packer.tilings(kind.shape, extras[len(kind.extras) :])
            access = TiledAccess(self.cache, new, tables, tilings)
        elif length:
            access = RowAccess(self.cache, new, tables, length, in_place=False)
        else:
            access = FreshAccess(self.cache, new, tables)
        access.watch()
        batch = Batch(
            tokens.contiguous(),
            new.positions,
            (kind.shape.compiled.length if self._is_tiled(kind.shape) else length) or width,
            fresh=not length,
            last=(count[:, 0] - 1).clamp(min=0),
            embeds=embeds,
            wants_logits=kind.wants_logits,
            rehearsal=kind.rehearsal,
            states=self._state_access(slots[:, 0], new, fresh=not length),
            position_ids=position_ids,
            media=media,
            head_tap=tap,
            rotary_tables=self._rotary_tables,
            is_paced=kind.is_paced,
        )
        head = self._head and self._head.after_prefill(
            slots[:, 0], batch, new, following, tables, kind.options
        )
        with head or contextlib.nullcontext():
            logits = self._backend.forward(batch, access, kind.options, self.source)
        outputs = {} if logits is None else {"logits": logits.float()}
        end_region()
        total = all_reduce(access.total()) if rank_count(self._backend.model) > 1 else access.total()
        return outputs | {"finite": total.isfinite()}

    def pack_step(self, plan: Step) -> tuple[np.ndarray, ...]:
        """Nothing for a dense cache, whose row i is slot i. Otherwise the slots, then their blocks."""
        shape = plan.shape
        if not self.cache.paged:
            return ()
        slots = np.full(shape.rows, self._state.spare_slot, np.int64)
        slots[: len(plan.rows)] = [row.slot for row in plan.rows]
        blocks = self._step_table_blocks(shape)
        tables = np.zeros((shape.rows, self._packer.tables_width(blocks)), np.int64)
        for number, row in enumerate(plan.rows):
            if row.blocks:
                tables[number] = self._packer.pack_tables(row, 0 if shape.length else row.first, blocks)
        lists = self._packer.pack_lists(plan.rows, shape) if shape.blocks else ()
        return (np.concatenate([slots, tables.ravel(), *lists]),)

    def _step_table_blocks(self, shape: Shape) -> int:
        """Unless whole rows are read, the tables have only the blocks that may be written."""
        return self._packer.table_blocks(shape.length or shape.positions_fed, is_aligned=bool(shape.length))

    def step(
        self,
        shape: Shape,
        options: ModelOptions,
        logits: Tensor,
        draft: Tensor | None,
        packed: Tensor | None = None,
    ) -> Tensor:
        """Fills `logits` [B x Q, V], and returns them: a graph may free what it does not return.

        A draft model is given which `draft` is next, and fills only the [B, V] of its last tokens.
        """
        slots = self._step_slots(shape, packed)
        access: CacheAccess
        tree = None
        if shape.beam_length:
            tokens, real, tree = newest_beam_tokens(self._state, slots, shape.width, shape.beam_length)
            new = NewTokens(tree.positions, real)
            access = BeamAccess(self.cache, tree, real, PageTable(slots[:, None, None]), shape.length)
        elif draft is not None:
            tokens, new = _tokens_before_draft(self._state, slots, shape.width, shape.drafts, draft)
            tokens = tokens.clamp(max=self._backend.text_config.vocab_size - 1)
            access = self._step_access(shape, new, slots, packed)
        else:
            tokens, new = self._on_all_ranks(*_newest_tokens(self._state, slots, shape.width, shape.drafts))
            access = self._step_access(shape, new, slots, packed)
        batch = Batch(tokens, new.positions, shape.length or shape.width, tree=tree)
        batch.rotary_tables = self._rotary_tables
        batch.states = self._state_access(slots, new, fresh=False, by_token=True)
        if self._shifts is not None:
            batch.position_ids = (
                new.positions + self._shifts.index_select(0, slots)[:, None] * new.real.long()
            )
        with self._head.after_step(slots, new) if self._head else contextlib.nullcontext():
            result = self._backend.forward(batch, access, options, self.source)
        assert result is not None
        return logits.copy_(result if draft is None else result.view(shape.rows, shape.width, -1)[:, -1])

    def head_step(
        self, shape: Shape, options: ModelOptions, logits: Tensor | None, packed: Tensor | None = None
    ) -> Tensor | None:
        """The prediction head fills `logits` [B, V]. Without those, it stores what the sampler has drawn."""
        head = self._head
        assert head is not None
        slots = self._step_slots(shape, packed)
        if logits is None:
            tokens, new = self._on_all_ranks(*head.drawn_tokens(slots, shape.width))
            head.store(slots, tokens, new, self._step_tables(shape, slots, packed), options)
            return None
        tokens, new = self._on_all_ranks(*_newest_tokens(self._state, slots, 1, shape.drafts))
        # That column is stored already, in a block that others may share by now.
        new = NewTokens(new.positions - new.real.long(), torch.zeros_like(new.real))
        access = self._step_access(shape, new, slots, packed, head.cache)
        return logits.copy_(head.predict(slots, tokens, new, access, options))

    def _on_all_ranks(self, tokens: Tensor, new: NewTokens) -> tuple[Tensor, NewTokens]:
        """Where only rank 0 has active rows, the sum is rank 0's, since an idle row feeds zeros."""
        if not self._one_rank_samples:
            return tokens, new
        summed = all_reduce(torch.stack([tokens.float(), new.positions.float(), new.real.float()])).long()
        return summed[0], NewTokens(summed[1], summed[2] > 0)

    def _step_slots(self, shape: Shape, packed: Tensor | None) -> Tensor:
        return torch.arange(shape.rows, device=self._device) if packed is None else packed[: shape.rows]

    def _step_tables(self, shape: Shape, slots: Tensor, packed: Tensor | None) -> list[PageTable]:
        if packed is None:
            return [PageTable(slots[:, None, None])]
        return self._packer.tables(packed[shape.rows : self._tables_end(shape)].view(shape.rows, -1))

    def _tables_end(self, shape: Shape) -> int:
        return shape.rows * (1 + self._packer.tables_width(self._step_table_blocks(shape)))

    def _step_access(
        self, shape: Shape, new: NewTokens, slots: Tensor, packed: Tensor | None, cache: KVCache | None = None
    ) -> CacheAccess:
        cache = cache or self.cache
        tables = self._step_tables(shape, slots, packed)
        if packed is not None and shape.blocks:
            lists = self._packer.lists(shape, packed[self._tables_end(shape) :])
            return BlockListAccess(cache, new, tables, lists)
        access = RowAccess(cache, new, tables, shape.length, in_place=packed is None)
        if self._backend.uses_our_attention:
            access.make_masks()
        return access

    def _state_access(
        self, slots: Tensor, new: NewTokens, fresh: bool, by_token: bool = False
    ) -> StateAccess | None:
        if not self._backend.state_shapes:
            return None
        return StateAccess(self.cache.states, slots, new.positions, new.real, fresh, by_token)


def score_chunks(runtime: Runtime, tap: HeadTap, chunks: Sequence[Chunk]) -> Iterator[Readback]:
    """For each tile, what `top_logprobs` gives. The chunks' scored tokens follow one another in the tiles."""
    if tap.states is None:
        raise ValueError("`prompt_logprobs` is not supported for this model, which never calls its LM head.")
    width = tap.states.shape[1]
    places = [
        row * width + chunk.first_scored - chunk.start + offset
        for row, chunk in enumerate(chunks)
        for offset in range(len(chunk.scored))
    ]
    packed = np.zeros((round_up(len(places) or 1, SCORED_AT_ONCE), 2), np.int64)
    packed[: len(places), 0] = places
    packed[: len(places), 1] = [token for chunk in chunks for token in chunk.scored]
    for tile in packed.reshape(-1, SCORED_AT_ONCE, 2):
        runtime.flush()
        index, tokens = (runtime.start_upload(column.copy()) for column in tile.T)
        logits = tap.run(tap.states.flatten(0, 1).index_select(0, index)[None])
        yield runtime.start_read(top_logprobs(logits[0].float(), tokens))


def _newest_tokens(state: State, slots: Tensor, width: int, drafts: int) -> tuple[Tensor, NewTokens]:
    """The [B, Q] tokens that a step feeds, which only the device knows: the newest, and then drafts."""
    progress = state.progress(slots)
    # An idle row may lie beyond this pass's columns, so it feeds token 0 at position 0.
    tokens = progress.token * progress.active
    positions = progress.position * progress.active
    real = progress.active > 0
    if width > 1:
        ahead = torch.arange(width, device=slots.device)
        tokens = torch.cat([tokens, state.drafts(slots, drafts)[:, : width - 1] * progress.active], 1)
        # A draft past the row's last token could never be accepted, and has no room in the cache.
        real = real & (ahead < progress.end_length - progress.length)
        positions = positions + ahead * real.long()
    return tokens, NewTokens(positions, real)


def _tokens_before_draft(
    state: State, slots: Tensor, width: int, drafts: int, draft: Tensor
) -> tuple[Tensor, NewTokens]:
    """For a draft model: the one or two tokens that precede the draft of this [1] index."""
    progress = state.progress(slots)
    chain = torch.cat(
        [state.histories.previous_token(slots, progress.length), progress.token, state.drafts(slots, drafts)],
        1,
    )
    ahead = draft + torch.arange(1 - width, 1, device=slots.device)  # from the newest token
    real = (progress.active > 0) & (ahead < progress.end_length - progress.length)
    tokens = chain.index_select(1, ahead + 1)
    return tokens * real.long(), NewTokens((progress.position + ahead) * real.long(), real)
