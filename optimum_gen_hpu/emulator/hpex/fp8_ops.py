"""The casts to and from FP8, and the FP8 product. Every scale multiplies, whatever its name.

Each function serves all three overloads of its op. On meta tensors it makes the same checks, and stops there.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from optimum_gen_hpu.emulator.machine.refusals import refusal

from .fp8_codes import narrow, widen
from .operand_checks import FP8, WIDE_FLOATS, broadcasts_to, require_broadcast, require_dtype

Scale = Tensor | float | Sequence[float] | None


def cast_to_fp8(
    values: Tensor,
    scale: Scale = None,
    stochastic_rounding: bool = False,
    is_amax: bool = False,
    dtype: torch.dtype | None = None,
    scale_shape: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    op = "hpu.cast_to_fp8_v2"
    require_dtype(op, "dtype", dtype, FP8)
    assert dtype is not None
    require_dtype(op, "input", values.dtype, (*WIDE_FLOATS, dtype))
    if values.dtype == dtype and is_amax:
        raise refusal(op, "there is no amax of an FP8 input")
    factor = _as_factor(op, "scale", scale, scale_shape, values)
    require_broadcast(op, "scale", factor.shape, values.shape)
    amax = values.new_empty(() if is_amax else (0,), dtype=torch.float32)
    if values.is_meta:
        return values.new_empty(values.shape, dtype=dtype), amax
    if is_amax:
        amax.copy_(values.abs().max())
    if values.dtype == dtype:
        values = widen(op, values)
    # The product is in the input's dtype, so bfloat16 is rounded twice.
    return narrow(values * factor.to(values.dtype), dtype, stochastic_rounding), amax


def cast_from_fp8(
    codes: Tensor, scale: Scale, out_dtype: torch.dtype, scale_shape: Sequence[int] | None = None
) -> Tensor:
    op = "hpu.cast_from_fp8"
    require_dtype(op, "input", codes.dtype, FP8)
    require_dtype(op, "out_dtype", out_dtype, WIDE_FLOATS)
    factor = _as_factor(op, "scale", scale, scale_shape, codes)
    require_broadcast(op, "scale", factor.shape, codes.shape)
    if codes.is_meta:
        return codes.new_empty(codes.shape, dtype=out_dtype)
    return (widen(op, codes).to(out_dtype) * factor.to(out_dtype)).contiguous()


def fp8_gemm(
    a: Tensor,
    transpose_a: bool,
    b: Tensor,
    transpose_b: bool,
    accumulator: Tensor | None,
    out_dtype: torch.dtype,
    a_scale: Scale = None,
    b_scale: Scale = None,
    bias: Tensor | None = None,
    accumulate: bool = False,
    b_scale_shape: Sequence[int] | None = None,
) -> Tensor:
    op = "hpu.fp8_gemm_v2"
    require_dtype(op, "A", a.dtype, FP8)
    require_dtype(op, "B", b.dtype, FP8)
    require_dtype(op, "out_dtype", out_dtype, WIDE_FLOATS)
    a = a.mT if transpose_a and a.dim() > 1 else a  # [..., M, K]
    b = b.mT if transpose_b and b.dim() > 1 else b  # [..., K, N]
    shape = _product_shape(op, a.shape, b.shape)  # [..., M, N]
    a_factor = _as_factor(op, "A_scale_inv", a_scale, None, a)
    b_factor = _as_factor(op, "B_scale_inv", b_scale, b_scale_shape, b)
    _check_product_scale(op, "A_scale_inv", a_factor, shape, shared_axis=-1)
    _check_product_scale(op, "B_scale_inv", b_factor, shape, shared_axis=-2)
    if accumulate and accumulator is None:
        raise refusal(op, "accumulate=True needs D")
    given = {"bias": bias, "D": accumulator if accumulate else None}
    addends = {name: addend for name, addend in given.items() if addend is not None}
    for name, addend in addends.items():
        require_dtype(op, name, addend.dtype, (out_dtype,))
        require_broadcast(op, name, addend.shape, shape)
    if a.is_meta:
        return a.new_empty(shape, dtype=out_dtype)
    product = (widen(op, a) @ widen(op, b)).mul_(a_factor).mul_(b_factor)
    for addend in addends.values():
        product += addend
    return product.to(out_dtype).contiguous()


def _product_shape(op: str, a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    if not a or not b or a[-1] != b[-2 if len(b) > 1 else 0]:
        raise refusal(op, f"shapes {list(a)} and {list(b)}, after transposing, cannot be multiplied")
    columns = b[-1:] if len(b) > 1 else ()
    return (*torch.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *columns)


def _check_product_scale(op: str, name: str, factor: Tensor, shape: Sequence[int], shared_axis: int) -> None:
    """`shared_axis` is the one that stands for K in this scale's operand."""
    varies_along_k = factor.dim() >= -shared_axis and factor.shape[shared_axis] != 1
    if varies_along_k or not broadcasts_to(factor.shape, shape):
        raise refusal(
            op,
            f"{name} has shape {list(factor.shape)}, and the product {list(shape)}. No scale can vary "
            "along K: A's is one number or [M, 1], and B's is one number, [N] or [1, N]",
        )


def _as_factor(op: str, name: str, scale: Scale, shape: Sequence[int] | None, operand: Tensor) -> Tensor:
    """Any overload's scale as a tensor, which is 0-d if it holds one number."""
    if scale is None or isinstance(scale, float):
        return operand.new_full((), 1.0 if scale is None else scale, dtype=torch.float32)
    if not isinstance(scale, Tensor):
        scale = operand.new_tensor(scale, dtype=torch.float32)
    require_dtype(op, name, scale.dtype, WIDE_FLOATS)
    if shape is not None:
        if math.prod(shape) != scale.numel():
            raise refusal(op, f"{name} has {scale.numel()} elements, which do not fill {list(shape)}")
        scale = scale.reshape(shape)
    return scale.reshape(()) if scale.numel() == 1 else scale
