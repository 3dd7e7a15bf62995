"""Runs one observed ATen op: on the host, on the device, as a copy between the two, or as a collective."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from optimum_gen_hpu.emulator.machine.chip import check_fp8_codes
from optimum_gen_hpu.emulator.machine.emulated_device import device
from optimum_gen_hpu.emulator.machine.refusals import refusal
from optimum_gen_hpu.emulator.machine.storage_tags import check_readable, mark_host, on_host, tensors_in
from optimum_gen_hpu.emulator.machine.streams import queued_behind_download, start_download
from optimum_gen_hpu.emulator.machine.thread_state import Args, Kwargs, thread
from optimum_gen_hpu.emulator.program import pricing
from optimum_gen_hpu.emulator.program.ir import OpInfo, describe

from . import op_checks, placement, reported_forms
from .placement import running

aten = torch.ops.aten
# This op wraps the result of a functional collective in a tensor subclass that waits on first use.
_ASYNC_WRAPPER = "_c10d_functional::_wrap_tensor_autograd"
_LAZY_COLLECTIVES = "PT_HPU_ENABLE_LAZY_COLLECTIVES"
_REDUCED_AS_THEY_ARE = (torch.float32, torch.bfloat16)
_ALL_REDUCES = {
    "c10d::allreduce",
    "c10d::allreduce_coalesced",
    "_c10d_functional::all_reduce",
    "_c10d_functional::all_reduce_coalesced",
}


class Execution:
    """One call of an ATen op, which `run` places, checks, counts and records."""

    def __init__(self, op: OpOverload, info: OpInfo, args: Args, kwargs: Kwargs) -> None:
        self.op = op
        self.info = info
        self.args = args
        self.kwargs = kwargs
        self.inputs = tensors_in((*args, *kwargs.values()))
        self.in_backward_pass = placement.in_backward_pass()
        if self.in_backward_pass:
            placement.place_gradients(self.inputs)
        self.device_inputs = [tensor for tensor in self.inputs if not on_host(tensor)]

    def run(self) -> Any:
        if self._is_elsewhere():
            return self.op(*self.args, **self.kwargs)
        if self.info.name == _ASYNC_WRAPPER and thread.recorder is not None:
            # The wrapper has no memory for a graph to refer to, and its collective has already finished.
            return self.args[0].detach()
        if self.in_backward_pass and thread.recorder is None and placement.all_unplaced(self.inputs):
            return self._make_unplaced()
        to_host = self._result_on_host()
        is_transfer = self._is_transfer(to_host)
        if not self.info.like:
            self._check_readable(is_transfer)
        if is_transfer:
            return self._metered(self._download if to_host else self._upload)
        if to_host:
            return self._run_on_host()
        if self._casts_infinity():
            return self._cast_through_int32()
        return self._metered(self._run_on_device)

    def _is_elsewhere(self) -> bool:
        """Whether the op is on neither side. Meta tensors are the device's where work is being priced."""
        kinds = {tensor.device.type for tensor in self.inputs if not tensor.is_cpu}
        if (target := self.kwargs.get("device")) is not None:
            kinds.add(target.type)
        if thread.meters or thread.recorder is not None:
            kinds.discard("meta")
        return not kinds <= {"cpu"}

    def _check_readable(self, is_transfer: bool) -> None:
        for tensor in self.inputs:
            # A stream runs its copies in order, so a later one need not wait for the host to know.
            if not (is_transfer and queued_behind_download(tensor)):
                check_readable(self.op, tensor)

    def _make_unplaced(self) -> Any:
        result = self._run_on_host()
        for tensor in tensors_in([result]):
            placement.leave_unplaced(tensor)
        return result

    def _metered(self, run: Callable[[], Any]) -> Any:
        if not thread.meters:
            return run()
        # `torch.tensor(...)` presents the tensor that it has just made as the operand of `lift_fresh`.
        existing = set() if self.op is aten.lift_fresh.default else pricing.storages_of(self.inputs)
        result = run()
        results = tensors_in([result])
        created = pricing.storages_of([tensor for tensor in results if not on_host(tensor)]) - existing
        pricing.charge(thread.meters, self.op, self.args, self.kwargs, results, created)
        return result

    def _makes_meta_tensor(self) -> bool:
        target = self.kwargs.get("device")
        if target is not None:
            return target.type == "meta"
        return bool(self.inputs) and self.inputs[0].is_meta

    def _result_on_host(self) -> bool:
        if self._makes_meta_tensor():
            return False
        call = running.call
        if self.op is aten.copy_.default:
            return on_host(self.args[0])
        if not self.inputs or self.op is aten.lift_fresh.default:
            # `torch.from_numpy` reaches the dispatcher without a Python-level call.
            return call is None or call.creates_on_host()
        if call and call.to_host is not None and (self.info.like or self.op is aten._to_copy.default):
            return call.to_host
        return not self.device_inputs

    def _is_transfer(self, to_host: bool) -> bool:
        if self.op is aten.lift_fresh.default:
            return not to_host
        is_copy = self.op is aten.copy_.default or self.op is aten._to_copy.default
        return is_copy and on_host(self.inputs[-1]) != to_host

    def _run_on_host(self) -> Any:
        result = self.op(*self.args, **self.kwargs)
        for tensor in tensors_in([result]):
            mark_host(tensor)
        return result

    def _download(self) -> torch.Tensor:
        # Lazy mode widens int64 on the host, after waiting for the data.
        widened = device.lazy and self.inputs[-1].dtype == torch.int64
        asynchronous = running.call is not None and running.call.non_blocking() and not widened
        if thread.recorder is not None or not asynchronous:
            device.wait(f"a copy to the host ({self.op})")
        device.flush()
        result = self.op(*self.args, **self.kwargs)
        mark_host(result, start_download() if asynchronous else None)
        return result

    def _upload(self) -> torch.Tensor:
        if self.op is aten.lift_fresh.default:
            result = self.args[0]
            if thread.recorder is not None:
                thread.recorder.add_literal(result)
        else:
            result = self._run_recorded()
        what = f"a copy to the device ({self.op})"
        op_checks.check_storable(what, [result])
        check_fp8_codes(what, result)
        return result

    def _casts_infinity(self) -> bool:
        to_int64 = self.op is aten._to_copy.default and self.kwargs.get("dtype") == torch.int64
        return to_int64 and device.lazy and self.args[0].is_cpu and not self.args[0].isfinite().all()

    def _cast_through_int32(self) -> torch.Tensor:
        """Infinity as an integer is undefined, and T5 discards it. It must not count as a 64-bit value."""
        narrow = Execution(self.op, self.info, self.args, self.kwargs | {"dtype": torch.int32}).run()
        return Execution(self.op, self.info, (narrow,), self.kwargs).run()

    def _run_on_device(self) -> Any:
        arguments = self.info.bind(self.args, self.kwargs)
        self._check_operands(arguments)
        if self.info.name in op_checks.HOST_READS:
            device.wait(self.op)
            return self.op(*self.args, **self.kwargs)
        result = self._run_recorded()
        results = tensors_in([result])
        self._check_results(results)
        reported_forms.check(self.op, self.info, arguments, results)
        if not self.info.allocates_only:
            self._enqueue()
        if op_checks.has_dynamic_shape(self.info, arguments):
            device.wait(self.op)
        return result

    def _check_operands(self, arguments: Kwargs) -> None:
        op_checks.check_supported(self.op, self.info, arguments)
        if thread.recorder is not None:
            op_checks.check_capturable(self.op, self.info, arguments)
        if self.info.collective:
            _check_collective(self.op, self.info)
        if self.info.like:
            return
        if len(self.device_inputs) < len(self.inputs):
            self._check_host_operands()
        op_checks.check_storable(self.op, self.device_inputs)
        op_checks.check_scalars(self.op, self.args, self.inputs)

    def _check_host_operands(self) -> None:
        not_scalars = [t for t in self.inputs if t.dim()] + self.info.written_tensors(self.args, self.kwargs)
        if any(map(on_host, not_scalars)):
            raise refusal(self.op, "host and device tensors are mixed. Upload with .to(device) first")

    def _check_results(self, outputs: list[torch.Tensor]) -> None:
        if self.info.allocates_only and outputs[0].dtype == torch.int64:
            # Leftover bytes would be mistaken for values beyond 32 bits.
            outputs[0].zero_()
        op_checks.check_storable(self.op, outputs)
        op_checks.check_dtype(self.op, self.info, self.inputs, outputs)

    def _run_recorded(self) -> Any:
        kernel = functools.partial(_communicate, self.op) if self.info.collective else None
        if thread.recorder is None:
            return (kernel or self.op)(*self.args, **self.kwargs)
        written = self.info.written_tensors(self.args, self.kwargs)
        op_checks.check_view_writes(self.op, written)
        return thread.recorder.run(self.op, self.args, self.kwargs, written, kernel)

    def _enqueue(self) -> None:
        ops = pricing.ops_on_card(self.op, self.args, self.kwargs)
        if not device.lazy:
            thread.eager_ops += ops
            device.launch()
            return
        if self.info.collective and _runs_between_recipes():
            device.flush()
            device.launch()
            return
        by_type = self.info.name in op_checks.SCALARS_AS_TENSORS
        operands = [_signature(value, by_type) for value in (*self.args, *self.kwargs.values())]
        thread.pending_ops += [hash((self.op, *self.kwargs, *operands))] * ops


def _signature(value: Any, scalars_by_type: bool) -> Any:
    """What an operand adds to the identity of a recipe."""
    if isinstance(value, torch.Tensor):
        # The offset stands for slice bounds, which are constants in a recipe.
        strides = None if value.is_contiguous() else value.stride()
        return value.dtype, value.shape, strides, value.storage_offset()
    if isinstance(value, (list, tuple)):
        return tuple(_signature(item, scalars_by_type) for item in value)
    # A process group arrives in a new wrapper each time.
    is_handle = isinstance(value, (torch.Generator, torch.ScriptObject))
    if is_handle or (scalars_by_type and isinstance(value, (int, float))):
        return type(value)
    return repr(value)


def _runs_between_recipes() -> bool:
    """Whether a collective ends the lazy graph, and is not one of its nodes."""
    return device.lazy and os.environ.get(_LAZY_COLLECTIVES, "").lower() not in ("true", "1")


def _check_collective(op: OpOverload, info: OpInfo) -> None:
    if _runs_between_recipes():
        if thread.recorder is not None:
            raise refusal(op, f"a collective cannot be captured without {_LAZY_COLLECTIVES}=true")
    elif device.lazy and info.name == "c10d::scatter":
        raise refusal(op, f"the bridge has no scatter with {_LAZY_COLLECTIVES}=true")


def _communicate(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Run a collective to its end, over gloo. Later ops of a card's queue would wait for it too."""
    info = describe(op)
    tensors = tensors_in(args[:1])
    if any(tensor.is_meta for tensor in tensors):
        return op(*args, **kwargs)
    if info.name in _ALL_REDUCES and any(tensor.dtype not in _REDUCED_AS_THEY_ARE for tensor in tensors):
        return _reduce_through_float32(op, args, kwargs)
    return _wait_for(op, op(*args, **kwargs))


def _reduce_through_float32(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """All three of the bridge's process groups sum in float32, so integers beyond 2**24 lose bits."""
    given = tensors_in(args[:1])
    operand = pytree.tree_map_only(Tensor, _widen, args[0])
    result = _wait_for(op, op(operand, *args[1:], **kwargs))
    in_place = bool(describe(op).written)
    narrowed = {}
    for tensor, total in zip(given, tensors_in([operand if in_place else result]), strict=True):
        narrowed[id(total)] = tensor.copy_(total) if in_place else total.to(tensor.dtype)
    return pytree.tree_map_only(Tensor, lambda total: narrowed[id(total)], result)


def _widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in _REDUCED_AS_THEY_ARE else tensor.float()


def _wait_for(op: OpOverload, result: Any) -> Any:
    if op.namespace == "c10d":
        work = result[-1] if isinstance(result, tuple) else result
        work.wait()
    else:
        for tensor in tensors_in([result]):
            torch.ops._c10d_functional.wait_tensor(tensor)
    return result
