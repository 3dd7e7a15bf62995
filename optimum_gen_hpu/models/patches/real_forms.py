"""Exact stand-ins for what a Gaudi lacks: complex numbers, triangular systems, and gathers of int64."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from optimum_gen_hpu.runtime import kernels


@dataclass(frozen=True)
class Complex:
    """As much of a complex tensor as rotary embeddings use. Anything else raises, and is not captured."""

    real: Tensor
    imag: Tensor

    @property
    def device(self) -> torch.device:
        return self.real.device

    @property
    def shape(self) -> torch.Size:
        return self.real.shape

    @property
    def ndim(self) -> int:
        return self.real.ndim

    def view(self, *shape: int) -> "Complex":
        return self._map(lambda part: part.view(*shape))

    def to(self, device: torch.device) -> "Complex":
        return self._map(lambda part: part.to(device=device))

    def unsqueeze(self, dim: int) -> "Complex":
        return self._map(lambda part: part.unsqueeze(dim))

    def __getitem__(self, index: Any) -> "Complex":
        return self._map(lambda part: part[index])

    def __mul__(self, other: "Complex | float") -> "Complex":
        if not isinstance(other, Complex):
            return self._map(lambda part: part * other)
        return Complex(
            self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real
        )

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Complex":
        return Complex(function(self.real), function(self.imag))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.view_as_real:
            return NotImplemented
        return torch.stack([args[0].real, args[0].imag], dim=-1)


class RealForms(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.polar:
            result: Any = Complex(args[0] * args[1].cos(), args[0] * args[1].sin())
        elif func is torch.view_as_complex:
            result = Complex(*args[0].unbind(-1))
        elif func is Tensor.to and args[0].is_complex():  # a table that was kept on the host
            table = args[0].numpy()
            parts = (torch.from_numpy(part.copy()) for part in (table.real, table.imag))
            result = Complex(*(func(part, *args[1:], **kwargs) for part in parts))
        elif func is torch.linalg.solve_triangular and kwargs == {"upper": False, "unitriangular": True}:
            result = invert_unit_lower(args[0]) @ args[1]
        elif func in (torch.gather, Tensor.gather) and args and args[0].dtype == torch.int64:
            result = kernels.gather(*args, **kwargs)
        else:
            return func(*args, **kwargs)
        self.used = True
        return result


def invert_unit_lower(matrix: Tensor) -> Tensor:
    """[..., n, n], of which only what lies below the diagonal is read.

    Each round joins the inverses of neighbouring diagonal blocks. A power series would need fewer products,
    but its terms overflow when the keys of a delta rule are alike.
    """
    indices = torch.arange(matrix.shape[-1], device=matrix.device)
    inverse = (indices[:, None] == indices).to(matrix.dtype).expand_as(matrix)
    size = 1
    while size < len(indices):
        blocks = indices // size
        is_corner = (blocks[:, None] == blocks + 1) & (blocks % 2 == 0)
        inverse = inverse - inverse @ torch.where(is_corner, matrix, 0) @ inverse
        size *= 2
    return inverse
