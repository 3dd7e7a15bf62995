"""transformers' own model classes and loops, in a process where optimum-habana has replaced them.

optimum-habana patches them in place and keeps no originals, so their modules are executed again under other
names. A *twin* is a model of transformers' class that shares the weights of one of optimum-habana's.
"""

import copy
import functools
import importlib.util
import sys
from types import ModuleType, SimpleNamespace

import torch
import transformers.utils
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.generation import GenerationMixin, utils

from optimum_gen_hpu.errors import Refusal
from optimum_gen_hpu.models.code import (
    attributes,
    copy_hooks,
    forward_code,
    has_patches,
    home_of,
    hooks,
    is_library_code,
    is_users_code,
)
from optimum_gen_hpu.models.families import is_library_class, is_split_by_deepspeed
from optimum_gen_hpu.models.patches.overrides import Overrides
from optimum_gen_hpu.models.quant.modules import Location, quantize_stack, stack_in
from optimum_gen_hpu.models.quant.weights import QuantizedWeight

_SUFFIX = "_unpatched"
# What optimum-habana's own loop and passes store on its modules.
_LOOP_STATE = (
    *("cache", "inp_seq_len", "kv_cache_len", "q_absorb", "out_absorb", "mask_value"),
    *("cos_cached", "sin_cached", "_cos_cached", "_sin_cached", "max_seq_len_cached"),
    *("_attn_implementation", "_use_sdpa"),
)
_REPLACED_CRITERIA = ("StoppingCriteriaList", "MaxLengthCriteria", "MaxTimeCriteria", "EosTokenCriteria")


def is_patched() -> bool:
    return bool(GenerationMixin.generate.__module__.startswith("optimum.habana"))


def is_gaudi_class(model: PreTrainedModel) -> bool:
    """Whether optimum-habana supplies the class, or a wrapper's decoder, or has replaced a forward pass."""
    parts = model.base_model.children() if hasattr(getattr(model, "config", None), "text_config") else ()
    return any(map(_is_from_optimum_habana, (model, *parts)))


def _is_from_optimum_habana(model: nn.Module) -> bool:
    homes = [cls.__module__ for cls in type(model).__mro__ if issubclass(cls, nn.Module)]
    return any(home.startswith("optimum.habana.") for home in (*homes, type(model).forward.__module__))


@functools.cache
def generation_mixin() -> type[GenerationMixin]:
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
def _with_stock_loops(cls: type) -> type:
    if generation_mixin() is GenerationMixin:
        return cls
    namespace = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    # Some of the classes that only optimum-habana has derive from its mixin, which would come first.
    for name, method in vars(generation_mixin()).items():
        owner = next((base for base in cls.__mro__ if name in vars(base)), object)
        if owner.__name__ == "GaudiGenerationMixin":
            namespace.setdefault(name, method)
    return type(cls.__name__, (cls, generation_mixin()), namespace)


def check_has_stock_class(model: PreTrainedModel) -> None:
    if is_gaudi_class(model) and stock_class(type(model)) is None:
        name = type(model).__name__
        raise Refusal(f"only optimum-habana has {name}, so there is nothing to check it against")


def stock_class(cls: type) -> type | None:
    """The transformers class that optimum-habana's stands in for, or None if there is none."""
    homes = ("transformers.models.", "optimum.habana.")
    name = next(base.__name__ for base in cls.__mro__ if base.__module__.startswith(homes))
    modules = (base.__module__ for base in cls.__mro__ if base.__module__.startswith(homes[0]))
    home = next((module for module in modules if ".modeling_" in module), None)
    if home is None:  # its DeepSeek classes derive from none of transformers'
        kind = getattr(getattr(cls, "config_class", None), "model_type", None)
        if not hasattr(transformers.models, str(kind)):
            return None
        home = f"transformers.models.{kind}.modeling_{kind}"
    return getattr(_execute_again(home), name.removeprefix("Gaudi"), None)


def stock_module(model_type: str) -> ModuleType:
    return _execute_again(f"transformers.models.{model_type}.modeling_{model_type}")


def stock_twin(model: PreTrainedModel) -> PreTrainedModel:
    """A stock model that shares this one's weights and plain layers, adapters included, and has its hooks."""
    from accelerate import init_empty_weights  # comes with optimum-habana

    cls = stock_class(type(model))
    if cls is None:
        raise TypeError(f"transformers has no class for {type(model).__name__}.")
    with init_empty_weights(include_buffers=False):
        twin = _with_stock_loops(cls)(_stock_config(model.config))
    _share(twin, model, model.device)
    twin.generation_config = copy.deepcopy(model.generation_config)
    for module in twin.modules():
        if _is_stock_code(module) or module is twin:
            module.training = model.training
    return twin


def scratch_copy(model: PreTrainedModel) -> PreTrainedModel:
    """The same model with attributes of its own. optimum-habana writes a call's options onto the model."""
    twin = object.__new__(type(model))
    vars(twin).update(vars(model), generation_config=copy.deepcopy(model.generation_config))
    return twin


def on_stock_loops(model: PreTrainedModel, keeps_class: bool = False) -> PreTrainedModel:
    """A twin that runs in transformers' own code, whatever optimum-habana has patched.

    With `keeps_class`, only the loops are transformers', and the forward pass stays the model's own.
    """
    if is_gaudi_class(model) and not keeps_class:
        return stock_twin(model)
    twin = scratch_copy(model)
    twin.__class__ = _with_stock_loops(getattr(model, "_original_class", None) or model.__class__)
    if keeps_class:
        prepare = twin.prepare_inputs_for_generation

        @functools.wraps(prepare)
        def given_only(*args: object, **kwargs: object) -> dict[str, object]:
            """optimum-habana's classes pass None for each option that only its loop sets."""
            return {name: value for name, value in prepare(*args, **kwargs).items() if value is not None}

        twin.prepare_inputs_for_generation = given_only
    return twin


def loop_state(twin: nn.Module, model: PreTrainedModel) -> list[tuple[str, str]]:
    """The paths and names of attributes that the model's own `generate()` sets, and the twin never reads."""
    shared = set(twin.modules())
    replaced = (path for path, module in model.named_modules() if module not in shared)
    # Each pass of its StarCoder2 sets the config to eager attention. The twin has a config of its own.
    in_config = ["config._attn_implementation"] if model.config.model_type == "starcoder2" else []
    return [(path, name) for path in replaced for name in (*_LOOP_STATE, *in_config)]


def twin_differs(twin: nn.Module, model: nn.Module, has_experts: bool) -> bool:
    """Whether the twin computes something else. Under DeepSpeed, it lacks the sum over the ranks' experts."""
    return loses_code(twin, model) or (has_experts and is_split_by_deepspeed(model))


def loses_code(twin: nn.Module, model: nn.Module) -> bool:
    """Whether a user has changed a module that the twin replaces, in a way that the twin lacks."""
    shared = set(twin.modules())
    # What torch.compile has wrapped comes after its wrapper, and so takes its place.
    parts = {path.replace("._orig_mod", ""): module for path, module in model.named_modules()}
    replaced = {path: module for path, module in parts.items() if module not in shared}
    forwards = (code for module in replaced.values() for code in forward_code(module))
    if not is_library_class(model) or not all(map(is_library_code, forwards)):
        return True
    del replaced[""]  # the outermost class's other methods, such as `generate`, are no part of a pass
    stand_ins = dict(twin.named_modules())
    if any(hooks(module) for path, module in replaced.items() if path not in stand_ins):
        return True
    is_swapped = (
        _is_swapped(module, stand_ins[path]) for path, module in replaced.items() if path in stand_ins
    )
    # optimum-habana's layers do most of their work in methods other than `forward`.
    return any(is_swapped) or has_patches(list(replaced.values()))


def _is_swapped(module: nn.Module, stand_in: nn.Module) -> bool:
    """Whether the user has put in another kind of module, of which the twin would get only the weights."""
    if isinstance(module, nn.ModuleList) and isinstance(stand_in, nn.ModuleList):
        return len(module) != len(stand_in)
    if type(stand_in).__name__ == "BloomGelu" and type(module) is nn.GELU:
        return module.approximate != "tanh"  # optimum-habana makes this swap itself
    return not any(
        base.__name__ == type(stand_in).__name__
        or home_of(base).startswith(("optimum.habana.", "deepspeed."))
        for base in type(module).__mro__
    )


def _stock_config(config: PretrainedConfig) -> PretrainedConfig:
    """A copy for the twin. optimum-habana's own config for DeepSeek lacks settings that the twin reads."""
    cls = type(config)
    config = copy.deepcopy(config)
    if config._attn_implementation == "gaudi_fused_sdpa":  # transformers makes no causal mask for it
        config._attn_implementation = None
    if not cls.__module__.startswith("optimum.habana.") or cls.__base__ is not PretrainedConfig:
        return config
    kind = config.model_type
    stock = getattr(_execute_again(f"transformers.models.{kind}.configuration_{kind}"), cls.__name__)
    return stock(**config.to_dict(), attn_implementation=config._attn_implementation)


def _is_stock_code(module: nn.Module) -> bool:
    return type(module).__module__.endswith(_SUFFIX)


def _share(twin: nn.Module, original: nn.Module | None, device: torch.device) -> None:
    """Gives a module of the twin, and all below it, the original's tensors and plain layers."""
    if original is not None:
        _copy_settings(twin, original)
    if isinstance(twin, nn.ModuleList) and isinstance(original, nn.ModuleList):
        del twin[len(original) :]  # the user may have pruned layers
    for name, parameter in list(twin._parameters.items()):
        if isinstance(stack := stack_in(original, name), QuantizedWeight):
            quantize_stack(Location(twin, name), stack, stack.is_read_out_first)
        elif parameter is not None:
            twin._parameters[name] = getattr(original, name)
    for name, buffer in twin._buffers.items():
        if buffer is not None:
            saved = name not in twin._non_persistent_buffers_set
            twin._buffers[name] = getattr(original, name) if saved else buffer.to(device)
    for name, child in twin._modules.items():
        if child is None:
            continue
        counterpart = getattr(original, name, None)
        counterpart = getattr(counterpart, "_orig_mod", counterpart)  # inside torch.compile's wrapper
        is_plain = not isinstance(child, nn.ModuleList) and not _is_stock_code(child)
        if is_plain and counterpart is not None:
            twin._modules[name] = counterpart
        else:
            _share(child, counterpart, device)


def _copy_settings(twin: nn.Module, original: nn.Module) -> None:
    """Copies hooks, and numbers such as an attention's `scaling`, which the user may have changed."""
    copy_hooks(original, twin, is_users_code)
    vars(twin).update(
        (name, value) for name, value in attributes(original).items() if isinstance(value, int | float)
    )


@functools.cache
def _execute_again(name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name + _SUFFIX, importlib.import_module(name).__file__)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Building docstrings fails on optimum-habana's configs, and nobody reads these.
    with Overrides() as overrides:
        overrides.attribute(transformers.utils, "auto_docstring", _no_docstring)
        spec.loader.exec_module(module)
    if "AutoModel" in vars(module):
        vars(module)["AutoModel"] = SimpleNamespace(from_config=_stock_part)
    return module


def _stock_part(config: PretrainedConfig, **options: object) -> nn.Module:
    """A multimodal model builds its parts with `AutoModel`, which would find optimum-habana's classes."""
    registered = transformers.MODEL_MAPPING[type(config)]
    cls: type[PreTrainedModel] = stock_class(registered) or registered
    return cls._from_config(config, **options)


def _no_docstring(target: object = None, **_: object) -> object:
    """Stands in for a decorator that is used with arguments and without."""
    return target or (lambda decorated: decorated)
