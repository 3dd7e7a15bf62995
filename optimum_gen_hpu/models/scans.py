"""Keeps padding out of recurrent states. Prompts are padded on the right, where transformers expects none.

transformers 5 calls a few scan functions, with the parameters of the well-known GPU kernels. Each has an
input that makes a token change nothing. Shapes: B rows, Q tokens, C channels, N the state's size.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, pad, silu, softplus

from ..cache.recurrent import StateKey
from .cache_view import States
from .code import forward_parameters, homes_of
from .overrides import Overrides

Arguments = dict[str, Any]


class Scans:
    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._functions = [found for home in homes_of(modules) for found in _scan_functions(home)]
        self._old_mixers = [module for module in modules if _is_old_mamba_mixer(module)]

    def apply(self, overrides: Overrides, states: States, on_call: Callable[[], None] = lambda: None) -> None:
        def call(wrapper: Callable[..., Any], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            on_call()
            named = dict(zip(_parameters(function), args, strict=False))
            return wrapper(states, function, named | kwargs)

        for home, name, wrapper in self._functions:
            overrides.around(home, name, functools.partial(call, wrapper))
        for mixer in self._old_mixers:
            overrides.before(mixer, on_call)
            overrides.function(mixer, "forward", functools.partial(_old_mamba_mixer, states, mixer))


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


def _without_padding(values: Tensor, real: Tensor) -> Tensor:
    """`values` is [B, Q, ...]."""
    if real.shape[1] == 1:
        return values  # such a row is real, or else its state is not kept
    return torch.where(real.view(*real.shape, *[1] * (values.dim() - 2)), values, 0)


def _delta_rule(states: States, function: Callable[..., Any], arguments: Arguments) -> Any:
    """With no decay and no write, a token leaves the state alone."""
    return function(
        **arguments | {name: _without_padding(arguments[name], states.real) for name in ("g", "beta")}
    )


def _mamba2_scan(states: States, function: Callable[..., Any], arguments: Arguments) -> Any:
    """So does a time step of zero, which the function's own floor would raise."""
    steps = arguments["dt"]
    if arguments.get("dt_bias") is not None:
        steps = steps + arguments["dt_bias"].to(steps.dtype)
    if arguments.get("dt_softplus"):
        steps = softplus(steps)
    steps = _without_padding(steps.clamp(*arguments.get("dt_limit", (0.0, math.inf))), states.real)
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
    return _gated_scan(states, mixer, inputs, steps, arguments["B"], arguments["C"], arguments["gate"].mT).mT


def _is_old_mamba_mixer(module: nn.Module) -> bool:
    has_parts = all(
        hasattr(module, name) for name in ("conv1d", "x_proj", "dt_proj", "A_log", "slow_forward")
    )
    return has_parts and "cache_position" in forward_parameters(module)


def _old_mamba_mixer(states: States, mixer: Any, hidden_states: Tensor, **_: object) -> Tensor:
    """On transformers 4.55 the mixer has no functions to wrap, and one position for all of its rows."""
    inputs, gate = mixer.in_proj(hidden_states).chunk(2, dim=2)
    conv = mixer.conv1d
    joined = states.extend(StateKey("conv", mixer.layer_idx), inputs.mT, conv.kernel_size[0] - 1)
    inputs = mixer.act(conv1d(joined, conv.weight, conv.bias, groups=conv.groups)).mT
    parts = mixer.x_proj(inputs).split([mixer.time_step_rank, *[mixer.ssm_state_size] * 2], dim=2)
    if hasattr(mixer, "rms_eps"):  # FalconMamba
        scales = [(part.float().square().mean(2, keepdim=True) + mixer.rms_eps).rsqrt() for part in parts]
        parts = [(part * scale).to(part.dtype) for part, scale in zip(parts, scales, strict=True)]
    steps, writes, reads = parts
    return mixer.out_proj(_gated_scan(states, mixer, inputs, mixer.dt_proj(steps), writes, reads, gate))


def _gated_scan(
    states: States, mixer: Any, inputs: Tensor, steps: Tensor, writes: Tensor, reads: Tensor, gate: Tensor
) -> Tensor:
    key = StateKey("scan", mixer.layer_idx)
    rates = -mixer.A_log.float().exp()
    state = states.read(key)
    if state is None:
        state = rates.new_zeros(len(inputs), *rates.shape)
    steps = _without_padding(softplus(steps).float(), states.real)
    outputs, state = selective_scan(state, rates, steps, inputs.float(), writes.float(), reads.float())
    states.write(key, state)
    return ((outputs + inputs * mixer.D.float()) * silu(gate)).to(inputs.dtype)


def selective_scan(
    state: Tensor, rates: Tensor, steps: Tensor, inputs: Tensor, writes: Tensor, reads: Tensor
) -> tuple[Tensor, Tensor]:
    """Mamba's recurrence. Returns the outputs [B, Q, C] and the last state.

    `state` is [B, C, N], `rates` [C, N], `steps` and `inputs` [B, Q, C], `writes` and `reads` [B, Q, N].
    The tokens are cut into about sqrt(Q) runs that advance together, so a recipe has about 3 sqrt(Q) updates.
    """
    width = inputs.shape[1]
    run = math.isqrt(width - 1) + 1
    steps, inputs, writes, reads = (
        pad(values, (0, 0, 0, -width % run)).unflatten(1, (-1, run))
        for values in (steps, inputs, writes, reads)
    )

    def advance(states: Tensor, token: int) -> Tensor:
        """[B, runs, C, N], by one token in each run."""
        step = steps[:, :, token, :, None]
        return (step * rates).exp() * states + step * inputs[:, :, token, :, None] * writes[:, :, token, None]

    starts = [state]
    if steps.shape[1] > 1:
        gains = state.new_zeros(())
        for token in range(run):
            gains = advance(gains, token)
        decays = (steps.sum(2)[..., None] * rates).exp()
        for index in range(steps.shape[1] - 1):
            starts.append(decays[:, index] * starts[-1] + gains[:, index])
    states = torch.stack(starts, dim=1)
    outputs = []
    for token in range(run):
        states = advance(states, token)
        outputs.append((states * reads[:, :, token, None]).sum(3))
    return torch.stack(outputs, dim=2).flatten(1, 2)[:, :width], states[:, -1]
