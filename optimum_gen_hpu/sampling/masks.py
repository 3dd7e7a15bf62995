"""Bans the tokens that a grammar does not allow.

A mask depends on the token before it, and the forward pass does not depend on the mask. So the host
launches the pass, reads the last step's tokens, which are ready before the pass begins, and has the whole
of the pass to fill the masks in.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from optimum_gen_hpu.runtime.device import Readback, Runtime
from optimum_gen_hpu.text.grammars.matcher import MaskedRow, Matcher, fill_masks


def bit_values() -> np.ndarray:
    """[32] int32. They come from the host, since what a shift into the sign bit does on a card is unknown."""
    return (np.uint32(1) << np.arange(32, dtype=np.uint32)).view(np.int32)


def apply_masks(scores: Tensor, masks: Tensor, bits: Tensor) -> Tensor:
    """`scores` is [B, V], and `masks` [B, V / 32] int32 with a bit set for each allowed token."""
    banned = ((masks[:, :, None] & bits) == 0).flatten(1)
    return scores.masked_fill(banned[:, : scores.shape[1]], -torch.inf)


class Masks(NamedTuple):
    words: np.ndarray  # [B x Q, V / 32]
    seconds: float  # that the host took to fill them


class Constrained(NamedTuple):
    """A running row that has a grammar."""

    row: int
    slot: int
    matcher: Matcher


def masks_for(
    constrained: Sequence[Constrained], rows: int, width: int, vocab_size: int, drafts: Readback | None = None
) -> Masks | None:
    """The matchers must have seen every earlier token. `drafts` is `Decoder.start_reading_drafts`'s."""
    if not constrained:
        return None
    by_slot = None if drafts is None else drafts.wait()[0]
    started = time.perf_counter()
    masked = [
        MaskedRow(row, matcher, () if by_slot is None else by_slot[slot, : width - 1].tolist())
        for row, slot, matcher in constrained
    ]
    words = fill_masks(masked, rows, width, vocab_size)
    return Masks(words, time.perf_counter() - started)


class MaskBuffers:
    """Persistent tensors that the samplers close over, one for each number of positions.

    They allow every token unless masks have been given, so a step without a grammar uploads nothing.
    """

    def __init__(self, runtime: Runtime, vocab_size: int) -> None:
        self._runtime = runtime
        self._vocab_size = vocab_size
        self._tensors: dict[int, tuple[Tensor, Tensor]] = {}
        self._in_use: set[int] = set()

    def load(self, positions: int, masks: Masks | None) -> tuple[Tensor, Tensor]:
        """As `apply_masks` takes them."""
        if positions not in self._tensors:
            words, bits = map(self._runtime.start_upload, (self._open(positions), bit_values()))
            self._tensors[positions] = words, bits
        if masks is not None or positions in self._in_use:
            values = self._open(positions) if masks is None else masks.words
            self._in_use.add(positions)
            self._tensors[positions][0].copy_(torch.from_numpy(values), non_blocking=True)
            if masks is None:
                self._in_use.remove(positions)
        return self._tensors[positions]

    def _open(self, positions: int) -> np.ndarray:
        return fill_masks([], positions, 1, self._vocab_size)
