"""Equal forms for the ops that a Gaudi lacks, refuses or runs on the CPU."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from optimum_gen_hpu.runtime import kernels
from optimum_gen_hpu.runtime.tracing import Args, Kwargs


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
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if func is not torch.view_as_real:
            return NotImplemented
        return torch.stack([args[0].real, args[0].imag], dim=-1)


class RealForms(TorchFunctionMode):
    """Replaces complex arithmetic, a triangular solve and gathers of int64 in a model's own layers.

    `used` says whether the code has needed any of them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.used = False

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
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


class WithoutFallbacks(TorchFunctionMode):
    """Replaces the ops of media code and of transformers' own loops that cards are reported to fail on."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        return _FORMS.get(func, func)(*args, **(kwargs or {}))


def _unique_consecutive(input: Tensor, *args: Any, **kwargs: Any) -> Tensor | tuple[Tensor, ...]:
    """Runs on the host. Qwen2.5-VL calls it on a few window sizes."""
    result = torch.unique_consecutive(input.cpu(), *args, **kwargs)
    return tree_map_only(Tensor, lambda tensor: tensor.to(input.device), result)


def _get(tensor: Tensor, index: object) -> Tensor:
    """Uploads the indices first. Qwen2.5-VL leaves its own on the host."""
    return tensor[tree_map_only(Tensor, lambda part: part.to(tensor.device), index)]


def _set(tensor: Tensor, index: Any, value: Tensor | float) -> None:
    mask, *rest = index if isinstance(index, tuple) and index else (index,)
    takes_rows = (
        isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.shape == tensor.shape[: mask.dim()]
    )
    are_whole = all(isinstance(part, slice) and part == slice(None) for part in rest)
    if takes_rows and are_whole and isinstance(value, Tensor) and value.dim():
        places = _places(mask, tensor)
        rows = value.to(tensor).expand(len(places), *tensor.shape[mask.dim() :])
        tensor.copy_(tensor.flatten(0, mask.dim() - 1).index_copy(0, places, rows).view(tensor.shape))
    else:
        tensor[index] = value


def _masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """A mask that is broadcast along the last axis chooses whole rows. Any other chooses elements."""
    input, mask = torch.broadcast_tensors(input, mask)
    takes_rows = mask.dim() > 0 and mask.stride(-1) == 0
    width = input.shape[-1] if takes_rows else 1
    places = _places(mask[..., 0] if takes_rows else mask, input)
    rows = source.flatten()[: len(places) * width].view(len(places), width)
    return input.reshape(-1, width).index_copy(0, places, rows).view(input.shape)


def _places(mask: Tensor, tensor: Tensor) -> Tensor:
    return mask.to(tensor.device).flatten().nonzero()[:, 0]


def _unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    axis = dimension % input.dim()
    starts = torch.arange(0, input.shape[axis] - size + 1, step, device=input.device)
    places = starts[:, None] + torch.arange(size, device=input.device)
    return input.index_select(axis, places.flatten()).unflatten(axis, places.shape).movedim(axis + 1, -1)


def _gather_by_index_select(input: Tensor, dim: int, index: Tensor, **options: Any) -> Tensor:
    """A gather of int64 does not compile, so each element is fetched by its place in the flat tensor.

    Unlike `kernels.gather`, this keeps all 64 bits, since nothing is known of other code's values.
    """
    if input.dtype != torch.int64 or not input.dim() or options:
        return torch.gather(input, dim, index, **options)
    places = torch.zeros_like(index)
    for axis, size in enumerate(index.shape):
        along = torch.arange(size, device=index.device).view(size, *[1] * (index.dim() - axis - 1))
        places = places + (index if axis == dim % input.dim() else along) * math.prod(input.shape[axis + 1 :])
    return input.flatten().index_select(0, places.flatten()).view(index.shape)


_FORMS: dict[object, Callable[..., object]] = {
    torch.unique_consecutive: _unique_consecutive,
    Tensor.__getitem__: _get,
    Tensor.__setitem__: _set,
    torch.masked_scatter: _masked_scatter,
    Tensor.masked_scatter: _masked_scatter,
    Tensor.masked_scatter_: lambda input, mask, source: input.copy_(_masked_scatter(input, mask, source)),
    Tensor.unfold: _unfold,
    torch.gather: _gather_by_index_select,
    Tensor.gather: _gather_by_index_select,
}
