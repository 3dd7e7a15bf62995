"""FP8 tensors and Intel's ops on them. A value is its code times a scale, and every scale is a multiplier."""

import torch
from torch import Tensor

from .bridge import is_gaudi2

E4M3 = torch.float8_e4m3fn
_LARGEST_ON_GAUDI_2 = 240.0  # Gaudi 2 reads larger codes as infinity or NaN
_SMALLEST_SCALE = 2.0**-64  # for a row of zeros


def largest_code() -> float:
    return _LARGEST_ON_GAUDI_2 if is_gaudi2() else torch.finfo(E4M3).max


def scales_for(magnitudes: Tensor) -> Tensor:
    """The smallest powers of two with which these magnitudes have a code, in float32.

    A power of two changes only the exponent, so a number is rounded alike whatever else is in its row. A
    rank's part of a row then gets the values that the whole row would, and bfloat16 is not rounded twice.
    """
    return (magnitudes.float() / largest_code()).clamp(min=_SMALLEST_SCALE).log2().ceil().exp2()


def row_scales(values: Tensor) -> Tensor:
    """[..., 1]: a scale for each row of the values."""
    return scales_for(values.abs().amax(-1, keepdim=True))


def encode(values: Tensor, *, inverse_scales: Tensor | None) -> Tensor:
    """Rounds to the nearest code. What is too large gets the largest."""
    values = values.to(op_dtype(values.dtype))
    return torch.ops.hpu.cast_to_fp8_v2(values, inverse_scales, False, False, E4M3)[0]


def encode_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, and the [..., 1] scales that each row gets."""
    scales = row_scales(values)
    return encode(values, inverse_scales=scales.reciprocal()), scales


def decode(codes: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    return torch.ops.hpu.cast_from_fp8(codes, scales, op_dtype(dtype)).to(dtype)


def product(
    rounded: Tensor,
    input_scales: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """[T, N], from [T, K] codes with [T, 1] or [1] scales, and an [N, K] weight with [N] scales."""
    wide = op_dtype(dtype)
    bias = None if bias is None else bias.to(wide)
    result = torch.ops.hpu.fp8_gemm_v2(rounded, False, codes, True, None, wide, input_scales, scales, bias)
    return result.to(dtype)


def matmul(left: Tensor, right: Tensor, scale: Tensor | None, transposed: bool, dtype: torch.dtype) -> Tensor:
    """A batched product of codes. Intel documents a scale for each row only for products without a batch."""
    return torch.ops.hpu.fp8_gemm_v2(left, False, right, transposed, None, op_dtype(dtype), None, scale)


def op_dtype(dtype: torch.dtype) -> torch.dtype:
    """The FP8 and 4-bit ops take no float16."""
    return torch.float32 if dtype == torch.float16 else dtype
