"""Bans the tokens that a grammar or `allowed_token_ids` does not allow."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from optimum_gen_hpu.params import TokenSet
from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.text.grammars.matcher import fill_masks


def bit_values() -> np.ndarray:
    """[32] int32. They come from the host, since what a shift into the sign bit does on a card is unknown."""
    return (np.uint32(1) << np.arange(32, dtype=np.uint32)).view(np.int32)


def apply_masks(scores: Tensor, masks: Tensor, bits: Tensor) -> Tensor:
    """`scores` is [B, V], and `masks` [B, V / 32] int32 with a bit set for each allowed token."""
    banned = ((masks[:, :, None] & bits) == 0).flatten(1)
    return scores.masked_fill(banned[:, : scores.shape[1]], -torch.inf)


def allow_only(masks: np.ndarray, allowed: Sequence[tuple[int, TokenSet]], width: int) -> None:
    """Writes each row's set at all `width` of its positions, into masks from `fill_masks`."""
    for row, tokens in allowed:
        positions = masks[row * width : (row + 1) * width]
        positions[:] = 0
        positions[:, : len(tokens.mask)] = tokens.mask


class MaskBuffers:
    """Persistent tensors that the samplers close over, one for each number of positions.

    They allow every token unless masks have been given, so a step without a grammar uploads nothing.
    """

    def __init__(self, runtime: Runtime, vocab_size: int) -> None:
        self._runtime = runtime
        self._vocab_size = vocab_size
        self._tensors: dict[int, tuple[Tensor, Tensor]] = {}
        self._in_use: set[int] = set()

    def load(self, positions: int, masks: np.ndarray | None) -> tuple[Tensor, Tensor]:
        """`masks` are as `fill_masks` gives them. The result is as `apply_masks` takes it."""
        if positions not in self._tensors:
            words, bits = map(self._runtime.start_upload, (self._open(positions), bit_values()))
            self._tensors[positions] = words, bits
        if masks is not None or positions in self._in_use:
            values = self._open(positions) if masks is None else masks
            self._in_use.add(positions)
            self._tensors[positions][0].copy_(torch.from_numpy(values), non_blocking=True)
            if masks is None:
                self._in_use.remove(positions)
        return self._tensors[positions]

    def _open(self, positions: int) -> np.ndarray:
        return fill_masks([], positions, 1, self._vocab_size)
