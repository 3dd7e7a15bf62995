"""A user's code in a model (hooks, replaced methods, subclasses), and every value that this code can read.

The values are found without running anything: from each function's closure, defaults and globals, through
containers, and through those attributes whose names the code spells.
"""

import contextlib
import dataclasses
import dis
import enum
import functools
from collections import deque
from collections.abc import Callable, Collection, Iterator, MutableMapping, Sequence
from numbers import Number
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module
from torch.utils.hooks import RemovableHandle
from transformers import GenerationMixin, PreTrainedModel

from optimum_gen_hpu.models.code import (
    address_of,
    forward_code,
    function_owners,
    functions_of,
    home_of,
    hooks,
    is_graph_wrapped,
    is_library_code,
    is_users_code,
)
from optimum_gen_hpu.models.patches.attention import attention_function
from optimum_gen_hpu.models.patches.overrides import Overrides

_PLAIN = (Number, str, bytes, type(None), type(...), range, slice, enum.Enum, torch.dtype, torch.device)
# The functions of these packages depend on their arguments alone, and leave nothing behind.
_PURE_PACKAGES = {
    *("torch", "transformers", "peft", "optimum", "habana_frameworks", "numpy", "einops", "builtins"),
    *("math", "operator", "_operator", "functools", "_functools", "itertools", "collections", "copy"),
    *("contextlib", "dataclasses", "typing", "types", "abc", "re", "warnings"),
}
_IMPURE_BUILTINS = ("print", "open", "input", "eval", "exec", "globals", "__import__", "breakpoint")
# To use an object of these types changes it in a way that cannot be undone.
_USED_UP = (Iterator, np.random.Generator, np.random.RandomState, torch.Generator)
_SET_BY_US = {"forward", "config", "training"}  # on a model's modules, for the length of a pass
_OUTSIDE_PASSES = ("__init__", "__post_init__", "__enter__", "__exit__", "__del__", "__repr__", "__str__")
_COMPUTE_NAMES = ("getattr", "vars", "__dict__")  # with these, code can reach any attribute
_MOST_ITEMS = 10_000  # in one container. A larger one is likely a log, which a graph cannot add to.

_Container = dict[object, object] | list[object] | deque[object] | set[object]


class _Place(NamedTuple):
    """Somewhere that holds values, and can be written to."""

    name: str
    read: Callable[[], list[object]]
    write: Callable[[list[object]], object]


class UsersCode:
    """The user's code as it is when this object is made. The object is false if the model has none."""

    def __init__(self, model: PreTrainedModel, twin: PreTrainedModel | None = None) -> None:
        """The model's `twin` has copies of the hooks, on modules of its own."""
        self._model = model
        self._models = [model] if twin in (None, model) else [model, twin]
        self._functions = _users_functions(model)
        self._names: set[str] = set()  # every name that the code spells
        self.tensors: dict[int, Tensor] = {}  # on the device, by id
        self.unseen: str | None = None  # something that the code uses, and that we cannot look into
        self._places: list[_Place] = []
        self._aliases: dict[int, tuple[Tensor, Tensor]] = {}
        known = -1
        # Code that is found late may name more attributes.
        while self._functions and known < len(self._names):
            known = len(self._names)
            self._explore()
        self.remember()

    def __bool__(self) -> bool:
        return bool(self._functions)

    @property
    def paths(self) -> set[str]:
        """The modules that have such code, and other places that do, such as a library's function."""
        return {path for path, _ in self._functions}

    @property
    def attributes(self) -> set[str]:
        """The attributes of the model's modules that the code may read or set."""
        return self._names - _SET_BY_US

    def remember(self) -> None:
        self._values = [place.read() for place in self._places]

    def change(self) -> str | None:
        """The name of a value that is not as it was. Writes to tensors on the device do not count."""
        places = zip(self._places, self._values, strict=True)
        return next((place.name for place, old in places if not _are_same(old, place.read())), None)

    def note_alias(self, alias: Tensor, tensor: Tensor) -> None:
        """torch does not say whose values `.data` and `detach()` share."""
        if id(origin := self._origin_of(tensor)) in self.tensors:
            self._aliases[id(alias)] = alias, origin

    def _origin_of(self, tensor: Tensor) -> Tensor:
        base = _base_of(tensor)
        return self._aliases.get(id(base), (base, base))[1]

    def outlasts(self, tensor: Tensor) -> bool:
        """Whether the tensor shares its values with one that is there before and after a pass."""
        return id(self._origin_of(tensor)) in self.tensors

    @contextlib.contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """Restores the code's Python values before each pass in here, and at the end."""
        with Overrides() as overrides:
            if self:
                for model in self._models:
                    overrides.before(model, self._restore)
                overrides.callback(self._restore)
            yield

    def _restore(self) -> None:
        for place, old in zip(self._places, self._values, strict=True):
            if not _are_same(old, place.read()):
                place.write(old)

    def _explore(self) -> None:
        self._places = []
        modules = [named for model in self._models for named in model.named_modules()]
        self._seen: dict[int, object] = {id(module): module for _, module in modules}
        self._pending = deque(self._functions)
        self._pending += [("config", self._model.config)] if "config" in self._names else []
        named = self.attributes
        for path, module in modules:
            # A hook is given its module, and a method its `self`.
            self._add_attributes(
                path, vars(module), lambda name, value: name in named and not callable(value)
            )
            held = {**module._parameters, **module._buffers, **vars(module)}
            self._pending += ((f"{path}.{name}", held[name]) for name in named & held.keys())
            self._pending += [(path, type(module))] if is_users_code(type(module)) else []
        while self._pending:
            name, value = self._pending.popleft()
            if not isinstance(value, _PLAIN) and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(name.lstrip("."), value)
        del self._seen

    def _visit(self, name: str, value: object) -> None:
        if isinstance(value, Tensor) and value.device.type == self._model.device.type:
            self.tensors[id(_base_of(value))] = _base_of(value)
            self._places.append(_Place(name, lambda: [address_of(value)], lambda _: None))
        elif isinstance(value, Tensor | np.ndarray):
            self._add_host_values(name, value)
        elif isinstance(value, dict | list | deque | set | tuple | frozenset):
            self._add_container(name, value)
        elif isinstance(value, functools.partial):
            parts = value.func, *value.args, *value.keywords.values()
            self._pending += ((name, part) for part in parts)
        elif isinstance(value, MethodType):
            self._pending += [(name, value.__func__), (type(value.__self__).__name__, value.__self__)]
        elif isinstance(value, staticmethod | classmethod | property):
            self._pending.append((name, value.fget if isinstance(value, property) else value.__func__))
        elif isinstance(value, FunctionType) and is_users_code(value):
            self._add_function(value)
        elif isinstance(value, FunctionType | BuiltinFunctionType | ModuleType | type):
            self._add_imported(name, value)
        elif isinstance(value, _USED_UP) or (isinstance(value, RemovableHandle) and "remove" in self._names):
            self.unseen = self.unseen or name
        else:
            self._add_object(name, value)

    def _add_function(self, function: FunctionType) -> None:
        self._names.update(_names_in(function.__code__))
        names = set(_operands_in(function.__code__, "LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME"))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._places.append(_Place(name, functools.partial(_read_cell, cell), _cell_writer(cell)))
            self._pending += ((name, value) for value in _read_cell(cell))
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        self._pending += ((f"a default of {function.__name__}", value) for value in defaults)
        self._add_attributes("", function.__globals__, lambda name, _: name in names)
        self._add_attributes(function.__name__, vars(function), self._is_named)
        for name in names.intersection(_IMPURE_BUILTINS) - function.__globals__.keys():
            self.unseen = self.unseen or name
        for name in _operands_in(function.__code__, "IMPORT_NAME"):
            if name.partition(".")[0] not in _PURE_PACKAGES:
                self.unseen = self.unseen or name

    def _add_imported(self, name: str, value: FunctionType | BuiltinFunctionType | ModuleType | type) -> None:
        home = value.__name__ if isinstance(value, ModuleType) else home_of(value)
        owner = getattr(value, "__self__", None)
        if home.startswith("numpy") and "random" in self._names:
            self.unseen = self.unseen or name
        elif isinstance(value, BuiltinFunctionType) and not isinstance(owner, ModuleType | type | None):
            self._pending.append((name, owner))  # as in `record = seen.append`
        elif isinstance(value, ModuleType | type) and is_users_code(value):
            for scope in value.__mro__ if isinstance(value, type) else [value]:
                if is_users_code(scope):
                    self._add_attributes(name, _Attributes(scope), self._is_named)
        elif home.partition(".")[0] not in _PURE_PACKAGES or value.__name__ in _IMPURE_BUILTINS:
            self.unseen = self.unseen or name

    def _add_object(self, name: str, value: object) -> None:
        kind = type(value)
        is_known = is_users_code(kind) or home_of(kind).partition(".")[0] in {*_PURE_PACKAGES, "argparse"}
        if not is_known or not hasattr(value, "__dict__") or getattr(kind, "__slots__", None):
            self.unseen = self.unseen or name
        elif isinstance(value, nn.Module):  # the library's `forward` reads attributes too
            self._pending.append((kind.__name__, kind))
            self._names.add("forward")
            self._add_attributes(name, vars(value), lambda _, __: True)
        else:
            self._pending.append((kind.__name__, kind))
            is_whole = dataclasses.is_dataclass(value)
            self._add_attributes(name, vars(value), lambda key, held: is_whole or self._is_named(key, held))

    def _is_named(self, name: str, value: object) -> bool:
        if name.startswith("__"):
            is_operator = name not in _OUTSIDE_PASSES and callable(value) and is_users_code(value)
            return is_operator or name in self._names
        return name in self._names or not self._names.isdisjoint(_COMPUTE_NAMES)

    def _add_attributes(
        self, owner: str, scope: MutableMapping[str, object], counts: Callable[[str, object], bool]
    ) -> None:
        """An attribute that is missing counts too, since the code may set it."""
        absent = {name for name in self._names if name not in scope and counts(name, None)}
        present = [name for name, value in scope.items() if counts(name, value)]
        for name in present:
            self._places.append(_attributes_place(f"{owner}.{name}".lstrip("."), scope, [name]))
            self._pending.append((f"{owner}.{name}", scope[name]))
        self._places.append(_attributes_place(owner or "a new attribute or global", scope, absent))

    def _add_container(self, name: str, items: Collection[object]) -> None:
        if isinstance(items, dict | list | deque | set):
            self._places.append(_Place(name, functools.partial(_read_items, items), _items_writer(items)))
        if len(items) > _MOST_ITEMS:
            self.unseen = self.unseen or name
        else:
            self._pending += ((name, item) for item in (items.values() if isinstance(items, dict) else items))

    def _add_host_values(self, name: str, values: Tensor | np.ndarray) -> None:
        """Values on the host are compared by their contents, because a graph keeps a copy of them."""
        if isinstance(values, Tensor):
            values = values.detach().view(torch.int16) if values.dtype == torch.bfloat16 else values.detach()
        array = np.asarray(values)

        def write(old: list[object]) -> None:
            array[...] = np.frombuffer(old[0], array.dtype).reshape(array.shape)  # type: ignore[call-overload]

        self._places.append(_Place(name, lambda: [array.tobytes()], write))


class _Attributes(MutableMapping[str, object]):
    """The attributes of a class or a Python module. A class's own `__dict__` cannot be written to."""

    def __init__(self, owner: type | ModuleType) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> object:
        return vars(self._owner)[name]

    def __setitem__(self, name: str, value: object) -> None:
        setattr(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self._owner, name)

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self._owner))

    def __len__(self) -> int:
        return len(vars(self._owner))


def has_foreign_code(model: PreTrainedModel) -> bool:
    """Whether a pass may run code that is not the libraries': a user's, or a published model's own."""
    unwrapped = (module for module in model.modules() if not is_graph_wrapped(module))
    stored = (value for module in unwrapped for value in vars(module).values())
    found = [code for _, code in _hooks_and_forwards(model)]
    found += (value for value in stored if isinstance(value, FunctionType))
    return not all(map(is_library_code, found)) or bool(_users_functions(model))


def _hooks_and_forwards(model: PreTrainedModel) -> Iterator[tuple[str, object]]:
    """Hooks, forward passes and attention functions, each with its place in the model."""
    for hook in (
        *every_module._global_forward_pre_hooks.values(),
        *every_module._global_forward_hooks.values(),
    ):
        yield "every module", hook
    for path, module in model.named_modules():
        yield from ((path, hook) for hook in hooks(module).values())
        yield from ((path, code) for code in forward_code(module))
        if (function := attention_function(module)) is not None:
            yield path, function


def _users_functions(model: PreTrainedModel) -> list[tuple[str, object]]:
    """The user's functions that the library's code calls, each with its place. They lead to any others."""
    modules = dict(model.named_modules())
    found = list(_hooks_and_forwards(model))
    for path, module in modules.items():
        own = {} if module is model else vars(module)
        found += [(path, value) for name, value in own.items() if callable(value) and _is_in_a_pass(name)]
    for owner in function_owners(list(modules.values())):
        for name, function in functions_of(owner):
            if _is_in_a_pass(name) and _replaces_the_librarys(owner, name, function):
                found.append((f"{owner.__name__}.{name}", function))
    return [(path, code) for path, code in found if is_users_code(code)]


def _is_in_a_pass(name: str) -> bool:
    """False for the methods that every model has. Of those, a pass runs only `forward`, listed apart."""
    return not any(hasattr(kind, name) for kind in (PreTrainedModel, GenerationMixin))


def _replaces_the_librarys(owner: type | ModuleType, name: str, function: FunctionType) -> bool:
    if isinstance(owner, ModuleType):  # it also has the functions that it imports
        is_imported = function.__name__ == name and "-packages" in function.__code__.co_filename
        return not is_imported and not is_users_code(owner)
    layers = (base for base in owner.__mro__ if issubclass(base, nn.Module) and not is_users_code(base))
    return any(name in vars(base) for base in layers)


def _names_in(code: CodeType) -> Iterator[str]:
    """Strings count too, as `getattr` takes them."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant


def _operands_in(code: CodeType, *instructions: str) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in instructions)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _operands_in(constant, *instructions)


def _base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _are_same(old: Sequence[object], new: Sequence[object]) -> bool:
    return len(old) == len(new) and all(
        a is b or (type(a) is type(b) and isinstance(a, _PLAIN) and a == b)
        for a, b in zip(old, new, strict=True)
    )


def _attributes_place(label: str, scope: MutableMapping[str, object], names: Collection[str]) -> _Place:
    def read() -> list[object]:
        return [part for name in sorted(scope.keys() & names) for part in (name, scope[name])]

    def write(old: list[object]) -> None:
        for name in (scope.keys() & names).difference(old[::2]):
            del scope[name]
        scope.update(zip(old[::2], old[1::2], strict=True))  # type: ignore[arg-type]

    return _Place(label, read, write)


def _read_cell(cell: CellType) -> list[object]:
    try:
        return [cell.cell_contents]
    except ValueError:  # the variable has no value yet
        return []


def _cell_writer(cell: CellType) -> Callable[[list[object]], None]:
    return lambda old: setattr(cell, "cell_contents", old[0]) if old else delattr(cell, "cell_contents")


def _read_items(items: _Container) -> list[object]:
    return [part for pair in items.items() for part in pair] if isinstance(items, dict) else list(items)


def _items_writer(items: _Container) -> Callable[[list[object]], None]:
    def write(old: list[object]) -> None:
        items.clear()
        if isinstance(items, dict):
            for key, value in zip(old[::2], old[1::2], strict=True):
                items[key] = value
        else:
            (items.update if isinstance(items, set) else items.extend)(old)

    return write
