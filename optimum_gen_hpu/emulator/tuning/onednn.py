"""oneDNN's float32 linear kernel, which torch exposes only as private ops."""

from functools import cache

import torch

# Only a hint for the choice of layout. A packed weight serves any number of rows.
_TYPICAL_ROWS = 8


def pack(weight: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._reorder_linear_weight.default(weight, _TYPICAL_ROWS)


def linear(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """The weight is (outputs, inputs), packed or not."""
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")


def available() -> bool:
    # Without these instructions oneDNN may fall back on a reference kernel, far slower than torch's own.
    vectorised = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return vectorised and torch._C._get_mkldnn_enabled() and _works()


@cache
def _works() -> bool:
    weight = torch.arange(64, dtype=torch.float32, device="cpu").view(8, 8)
    rows, bias = weight[:2].clone(), weight[0].clone()
    try:
        forms = (weight, weight.t().contiguous().t(), pack(weight))
        return all(linear(rows, form, bias).equal(rows @ weight.t() + bias) for form in forms)
    except (AttributeError, RuntimeError, TypeError):
        return False
