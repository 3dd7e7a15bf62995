"""Gives one model the mixin, and takes it away again."""

import functools
from typing import TypeVar

from optimum_gen_hpu import runtime
from optimum_gen_hpu.compat import unpatched, versions
from optimum_gen_hpu.models.backends.select import generating_model
from optimum_gen_hpu.models.families import has_dtensors

from .mixin import SESSION, StaticGenerationMixin
from .whisper import averaging_on_host, noting_who_asks

Model = TypeVar("Model")


def enable(model: Model) -> Model:
    """Make this model's `generate()` use the static step. Changes it in place and returns it."""
    target = generating_model(model)
    runtime.current()
    if not isinstance(target, StaticGenerationMixin):
        if has_dtensors(target):
            versions.repair_tied_head(target)
        target.__class__ = _with_mixin(target.__class__, unpatched.is_gaudi_class(target))
    return model


def disable(model: Model) -> Model:
    """Undo `enable`, and free the model's KV caches and graphs."""
    target = generating_model(model)
    original = vars(type(target)).get("_original_class")
    if original is not None:
        target.free_generation_cache()
        del vars(target)[SESSION]
        target.__class__ = original
    return model


@functools.cache
def _with_mixin(original: type, gaudi: bool) -> type:
    """The mixin comes last, so that a model's own `generate`, such as Whisper's, calls ours as its parent.

    The class keeps the original's name, which `save_pretrained` writes and pipelines check.
    """
    mixin = StaticGenerationMixin
    if gaudi:
        from optimum_gen_hpu.compat.hpu_mixin import HpuGenerationMixin

        mixin = HpuGenerationMixin
    namespace = {
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__reduce_ex__": lambda self, protocol: (_new_model, (original, gaudi), self.__getstate__()),
        "_original_class": original,
    }
    if average := getattr(original, "_retrieve_avg_logprobs", None):
        namespace["_retrieve_avg_logprobs"] = staticmethod(averaging_on_host(average))
    if set_outputs := getattr(original, "_set_return_outputs", None):
        namespace["_set_return_outputs"] = staticmethod(noting_who_asks(set_outputs))
    return type(original.__name__, (original, mixin), namespace)


def _new_model(original: type, gaudi: bool) -> object:
    """For pickle, which cannot find the class by its name."""
    return object.__new__(_with_mixin(original, gaudi))
