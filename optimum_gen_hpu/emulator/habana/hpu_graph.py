"""`HPUGraph`: one capture and its replays."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from optimum_gen_hpu.emulator.machine import storage_tags, streams
from optimum_gen_hpu.emulator.machine.counts import Cost
from optimum_gen_hpu.emulator.machine.emulated_device import device
from optimum_gen_hpu.emulator.machine.refusals import refusal
from optimum_gen_hpu.emulator.machine.thread_state import thread, unobserved
from optimum_gen_hpu.emulator.observing.observer import start_observing, stop_observing
from optimum_gen_hpu.emulator.observing.recorder import Recorder
from optimum_gen_hpu.emulator.program.ir import Buffer, Layout, Program, Ref
from optimum_gen_hpu.emulator.program.pricing import price_program
from optimum_gen_hpu.emulator.tuning import tune

from .codegen import compile_program


class _OpenGraph(threading.local):
    # Outlasts `thread.recorder` when a capture fails, until that capture is cleaned up.
    graph: "HPUGraph | None" = None


_open = _OpenGraph()


def require_lazy_mode(what: str) -> None:
    if not device.lazy:
        raise refusal(
            what,
            "HPU graphs need lazy mode (PT_HPU_LAZY_MODE=1). In eager mode the bridge records nothing "
            "and returns the first outputs for ever",
        )


def refuse_nesting(what: str) -> None:
    if thread.recorder is not None:
        raise refusal(what, "a graph cannot be captured or replayed inside another capture")


class HPUGraph:
    def __init__(self) -> None:
        self._recorder: Recorder | None = None
        self.reset()

    def reset(self) -> None:
        if self._recorder is not None:
            self._stop_recording()
        self._program: Program | None = None
        self._compiled: dict[bool, Callable[..., None]] = {}
        self._cost: Cost | None = None
        # By position in the list given to `mark_user_inputs`.
        self._slots: dict[int, Buffer] = {}
        self._bound: dict[Buffer, weakref.ref[torch.UntypedStorage]] = {}
        self._updated_inputs: list[Buffer] = []
        self._updated_constants: set[torch.UntypedStorage] = set()
        self._user_outputs: set[torch.UntypedStorage] | None = None
        self._frees_seen = storage_tags.free_count

    def capture_begin(self, dry_run: bool = False) -> None:
        require_lazy_mode("HPUGraph.capture_begin")
        refuse_nesting("HPUGraph.capture_begin")
        if _open.graph is not None:
            _open.graph.reset()
        self.reset()
        device.flush()
        with unobserved():
            self._recorder = Recorder(dry_run)
        start_observing()
        thread.recorder = self._recorder
        _open.graph = self

    def capture_end(self) -> None:
        recorder = self._stop_recording()
        if recorder.error is not None:
            raise recorder.error
        with unobserved():
            self._program = recorder.finish()
        self._drop_unused_inputs(self._program)
        self._updated_inputs = [b for b, ref in self._bound.items() if ref() in recorder.written]
        self._updated_constants = recorder.written - {ref() for ref in self._bound.values()}
        device.count("captures")

    def mark_user_inputs(self, static_tlist: Sequence[torch.Tensor]) -> None:
        recorder = self._open_recorder()
        with unobserved():
            for slot, tensor in enumerate(static_tlist):
                if buffer := recorder.add_input(tensor):
                    self._slots[slot] = buffer
                    self._bound[buffer] = weakref.ref(tensor.untyped_storage())

    def get_user_input_match_indices(self) -> set[int]:
        return set(self._slots)

    def mark_user_outputs(self, static_tlist: Sequence[torch.Tensor]) -> None:
        """Free whatever else the body made and kept."""
        program = self._captured()
        with unobserved():
            kept = {tensor.untyped_storage() for tensor in static_tlist}
            self._user_outputs = kept
            for buffer, tensor in list(program.outputs.items()):
                if tensor.untyped_storage() not in kept:
                    storage_tags.free(
                        tensor.untyped_storage(), "disable_tensor_cache, as it was not returned"
                    )
                    del program.outputs[buffer]
            # An argument that is also returned has to show the data of whichever tensor replaces it.
            for buffer, ref in self._bound.items():
                if (memory := ref()) is not None and memory in kept:
                    program.outputs[buffer] = buffer.layout.over(memory)
        self._compiled.clear()
        self._cost = None

    def clear_inputs(self) -> None:
        """Free what the graph updates in place and does not return. Needs `mark_user_outputs`."""
        if self._user_outputs is None:
            return
        returned = self._captured().outputs
        inputs = [self._bound[buffer]() for buffer in self._updated_inputs if buffer not in returned]
        for memory in [*inputs, *(self._updated_constants - self._user_outputs)]:
            if memory is not None:
                storage_tags.free(memory, "clear_inputs()")

    def replay(self, asynchronous: bool = False) -> None:
        self._run([self._last_input(buffer) for buffer in self._captured().inputs])

    def replayV2(
        self, static_tlist: Sequence[torch.Tensor], tlist: Sequence[torch.Tensor], asynchronous: bool = False
    ) -> None:
        for static, tensor in zip(static_tlist, tlist, strict=True):
            copy_input(static, tensor)
        self.replay()

    def replayV3(self, tlistI: Sequence[torch.Tensor], asynchronous: bool = False) -> None:
        with unobserved():
            given = {buffer: tlistI[slot] for slot, buffer in self._slots.items()}
            inputs = {buffer: _conform(tensor, buffer.layout) for buffer, tensor in given.items()}
        self._run(list(inputs.values()))
        with unobserved():
            for buffer in self._updated_inputs:
                copy_input(given[buffer], inputs[buffer])
            self._bound = {buffer: weakref.ref(t.untyped_storage()) for buffer, t in given.items()}

    def _open_recorder(self) -> Recorder:
        if self._recorder is None or _open.graph is not self:
            raise refusal("HPUGraph", "this thread is not capturing into this graph")
        return self._recorder

    def _captured(self) -> Program:
        if self._program is None:
            raise refusal("HPUGraph", "nothing has been captured into this graph")
        return self._program

    def _stop_recording(self) -> Recorder:
        recorder = self._open_recorder()
        self._recorder = None
        thread.recorder = None
        _open.graph = None
        stop_observing()
        device.flush()
        with unobserved():
            recorder.undo_dry_run()
        return recorder

    def _drop_unused_inputs(self, program: Program) -> None:
        used = {ref.buffer for op in program.ops for ref in op.operands() if isinstance(ref, Ref)}
        self._slots = {slot: buffer for slot, buffer in self._slots.items() if buffer in used}
        program.inputs = list(self._slots.values())
        self._bound = {buffer: self._bound[buffer] for buffer in program.inputs}

    def _last_input(self, buffer: Buffer) -> torch.Tensor:
        memory = self._bound[buffer]()
        if memory is None:
            raise refusal("HPUGraph.replay", "a marked input no longer exists; pass one to replayV3")
        with unobserved():
            return buffer.layout.over(memory)

    def _run(self, inputs: list[torch.Tensor]) -> None:
        refuse_nesting("HPUGraph.replay")
        program = self._captured()
        checked = thread.strict
        device.flush()
        # Autocast's casts were recorded as ops, so it must not act a second time.
        with torch.inference_mode(), unobserved(), torch._C._DisableAutocast():
            self._check_not_freed(program, inputs)
            if checked not in self._compiled:
                self._compiled[checked] = compile_program(tune(program), check_values=checked)
            self._compiled[checked](*inputs)
        device.launch()
        device.count("replays")
        for meter in thread.meters:
            self._cost = self._cost or price_program(program)
            meter.add(self._cost)

    def _check_not_freed(self, program: Program, inputs: list[torch.Tensor]) -> None:
        frees = storage_tags.free_count
        if frees != self._frees_seen:
            inputs = inputs + [t for op in program.ops for t in op.operands() if isinstance(t, torch.Tensor)]
        for tensor in inputs:
            storage_tags.check_readable("HPUGraph.replay", tensor)
        self._frees_seen = frees


def _conform(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """The tensor, or a copy of it with the strides that the recorded views assume."""
    if Layout.of(tensor) == layout:
        return tensor
    if (tensor.dtype, tensor.shape) != (layout.dtype, layout.size):
        raise refusal(
            "HPUGraph.replayV3",
            f"captured with {layout.dtype} {list(layout.size)} but given {tensor.dtype} {list(tensor.shape)}",
        )
    storage_tags.check_readable("HPUGraph.replayV3", tensor)
    return tensor.new_empty_strided(layout.size, layout.stride).copy_(tensor)


def copy_input(static: torch.Tensor, tensor: torch.Tensor) -> None:
    if static is tensor:
        return
    # An expanded tensor cannot be written as it is, only through one of its repeats.
    once = tuple(slice(None) if stride else slice(1) for stride in static.stride())
    with torch.inference_mode():
        static[once].copy_(tensor[once])


@contextmanager
def capturing(hpu_graph: HPUGraph, dry_run: bool = False) -> Iterator[None]:
    """Capture the block, and leave nothing behind if it fails."""
    hpu_graph.capture_begin(dry_run)
    recorder = hpu_graph._open_recorder()
    try:
        yield
    except BaseException as error:
        hpu_graph.reset()
        if recorder.error not in (None, error) and isinstance(error, Exception):
            # torch's argument parser replaces our error with a TypeError of its own.
            raise recorder.error from error
        raise
    hpu_graph.capture_end()


@contextmanager
def graph(hpu_graph: HPUGraph, stream: streams.Stream | None = None, dry_run: bool = False) -> Iterator[None]:
    refuse_nesting("graph")
    streams.synchronize()
    with streams.stream(stream or streams.Stream()), capturing(hpu_graph, dry_run):
        yield
