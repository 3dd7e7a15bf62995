"""Compiles a `Program` into one straight-line Python function."""

import functools
from collections import defaultdict
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

from optimum_gen_hpu.emulator.hpex.quantized import index_copy_
from optimum_gen_hpu.emulator.machine.refusals import EmulationError
from optimum_gen_hpu.emulator.observing.op_checks import BEYOND_INT32, fits_int32
from optimum_gen_hpu.emulator.observing.reported_forms import LARGE_ANGLE, is_large_angle
from optimum_gen_hpu.emulator.program.ir import Buffer, Layout, Op, Program, Ref, describe

aten = torch.ops.aten

# These bindings take the same arguments as the ATen op and cost a fraction of a `torch.ops` call.
_BINDINGS: dict[torch._ops.OpOverload, Callable[..., Any]] = {
    aten._softmax.default: torch._softmax,
    aten.add.Tensor: torch.add,
    aten.addmm.default: torch.addmm,
    aten.bmm.default: torch.bmm,
    aten.cat.default: torch.cat,
    aten.clone.default: torch.clone,
    aten.copy_.default: torch.Tensor.copy_,
    aten.div.Tensor: torch.div,
    aten.index_copy_.default: index_copy_,
    aten.mean.dim: torch.mean,
    aten.mm.default: torch.mm,
    aten.mul.Tensor: torch.mul,
    aten.native_layer_norm.default: torch.native_layer_norm,
    aten.neg.default: torch.neg,
    aten.pow.Tensor_Scalar: torch.pow,
    aten.rsqrt.default: torch.rsqrt,
    aten.silu.default: torch._C._nn.silu,
    aten.sub.Tensor: torch.sub,
    aten.tanh.default: torch.tanh,
}


def compile_program(program: Program, check_values: bool) -> Callable[..., None]:
    """Return a function that takes the program's inputs and fills its outputs."""
    writer = _Writer()
    parameters = ", ".join(writer.define(buffer) for buffer in program.inputs)
    for op, dead in zip(program.ops, program.deaths(), strict=True):
        writer.write_op(op, check_values)
        writer.release(dead)
    for buffer, tensor in program.outputs.items():
        target = writer.operand(tensor)
        value = writer.operand(Ref(buffer, buffer.layout))
        writer.lines.append(f"{target}.copy_({value})")
    source = "\n    ".join([f"def replay({parameters}):", *writer.lines, "return"])
    exec(_compile(source), writer.constants)
    # Popped, or the function and its globals would form a cycle that keeps the tensors alive.
    return writer.constants.pop("replay")


@functools.lru_cache(maxsize=128)
def _compile(source: str) -> CodeType:
    """Graphs with the same ops and layouts have the same source, whichever tensors they use."""
    return compile(source, "<HPU graph>", "exec")


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {"__name__": __name__}
        self._variables: dict[Buffer, dict[Layout, str]] = defaultdict(dict)
        self._constant_names: dict[int, str] = {}  # by id
        self._count = 0

    def define(self, buffer: Buffer, layout: Layout | None = None) -> str:
        self._count += 1
        name = f"v{self._count}"
        self._variables[buffer][layout or buffer.layout] = name
        return name

    def release(self, buffers: list[Buffer]) -> None:
        names = [name for buffer in buffers for name in self._variables.pop(buffer).values()]
        if names:
            self.lines.append(f"del {', '.join(names)}")

    def write_op(self, op: Op, check_values: bool) -> None:
        arguments = [self.operand(arg) for arg in op.args]
        arguments += [f"{name}={self.operand(value)}" for name, value in op.kwargs.items()]
        what = f"{op.target} at {op.source}"
        if check_values and describe(op.target).name in ("sin", "cos"):
            arguments[0] = f"{self.operand(_checked_angles)}({arguments[0]}, {what!r})"
        function = op.kernel or _BINDINGS.get(op.target, op.target)
        call = f"{self.operand(function)}({', '.join(arguments)})"
        if check_values and _may_produce_int64(op):
            call = f"{self.operand(_checked)}({call}, {what!r})"
        if any(op.results):
            names = ", ".join(self.define(buffer) if buffer else "_" for buffer in op.results)
            call = f"{names} = {call}"
        self.lines.append(call)

    def operand(self, value: object) -> str:
        if isinstance(value, Ref):
            return self._variables[value.buffer].get(value.layout) or self._view(value)
        if isinstance(value, list):
            return f"[{', '.join(map(self.operand, value))}]"
        if value is None or type(value) in (int, bool):
            return repr(value)
        name = self._constant_names.setdefault(id(value), f"c{len(self._constant_names)}")
        self.constants[name] = value
        return name

    def _view(self, ref: Ref) -> str:
        base = self._variables[ref.buffer][ref.buffer.layout]
        layout = ref.layout
        if layout.dtype == ref.buffer.layout.dtype:
            view = f"{base}.as_strided({layout.size}, {layout.stride}, {layout.offset})"
        else:
            view = f"{self.operand(layout)}.over({base}.untyped_storage())"
        name = self.define(ref.buffer, layout)
        self.lines.append(f"{name} = {view}")
        return name


def _may_produce_int64(op: Op) -> bool:
    if describe(op.target).allocates_only:
        return False
    values = [buffer for buffer in op.results if buffer] or op.operands()
    layouts = [value.layout if isinstance(value, (Buffer, Ref)) else value for value in values]
    return any(getattr(layout, "dtype", None) == torch.int64 for layout in layouts)


def _checked(result: Any, what: str) -> Any:
    values = result if isinstance(result, (tuple, list)) else [result]
    if not all(fits_int32(value) for value in values if isinstance(value, torch.Tensor)):
        raise EmulationError(f"{what}, on replay: {BEYOND_INT32}")
    return result


def _checked_angles(angles: torch.Tensor, what: str) -> torch.Tensor:
    if is_large_angle(angles):
        LARGE_ANGLE.refuse(f"{what}, on replay")
    return angles
