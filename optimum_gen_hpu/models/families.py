"""Whose class a model has, and what is wrapped around it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

RANK_COUNT = "_optimum_gen_hpu_ranks"


def is_gaudi_class(model: Any) -> bool:
    """Whether optimum-habana supplies the class, or a wrapper's decoder, or has replaced a forward pass."""
    parts = model.base_model.children() if hasattr(getattr(model, "config", None), "text_config") else ()
    return any(map(_is_from_optimum_habana, (model, *parts)))


def _is_from_optimum_habana(model: nn.Module) -> bool:
    homes = [cls.__module__ for cls in type(model).__mro__ if issubclass(cls, nn.Module)]
    return any(home.startswith("optimum.habana.") for home in (*homes, type(model).forward.__module__))


def is_library_class(model: nn.Module) -> bool:
    """False for Hub code and subclasses with a forward pass of their own, whatever their `model_type`."""
    owner = next(cls for cls in type(model).__mro__ if "forward" in vars(cls))
    return owner.__module__.startswith(("transformers.models.", "optimum.habana.transformers.models."))


def has_wrapped_inputs(model: nn.Module) -> bool:
    """PEFT's prompt tuning puts its own input preparation on the model for the length of a call."""
    return getattr(vars(model).get("prepare_inputs_for_generation"), "__self__", model) is not model


@contextlib.contextmanager
def uncompiled(model: nn.Module) -> Iterator[None]:
    """Put the parts that `torch.compile` has wrapped in their wrappers' places. We compile whole steps."""
    with contextlib.ExitStack() as restore:
        for parent in list(model.modules()):
            for name, child in parent._modules.items():
                if child is not None and "_orig_mod" in child._modules:
                    restore.callback(parent._modules.__setitem__, name, child)
                    parent._modules[name] = child._modules["_orig_mod"]
        yield


def is_sharded(model: nn.Module) -> bool:
    """Whether this process holds only its share of the weights."""
    return rank_count(model) > 1 or has_dtensors(model)


def is_split_by_deepspeed(model: nn.Module) -> bool:
    return any(type(module).__module__.startswith("deepspeed.") for module in model.modules())


def rank_count(model: nn.Module) -> int:
    """The ranks over which `load_model` has sharded it."""
    return vars(model).get(RANK_COUNT, 1)


def has_dtensors(model: nn.Module) -> bool:
    """Whether transformers has loaded it with a `tp_plan` over several ranks."""
    return (getattr(model, "tp_size", None) or 1) > 1
