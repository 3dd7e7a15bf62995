"""Notices the changes to a model that a captured graph would miss."""

import operator
from collections.abc import Callable, Hashable, Iterable, Iterator
from inspect import isfunction
from itertools import chain
from numbers import Number

import torch
from torch import nn
from torch.nn.modules import module as every_module
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from optimum_gen_hpu.models.code import (
    address_of,
    attributes,
    function_owners,
    home_of,
    hooks,
    is_graph_plumbing,
    is_graph_wrapped,
    is_library_code,
    post_hooks,
    pre_hooks,
    replaced_forward,
    shared_functions,
)
from optimum_gen_hpu.models.families import gives_adapter_names

from .users_code import UsersCode, code_in_a_pass

Fingerprint = dict[tuple[str, str], Hashable]  # by the name of a module or a class, and of something in it

# What every module has. Of that, only `training`, the tensors and the forward hooks bear on a pass.
_BOOKKEEPING = frozenset(
    {*vars(nn.Module()), "forward", "save_pretrained", "_output_capturing_hooks_installed"} - {"training"}
)
_SET_BY_SAVING = ("architectures", "transformers_version", "torch_dtype", "dtype", "_name_or_path")
_REGISTERS = ("_parameters", "_buffers", "_modules", "_forward_pre_hooks", "_forward_hooks")
_DEEPEST = 4  # levels of lists, dicts and configs; a limit also ends a cycle


class ChangeWatch:
    """Tells when a model's graphs have become stale."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._code = UsersCode(model)
        self.ignores_code = False  # the values that a user's code reads, when no graph holds them
        self._known = _fingerprint(model)
        self._scratch: set[tuple[str, str]] = set()
        self._parameters = {key for key, tensor in _tensors(model) if isinstance(tensor, nn.Parameter)}
        self._versions = _versions(model)
        self._written: set[tuple[str, str]] = set()  # by passes
        self._glance: _Glance | None = None

    def learn(self) -> None:
        """Call after passes. What a pass stores on a module or in a buffer is no change by the user."""
        before, self._known = self._known, _fingerprint(self._model)
        stored = {(path, name) for path, module in self._model.named_modules() for name in vars(module)}
        self._scratch |= stored.intersection(_differences(before, self._known))
        before, self._versions = self._versions, _versions(self._model)
        self._written.update(_differences(before, self._versions))
        self._code.remember()

    def change(self, ignores: Callable[[tuple[str, str]], bool] | None = None) -> str | None:
        """The name of something that has changed, such as `model.layers.0.self_attn.scaling`, or None."""
        changed = _differences(self._known, _fingerprint(self._model))
        counted = (key for key in changed if not self._is_scratch(key) and not (ignores and ignores(key)))
        if (key := next(counted, None)) is not None:
            return ".".join(filter(None, key))
        name = None if self.ignores_code else self._code.change()
        if name is None and self._glance is not None and not self._glance.is_current():
            self._glance = _Glance(self._model)
        return name

    def looks_the_same(self) -> bool:
        """Many times quicker than `change`. It misses only the calling thread's autocast."""
        if self._glance is None:
            self._glance = _Glance(self._model) if self.change() is None else None
        return bool(self._glance and self._glance.is_current()) and (
            self.ignores_code or not self._code.change()
        )

    def tensors(self) -> dict[str, torch.Tensor]:
        """Those on the device that a pass reads and does not write, by name."""
        device = self._model.device.type
        found = {
            id(tensor): (".".join(key), tensor)
            for key, tensor in _tensors(self._model)
            if not (self._is_scratch(key) or key in self._written) and tensor.device.type == device
        }
        if not self.ignores_code:
            found = {key: (str(key), tensor) for key, tensor in self._code.tensors.items()} | found
        return dict(found.values())

    def _is_scratch(self, key: tuple[str, str]) -> bool:
        is_the_codes = self.ignores_code and key[1] in self._code.attributes and key not in self._parameters
        return is_the_codes or key in self._scratch


class _Glance:
    """The very objects that the model's dictionaries and lists hold."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._modules = list(model.modules())
        self._holders: list[Iterable[object]] = [
            every_module._global_forward_pre_hooks.values(),
            every_module._global_forward_hooks.values(),
            ALL_ATTENTION_FUNCTIONS._global_mapping.values(),
            *(vars(owner).values() for owner in function_owners(self._modules)),
        ]
        seen: set[int] = set()
        for module in self._modules:
            self._holders += [vars(module).values(), *(vars(module)[name].values() for name in _REGISTERS)]
            for name, value in attributes(module).items():
                self._holders += () if name in _BOOKKEEPING else _holders_in(value, seen, _DEEPEST)
        self._held = self._read()
        self._tensors = [tensor for _, tensor in _tensors(model)]
        self._addresses = list(map(address_of, self._tensors))

    def is_current(self) -> bool:
        held = self._read()
        is_same = len(held) == len(self._held) and all(map(operator.is_, held, self._held))
        return is_same and self._addresses == list(map(address_of, self._tensors))

    def _read(self) -> list[object]:
        return [*map(type, self._modules), *chain.from_iterable(self._holders)]


def _holders_in(value: object, seen: set[int], depth: int) -> Iterator[Iterable[object]]:
    """As deep as `_snapshot` looks."""
    value = vars(value) if isinstance(value, PretrainedConfig) else value
    if depth and isinstance(value, dict | list | tuple | set) and id(value) not in seen:
        seen.add(id(value))
        items = value.values() if isinstance(value, dict) else value
        yield items
        for item in items:
            yield from _holders_in(item, seen, depth - 1)


def _tensors(model: PreTrainedModel) -> Iterator[tuple[tuple[str, str], torch.Tensor]]:
    for path, module in model.named_modules():
        for name, value in (*module._parameters.items(), *module._buffers.items()):
            if value is not None:
                yield (path, name), value


def _versions(model: PreTrainedModel) -> Fingerprint:
    """Of all but the weights, which no pass writes to."""
    return {
        key: tensor._version
        for key, tensor in _tensors(model)
        if not isinstance(tensor, nn.Parameter) and not tensor.is_inference()
    }


def structure_of(model: PreTrainedModel) -> Hashable | None:
    """Equal for models that differ in their weights' values alone. None if a user's code is part of it."""
    if has_foreign_code(model) or UsersCode(model):
        return None
    parts: list[object] = [model.device, torch.is_autocast_enabled(model.device.type)]
    configs: dict[int, Hashable] = {}
    for path, module in model.named_modules():
        tensors = (*module._parameters.values(), *module._buffers.values())
        values = {name: value for name, value in attributes(module).items() if name not in _BOOKKEEPING}
        settings = [
            (name, _origin(value) if callable(value) else _snapshot(value, configs, _DEEPEST))
            for name, value in values.items()
            if not isinstance(value, torch.Tensor)
        ]
        hooked = len(pre_hooks(module)), len(post_hooks(module))
        layouts = [(type(tensor), tensor.dtype, tensor.shape) for tensor in tensors if tensor is not None]
        parts.append((path, type(module), type(module).forward, hooked, *settings, *layouts))
    # A method or a helper function may have been patched, as some kernel libraries do.
    return (*parts, *shared_functions(list(model.modules())))


def has_foreign_code(model: PreTrainedModel) -> bool:
    """Whether a pass may run code that is not the libraries': a hook, a class, or a function on a module."""
    values = (
        value for module in model.modules() if not is_graph_wrapped(module) for value in vars(module).values()
    )
    codes = [*(code for _, code in code_in_a_pass(model)), *filter(isfunction, values)]
    return not all(map(is_library_code, codes))


def _origin(function: object) -> tuple[object, ...]:
    """Not the function itself, which may be bound to a model and would keep that alive."""
    return type(function), getattr(function, "__code__", None), getattr(function, "__qualname__", None)


def _fingerprint(model: PreTrainedModel) -> Fingerprint:
    """Equal for as long as old graphs stay right. A graph sees writes to a weight, but not a new weight."""
    device = model.device.type
    parts: Fingerprint = {
        ("", "autocast"): torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
        ("", "global hooks"): (*every_module._global_forward_pre_hooks, *every_module._global_forward_hooks),
        ("", "the attention function"): ALL_ATTENTION_FUNCTIONS.get("sdpa"),
    }
    configs: dict[int, Hashable] = {}  # most layers hold the same one
    modules = dict(model.named_modules())
    for path, module in modules.items():
        parts[path, "forward"] = id(module), id(type(module).forward), id(replaced_forward(module))
        parts[path, "hooks"] = tuple(
            key
            for key, hook in hooks(module).items()
            if not (gives_adapter_names(hook) or _records_outputs(hook))
        )
        for name, value in attributes(module).items():
            is_ours = name in _BOOKKEEPING or is_graph_plumbing(value)
            if not is_ours and (snapshot := _snapshot(value, configs, _DEEPEST)) is not None:
                parts[path, name] = snapshot
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            parts[path, name] = _snapshot(tensor, configs, _DEEPEST)
    for owner, name, function in shared_functions(list(modules.values())):
        parts[owner, name] = parts.get((owner, name)), function  # two classes may have one name
    return parts


def _records_outputs(hook: object) -> bool:
    """transformers 5 leaves such hooks behind after a pass with `output_hidden_states`."""
    return home_of(hook) == "transformers.utils.output_capturing"


def _differences(old: Fingerprint, new: Fingerprint) -> list[tuple[str, str]]:
    if old == new:
        return []
    return [key for key in {**new, **old} if key not in old or key not in new or old[key] != new[key]]


def _snapshot(value: object, configs: dict[int, Hashable], depth: int) -> Hashable:
    """Plain values by their contents, and code and tensors by their identity. Other objects are opaque."""
    if value is None or isinstance(value, (int, str, torch.dtype)):
        return value
    if isinstance(value, torch.Tensor):
        return id(value), address_of(value), value.dtype, value.shape
    if isinstance(value, Number):
        return repr(value)  # NaN would differ from itself
    if isinstance(value, PretrainedConfig) and depth:
        if id(value) not in configs:
            settings = {name: item for name, item in vars(value).items() if name not in _SET_BY_SAVING}
            configs[id(value)] = _snapshot(settings, configs, depth)
        return configs[id(value)]
    if isinstance(value, dict) and depth:
        return tuple((key, _snapshot(item, configs, depth - 1)) for key, item in value.items())
    if isinstance(value, list | tuple | set | frozenset) and depth:
        return tuple(_snapshot(item, configs, depth - 1) for item in value)
    return id(value) if callable(value) else None
