"""Drawing tokens from uniform numbers that the host supplies.

A request's numbers depend on its seed alone, so its slot, its batch and the graph settings cannot
change them, and a card gets the same numbers as the emulator.
"""

import math

import numpy as np
import torch
from torch import Tensor

_BLOCK = 256


def uniforms(seed: tuple[int, ...], count: int) -> np.ndarray:
    """[count, 2] numbers in [0, 1). A larger count extends the same sequence."""
    return np.random.default_rng(seed).random((count, 2), dtype=np.float32)


class UniformStream:
    """One seed's `uniforms`, made as they are needed."""

    def __init__(self, seed: tuple[int, ...]) -> None:
        self._seed = seed
        self._numbers = np.zeros((0, 2), np.float32)

    def take(self, start: int, count: int) -> np.ndarray:
        end = start + count
        if end > len(self._numbers):
            self._numbers = uniforms(self._seed, max(2 * end, 256))
        return self._numbers[start:end]


def fresh_seed() -> int:
    """Taken from torch's host generator, so that `torch.manual_seed` makes it repeatable."""
    return int(torch.randint(2**62, (), device="cpu"))


def draw(scores: Tensor, uniform: Tensor) -> Tensor:
    """[B] tokens distributed as softmax(scores), given [B, 2] uniform numbers.

    One number picks a block of tokens and the other a token in it. A single float32 running sum over
    the vocabulary would lose the rare tokens.
    """
    rows, vocab_size = scores.shape
    probabilities = scores.softmax(1)
    if vocab_size % _BLOCK:  # padding copies, even by nothing
        probabilities = torch.nn.functional.pad(probabilities, (0, -vocab_size % _BLOCK))
    blocks = probabilities.view(rows, -1, _BLOCK)
    block = _invert(blocks.sum(2), uniform[:, :1])
    inside = blocks.gather(1, block[:, None, None].expand(rows, 1, _BLOCK)).squeeze(1)
    return block * _BLOCK + _invert(inside, uniform[:, 1:])


def draw_distinct(scores: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """M draws without replacement, given [B, M, 2] numbers: the [B, M] scores drawn, and their columns.

    Only the first draw reads all scores. Each block keeps its mass as a logarithm, since what is left after a
    few draws may be too little for float32. Once nothing is left, the scores are -inf.
    """
    rows, size = scores.shape
    blocks = torch.nn.functional.pad(scores, (0, -size % _BLOCK), value=-math.inf).view(rows, -1, _BLOCK)
    masses = _log_mass(blocks)[:, :, 0]
    numbers = torch.arange(blocks.shape[1], device=scores.device)
    offsets = torch.arange(_BLOCK, device=scores.device)
    values: list[Tensor] = []
    columns: list[Tensor] = []
    for pair in uniform.unbind(1):
        block = _invert(masses.softmax(1), pair[:, :1])[:, None]
        inside = blocks.gather(1, block[:, :, None].expand(rows, 1, _BLOCK)).squeeze(1)
        if columns:
            taken = (torch.cat(columns, 1)[:, :, None] == (block * _BLOCK + offsets)[:, None]).any(1)
            inside = inside.masked_fill(taken, -math.inf)
        offset = _invert(inside.softmax(1), pair[:, 1:])[:, None]
        values.append(inside.gather(1, offset))
        columns.append(block * _BLOCK + offset)
        masses = torch.where(
            numbers == block, _log_mass(inside.masked_fill(offsets == offset, -math.inf)), masses
        )
    return torch.cat(values, 1), torch.cat(columns, 1)


def _log_mass(scores: Tensor) -> Tensor:
    """The logarithm of the summed exponentials along the last dimension, which stays with a size of 1."""
    best = scores.amax(-1, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)
    return best + (scores - best).exp().sum(-1, keepdim=True).log()


def _invert(weights: Tensor, uniform: Tensor) -> Tensor:
    """The last entry with weight whose interval starts at or below the target, so never an empty one."""
    ends = weights.cumsum(1)
    starts = torch.nn.functional.pad(ends[:, :-1], (1, 0))
    reached = (starts <= uniform * ends[:, -1:]) & (weights > 0)
    columns = torch.arange(weights.shape[1], device=weights.device, dtype=torch.float32)
    return (reached.float() * columns).amax(1).long()
