"""Equal forms for the ops in media code and prompt lookup that a card refuses or runs on the CPU."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only


class WithoutFallbacks(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _FORMS.get(func, func)(*args, **(kwargs or {}))


def _unique_consecutive(input: Tensor, *args: Any, **kwargs: Any) -> Tensor | tuple[Tensor, ...]:
    """Qwen2.5-VL asks for it of a few window sizes."""
    result = torch.unique_consecutive(input.cpu(), *args, **kwargs)
    return tree_map_only(Tensor, lambda tensor: tensor.to(input.device), result)


def _get(tensor: Tensor, index: object) -> Tensor:
    """Qwen2.5-VL's indices are on the host."""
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


def _gather(input: Tensor, dim: int, index: Tensor, **options: Any) -> Tensor:
    """Of int64 data it does not compile, so each element is fetched by its place in the flat tensor."""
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
    torch.gather: _gather,
    Tensor.gather: _gather,
}
