"""Which memory an op reads and writes."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch

from optimum_gen_hpu.emulator.program.ir import Buffer, Op, Program, Ref, flatten
from optimum_gen_hpu.emulator.program.op_info import describe

# Storages that torch does not own, or has shown to NumPy, may overlap. They count as one piece of memory.
FOREIGN = "foreign"


def memory_of(operand: Ref | torch.Tensor) -> Hashable:
    if isinstance(operand, Ref):
        return operand.buffer
    storage = operand.untyped_storage()
    return storage if storage.resizable() else FOREIGN


def writes(op: Op) -> list[Hashable]:
    info = describe(op.target)
    # Batch norm updates its running statistics, although its schema does not say so.
    names = ("running_mean", "running_var") if "batch_norm" in info.name else ()
    if not info.written and not names:
        return []
    targets = flatten(map(info.bind(tuple(op.args), op.kwargs).get, info.written + names))
    return [memory_of(target) for target in targets if isinstance(target, (Ref, torch.Tensor))]


def written_by(program: Program) -> set[Hashable]:
    return {memory for op in program.ops for memory in writes(op)}


class Versions:
    """Follows a program op by op. An operand holds the same values for as long as its version is equal."""

    def __init__(self, program: Program) -> None:
        self._inputs = set(program.inputs)
        self._writes: Counter[Hashable] = Counter()
        self._input_writes = self._lasting_writes = 0

    def advance(self, op: Op) -> None:
        for memory in writes(op):
            self._writes[memory] += 1
            self._input_writes += memory in self._inputs
            self._lasting_writes += memory in self._inputs or not isinstance(memory, Buffer)

    def of(self, operand: Any) -> int:
        # A replay may bind any tensor as an input, even one that the graph also reaches another way.
        memory = memory_of(operand)
        if memory in self._inputs:
            return self._lasting_writes
        return self._writes[memory] + (0 if isinstance(memory, Buffer) else self._input_writes)
