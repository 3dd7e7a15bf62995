"""Spreads a product with one row over all threads, without copying the weight."""

import torch

from .product_kernel import ProductKernel


def split_over_threads(matrix: torch.Tensor) -> ProductKernel | None:
    """The matrix is (inputs, outputs). MKL may give one row a single thread, but a batch gets them all."""
    parts = torch.get_num_threads()
    by_inputs = matrix.is_contiguous()
    if parts == 1 or matrix.shape[0 if by_inputs else 1] % parts:
        return None
    return _split_inputs(matrix, parts) if by_inputs else _split_outputs(matrix, parts)


def _split_inputs(matrix: torch.Tensor, parts: int) -> ProductKernel:
    slices = matrix.view(parts, -1, matrix.shape[1])

    def multiply(rows: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        product = torch.bmm(rows.view(parts, 1, -1), slices).sum(0)
        return product if bias is None else product.add_(bias)

    return multiply


def _split_outputs(matrix: torch.Tensor, parts: int) -> ProductKernel:
    slices = matrix.t().view(parts, -1, matrix.shape[0]).mT

    def multiply(rows: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        product = torch.bmm(rows.expand(parts, 1, -1), slices).view(1, -1)
        return product if bias is None else product.add_(bias)

    return multiply
