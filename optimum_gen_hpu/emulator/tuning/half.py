"""Stores a float32 weight in 16 bits, if that loses nothing. The arithmetic stays in float32.

Most checkpoints are published in 16 bits and widened on loading. A product with few rows is bound by
memory bandwidth, so reading half the bytes nearly halves its time.
"""

import math
from functools import cache

import torch

from .product_kernel import ProductKernel

# A power of two moves the largest element up to 2**15, which keeps small ones within float16's range.
_TOP_EXPONENT = 15
_MAX_SHIFT = 24


def pack_in_16_bits(weight: torch.Tensor) -> ProductKernel | None:
    """The weight is (outputs, inputs). None unless FBGEMM is there and holds every element exactly."""
    usable = torch.backends.quantized.engine in ("x86", "fbgemm") and _fbgemm_works()
    # The first row turns away true float32 weights at almost no cost.
    return _pack_for_fbgemm(weight) if usable and _scaled(weight[0]) else None


def _scaled(weight: torch.Tensor) -> tuple[torch.Tensor, float] | None:
    largest = max(abs(float(bound)) for bound in weight.aminmax())
    scale = 2.0 ** min(_TOP_EXPONENT - math.frexp(largest)[1], _MAX_SHIFT)
    if not math.isfinite(largest) or scale < 1:
        return None
    scaled = weight * scale
    return (scaled, scale) if scaled.half().float().equal(scaled) else None


def _pack_for_fbgemm(weight: torch.Tensor) -> ProductKernel | None:
    if not (exact := _scaled(weight)):
        return None
    packed = torch.ops.quantized.linear_prepack_fp16(exact[0], None)
    unscale = torch.tensor(1 / exact[1], dtype=torch.float32, device="cpu")
    linear = torch.ops.quantized.linear_dynamic_fp16.default

    def multiply(rows: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        product = linear(rows, packed).mul_(unscale)
        return product if bias is None else product.add_(bias)

    return multiply


@cache
def _fbgemm_works() -> bool:
    """The probe has a subnormal float16 weight, and inputs that 16 bits cannot hold."""
    weight = torch.tensor([[1.0, 3 * 2.0**-38], [-0.5, 0.0]], dtype=torch.float32, device="cpu")
    rows = torch.eye(2, dtype=torch.float32, device="cpu") * (1 + 2.0**-20)
    try:
        multiply = _pack_for_fbgemm(weight)
        return multiply is not None and multiply(rows).equal(rows @ weight.t())
    except (AttributeError, RuntimeError, TypeError):
        return False
