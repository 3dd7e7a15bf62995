"""The recurrent layers of transformers 4.55, restated on our states.

There, each family has a cache class of its own, takes one position for all rows, and forgets its state before
a second chunk.

Shapes: B rows, Q tokens, C channels, N the state's size; H heads of P channels, in G groups.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, pad, silu, softplus

from optimum_gen_hpu.cache.recurrent import StateKey
from optimum_gen_hpu.errors import Refusal
from optimum_gen_hpu.models.code import forward_parameters, is_library_code, is_untouched
from optimum_gen_hpu.models.patches.cache_view import States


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


def scalar_decay_scan(
    state: Tensor, rates: Tensor, steps: Tensor, inputs: Tensor, writes: Tensor, reads: Tensor
) -> tuple[Tensor, Tensor]:
    """Mamba-2's recurrence. Returns the outputs [B, Q, H, P] and the last state.

    `state` is [B, H, P, N], `rates` [H], `steps` [B, Q, H], `inputs` [B, Q, H, P], `writes` and `reads`
    [B, Q, G, N]. A head has one rate, so the tokens act on each other through products, as in attention.
    Memory follows the square of Q.
    """
    rows, width, heads, channels = inputs.shape
    groups, size = writes.shape[2:]
    writes = writes.transpose(1, 2)  # [B, G, Q, N]
    reads = reads.transpose(1, 2)
    logs = (steps * rates).mT  # [B, H, Q], of each token's decay
    scaled = (inputs * steps[..., None]).transpose(1, 2)  # [B, H, Q, P]

    # Each span is summed by itself, since a difference of two running sums would lose its small terms.
    order = torch.arange(width, device=inputs.device)
    spans = torch.where(order[:, None] > order, logs[..., None], 0).cumsum(2)
    decays = torch.where(order[:, None] >= order, spans.exp(), 0)  # [B, H, Q, Q], from column to line
    weights = decays.unflatten(1, (groups, -1)) * (reads @ writes.mT)[:, :, None]
    from_tokens = weights.flatten(1, 2) @ scaled

    state_decays = logs.cumsum(2).exp()[..., None]  # [B, H, Q, 1]
    from_state = (state.reshape(rows, groups, -1, size) @ reads.mT).view(rows, heads, channels, width).mT
    outputs = from_tokens + state_decays * from_state

    gains = (scaled * decays[:, :, -1, :, None]).mT.reshape(rows, groups, -1, width) @ writes
    return outputs.transpose(1, 2), state_decays[:, :, -1:] * state + gains.view(state.shape)


# The methods that a restated layer stands in for.
_METHODS = ("forward", "slow_forward", "torch_forward")


def restated_forward(module: nn.Module) -> Callable[..., Tensor] | None:
    """A function of the states, the module and the module's own arguments. None if a user has changed it."""
    forward = _FORWARDS.get(type(module).__name__)
    if forward is None or "cache_position" not in forward_parameters(module):
        return None
    methods = (getattr(module, name) for name in _METHODS if hasattr(module, name))
    convolution = module.conv if forward is _short_convolution else module.conv1d  # we take only its weights
    is_plain = isinstance(convolution, nn.Conv1d) and is_untouched(convolution)
    return forward if is_plain and all(map(is_library_code, methods)) else None


def check_each_has_a_state(layer_paths: Sequence[str], states: Iterable[StateKey]) -> None:
    """For a model that is given no cache, as Mamba is. A layer that is not restated would forget its past."""
    with_states = {key.layer for key in states}
    for layer, path in enumerate(layer_paths):
        if layer not in with_states:
            raise Refusal(f"the recurrent layer `{path}` has been changed, so we cannot keep its state")


def without_padding(values: Tensor, real: Tensor) -> Tensor:
    """Zeroes the padding of `values`, which is [B, Q, ...]."""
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
    tokens = steps, inputs.float(), writes.float(), reads.float()
    outputs = _scan_in_runs(states, key, selective_scan, state, rates, tokens, inputs.shape[1])
    return ((outputs + inputs * mixer.D.float()) * silu(gate)).to(inputs.dtype)


def _scan_in_runs(
    states: States,
    key: StateKey,
    scan: Callable[..., tuple[Tensor, Tensor]],
    state: Tensor,
    rates: Tensor,
    tokens: Sequence[Tensor],
    longest: int,
) -> Tensor:
    """Scans the [B, Q, ...] `tokens` in runs of the `longest` at most, and writes the state."""
    runs = []
    kept = []
    for run in zip(*(each.split(1 if states.by_token else longest, dim=1) for each in tokens), strict=True):
        outputs, state = scan(state, rates, *run)
        runs.append(outputs)
        kept += [state] if states.by_token else []
    states.write(key, kept or state)
    return runs[0] if len(runs) == 1 else torch.cat(runs, dim=1)


def _convolve(states: States, layer: int, conv: nn.Conv1d, inputs: Tensor) -> Tensor:
    """Convolves each token of [B, Q, C] with those before it."""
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
    tokens = steps, inputs, writes, reads
    outputs = _scan_in_runs(states, key, scalar_decay_scan, state, rates, tokens, mixer.chunk_size)
    outputs = outputs + inputs * mixer.D[:, None]
    return mixer.out_proj(mixer.norm(outputs.flatten(2), gate).to(hidden_states.dtype))


# By class name, because other layers have the same parts but differ by a factor that 16 bits could hide.
_FORWARDS: dict[str, Callable[..., Tensor]] = {
    "Lfm2ShortConv": _short_convolution,
    "MambaMixer": _mamba,
    "FalconMambaMixer": _mamba,
    "Mamba2Mixer": _mamba2,
    "BambaMixer": _mamba2,
    "GraniteMoeHybridMambaLayer": _mamba2,
}
