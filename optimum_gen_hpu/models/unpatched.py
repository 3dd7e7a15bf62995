"""transformers' own model classes and loops, in a process where optimum-habana has replaced them.

It patches them in place and keeps no originals, so their modules are executed again under other names.
"""

import copy
import functools
import importlib.util
import sys
from types import ModuleType
from typing import Any
from unittest import mock

import transformers.utils
from torch import nn
from transformers.generation import GenerationMixin, utils

_HOOKS = [f"_forward_{kind}hooks{suffix}" for kind in ("", "pre_") for suffix in ("", "_with_kwargs")]
_REPLACED_CRITERIA = ("StoppingCriteriaList", "MaxLengthCriteria", "MaxTimeCriteria", "EosTokenCriteria")


def is_patched() -> bool:
    return bool(GenerationMixin.generate.__module__.startswith("optimum.habana"))


@functools.cache
def generation_mixin() -> Any:
    """A `GenerationMixin` whose methods are all transformers' own."""
    if not is_patched():
        return GenerationMixin
    loops = _execute_again("transformers.generation.utils")
    criteria = _execute_again("transformers.generation.stopping_criteria")
    vars(loops).update({name: getattr(criteria, name) for name in _REPLACED_CRITERIA})
    vars(loops).update({name: kind for name, kind in vars(utils).items() if name.endswith("Output")})
    methods = {name: value for name, value in vars(loops.GenerationMixin).items() if name[:2] != "__"}
    return type("GenerationMixin", (GenerationMixin,), methods)


@functools.cache
def with_stock_loops(cls: type) -> type:
    if generation_mixin() is GenerationMixin:
        return cls
    namespace = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls.__name__, (cls, generation_mixin()), namespace)


def stock_class(model: nn.Module) -> Any:
    """The transformers class that optimum-habana's stands in for, or None if there is none."""
    homes = ("transformers.models.", "optimum.habana.")
    name = next(c.__name__ for c in type(model).__mro__ if c.__module__.startswith(homes)).removeprefix(
        "Gaudi"
    )
    modules = (c.__module__ for c in type(model).__mro__ if c.__module__.startswith(homes[0]))
    home = next((module for module in modules if ".modeling_" in module), None)
    return home and getattr(_execute_again(home), name, None)


def stock_twin(model: Any) -> Any:
    """A stock model that shares this one's weights and plain layers, adapters included, and has its hooks."""
    from accelerate import init_empty_weights  # comes with optimum-habana

    cls = stock_class(model)
    with init_empty_weights(include_buffers=False):
        twin = with_stock_loops(cls)(copy.deepcopy(model.config))
    _share(twin, model, cls.__module__, model.device)
    twin.generation_config = copy.deepcopy(model.generation_config)
    for module in twin.modules():
        if type(module).__module__ == cls.__module__ or isinstance(module, cls):
            module.training = model.training
    return twin


def _share(twin: nn.Module, original: nn.Module | None, home: str, device: Any) -> None:
    for name in _HOOKS if original is not None else ():
        setattr(twin, name, getattr(original, name).copy())
    if isinstance(twin, nn.ModuleList) and isinstance(original, nn.ModuleList):
        del twin[len(original) :]  # the user may have pruned layers
    for name, parameter in twin._parameters.items():
        if parameter is not None:
            twin._parameters[name] = getattr(original, name)
    for name, buffer in twin._buffers.items():
        if buffer is not None:
            saved = name not in twin._non_persistent_buffers_set
            twin._buffers[name] = getattr(original, name) if saved else buffer.to(device)
    for name, child in twin._modules.items():
        counterpart = getattr(original, name, None)
        is_plain = not isinstance(child, nn.ModuleList) and type(child).__module__ != home
        if is_plain and counterpart is not None:
            twin._modules[name] = counterpart
        elif child is not None:
            _share(child, counterpart, home, device)


@functools.cache
def _execute_again(name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"{name}_unpatched", sys.modules[name].__file__)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Building docstrings fails on optimum-habana's configs, and nobody reads these.
    with mock.patch.object(transformers.utils, "auto_docstring", _no_docstring):
        spec.loader.exec_module(module)
    return module


def _no_docstring(target: Any = None, **_: Any) -> Any:
    return target or (lambda decorated: decorated)
