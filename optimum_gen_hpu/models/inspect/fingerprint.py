"""Notices the changes to a model that a captured graph would miss."""

import operator
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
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
    functions_of,
    home_of,
    hooks,
    is_graph_plumbing,
    post_hooks,
    pre_hooks,
    replaced_forward,
    shared_functions,
)
from optimum_gen_hpu.models.families import gives_adapter_names

from .users_code import UsersCode, has_foreign_code

Key = tuple[str, str]  # the name of a module or a class, and of something in it
Fingerprint = dict[Key, Hashable]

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
        self.ignores_code = False  # set it if no graph holds the values that a user's code reads
        self._known = _Reading(model).fingerprint
        self._scratch: set[Key] = set()  # attributes that passes set
        self._parameters = {key for key, tensor in _tensors(model) if isinstance(tensor, nn.Parameter)}
        self._versions = _versions(model)
        self._written: set[Key] = set()  # buffers that passes write to
        self._glance: _Glance | None = None  # kept from the first quick look on

    def learn(self) -> None:
        """Call after passes. What a pass stores on a module or in a buffer is no change by the user."""
        before, self._known = self._known, _Reading(self._model).fingerprint
        stored = {(path, name) for path, module in self._model.named_modules() for name in vars(module)}
        self._scratch |= stored.intersection(_differences(before, self._known))
        before, self._versions = self._versions, _versions(self._model)
        self._written.update(_differences(before, self._versions))
        self._code.remember()

    def ignore(self, keys: Iterable[Key]) -> None:
        self._scratch.update(keys)

    def change(self, ignores: Callable[[Key], bool] | None = None) -> str | None:
        """The name of something that has changed, such as `model.layers.0.self_attn.scaling`, or None."""
        return self._compare(ignores, keeps_glance=self._glance is not None)

    def looks_the_same(self) -> bool:
        """Many times quicker than `change`. It misses only the calling thread's autocast."""
        if self._glance is None:
            return self._compare(None, keeps_glance=True) is None
        return self._glance.is_current() and not self._change_in_code()

    def _compare(self, ignores: Callable[[Key], bool] | None, keeps_glance: bool) -> str | None:
        reading = _Reading(self._model)
        for key in _differences(self._known, reading.fingerprint):
            if not self._is_scratch(key) and not (ignores and ignores(key)):
                return ".".join(filter(None, key))
        name = self._change_in_code()
        if name is None and keeps_glance:
            self._glance = _Glance(reading)
        return name

    def _change_in_code(self) -> str | None:
        return None if self.ignores_code else self._code.change()

    def tensors(self) -> dict[str, torch.Tensor]:
        """The tensors on the device that a pass reads and does not write, by name."""
        device = self._model.device.type
        found = {
            id(tensor): (".".join(key), tensor)
            for key, tensor in _tensors(self._model)
            if not (self._is_scratch(key) or key in self._written) and tensor.device.type == device
        }
        if not self.ignores_code:
            found = {key: (str(key), tensor) for key, tensor in self._code.tensors.items()} | found
        return dict(found.values())

    def _is_scratch(self, key: Key) -> bool:
        is_the_codes = self.ignores_code and key[1] in self._code.attributes and key not in self._parameters
        return is_the_codes or key in self._scratch


class _Identity:
    """Equal for the very same object. An id alone would also match a new object at a freed one's address."""

    def __init__(self, value: object) -> None:
        self._id = id(value)
        try:
            self._get: Callable[[], object] = weakref.ref(value)  # it may be bound to a model
        except TypeError:
            self._get = lambda: value

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._id == other._id and self._get() is other._get()


class _Snapshots:
    """Makes values comparable: plain ones by their contents, and code and tensors by their identity."""

    def __init__(self) -> None:
        self.containers: list[Iterable[object]] = []  # live views of all that it has looked into
        self._configs: dict[int, Hashable] = {}  # by id, because most layers hold the same config

    def of(self, value: object, depth: int = _DEEPEST) -> Hashable:
        """None for an object of any other kind."""
        if value is None or isinstance(value, (int, str, torch.dtype)):
            return value
        if isinstance(value, torch.Tensor):
            return id(value), address_of(value), value.dtype, value.shape
        if isinstance(value, Number):
            return repr(value)  # NaN would differ from itself
        if isinstance(value, PretrainedConfig) and depth:
            if id(value) not in self._configs:
                self._configs[id(value)] = self._of_dict(vars(value), depth, skipped=_SET_BY_SAVING)
            return self._configs[id(value)]
        if isinstance(value, dict) and depth:
            return self._of_dict(value, depth)
        if isinstance(value, list | tuple | set | frozenset) and depth:
            self.containers.append(value)
            return tuple(self.of(item, depth - 1) for item in value)
        return _Identity(value) if callable(value) else None

    def _of_dict(self, items: dict[str, object], depth: int, skipped: tuple[str, ...] = ()) -> Hashable:
        self.containers.append(items.values())
        return tuple((key, self.of(item, depth - 1)) for key, item in items.items() if key not in skipped)


class _Reading:
    """One walk over a model.

    Its `fingerprint` stays equal for as long as old graphs stay right. A graph sees writes to a weight, but
    not a new weight. The other attributes are the places that the fingerprint was read from.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        device = model.device.type
        global_hooks = every_module._global_forward_pre_hooks, every_module._global_forward_hooks
        self.fingerprint: Fingerprint = {
            ("", "autocast"): torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
            ("", "global hooks"): tuple(chain(*global_hooks)),
            ("", "the attention function"): ALL_ATTENTION_FUNCTIONS.get("sdpa"),
        }
        self.modules: list[nn.Module] = []
        self.tensors: list[torch.Tensor] = []
        self._snapshots = _Snapshots()
        self.containers = self._snapshots.containers
        self.containers += (
            each.values() for each in (*global_hooks, ALL_ATTENTION_FUNCTIONS._global_mapping)
        )
        for path, module in model.named_modules():
            self._read_module(path, module)
        for owner in function_owners(self.modules):
            self.containers.append(vars(owner).values())
            for name, function in functions_of(owner):
                key = owner.__name__, name
                self.fingerprint[key] = self.fingerprint.get(key), function  # two classes may have one name

    def _read_module(self, path: str, module: nn.Module) -> None:
        parts = self.fingerprint
        self.modules.append(module)
        self.containers += [vars(module).values(), *(vars(module)[name].values() for name in _REGISTERS)]
        parts[path, "forward"] = _Identity(module), type(module).forward, _Identity(replaced_forward(module))
        parts[path, "hooks"] = tuple(key for key, hook in hooks(module).items() if _changes_a_pass(hook))
        for name, value in attributes(module).items():
            is_ours = name in _BOOKKEEPING or is_graph_plumbing(value)
            if not is_ours and (snapshot := self._snapshots.of(value)) is not None:
                parts[path, name] = snapshot
                if isinstance(value, PretrainedConfig):
                    parts[path, name], parts[path, f"{name}._attn_implementation"] = _split_config(snapshot)
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            parts[path, name] = self._snapshots.of(tensor)
            if tensor is not None:
                self.tensors.append(tensor)


def _split_config(snapshot: Hashable) -> tuple[Hashable, Hashable]:
    """A config's other settings, and its kind of attention, so that a watch can ignore that one alone."""
    assert isinstance(snapshot, tuple)
    settings = dict(snapshot)
    attention = settings.pop("_attn_implementation_internal", None)
    return tuple(settings.items()), attention


class _Glance:
    """Tells, without a new walk, whether the places of a reading still hold the very same objects."""

    def __init__(self, reading: _Reading) -> None:
        self._reading = reading
        self._held = self._read()
        self._addresses = list(map(address_of, reading.tensors))

    def is_current(self) -> bool:
        held = self._read()
        is_same = len(held) == len(self._held) and all(map(operator.is_, held, self._held))
        return is_same and self._addresses == list(map(address_of, self._reading.tensors))

    def _read(self) -> list[object]:
        return [*map(type, self._reading.modules), *chain.from_iterable(self._reading.containers)]


def _tensors(model: PreTrainedModel) -> Iterator[tuple[Key, torch.Tensor]]:
    for path, module in model.named_modules():
        for name, value in (*module._parameters.items(), *module._buffers.items()):
            if value is not None:
                yield (path, name), value


def _versions(model: PreTrainedModel) -> Fingerprint:
    """The version counters of the buffers. No pass writes to a weight."""
    return {
        key: tensor._version
        for key, tensor in _tensors(model)
        if not isinstance(tensor, nn.Parameter) and not tensor.is_inference()
    }


def structure_of(model: PreTrainedModel) -> Hashable | None:
    """Equal for models that differ in their weights' values alone. None if it has foreign code."""
    if has_foreign_code(model):
        return None
    parts: list[object] = [model.device, torch.is_autocast_enabled(model.device.type)]
    snapshots = _Snapshots()
    for path, module in model.named_modules():
        tensors = (*module._parameters.values(), *module._buffers.values())
        values = {name: value for name, value in attributes(module).items() if name not in _BOOKKEEPING}
        settings = [
            (name, _origin(value) if callable(value) else snapshots.of(value))
            for name, value in values.items()
            if not isinstance(value, torch.Tensor)
        ]
        hooked = len(pre_hooks(module)), len(post_hooks(module))
        layouts = [(type(tensor), tensor.dtype, tensor.shape) for tensor in tensors if tensor is not None]
        parts.append((path, type(module), type(module).forward, hooked, *settings, *layouts))
    # A method or a helper function may have been patched, as some kernel libraries do.
    return (*parts, *shared_functions(list(model.modules())))


def _origin(function: object) -> tuple[object, ...]:
    """Identifies a function without holding it, since it may be bound to a model and keep that alive."""
    return type(function), getattr(function, "__code__", None), getattr(function, "__qualname__", None)


def _changes_a_pass(hook: object) -> bool:
    """False for PEFT's `adapter_names`, and for what transformers 5 leaves after `output_hidden_states`."""
    return not gives_adapter_names(hook) and home_of(hook) != "transformers.utils.output_capturing"


def _differences(old: Fingerprint, new: Fingerprint) -> list[Key]:
    if old == new:
        return []
    return [key for key in {**new, **old} if key not in old or key not in new or old[key] != new[key]]
