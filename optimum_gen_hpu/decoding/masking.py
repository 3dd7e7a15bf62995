"""Fills grammars' masks between a forward pass and its sampler, while the device runs the pass.

A mask depends on the token before it, and the forward pass does not depend on the mask. So the host
launches the pass, reads the last step's tokens, which are ready before the pass begins, and has the whole
of the pass to fill the masks in.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..runtime.device import Readback
from ..text.grammars.matcher import MaskedRow, Matcher, fill_masks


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
) -> Masks:
    """The matchers must have seen every earlier token. `drafts` is `Decoder.start_reading_drafts`'s."""
    by_slot = None if drafts is None else drafts.wait()[0]
    started = time.perf_counter()
    masked = [
        MaskedRow(row, matcher, () if by_slot is None else by_slot[slot, : width - 1].tolist())
        for row, slot, matcher in constrained
    ]
    words = fill_masks(masked, rows, width, vocab_size)
    return Masks(words, time.perf_counter() - started)
