"""A captured graph, as a flat list of ATen ops.

There are no view ops. An operand is one of:

- a `Ref`: a window onto a `Buffer`, which is a graph input or the result of an earlier op;
- a `torch.Tensor`: a window onto memory that outlives the graph, such as a weight or a KV cache;
- a list of operands, or a frozen Python value.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch


class Layout(NamedTuple):
    """How a tensor reads its storage."""

    dtype: torch.dtype
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def over(self, storage: torch.UntypedStorage) -> torch.Tensor:
        window = torch.empty(0, dtype=self.dtype, device="cpu")
        return window.set_(storage, self.offset, self.size, self.stride)


@dataclass(eq=False)
class Buffer:
    """Memory that exists during a replay, with the layout in which it first appears."""

    layout: Layout


class Ref(NamedTuple):
    buffer: Buffer
    layout: Layout


@dataclass
class Op:
    target: torch._ops.OpOverload
    args: list[Any]
    kwargs: dict[str, Any]
    # One entry per returned value; None where that is not new memory, as with in-place ops.
    results: list[Buffer | None]
    # The caller's file and line, for errors that only show on replay.
    source: str

    def operands(self) -> Iterator[Any]:
        return _flatten([*self.args, *self.kwargs.values()])


@dataclass
class Program:
    inputs: list[Buffer] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    # Each replay ends by copying these buffers into the tensors that the caller holds.
    outputs: dict[Buffer, torch.Tensor] = field(default_factory=dict)


def _flatten(operands: Iterable[Any]) -> Iterator[Any]:
    for operand in operands:
        if isinstance(operand, list):
            yield from _flatten(operand)
        else:
            yield operand
