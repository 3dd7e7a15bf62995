"""The recurrent layers of transformers 4.55, restated on our states.

There, each family has a cache class of its own, takes one position for all rows, and forgets its state before
a second chunk. Shapes: B rows, Q tokens, C channels.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, silu, softplus

from optimum_gen_hpu.cache.recurrent import StateKey
from optimum_gen_hpu.models.code import forward_parameters, is_library_code, is_untouched
from optimum_gen_hpu.models.patches.cache_view import States

from .recurrences import scalar_decay_scan, selective_scan

# The methods that a restated layer stands in for.
_METHODS = ("forward", "slow_forward", "torch_forward")


def restated_forward(module: nn.Module) -> Callable[..., Tensor] | None:
    """It takes the states and the module, and then the module's own arguments. None for a user's code."""
    forward = _FORWARDS.get(type(module).__name__)
    if forward is None or "cache_position" not in forward_parameters(module):
        return None
    methods = (getattr(module, name) for name in _METHODS if hasattr(module, name))
    convolution = module.conv if forward is _short_convolution else module.conv1d  # we take only its weights
    is_plain = isinstance(convolution, nn.Conv1d) and is_untouched(convolution)
    return forward if is_plain and all(map(is_library_code, methods)) else None


def without_padding(values: Tensor, real: Tensor) -> Tensor:
    """`values` is [B, Q, ...]."""
    if real.shape[1] == 1:
        return values  # such a row is real, or else its state is not kept
    return torch.where(real.view(*real.shape, *[1] * (values.dim() - 2)), values, 0)


def gated_scan(
    states: States, mixer: Any, inputs: Tensor, steps: Tensor, writes: Tensor, reads: Tensor, gate: Tensor
) -> Tensor:
    """The part of a Mamba layer between its projections, on either release."""
    key = StateKey("scan", mixer.layer_idx)
    rates = -mixer.A_log.float().exp()
    state = states.read(key)
    if state is None:
        state = rates.new_zeros(len(inputs), *rates.shape)
    steps = without_padding(softplus(steps).float(), states.real)
    outputs, state = selective_scan(state, rates, steps, inputs.float(), writes.float(), reads.float())
    states.write(key, state)
    return ((outputs + inputs * mixer.D.float()) * silu(gate)).to(inputs.dtype)


def _convolve(states: States, layer: int, conv: nn.Conv1d, inputs: Tensor) -> Tensor:
    """[B, Q, C], each token with those before it."""
    joined = states.extend(StateKey("conv", layer), inputs.mT, conv.kernel_size[0] - 1)
    return conv1d(joined, conv.weight, conv.bias, groups=conv.groups).mT


def _short_convolution(states: States, mixer: Any, hidden_states: Tensor, **_: object) -> Tensor:
    input_gate, output_gate, inputs = mixer.in_proj(hidden_states).chunk(3, dim=2)
    return mixer.out_proj(output_gate * _convolve(states, mixer.layer_idx, mixer.conv, input_gate * inputs))


def _mamba(states: States, mixer: Any, hidden_states: Tensor, **_: object) -> Tensor:
    inputs, gate = mixer.in_proj(hidden_states).chunk(2, dim=2)
    inputs = mixer.act(_convolve(states, mixer.layer_idx, mixer.conv1d, inputs))
    parts = mixer.x_proj(inputs).split([mixer.time_step_rank, *[mixer.ssm_state_size] * 2], dim=2)
    if hasattr(mixer, "rms_eps"):  # FalconMamba
        scales = [(part.float().square().mean(2, keepdim=True) + mixer.rms_eps).rsqrt() for part in parts]
        parts = [(part * scale).to(part.dtype) for part, scale in zip(parts, scales, strict=True)]
    steps, writes, reads = parts
    return mixer.out_proj(gated_scan(states, mixer, inputs, mixer.dt_proj(steps), writes, reads, gate))


def _mamba2(states: States, mixer: Any, hidden_states: Tensor, **_: object) -> Tensor:
    channels, size = mixer.intermediate_size, mixer.ssm_state_size
    gate, inputs, steps = mixer.in_proj(hidden_states).split([channels, mixer.conv_dim, mixer.num_heads], 2)
    inputs = mixer.act(_convolve(states, mixer.layer_idx, mixer.conv1d, inputs)).float()
    inputs, writes, reads = inputs.split([channels, *[mixer.n_groups * size] * 2], dim=2)
    inputs = inputs.unflatten(2, (mixer.num_heads, -1))
    writes, reads = (values.unflatten(2, (-1, size)) for values in (writes, reads))
    steps = softplus(steps + mixer.dt_bias).clamp(*mixer.time_step_limit)
    steps = without_padding(steps.float(), states.real)

    key = StateKey("scan", mixer.layer_idx)
    rates = -mixer.A_log.float().exp()
    state = states.read(key)
    if state is None:
        state = rates.new_zeros(len(inputs), *inputs.shape[2:], size)
    runs = []
    for run in zip(*(x.split(mixer.chunk_size, dim=1) for x in (steps, inputs, writes, reads)), strict=True):
        outputs, state = scalar_decay_scan(state, rates, *run)
        runs.append(outputs)
    states.write(key, state)
    outputs = torch.cat(runs, dim=1) + inputs * mixer.D[:, None]
    return mixer.out_proj(mixer.norm(outputs.flatten(2), gate).to(hidden_states.dtype))


# By name, since others have the same parts and differ by a factor or a floor, which 16 bits could hide.
_FORWARDS: dict[str, Callable[..., Tensor]] = {
    "Lfm2ShortConv": _short_convolution,
    "MambaMixer": _mamba,
    "FalconMambaMixer": _mamba,
    "Mamba2Mixer": _mamba2,
    "BambaMixer": _mamba2,
    "GraniteMoeHybridMambaLayer": _mamba2,
}
