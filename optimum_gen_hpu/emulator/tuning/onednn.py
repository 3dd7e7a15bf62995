"""oneDNN's float32 linear kernel, which torch exposes only as private ops.

MKL's packed kernel needs at least twice the weight's memory, and on an AMD EPYC is slower from two rows up.
"""

from functools import cache

import torch

from .product_kernel import ProductKernel

# Only a hint for the choice of layout. A packed weight serves any number of rows.
_TYPICAL_ROWS = 8


def pack_for_onednn(weight: torch.Tensor) -> ProductKernel:
    return onednn_in_place(torch.ops.mkldnn._reorder_linear_weight.default(weight, _TYPICAL_ROWS))


def onednn_in_place(weight: torch.Tensor) -> ProductKernel:
    """The weight is (outputs, inputs)."""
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
