"""Turns the device ops of one capture into a `Program`."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch._ops import OpOverload

from optimum_gen_hpu.emulator.machine.refusals import user_frame
from optimum_gen_hpu.emulator.machine.storage_tags import is_view, on_host, poison, tensors_in
from optimum_gen_hpu.emulator.machine.thread_state import Args, Kwargs
from optimum_gen_hpu.emulator.program.ir import Buffer, Layout, Op, Program, Ref


class Recorder:
    def __init__(self, dry_run: bool) -> None:
        self.program = Program()
        self.error: Exception | None = None
        # Memory from before the capture that the body updates in place.
        self.written: set[torch.UntypedStorage] = set()
        # Weak, so that what is left at the end is exactly what the body kept.
        self._temporaries: WeakKeyDictionary[torch.UntypedStorage, Buffer] = WeakKeyDictionary()
        self._inputs: dict[torch.UntypedStorage, Buffer] = {}
        self._undo = _Undo() if dry_run else None

    def is_temporary(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() in self._temporaries

    def add_input(self, tensor: torch.Tensor) -> Buffer | None:
        """Let later replays bind another tensor in this one's place. Views cannot be rebound."""
        if is_view(tensor) or tensor.untyped_storage() in self._inputs:
            return None
        buffer = Buffer(Layout.of(tensor))
        self._inputs[tensor.untyped_storage()] = buffer
        self.program.inputs.append(buffer)
        return buffer

    def add_literal(self, tensor: torch.Tensor) -> None:
        """Freeze the result of `torch.tensor(...)`. Each replay gets a copy, which it may modify."""
        self._append(torch.ops.aten.clone.default, [tensor.clone()], {}, [self._new_buffer(tensor)])

    def run(
        self,
        op: OpOverload,
        args: Args,
        kwargs: Kwargs,
        written: list[torch.Tensor],
        kernel: Callable[..., Any] | None,
    ) -> Any:
        """`kernel`, if given, is called in place of `op`, now and in each replay."""
        operands = self._operand(args)
        options = {name: self._operand(value) for name, value in kwargs.items()}
        if written or self._undo:
            self._note_effects(written, (*args, *kwargs.values()))
        existing = {tensor.untyped_storage() for tensor in tensors_in((*args, *kwargs.values()))}
        # An empty `out=` tensor is about to be resized, which makes it a new buffer.
        existing -= {t.untyped_storage() for t in written if not t.untyped_storage().nbytes()}
        result = (kernel or op)(*args, **kwargs)
        results: list[Buffer | None] = []
        for value in result if isinstance(result, (tuple, list)) else [result]:
            is_new = isinstance(value, torch.Tensor) and value.untyped_storage() not in existing
            results.append(self._new_buffer(value) if is_new else None)
        self._append(op, operands, options, results, kernel)
        return result

    def finish(self) -> Program:
        for storage, buffer in list(self._temporaries.items()):
            self.program.outputs[buffer] = buffer.layout.over(storage)
            if self._undo:
                poison(storage)
        return self.program

    def undo_dry_run(self) -> None:
        if self._undo:
            self._undo.restore()

    def _append(
        self,
        op: OpOverload,
        args: list[Any],
        kwargs: Kwargs,
        results: list[Buffer | None],
        kernel: Callable[..., Any] | None = None,
    ) -> None:
        frame = user_frame()
        source = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        self.program.ops.append(Op(op, args, kwargs, results, source, kernel))

    def _new_buffer(self, tensor: torch.Tensor) -> Buffer:
        self.program.on_meta |= tensor.is_meta
        buffer = Buffer(Layout.of(tensor))
        self._temporaries[tensor.untyped_storage()] = buffer
        return buffer

    def _operand(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._operand(item) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        if on_host(value):
            return value.detach().clone()
        self.program.on_meta |= value.is_meta
        storage = value.untyped_storage()
        layout = Layout.of(value)
        buffer = self._temporaries.get(storage) or self._inputs.get(storage)
        # An alias of its own sees writes to this memory, but not `weight.data = other`.
        return Ref(buffer, layout) if buffer else layout.over(storage)

    def _note_effects(self, written: list[torch.Tensor], operands: Args) -> None:
        storages = [t.untyped_storage() for t in written if not self.is_temporary(t)]
        self.written.update(storages)
        if self._undo:
            self._undo.save(storages, [g for g in operands if isinstance(g, torch.Generator)])


class _Undo:
    """A dry run needs real results to go on with, so it runs the ops and then takes their effects back."""

    def __init__(self) -> None:
        self._storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self._generators = [(torch.default_generator, torch.default_generator.get_state())]

    def save(self, storages: list[torch.UntypedStorage], generators: list[torch.Generator]) -> None:
        self._storages.update({s: s.clone() for s in storages if s not in self._storages})
        self._generators += [(generator, generator.get_state()) for generator in generators]

    def restore(self) -> None:
        for storage, saved in self._storages.items():
            storage.copy_(saved)
        for generator, state in reversed(self._generators):
            generator.set_state(state)
