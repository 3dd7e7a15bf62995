"""The backend for a model that drafts with its prediction head."""

import copy

from optimum_gen_hpu.errors import Notices, Refusal
from optimum_gen_hpu.models.prediction_head import PredictionHead
from optimum_gen_hpu.runtime.device import Runtime

from .base import ModelBackend
from .fp8_cache import with_fp8_cache
from .select import check_model, make_backend


def with_head(backend: ModelBackend, head: PredictionHead, runtime: Runtime) -> ModelBackend:
    """A copy of the backend, whose cache has the head's layer after its own. Raises Refusal.

    So the head's keys and values are counted, shared, moved and offloaded with the model's.
    """
    if not backend.uses_our_attention or backend.windows_read[0] is not None:
        raise Refusal("the model has no layer that runs our attention over its whole context")
    check_model(head)
    with runtime.launch():
        own = make_backend(head)
    if not own.uses_our_attention or own.state_shapes:
        raise Refusal("it has a recurrent state, or attention other than ours")
    own.turned_off = backend.turned_off
    if backend.with_wide_cache is not None:
        own = with_fp8_cache(own, runtime, Notices())
    joined = copy.copy(backend)
    joined.prediction_head = own
    joined.cache_shapes = [*backend.cache_shapes, *own.cache_shapes]
    joined.cache_scales = [*backend.cache_scales, *own.cache_scales]
    joined.stores_as_stock = False
    return joined
