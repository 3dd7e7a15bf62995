"""Tensors that only say where their values will come from.

transformers loads these in place of the weights. So it renames, merges and ties them as it does for any
checkpoint, and reads nothing. Each parameter can then be read by itself, or one expert of it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from optimum_gen_hpu.models.quant.matrices import Matrix, PlainMatrix, joined

from .formats import Entry, matrix_of

aten = torch.ops.aten
_NEW_TENSORS = (aten.empty_like.default, aten.zeros_like.default)
_INITIALIZERS = (aten.zero_.default, aten.normal_.default)
_SAME_VALUES = (aten.detach.default, aten.alias.default, aten.clone.default, aten._to_copy.default)


class _Call(NamedTuple):
    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: int  # which of the op's tensors


class Deferred(Tensor):
    source: Entry | _Call
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type["Deferred"], layout: Tensor, source: Entry | _Call) -> "Deferred":
        tensor: Any = Tensor._make_wrapper_subclass(cls, layout.shape, dtype=layout.dtype)
        tensor.source = source
        return tensor

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return f"Deferred({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if torch.Tag.data_dependent_output in op.tags:
            args, kwargs = tree_map_only(Deferred, Deferred.read, (args, kwargs))
            return op(*args, **kwargs)
        if op in _INITIALIZERS:
            return args[0]  # a few models initialize part of a weight that they have just loaded
        if op._schema.is_mutable:
            raise ValueError(f"transformers changes this model's weights while it loads them ({op})")
        meta_args, meta_kwargs = tree_map_only(Tensor, _layout, (args, kwargs))
        layouts = op(*meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        if op in _NEW_TENSORS:
            return torch.zeros_like(layouts, device="cpu")
        if op in _SAME_VALUES:
            return Deferred(layouts, args[0].source)
        numbers = iter(range(len(tree_leaves(layouts))))
        return tree_map_only(
            Tensor, lambda layout: Deferred(layout, _Call(op, args, kwargs, next(numbers))), layouts
        )

    def read(self) -> Tensor:
        """It may be a view of the file."""
        source = self.source
        if isinstance(source, Entry):
            return source.values().to(self.dtype)
        args, kwargs = tree_map_only(Deferred, _read_whole, (source.args, source.kwargs))
        return tree_leaves(source.op(*args, **kwargs))[source.result].to(self.dtype)

    def matrix(self, *expert: int) -> Matrix:
        """Of a matrix, or of one expert of a stack. A quantized one stays so, unless it was rearranged."""
        source = self.source
        if isinstance(source, Entry):
            return matrix_of(source, *expert)
        if source.op in (aten.stack.default, aten.cat.default):
            parts, *axis = source.args
            dim = (axis[0] if axis else 0) % self.dim()
            if source.op is aten.stack.default and expert and dim == 0:
                return parts[expert[0]].matrix()
            if source.op is aten.cat.default and dim == self.dim() - 2:
                return joined([part.matrix(*expert) for part in parts])
        if source.op is aten.transpose.int and expert and {dim % 3 for dim in source.args[1:]} == {1, 2}:
            return PlainMatrix(source.args[0].matrix(*expert).values().T)
        return PlainMatrix(self.read()[expert])


def _layout(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _read_whole(tensor: Deferred) -> Tensor:
    """transformers was told that it is contiguous, and may have taken a view that needs that."""
    return tensor.read().contiguous()
