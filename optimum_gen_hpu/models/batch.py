"""What one forward pass works on."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Batch:
    """Rows are padded on the right, and a token's cache column is its position."""

    tokens: Tensor  # [B, Q]
    positions: Tensor  # [B, Q], all below `length`
    real: Tensor  # [B, Q] bool; the keys of the others are not stored
    length: int  # cache columns to attend over
    slots: Tensor | None = None  # [B] cache rows; None means the first B
    fresh: bool = False  # every row starts at position 0, so nothing is read from the cache
    last: Tensor | None = None  # [B] column whose logits are wanted; None for all of them
    embeds: Tensor | None = None  # [B, Q, hidden], used in place of `tokens`

    def visible(self, window: int | None = None) -> Tensor:
        """[B, 1, Q, length] bool: the columns that each token attends to. B is 1 for a fresh batch."""
        positions = (self.positions[:1] if self.fresh else self.positions)[:, None, :, None]
        columns = torch.arange(self.length, device=positions.device)
        causal = columns <= positions
        return causal if window is None else causal & (columns > positions - window)

    def mask(self, dtype: torch.dtype, window: int | None = None) -> Tensor:
        """`visible` as an additive mask, [B, 1, Q, length]."""
        return additive(self.visible(window), dtype).expand(self.tokens.shape[0], -1, -1, -1)

    def pick_last(self, states: Tensor) -> Tensor:
        """[B, Q, X] to [B, 1, X], by an index tensor so that no prompt length enters the recipe."""
        rows, width, size = states.shape
        if self.last is None or width == 1:
            return states
        index = torch.arange(rows, device=states.device) * width + self.last
        return states.reshape(rows * width, size).index_select(0, index).view(rows, 1, size)


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    mask = torch.zeros(visible.shape, dtype=dtype, device=visible.device)
    return mask.masked_fill(~visible, torch.finfo(dtype).min)
