"""The recurrences of state-space layers, over many tokens in few ops. All values are float32.

Shapes: B rows, Q tokens, C channels, N the state's size; H heads of P channels, in G groups.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad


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
