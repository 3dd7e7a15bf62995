"""What every implementation of a product with one weight looks like."""

from typing import Protocol

import torch


class ProductKernel(Protocol):
    def __call__(self, rows: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """Return `rows @ weight.T + bias` as a new contiguous tensor."""
