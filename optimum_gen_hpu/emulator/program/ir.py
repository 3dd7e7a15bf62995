"""What an ATen op's schema says about it, and a captured graph as a flat list of such ops.

A graph has no view ops. An operand is one of:

- a `Ref`: a window onto a `Buffer`, which is a graph input or the result of an earlier op;
- a `torch.Tensor`: a window onto memory that outlives the graph, such as a weight or a KV cache;
- a list of operands, or a frozen Python value.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from optimum_gen_hpu.emulator.machine.storage_tags import tensors_in
from optimum_gen_hpu.emulator.machine.thread_state import Args, Kwargs

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_UNMARKED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set"}
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
# These fill their first argument, although their schemas do not say so.
_C10D = """
    _allgather_base _reduce_scatter_base allgather allgather_into_tensor_coalesced allreduce
    allreduce_coalesced alltoall alltoall_base broadcast gather reduce reduce_scatter
    reduce_scatter_tensor_coalesced scatter
"""
_FUNCTIONAL = """
    all_gather_into_tensor all_gather_into_tensor_coalesced all_gather_into_tensor_out all_reduce
    all_reduce_coalesced all_to_all_single broadcast reduce_scatter_tensor reduce_scatter_tensor_coalesced
    reduce_scatter_tensor_out
"""
_IN_PLACE_COLLECTIVES = {f"c10d::{name}" for name in _C10D.split()}
_COLLECTIVES = _IN_PLACE_COLLECTIVES | {f"_c10d_functional::{name}" for name in _FUNCTIONAL.split()}


@dataclass(frozen=True)
class OpInfo:
    # Without the overload and the in-place underscore.
    name: str
    composite: bool
    # Touches no data: a view, or profiler bookkeeping.
    free: bool
    # Takes nothing but shape and dtype from its tensor argument.
    like: bool
    # Returns memory without writing to it.
    allocates_only: bool
    # Exchanges data among all ranks of a group.
    collective: bool
    parameters: tuple[str, ...]
    written: tuple[str, ...]

    def bind(self, args: Args, kwargs: Kwargs) -> dict[str, Any]:
        return dict(zip(self.parameters, args, strict=False), **kwargs)

    def written_tensors(self, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
        """The tensors that the op writes in place."""
        return tensors_in(map(self.bind(args, kwargs).get, self.written)) if self.written else []


@cache
def describe(op: OpOverload) -> OpInfo:
    name = op._schema.name.removeprefix("aten::")
    if not name.endswith("__"):
        name = name.removesuffix("_")
    view = op.is_view or name in _UNMARKED_VIEWS or (torch.Tag.inplace_view in op.tags and name != "resize")
    arguments = op._schema.arguments
    written = [a for a in arguments if a.alias_info and a.alias_info.is_write]
    if name in _IN_PLACE_COLLECTIVES:
        written = arguments[:1]
    return OpInfo(
        name=name,
        composite=_has_kernel(op, COMPOSITE) and not _has_kernel(op, torch._C.DispatchKey.CPU),
        free=view or op.namespace in ("profiler", "prim"),
        like=name.endswith("_like") or name.startswith("new_"),
        allocates_only=name in _UNINITIALISED,
        collective=name in _COLLECTIVES,
        parameters=tuple(a.name for a in arguments),
        written=tuple(a.name for a in written),
    )


def _has_kernel(op: OpOverload, key: torch._C.DispatchKey) -> bool:
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def decompose(mode: TorchDispatchMode, op: OpOverload, args: Sequence[Any], kwargs: Kwargs) -> Any:
    """Run a composite op from inside `mode`, so that the mode sees its parts.

    Autograd normally splits these ops up before a mode sees them, but inference mode skips autograd.
    """
    _python_dispatch._push_mode(mode)
    try:
        return op._op_dk(COMPOSITE, *args, **kwargs)
    finally:
        _python_dispatch._pop_mode()


class Layout(NamedTuple):
    """How a tensor reads its storage."""

    dtype: torch.dtype
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @property
    def numel(self) -> int:
        return math.prod(self.size)

    @property
    def span(self) -> int:
        """The elements of the storage from the first that it reads to the last."""
        steps = sum((length - 1) * stride for length, stride in zip(self.size, self.stride, strict=True))
        return steps + 1 if self.numel else 0

    @property
    def storage_bytes(self) -> int:
        """The smallest storage that holds it."""
        return (self.offset + self.span) * self.dtype.itemsize

    @property
    def distinct_bytes(self) -> int:
        """An element that is repeated, by an expanded axis or by overlapping windows, counts once."""
        lengths = (length for length, stride in zip(self.size, self.stride, strict=True) if stride)
        return min(math.prod(lengths), self.span) * self.dtype.itemsize

    def over(self, storage: torch.UntypedStorage) -> torch.Tensor:
        window = torch.empty(0, dtype=self.dtype, device=storage.device)
        return window.set_(storage, self.offset, self.size, self.stride)

    def select_axes(self, axes: tuple[int, ...]) -> "Layout":
        """Reorder the axes, and take index 0 of those left out."""
        size = tuple(self.size[axis] for axis in axes)
        stride = tuple(self.stride[axis] for axis in axes)
        return self._replace(size=size, stride=stride)

    def is_whole(self, size: tuple[int, ...]) -> bool:
        """Whether this has the given size and reads its storage in order from the start."""
        step = 1
        for length, stride in zip(self.size[::-1], self.stride[::-1], strict=True):
            if length != 1 and stride != step:
                return False
            step *= length
        return self.size == size and self.offset == 0


@dataclass(eq=False)
class Buffer:
    """Memory that exists during a replay, with the layout in which it first appears."""

    layout: Layout


class Ref(NamedTuple):
    buffer: Buffer
    layout: Layout


@dataclass
class Op:
    target: OpOverload
    args: list[Any]
    kwargs: Kwargs
    # One entry per returned value; None where that is not new memory, as with in-place ops.
    results: list[Buffer | None]
    # The caller's file and line, for errors that only show on replay.
    source: str
    # What to call with the operands in place of `target`, for speed or for a collective. Its results have
    # the same layouts.
    kernel: Callable[..., Any] | None = None

    def has_contiguous_result(self) -> bool:
        return all(buffer and buffer.layout.is_whole(buffer.layout.size) for buffer in self.results)

    def operands(self) -> Iterator[Any]:
        return flatten([*self.args, *self.kwargs.values()])


@dataclass
class Program:
    inputs: list[Buffer] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    # Each replay ends by copying these buffers into the tensors that the caller holds.
    outputs: dict[Buffer, torch.Tensor] = field(default_factory=dict)
    # Whether any op is on meta tensors, which have no values.
    on_meta: bool = False

    def deaths(self) -> list[list[Buffer]]:
        """For each op, the buffers that nothing needs after it."""
        last_use = {}
        for index, op in enumerate(self.ops):
            read = [ref.buffer for ref in op.operands() if isinstance(ref, Ref)]
            for buffer in [*read, *op.results]:
                if buffer is not None and buffer not in self.outputs:
                    last_use[buffer] = index
        deaths: list[list[Buffer]] = [[] for _ in self.ops]
        for buffer, index in last_use.items():
            deaths[index].append(buffer)
        return deaths


def layout_of(operand: object) -> Layout | None:
    if isinstance(operand, Ref):
        return operand.layout
    return Layout.of(operand) if isinstance(operand, torch.Tensor) else None


def flatten(operands: Iterable[Any]) -> Iterator[Any]:
    for operand in operands:
        if isinstance(operand, list):
            yield from flatten(operand)
        else:
            yield operand
