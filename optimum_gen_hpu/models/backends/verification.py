"""Checks, on the device and with the real weights, that our passes compute what the model does.

On a card, a host read during capture raises nothing: the value is frozen, and later steps are silently wrong.
"""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from optimum_gen_hpu.attention.access import CacheAccess, NewTokens
from optimum_gen_hpu.attention.dense import FreshAccess, RowAccess
from optimum_gen_hpu.attention.tiled import Tile, TiledAccess, Tiling
from optimum_gen_hpu.cache.recurrent import StateAccess
from optimum_gen_hpu.cache.storage import KVCache, PageTable
from optimum_gen_hpu.errors import Refusal
from optimum_gen_hpu.models.code import has_patches
from optimum_gen_hpu.models.inspect.code_needs import watching_modules
from optimum_gen_hpu.models.inspect.reference import (
    LENGTH,
    WIDE_TOLERANCE,
    Reference,
    differences,
    evaluating,
    is_narrow,
)
from optimum_gen_hpu.models.inspect.users_code import has_foreign_code
from optimum_gen_hpu.models.moe.layers import MoELayer
from optimum_gen_hpu.models.patches.overrides import Overrides
from optimum_gen_hpu.models.patches.rewrites import ExpertForms, moe_kind
from optimum_gen_hpu.models.quant.weights import has_fp8_weights
from optimum_gen_hpu.runtime.failures import recover
from optimum_gen_hpu.runtime.guard import Guard, GuardError
from optimum_gen_hpu.runtime.tracing import end_region

from .base import Batch, ModelBackend, ModelOptions, Speedup
from .seq2seq import Seq2SeqBackend, Source
from .stock import StockBackend

_MANY_COLUMNS = 2**14  # twice the longest attention window that we know of
_FAR = 2**20  # a position, for a model without a limit
_NARROW_BLOCK_TOLERANCE = 0.2  # Intel's own tests ask its op for a cosine of 0.98
# The self-check tries these later, and can do without one that fails.
_KERNELS = {Speedup.NORM, Speedup.ROTARY, Speedup.STATISTICS, Speedup.ATTENTION, Speedup.EXPERT_PRODUCTS}


class _Feed(NamedTuple):
    """One pass: for each row its sequence, its first position and its number of tokens."""

    rows: Sequence[tuple[int, int, int]]
    width: int


# The rows are ragged and padded, and change places, which shows up a state that the model keeps by itself.
_FIRST_CHUNK = _Feed([(0, 0, 3), (1, 0, 2)], width=4)
_LATER_CHUNK = _Feed([(1, 2, 1), (0, 3, 3)], width=4)
_WHOLE_PROMPTS = _Feed([(1, 0, 3), (0, 0, 6)], width=6)
PROMPTS = 6, 3  # the lengths of the two sequences before their steps
_STEPS = (_Feed([(0, 6, 1), (1, 3, 1)], width=1), _Feed([(0, 7, 1), (1, 4, 1)], width=1))
# For a user's code that needs transformers' own shapes.
_ONE_PROMPT = _Feed([(0, 0, 6)], width=6)
_ITS_STEPS = (_Feed([(0, 6, 1)], width=1), _Feed([(0, 7, 1)], width=1))


def choose_expert_forms(moe_layers: Sequence[MoELayer]) -> ExpertForms:
    """Compares each kind of MoE layer with our forms of it. A kind that none matches keeps its own code."""
    forms = {}
    for kind, moe_layer in {moe_kind(moe_layer): moe_layer for moe_layer in reversed(moe_layers)}.items():
        candidates = (True, False) if moe_layer.experts().kernel() else (False,)
        use_kernel = next(
            (candidate for candidate in candidates if _moe_layer_agrees(moe_layer, candidate)), None
        )
        if use_kernel is not None:
            forms[kind] = use_kernel
    return forms


def _moe_layer_agrees(moe_layer: MoELayer, use_kernel: bool) -> bool:
    try:
        with evaluating(moe_layer.module):
            example = moe_layer.example()
            if example[0].is_meta:
                return True
            expected, found = (
                tree_leaves(run(*example))
                for run in (moe_layer.own_method(), moe_layer.replacement(use_kernel))
            )
        if len(found) != len(expected) or found[0].shape != expected[0].shape:
            return False
        # A kernel that does not compile raises only here, where its result is read.
        difference = differences(found[0].reshape(1, -1), expected[0].reshape(1, -1))
    except Exception as error:  # the layout was only a guess, and an older release lacks some overloads
        recover(error)
        return False
    is_rounded = is_narrow(example[0].dtype, example[0].device) or has_fp8_weights(moe_layer.module)
    return not difference or difference[0] <= (_NARROW_BLOCK_TOLERANCE if is_rounded else WIDE_TOLERANCE)


def verify(backend: ModelBackend, reference: Reference, guarded: bool) -> None:
    """Raises Refusal unless the backend agrees with the reference. `guarded` also looks for host reads."""
    prefills = [_FIRST_CHUNK, _LATER_CHUNK] if backend.takes_chunks else [_WHOLE_PROMPTS]
    steps = _STEPS
    if backend.needs.exact_prompts:
        prefills, steps = [_ONE_PROMPT], _ITS_STEPS
    with reference.comparing(backend.model), Overrides() as overrides:
        overrides.attribute(backend, "turned_off", _KERNELS)
        idle = overrides.enter_context(watching_modules(backend.model, backend.needs.paths))
        try:
            passes = _Passes(backend, reference, guarded)
            logits = [passes.run(feed)[0] for feed in prefills]
            near, near_number = passes.run(steps[0])
            far, far_number = passes.run(steps[1], is_far=True)
        except GuardError as error:
            raise Refusal(f"its forward pass {error}") from None
        if idle:
            raise Refusal(f"your code on `{min(idle)}` would not run")
        if guarded and near_number != far_number:
            raise Refusal(
                "its forward pass depends on a Python value that changes from step to step, such as the "
                "cache's length, which a graph would freeze"
            )
        if not reference.agrees(torch.cat([*logits, near, far]), _places([*prefills, *steps])):
            raise Refusal("its logits on our cache differ from those of its own forward pass")
        if _may_run_users_attention(backend):
            _check_many_columns(backend, reference, steps[0])


def _check_many_columns(backend: ModelBackend, reference: Reference, step: _Feed) -> None:
    """A window that counts back from the last key would count from our padding."""
    passes = _Passes(backend, reference, guarded=False)
    passes.run(_ONE_PROMPT if backend.needs.exact_prompts else _WHOLE_PROMPTS)
    logits, _ = passes.run(step, columns=min(backend.max_length or _FAR, _MANY_COLUMNS))
    if not reference.agrees(logits, _places([step])):
        raise Refusal("its attention depends on the number of keys, which our cache pads")


def _places(feeds: Sequence[_Feed]) -> list[int]:
    """The place in the reference of each row's last token."""
    return [row * LENGTH + start + count - 1 for feed in feeds for row, start, count in feed.rows]


def _may_run_users_attention(backend: ModelBackend) -> bool:
    """optimum-habana's classes are left out: their keys are padded in its own loop too."""
    if not isinstance(backend, StockBackend) or backend.uses_our_attention or not backend.cache_shapes:
        return False
    return has_foreign_code(backend.model) or has_patches(list(backend.model.modules()))


class _PaddedRows(RowAccess):
    """Gives more columns than the cache has, one layer at a time."""

    def read(self, layer: int, part: int) -> Tensor:
        rows = super().read(layer, part)
        return torch.nn.functional.pad(rows, (0, 0, 0, self._length - rows.shape[2]))


class _Passes:
    """Guarded passes over a small dense cache. Each reads the same input tensors, as a replay does."""

    def __init__(self, backend: ModelBackend, reference: Reference, guarded: bool) -> None:
        self._guarded = guarded
        self._backend = backend
        self._reference = reference
        self._device = device = backend.model.device
        self._rotary_tables = backend.rotary_tables(LENGTH)
        self._cache = KVCache.dense(backend.cache_shapes, backend.state_shapes, 2, LENGTH, device)
        self._source = None
        if isinstance(backend, Seq2SeqBackend):
            self._source = Source(backend.cache_shapes, 2, LENGTH, device)
            inputs, visible, encoded = backend.example_source(2)
            backend.fill_source(self._source, inputs.to(device), visible.to(device), encoded)
        self._inputs: dict[int, Tensor] = {}  # by width
        self._guards: list[Guard] = []

    def run(self, feed: _Feed, is_far: bool = False, columns: int = LENGTH) -> tuple[Tensor, int]:
        """Each row's logits, and the guard's number for them. With `is_far`, the cache claims to be long."""
        lines = []
        for row, start, count in feed.rows:
            tokens = self._reference.sequences[row][start : start + count]
            lines.append([row, start, count, *tokens, *[0] * (feed.width - count)])
        values = torch.tensor(lines, device=self._device)
        packed = self._inputs.setdefault(feed.width, torch.empty_like(values)).copy_(values)
        end_region()
        guard = Guard(self._device)
        self._guards.append(guard)  # it keeps alive the tensors that it knows by their identity
        with guard.watching() if self._guarded else contextlib.nullcontext():
            logits = self._forward(feed, packed, is_far, columns)
        end_region()
        return logits, guard.number(logits)

    def _forward(self, feed: _Feed, packed: Tensor, is_far: bool, columns: int) -> Tensor:
        backend = self._backend
        slots, start, count, tokens = packed.split([1, 1, 1, feed.width], dim=1)
        new = NewTokens.of_chunks(start, count, feed.width)
        self._reference.begin_pass(slots, new.positions)
        fresh = feed.rows[0][1] == 0
        is_step = feed.width == 1
        access: CacheAccess
        table = PageTable(slots[:, :, None])
        if fresh:
            access = FreshAccess(self._cache, new, [table])
        elif backend.uses_our_attention and not is_step:
            tiling = Tiling([Tile(LENGTH, torch.zeros_like(start), table)], merges=False)
            access = TiledAccess(self._cache, new, [table], dict.fromkeys(self._cache.kinds, tiling))
        else:
            access = (_PaddedRows if columns > LENGTH else RowAccess)(
                self._cache, new, [table], columns, is_step
            )
            if backend.uses_our_attention:
                access.make_masks()
        length = feed.width if fresh else columns
        last = None if is_step else count[:, 0] - 1
        states = StateAccess(self._cache.states, slots[:, 0], new.positions, new.real, fresh)
        batch = Batch(tokens.contiguous(), new.positions, length, fresh, last, states=states)
        batch.rotary_tables = self._rotary_tables
        if is_far:
            batch.feigned_length = backend.max_length or _FAR
        logits = backend.forward(batch, access, ModelOptions(), self._source)
        assert logits is not None
        return logits.float()
