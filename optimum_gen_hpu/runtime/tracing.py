"""Records the ATen ops of one run of a function, divided into regions.

make_fx would do this too, but its cost per op makes tracing a deep model as slow as compiling it.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from .bridge import core, internal

# Of a torch function or an ATen op.
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_thread = threading.local()


def end_region() -> None:
    """Close the ops since the last call into one unit of compilation. Equal regions are compiled once."""
    if internal.is_lazy():
        core.mark_step()
    elif on_end := getattr(_thread, "on_region_end", None):
        on_end()


@contextlib.contextmanager
def noting_regions(on_end: Callable[[], None]) -> Iterator[None]:
    """In eager mode, `end_region` then calls this."""
    _thread.on_region_end = on_end
    try:
        yield
    finally:
        _thread.on_region_end = None


@dataclass(eq=False)
class Value:
    """A tensor in a trace: an argument, a tensor that the function closes over, or an op's result."""

    layout: tuple[torch.dtype, torch.Size, tuple[int, ...]]
    closed_over: Tensor | None = None
    made_by: "TracedOp | None" = None


@dataclass(eq=False)
class TracedOp:
    target: OpOverload
    operands: tuple[Args, Kwargs]  # args and kwargs, with a Value for each tensor
    # One entry for each thing returned. None stands for what is no new tensor, as after an in-place op.
    results: list[Value | None] = field(default_factory=list)
    returns_several: bool = False

    def inputs(self) -> list[Value]:
        return values_in(self.operands)


_LEAVES = (Tensor, Value, int, float, str, type(None), torch.dtype, torch.device)


def leaves_of(tree: object) -> list[Any]:
    """As torch's `tree_leaves`, which is slow on the plain containers that every op's operands come in."""
    if isinstance(tree, _LEAVES):
        return [tree]
    if type(tree) is tuple or type(tree) is list:
        return [leaf for item in tree for leaf in leaves_of(item)]
    if type(tree) is dict:
        return leaves_of(list(tree.values()))
    return tree_leaves(tree)


def values_in(tree: object) -> list[Value]:
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, Value)]


class Tracer(TorchDispatchMode):
    """Runs each op and notes it. It keeps no temporary alive.

    Writes to tensors that were there before it are noted but not run, so that a body takes effect only when
    its compiled form runs. What the body computes from their old values is thrown away.
    """

    def __init__(self) -> None:
        super().__init__()
        self.regions: list[list[TracedOp]] = [[]]
        self._values = WeakIdKeyDictionary()

    def end_region(self) -> None:
        self.regions.append([])

    def add_argument(self, tensor: Tensor) -> Value:
        value = self._values[tensor] = Value((tensor.dtype, tensor.shape, tensor.stride()))
        return value

    def value_of(self, tensor: Tensor) -> Value:
        if tensor not in self._values:
            self.add_argument(tensor).closed_over = tensor
        return self._values[tensor]

    def __torch_dispatch__(
        self, target: OpOverload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if FakeTensor in types:
            return target(*args, **(kwargs or {}))  # a sharded tensor is working out its result's shape
        if any(kind not in PLAIN_TENSORS for kind in types):
            return NotImplemented  # a sharded tensor comes back as local ops and collectives
        if target is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("The step reads a tensor on the host, so it cannot be compiled.")
        if target is torch.ops.aten.lift_fresh.default:
            target = torch.ops.aten.clone.default  # each run needs its own copy of a `torch.tensor(...)`
        op = TracedOp(target, tree_map_only(Tensor, self.value_of, (args, kwargs or {})))
        result = self._run(target, args, kwargs or {})
        op.returns_several = isinstance(result, list | tuple)
        op.results = [self._note_result(op, item) for item in (result if op.returns_several else [result])]
        self.regions[-1].append(op)
        return result

    def _run(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        schema = op._schema
        if not schema.is_mutable or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        operands = dict(zip((parameter.name for parameter in schema.arguments), args, strict=False)) | kwargs
        written = {
            p.name: operands.get(p.name) for p in schema.arguments if p.alias_info and p.alias_info.is_write
        }
        if not any(map(self._is_lasting, tree_leaves(written))):
            return op(*args, **kwargs)
        if any(result.alias_info is None for result in schema.returns):  # as a batch norm in training
            return op(**operands | tree_map_only(Tensor, Tensor.clone, written))
        results = tuple(written.values())[: len(schema.returns)]
        return results[0] if len(results) == 1 else results or None

    def _is_lasting(self, operand: object) -> bool:
        """Whether it is, or views, an argument or a tensor that the function closes over."""
        if not isinstance(operand, Tensor):
            return False
        source = self.value_of(operand).made_by
        while source is not None and source.target.is_view:
            source = source.inputs()[0].made_by
        return source is None

    def _note_result(self, op: TracedOp, item: object) -> Value | None:
        if not isinstance(item, Tensor) or type(item) not in PLAIN_TENSORS or item in self._values:
            return None
        value = self.add_argument(item)
        value.made_by = op
        return value
