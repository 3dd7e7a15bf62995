"""Removes ops whose results are already known or never used."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch

from optimum_gen_hpu.emulator.program.ir import Buffer, Layout, Op, Program, Ref
from optimum_gen_hpu.emulator.program.op_info import describe

from .effects import Versions, written_by

# With the pointwise ops, these are known to have no effect but their results. Unlisted ops always run.
_PURE = {
    *("_to_copy", "arange", "cat", "clone", "full", "ones", "scalar_tensor", "zeros"),
    *("embedding", "gather", "index", "index_select", "tril", "triu", "where"),
    *("_softmax", "addmm", "bmm", "cumsum", "mean", "mm", "sum"),
}


def merge_duplicates(program: Program) -> Program:
    """Models repeat work in every layer, such as looking up the rotary angles."""
    distinct = written_by(program) | set(program.outputs)
    versions = Versions(program)
    ops = []
    first: dict[Hashable, Op] = {}
    merged: dict[Any, Any] = {}
    for recorded in program.ops:
        options = {name: _redirect(value, merged) for name, value in recorded.kwargs.items()}
        op = replace(recorded, args=_redirect(recorded.args, merged), kwargs=options)
        earlier = op
        if _is_pure(op) and distinct.isdisjoint(op.results):
            earlier = first.setdefault(_signature(op, versions), op)
        if earlier is op:
            ops.append(op)
            versions.advance(op)
        else:
            merged.update(zip(op.results, earlier.results, strict=True))
    return replace(program, ops=ops)


def drop_dead_ops(program: Program) -> Program:
    needed = set(program.outputs)
    ops = []
    for op in reversed(program.ops):
        if not needed.isdisjoint(op.results) or not _is_pure(op) or _may_raise(op):
            needed.update(ref.buffer for ref in op.operands() if isinstance(ref, Ref))
            ops.append(op)
    return replace(program, ops=ops[::-1])


def _is_pure(op: Op) -> bool:
    info = describe(op.target)
    tags = op.target.tags
    known = op.target.namespace == "aten" and (info.name in _PURE or torch.Tag.pointwise in tags)
    return known and all(op.results) and not info.written and torch.Tag.nondeterministic_seeded not in tags


def _may_raise(op: Op) -> bool:
    """Integers can be out of range as indices, zero as divisors, or too wide for strict mode."""
    values = [v.layout if isinstance(v, (Buffer, Ref)) else v for v in (*op.operands(), *op.results)]
    return any(getattr(value, "dtype", None) in (torch.int32, torch.int64) for value in values)


def _redirect(operand: Any, merged: dict[Buffer, Buffer]) -> Any:
    if isinstance(operand, list):
        return [_redirect(item, merged) for item in operand]
    if isinstance(operand, Ref) and operand.buffer in merged:
        return Ref(merged[operand.buffer], operand.layout)
    return operand


def _signature(op: Op, versions: Versions) -> Hashable:
    operands = _identity([*op.args, *op.kwargs.values()], versions)
    return op.target, tuple(op.kwargs), operands, tuple(buffer.layout for buffer in op.results if buffer)


def _identity(operand: Any, versions: Versions) -> Hashable:
    if isinstance(operand, list):
        return tuple(_identity(item, versions) for item in operand)
    if isinstance(operand, Ref):
        return operand, versions.of(operand)
    if isinstance(operand, torch.Tensor):
        return operand.untyped_storage(), Layout.of(operand), versions.of(operand)
    # Equality would confuse 1 with 1.0 and True, and 0.0 with -0.0.
    return repr(operand)
