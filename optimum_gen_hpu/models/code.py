"""What a model's code is: whose it is, what it takes, and whether a layer is only what it seems."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FunctionType, ModuleType

from torch import Tensor, nn
from transformers import PreTrainedModel

Hooks = dict[int, Callable[..., object]]  # by the ids of their handles, in the order in which they run

_LIBRARIES = (
    *("torch.", "transformers.", "accelerate.", "peft.", "optimum.habana.", "habana_frameworks."),
    "kernels.",  # Hugging Face's, which wraps most attention layers of transformers 5
    *(f"{__package__}.{part}." for part in ("quant", "parallel")),  # what we leave in a model
    f"{__package__}.prediction_head",
)
# A model's source file also imports functions from these packages.
_OTHER_PACKAGES = {*sys.stdlib_module_names, "safetensors", __name__.partition(".")[0]}
# Code from these modules defines a model, as a library's does, so only verification judges it.
_PUBLISHED = ("transformers_modules.", "deepspeed.", "neural_compressor.")
_BRIDGES = ("habana_frameworks.", "optimum_gen_hpu.emulator.")
_PLAIN_VALUES = (bool, int, float, str, type(None))
signature_of = functools.lru_cache(256)(inspect.signature)
# In lazy mode, the bridge puts hooks from this module, and these attributes, on a model's modules.
_BRIDGE_HOOKS = "habana_frameworks.torch.core.torch_overwrites"
_BRIDGE_ATTRIBUTES = ("custom_name", "names_hook", "checked_parameters")


# A module's hooks and attributes, without those of the bridge


def pre_hooks(module: nn.Module) -> Hooks:
    return _without_the_bridges(module._forward_pre_hooks)


def post_hooks(module: nn.Module) -> Hooks:
    return _without_the_bridges(module._forward_hooks)


def hooks(module: nn.Module) -> Hooks:
    return pre_hooks(module) | post_hooks(module)


def attributes(module: nn.Module) -> dict[str, object]:
    found = vars(module).copy()
    for name in _BRIDGE_ATTRIBUTES:
        found.pop(name, None)
    return found


def copy_hooks(source: nn.Module, target: nn.Module, may_remove_itself: Callable[[object], bool]) -> None:
    """Gives `target` the hooks of `source`, but for the bridge's, which fail on a module without a name."""

    def copies(found: Hooks, registered: Mapping[int, object]) -> Hooks:
        """A hook removes itself from the module that it was put on, and its copy must then stop too."""
        return {
            key: functools.partial(_call_while_in, registered, key, hook) if may_remove_itself(hook) else hook
            for key, hook in found.items()
        }

    for key in hooks(target):
        target._forward_pre_hooks.pop(key, None)
        target._forward_hooks.pop(key, None)
    target._forward_pre_hooks.update(copies(pre_hooks(source), source._forward_pre_hooks))
    target._forward_hooks.update(copies(post_hooks(source), source._forward_hooks))
    for flags in ("pre_hooks_with_kwargs", "hooks_with_kwargs", "hooks_always_called"):
        getattr(target, f"_forward_{flags}").update(getattr(source, f"_forward_{flags}"))


def _call_while_in(
    registered: Mapping[int, object], key: int, hook: Callable[..., object], *args: object
) -> object:
    return hook(*args) if key in registered else None


def let_the_bridge_go_first(module: nn.Module) -> None:
    """Moves the bridge's pre-hook to the front. Its post-hook runs after an error too, and needs it."""
    for key in module._forward_pre_hooks.keys() - pre_hooks(module).keys():
        module._forward_pre_hooks.move_to_end(key, last=False)  # type: ignore[attr-defined]


def _without_the_bridges(found: Mapping[int, Callable[..., object]]) -> Hooks:
    return {key: hook for key, hook in found.items() if getattr(hook, "__module__", None) != _BRIDGE_HOOKS}


# Whose code it is


def home_of(code: object) -> str:
    """The module that defines a function or a callable object."""
    while isinstance(code, functools.partial):
        code = code.func
    return getattr(code, "__module__", None) or ""


def is_library_code(code: object) -> bool:
    """`functools.wraps` gives a user's function the library's name, but not its globals."""
    homes = home_of(code), getattr(code, "__globals__", {}).get("__name__", _LIBRARIES[0])
    return all(home.startswith(_LIBRARIES) for home in homes)


def is_graph_wrapped(module: nn.Module) -> bool:
    """Whether `wrap_in_hpu_graph` was applied to the module."""
    return {"forward", "clear_cache", "clear_inputs"} <= vars(module).keys()


def is_graph_plumbing(value: object) -> bool:
    """Whether `wrap_in_hpu_graph` has set this value on a module. Our passes bypass such values."""
    return callable(value) and _module_of(value).startswith(_BRIDGES)


def replaced_forward(module: nn.Module) -> object | None:
    """A forward pass that was set on the module itself."""
    forward = vars(module).get("forward")
    while is_graph_plumbing(forward):
        forward = getattr(forward, "__wrapped__", None)
    is_its_own = getattr(forward, "__func__", None) is type(module).forward and forward.__self__ is module  # type: ignore[union-attr]
    return None if is_its_own else forward


def forward_code(module: nn.Module) -> list[object]:
    """The forward pass of the module's class, and any that was set on the module itself."""
    return [type(module).forward, *filter(None, [replaced_forward(module)])]


def homes_of(modules: Iterable[nn.Module]) -> list[ModuleType]:
    """The Python modules in which these layers' forward passes look up helper functions."""
    classes = (
        base for cls in dict.fromkeys(map(type, modules)) for base in cls.__mro__ if "forward" in vars(base)
    )
    names = dict.fromkeys(cls.__module__ for cls in classes)
    return [sys.modules[name] for name in names if name in sys.modules and not name.startswith("torch.")]


def function_owners(modules: Sequence[nn.Module]) -> list[type | ModuleType]:
    """The layers' classes, and the Python modules that hold those classes' helper functions."""
    classes = dict.fromkeys(base for cls in dict.fromkeys(map(type, modules)) for base in cls.__mro__)
    layers = [cls for cls in classes if issubclass(cls, nn.Module) and cls not in PreTrainedModel.__mro__]
    return [*layers, *homes_of(modules), nn.functional]


def functions_of(owner: type | ModuleType) -> Iterator[tuple[str, FunctionType]]:
    for name, value in vars(owner).items():
        function = value.__func__ if isinstance(value, staticmethod | classmethod) else value
        if isinstance(function, FunctionType):
            yield name, function


def shared_functions(modules: Sequence[nn.Module]) -> Iterator[tuple[str, str, FunctionType]]:
    """The functions of all `function_owners`, each after its owner's name and its own."""
    for owner in function_owners(modules):
        yield from ((owner.__name__, *named) for named in functions_of(owner))


def has_patches(modules: Sequence[nn.Module]) -> bool:
    """Whether any method of these layers, or any helper function of theirs, is not the libraries'."""
    shared = (function for _, name, function in shared_functions(modules) if name != "__init__")
    own = (value for module in modules for value in vars(module).values() if callable(value))
    return any(map(_is_foreign_code, (*shared, *own)))


def _is_foreign_code(code: object) -> bool:
    return _is_foreign_module(_module_of(code))


def _is_foreign_module(name: str) -> bool:
    is_known = f"{name}.".startswith(_LIBRARIES) or name.partition(".")[0] in _OTHER_PACKAGES
    return bool(name) and not is_known


def _module_of(code: object) -> str:
    while isinstance(code, functools.partial):
        code = code.func
    if isinstance(code, ModuleType):
        return code.__name__
    return getattr(code, "__globals__", {}).get("__name__") or home_of(code)


def is_users_module(name: str) -> bool:
    return _is_foreign_module(name) and not name.startswith(_PUBLISHED)


def is_users_code(code: object) -> bool:
    """Whether a function, class, module or callable is neither a library's nor a published model's."""
    if is_users_module(_module_of(code)):
        return True
    if isinstance(code, functools.partial):
        return any(map(is_users_code, filter(inspect.isroutine, (code.func, *code.args))))
    function = getattr(code, "__func__", code)
    # A library's decorator, such as `no_grad`, keeps the function that it calls here.
    return isinstance(function, FunctionType) and is_users_code(vars(function).get("__wrapped__"))


# What a layer takes and does


def positional_names(module: nn.Module) -> list[str]:
    """Of the arguments of its class's `forward`, in order."""
    return list(signature_of(type(module).forward).parameters)[1:]


def forward_parameters(module: nn.Module) -> frozenset[str]:
    """A subclass's `**kwargs` are taken to reach its parent, up to the first of the libraries' classes."""
    names: set[str] = set()
    for base in type(module).__mro__:
        if "forward" in vars(base):
            parameters = signature_of(vars(base)["forward"]).parameters
            names |= parameters.keys()
            passes_on = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
            if is_library_code(base) or not passes_on:
                break
    return frozenset(names)


def plain_settings(module: nn.Module) -> tuple[tuple[str, object], ...]:
    """The module's numbers, flags and strings, without its index in the model."""
    return tuple(
        (name, value)
        for name, value in attributes(module).items()
        if isinstance(value, _PLAIN_VALUES) and name not in ("layer_idx", "training")
    )


def is_plain_tensor(tensor: object) -> bool:
    """False for a library's subclass, but for the one that the lazy bridge gives every parameter."""
    return type(tensor) in (Tensor, nn.Parameter) or type(tensor).__name__ == "HabanaParameterWrapper"


def is_plain_linear(module: object) -> bool:
    """Whether the module does nothing but multiply by its weight."""
    if type(module) is not nn.Linear or module.bias is not None or not is_plain_tensor(module.weight):
        return False
    return is_untouched(module)


def is_untouched(module: nn.Module) -> bool:
    """Whether the module is a library's, with no hook, adapter or patch, so that we may stand in for it."""
    if hooks(module) or "forward" in vars(module):
        return False
    return is_library_code(type(module).forward) and not home_of(type(module)).startswith("peft.")


def address_of(tensor: Tensor) -> int:
    """torch counts `data_ptr` as a write, which would throw away anything derived from the weight."""
    local = getattr(tensor, "_local_tensor", tensor)  # this rank's part of a sharded weight
    local.untyped_storage()  # a lazy tensor's address is stale until its storage is asked for
    return getattr(local, "const_data_ptr", local.data_ptr)()
