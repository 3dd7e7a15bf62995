"""Eager mode's counterpart of a captured graph: a trace whose regions are compiled one by one.

Dynamo never sees the model's Python, so there is no graph break and no guard that could fail. A region
takes its weights as arguments, so all layers of a kind run one compiled function.
"""

import contextlib
import importlib
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._ops import OpOverload
from torch.fx.node import Argument
from torch.utils._pytree import tree_map_only

from .device import QUEUED_BYTES, Pacer
from .tracing import TracedOp, Tracer, Value, noting_regions, values_in

aten = torch.ops.aten
T = TypeVar("T")
Function = Callable[..., Sequence[Tensor]]
Group = dist.ProcessGroup | None
# torch 2.13 has renamed `all_gather_into_tensor`.
_GATHER_NAME = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_FUNCTIONS_KEPT = 4096
# Compiled regions, keyed by `_describe`, in order of use. They hold no tensors, so all models share them.
_functions: dict[str, Function] = {}
_SELECTIONS = (aten.where, aten.masked_fill, aten.masked_fill_)


class Repeated(NamedTuple):
    """Any number of arguments, which a body is given as a list. A trace sees only the `example`.

    The regions that read one, or what was made of one, run again for each of the `tensors`. So they must hold
    no other work, and must pass on their results to the rest of the body by writing in place.
    """

    example: Tensor
    tensors: list[Tensor]


Input = Tensor | list[Tensor]


@dataclass
class _Region:
    function: Function
    inputs: list[Value]
    outputs: list[Value]
    spent: list[Value]  # inputs that no later region reads
    result_bytes: int


class CompiledBody:
    def __init__(
        self, arguments: list[Value], regions: list[_Region], returned: object, device: torch.device
    ) -> None:
        self._device = device
        self._arguments = arguments
        self._regions = regions
        self._returned = returned
        used = [*(value for region in regions for value in region.inputs), *values_in(returned)]
        self._closed_over = {v: v.closed_over.detach() for v in used if v.closed_over is not None}
        for value in used:
            value.made_by = None  # the trace has done its work

    def __call__(self, *args: Input) -> Any:
        # Autocast's casts were traced as ops, so it must not act a second time.
        with torch.autocast(self._device.type, enabled=False):
            return self._run(args)

    def _run(self, args: tuple[Input, ...]) -> Any:
        tensors: dict[Value, Input] = {**self._closed_over, **dict(zip(self._arguments, args, strict=True))}
        queued, pacer = 0, Pacer()
        for region in self._regions:
            # A region's results last until the card has used them, and the host launches faster than that.
            if queued > QUEUED_BYTES // 2:
                pacer.mark()
                queued = 0
            queued += region.result_bytes
            results = _run_region(region, [tensors[value] for value in region.inputs])
            tensors.update(zip(region.outputs, results, strict=True))
            for value in region.spent:
                del tensors[value]
        return tree_map_only(Value, tensors.__getitem__, self._returned)


def _run_region(region: _Region, inputs: Sequence[Input]) -> Sequence[Input]:
    repeated = next((each for each in inputs if isinstance(each, list)), None)
    if repeated is None:
        return region.function(*inputs)
    runs = [
        region.function(*[each[number] if isinstance(each, list) else each for each in inputs])
        for number in range(len(repeated))
    ]
    return [[results[place] for results in runs] for place in range(len(region.outputs))]


def compile_body(body: Callable[..., Any], args: Sequence[Input], device: torch.device) -> CompiledBody:
    """Tracing runs the body's Python, and changes no tensor that was there before.

    A list among the `args` holds the example of a `Repeated`.
    """
    tracer = Tracer()
    arguments = [tracer.add_argument(each[0] if isinstance(each, list) else each) for each in args]
    # The user may have compiled part of the model.
    with (
        torch.compiler.set_stance("force_eager"),
        _functional_collectives(),
        noting_regions(tracer.end_region),
        tracer,
    ):
        output = body(*args)
    returned = tree_map_only(Tensor, tracer.value_of, output)

    needed = set(values_in(returned))  # by the regions after the one at hand
    regions = []
    for traced in reversed(tracer.regions):
        ops = _with_own_views(_live_ops(traced, needed))
        if not ops:
            continue
        made = {value for op in ops for value in op.results if value}
        inputs = list(dict.fromkeys(v for op in ops for v in op.inputs() if v not in made))
        outputs = [value for op in traced for value in op.results if value and value in needed]
        spent = [value for value in inputs if value not in needed]
        size = sum(shape.numel() * dtype.itemsize for dtype, shape, _ in (value.layout for value in outputs))
        regions.append(_Region(_function(ops, inputs, outputs), inputs, outputs, spent, size))
        needed.update(inputs)
    return CompiledBody(arguments, regions[::-1], returned, device)


def _function(ops: list[TracedOp], inputs: list[Value], outputs: list[Value]) -> Function:
    key = _describe(ops, inputs, outputs)
    function = _functions.pop(key, None)
    if function is None:
        function = compile_statically(_as_module(ops, inputs, outputs).forward)
    _functions[key] = function
    if len(_functions) > _FUNCTIONS_KEPT:
        del _functions[next(iter(_functions))]
    return function


def compile_statically(function: Callable[..., T]) -> Callable[..., T]:
    options: dict[str, Any] = {"force_static_compile": True}
    return torch.compile(function, backend="hpu_backend", dynamic=False, fullgraph=True, options=options)


def _live_ops(ops: list[TracedOp], needed_later: set[Value]) -> list[TracedOp]:
    """The ops that write in place, talk to other ranks, or lead to something that is needed."""
    needed: set[Value] = set()
    live = []
    for op in reversed(ops):
        is_collective = op.target.namespace == "_c10d_functional" and op.target.__name__[0] != "_"
        is_used = any(value in needed or value in needed_later for value in op.results)
        if is_used or is_collective or op.target._schema.is_mutable:
            needed.update(op.inputs())
            live.append(op)
    return live[::-1]


def _with_own_views(ops: list[TracedOp]) -> list[TracedOp]:
    """Take again the views that earlier regions took, so that no input of this one aliases another."""
    placed: dict[TracedOp, None] = {}

    def place(op: TracedOp) -> None:
        for value in op.inputs():
            source = value.made_by
            if source is not None and source.target.is_view and source not in placed:
                place(source)
        placed[op] = None

    for op in ops:
        place(op)
    return list(placed)


def _describe(ops: list[TracedOp], inputs: list[Value], outputs: list[Value]) -> str:
    """A key that is equal for regions that compute the same function of their inputs."""
    values = [*inputs, *(value for op in ops for value in op.results if value)]
    names = {value: f"%{number}" for number, value in enumerate(values)}
    steps = [(op.target, tree_map_only(Value, names.__getitem__, op.operands)) for op in ops]
    return repr(([value.layout for value in inputs], steps, [names[value] for value in outputs]))


def _as_module(ops: list[TracedOp], inputs: list[Value], outputs: list[Value]) -> torch.fx.GraphModule:
    graph = torch.fx.Graph()
    nodes = {value: graph.placeholder(f"input_{number}") for number, value in enumerate(inputs)}
    for op in ops:
        args, kwargs = tree_map_only(Value, nodes.__getitem__, op.operands)
        if (dtype := _selected_integers(op)) is None:
            node = graph.call_function(op.target, args, kwargs)
        else:
            node = _select_by_arithmetic(graph, op.target, args, dtype)
        for index, value in enumerate(op.results):
            if value is not None:
                nodes[value] = (
                    graph.call_function(operator.getitem, (node, index)) if op.returns_several else node
                )
    graph.output(tuple(nodes[value] for value in outputs))
    return torch.fx.GraphModule(torch.nn.Module(), graph)


def _selected_integers(op: TracedOp) -> torch.dtype | None:
    """The dtype of the result, if the op is `where` or `masked_fill` on integers."""
    if op.target.overloadpacket not in _SELECTIONS:
        return None
    dtype = (op.results[0] or op.inputs()[0]).layout[0]
    return None if dtype.is_floating_point or dtype == torch.bool else dtype


def _select_by_arithmetic(
    graph: torch.fx.Graph, op: OpOverload, args: tuple[Argument, ...], dtype: torch.dtype
) -> torch.fx.Node:
    """Intel's compiler is reported to get these ops wrong on integers, with no error."""
    if op.overloadpacket is aten.where:
        condition, chosen, otherwise = args
    else:
        otherwise, condition, chosen = args

    def call(target: OpOverload, *operands: Argument) -> torch.fx.Node:
        return graph.call_function(target, operands)

    holds = graph.call_function(aten._to_copy.default, (condition,), {"dtype": dtype})
    fails = call(aten.rsub.Scalar, holds, 1)
    selected = call(
        aten.add.Tensor, call(aten.mul.Tensor, holds, chosen), call(aten.mul.Tensor, fails, otherwise)
    )
    return call(aten.copy_.default, otherwise, selected) if op._schema.is_mutable else selected


@contextlib.contextmanager
def _functional_collectives() -> Iterator[None]:
    """Make collectives functional. torch.distributed's own record a group, which cannot be compiled.

    Our own code only sums. The gathers are for other code in a model, such as DeepSpeed's or a user's hook.
    """
    if not (dist.is_available() and dist.is_initialized()):
        yield
        return
    functional = importlib.import_module("torch.distributed._functional_collectives")

    def all_reduce(tensor: Tensor, op: object = None, group: Group = None, async_op: bool = False) -> None:
        name = functional.REDUCE_OP_TO_STR[op or dist.ReduceOp.SUM]
        tensor.copy_(functional.all_reduce(tensor, name, group or dist.group.WORLD))

    def all_gather(parts: list[Tensor], tensor: Tensor, group: Group = None, async_op: bool = False) -> None:
        functional.all_gather_inplace(parts, tensor, group or dist.group.WORLD)

    def all_gather_into_tensor(
        joined: Tensor, tensor: Tensor, group: Group = None, async_op: bool = False
    ) -> None:
        functional.all_gather_tensor_inplace(joined, tensor, group or dist.group.WORLD)

    replacements = {"all_reduce": all_reduce, "all_gather": all_gather, _GATHER_NAME: all_gather_into_tensor}
    originals = {name: getattr(dist, name) for name in replacements}
    vars(dist).update(replacements)
    try:
        yield
    finally:
        vars(dist).update(originals)
