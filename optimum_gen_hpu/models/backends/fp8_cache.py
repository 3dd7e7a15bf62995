"""The backend for an FP8 cache, whose scales come from one short pass and need no calibration data."""

import copy
from itertools import chain

import torch
from torch import Tensor

from optimum_gen_hpu.attention.access import NewTokens
from optimum_gen_hpu.attention.dense import FreshAccess
from optimum_gen_hpu.cache.recurrent import StateAccess
from optimum_gen_hpu.cache.storage import KVCache, PageTable
from optimum_gen_hpu.errors import Notices
from optimum_gen_hpu.models.families import is_sharded, without_adapter_names
from optimum_gen_hpu.models.inspect.reference import check_tokens
from optimum_gen_hpu.runtime import fp8
from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.runtime.tracing import end_region

from .base import Batch, ModelBackend, ModelOptions

_TOKENS = 32
# Real text may give larger numbers than the short pass does. FP8 keeps its full precision over 13 doublings
# or more, so these four leave nine for smaller ones.
_HEADROOM = 16


def with_fp8_cache(backend: ModelBackend, runtime: Runtime, notices: Notices) -> ModelBackend:
    """A copy of the backend that stores keys and values in FP8, or the backend itself if it stores none."""
    if backend.model.config.is_encoder_decoder:
        raise ValueError("`kv_cache_dtype='fp8'` is not supported for encoder-decoder models.")
    if not backend.cache_shapes:
        notices.say("`kv_cache_dtype` has no effect, since this model has no keys and values.")
        return backend
    if not backend.uses_our_attention:
        notices.say("this model keeps its own attention, so an FP8 cache saves memory but no time.")
    narrowed = copy.copy(backend)
    narrowed.with_wide_cache = backend
    # Compressed entries are few, and the short pass may complete none to take a scale from.
    narrowed.cache_shapes = [shape._replace(in_fp8=shape.stride == 1) for shape in backend.cache_shapes]
    narrowed.cache_scales = _find_scales(backend, runtime)
    return narrowed


def refresh_scales(backend: ModelBackend, runtime: Runtime) -> None:
    """Fits the scales to new weights, in place. A sharded model keeps them, as the pass needs all ranks."""
    if backend.with_wide_cache is None or is_sharded(backend.model):
        return
    found = _find_scales(backend.with_wide_cache, runtime)
    with runtime.launch():
        for scale, new in zip(chain(*backend.cache_scales), chain(*found), strict=True):
            scale.copy_(new)


def _find_scales(backend: ModelBackend, runtime: Runtime) -> list[list[Tensor]]:
    """For each layer, the scales of its keys and its values."""
    device = backend.model.device
    width = min(_TOKENS, backend.max_length or _TOKENS)
    with runtime.launch(), without_adapter_names(backend.model):
        tokens = torch.tensor([check_tokens(backend.model, width)], device=device)
        zero = tokens.new_zeros(1, 1)
        new = NewTokens.of_chunks(zero, zero + width, width)
        cache = KVCache.dense(backend.cache_shapes, backend.state_shapes, 1, width, device)
        states = StateAccess(cache.states, zero[0], new.positions, new.real, fresh=True)
        batch = Batch(tokens, new.positions, width, fresh=True, last=zero[0], states=states)
        backend.forward(batch, FreshAccess(cache, new, [PageTable(zero[None])]), ModelOptions())
        scales = []
        for parts in cache.layers:
            end_region()
            largest = (flat.float().abs().nan_to_num(0, 0).amax().view(1) for flat in parts)
            scales.append([fp8.scales_for(magnitude * _HEADROOM) for magnitude in largest])
    return scales
