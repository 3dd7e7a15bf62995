"""CPU kernels for a product with one float32 weight: oneDNN's, one on 16 bits, and one over all threads."""

import math
from functools import cache
from typing import Protocol

import torch


class ProductKernel(Protocol):
    def __call__(self, rows: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """Return `rows @ weight.T + bias` as a new contiguous tensor."""


# Only a hint for the choice of layout. A packed weight serves any number of rows.
_TYPICAL_ROWS = 8


def pack_for_onednn(weight: torch.Tensor) -> ProductKernel:
    """MKL's packed kernel would need at least twice the weight's memory.

    On an AMD EPYC it is also slower than this one from two rows up.
    """
    return onednn_in_place(torch.ops.mkldnn._reorder_linear_weight.default(weight, _TYPICAL_ROWS))


def onednn_in_place(weight: torch.Tensor) -> ProductKernel:
    """oneDNN's linear kernel, which torch exposes only as private ops. The weight is (outputs, inputs)."""
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda rows, bias=None: linear(rows, weight, bias, "none", [], "")


def has_onednn() -> bool:
    # Without these instructions oneDNN may fall back on a reference kernel, far slower than torch's own.
    vectorised = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return vectorised and torch._C._get_mkldnn_enabled() and _onednn_works()


@cache
def _onednn_works() -> bool:
    weight = torch.arange(64, dtype=torch.float32, device="cpu").view(8, 8)
    rows = weight[:2].clone()
    bias = weight[0].clone()
    try:
        kernels = (
            onednn_in_place(weight),
            onednn_in_place(weight.t().contiguous().t()),
            pack_for_onednn(weight),
        )
        return all(kernel(rows, bias).equal(rows @ weight.t() + bias) for kernel in kernels)
    except (AttributeError, RuntimeError, TypeError):
        return False


# A power of two moves the largest element up to 2**15, which keeps small ones within float16's range.
_TOP_EXPONENT = 15
_MAX_SHIFT = 24


def pack_in_16_bits(weight: torch.Tensor) -> ProductKernel | None:
    """Store an (outputs, inputs) weight in 16 bits. None unless FBGEMM holds every element exactly.

    Most checkpoints are published in 16 bits and widened on loading. A product with few rows is bound by
    memory bandwidth, so reading half the bytes nearly halves its time. The arithmetic stays in float32.
    """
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


def split_over_threads(matrix: torch.Tensor) -> ProductKernel | None:
    """Spread a product of one row and an (inputs, outputs) matrix over all threads, without a copy.

    MKL may give one row a single thread, but a batch gets them all.
    """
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
