"""Keeps padding out of recurrent states. Prompts are padded on the right, where transformers expects none.

transformers 5 calls a few scan functions, with the parameters of the well-known GPU kernels. Each has an
input that makes a token change nothing. 4.55 has no such functions, so `compat.mixers` restates its layers.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import softplus

from optimum_gen_hpu.compat.mixers import gated_scan, restated_forward, without_padding
from optimum_gen_hpu.models.code import homes_of

from .cache_view import States
from .overrides import Overrides

Arguments = dict[str, Any]


class Scans:
    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._functions = [found for home in homes_of(modules) for found in _scan_functions(home)]
        self._mixers = [(module, forward) for module in modules if (forward := restated_forward(module))]
        self._mask_makers = [module for module in modules if hasattr(module, "_update_mamba_mask")]

    def apply(
        self, overrides: Overrides, states: States | None, on_call: Callable[[], None] = lambda: None
    ) -> None:
        """`states` is None for a hybrid family's model whose layers all attend."""
        for decoder in self._mask_makers:  # it reads on the host, for a mask that no layer of ours uses
            overrides.function(decoder, "_update_mamba_mask", lambda *_: None)
        if states is None:
            return

        def call(wrapper: Callable[..., Any], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            on_call()
            named = dict(zip(_parameters(function), args, strict=False))
            return wrapper(states, function, named | kwargs)

        for home, name, wrapper in self._functions:
            overrides.around(home, name, functools.partial(call, wrapper))
        for mixer, forward in self._mixers:
            overrides.before(mixer, on_call)
            overrides.function(mixer, "forward", functools.partial(forward, states, mixer))


def _scan_functions(home: ModuleType) -> Iterator[tuple[ModuleType, str, Callable[..., Any]]]:
    wrappers = (
        ({"g", "beta", "initial_state"}, _delta_rule),
        ({"dt", "dt_bias", "dt_softplus", "dt_limit", "initial_states", "chunk_size", "B"}, _mamba2_scan),
        ({"module", "hidden_states", "time_step", "B", "C", "gate", "cache"}, _mamba_scan),
    )
    for name, value in vars(home).items():
        if inspect.isfunction(value) or isinstance(value, nn.Module):
            parameters = set(_parameters(value))
            yield from ((home, name, wrapper) for needed, wrapper in wrappers if needed <= parameters)


def _parameters(function: Callable[..., Any]) -> list[str]:
    """A function that a Hub kernel could replace is wrapped in a module."""
    return list(inspect.signature(getattr(function, "forward", function)).parameters)


def _delta_rule(states: States, function: Callable[..., Any], arguments: Arguments) -> Any:
    """With no decay and no write, a token leaves the state alone."""
    if not states.by_token:
        return function(
            **arguments | {name: without_padding(arguments[name], states.real) for name in ("g", "beta")}
        )
    # Each token's state is kept apart, so padding spoils none. One token need not be padded to a chunk.
    return function(**arguments | ({"chunk_size": 1} if "chunk_size" in _parameters(function) else {}))


def _mamba2_scan(states: States, function: Callable[..., Any], arguments: Arguments) -> Any:
    """A time step of zero leaves the state alone. The function's own floor would raise it, so is lifted."""
    steps = arguments["dt"]
    if arguments.get("dt_bias") is not None:
        steps = steps + arguments["dt_bias"].to(steps.dtype)
    if arguments.get("dt_softplus"):
        steps = softplus(steps)
    steps = steps.clamp(*arguments.get("dt_limit", (0.0, math.inf)))
    steps = steps if states.by_token else without_padding(steps, states.real)
    # It would pad each row to a whole chunk, and its memory follows the square of that.
    arguments = arguments | {"chunk_size": min(arguments["chunk_size"], steps.shape[1])}
    return function(
        **arguments | {"dt": steps, "dt_bias": None, "dt_softplus": False, "dt_limit": (0.0, math.inf)}
    )


def _mamba_scan(states: States, function: Callable[..., Any], arguments: Arguments) -> Tensor:
    """transformers' function takes one token at a time, and forgets the state before a second chunk."""
    mixer = arguments["module"]
    steps = arguments["time_step"].mT
    if mixer.dt_proj.bias is not None:
        steps = steps + mixer.dt_proj.bias.to(steps.dtype)
    inputs = arguments["hidden_states"].mT
    return gated_scan(states, mixer, inputs, steps, arguments["B"], arguments["C"], arguments["gate"].mT).mT
