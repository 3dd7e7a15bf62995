"""Bans the tokens that a grammar does not allow."""

import numpy as np
import torch
from torch import Tensor


def bit_values() -> np.ndarray:
    """[32] int32. They come from the host, since what a shift into the sign bit does on a card is unknown."""
    return (np.uint32(1) << np.arange(32, dtype=np.uint32)).view(np.int32)


def apply_masks(scores: Tensor, masks: Tensor, bits: Tensor) -> Tensor:
    """`scores` is [B, V], and `masks` [B, V / 32] int32 with a bit set for each allowed token."""
    banned = ((masks[:, :, None] & bits) == 0).flatten(1)
    return scores.masked_fill(banned[:, : scores.shape[1]], -torch.inf)
