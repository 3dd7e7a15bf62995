"""The rules that one device op has to obey."""

import os
from typing import Any

import torch
from torch._ops import OpOverload

from optimum_gen_hpu.emulator.machine.emulated_device import device
from optimum_gen_hpu.emulator.machine.ledger import Ledger
from optimum_gen_hpu.emulator.machine.refusals import called_by_optimum_habana, refusal, user_line
from optimum_gen_hpu.emulator.machine.storage_tags import is_partial
from optimum_gen_hpu.emulator.machine.thread_state import thread
from optimum_gen_hpu.emulator.program.op_info import OpInfo

from . import op_table

_INT32 = torch.iinfo(torch.int32)
_LONGEST_STABLE_SORT = 37
_FALLBACK = "falls back to the CPU on a Gaudi, which is slow, and an error inside a graph"
_READS = {"_local_scalar_dense", "equal", "allclose"}
_DYNAMIC_SHAPES = {"nonzero", "masked_select", "_unique", "_unique2", "unique_dim", "bincount"}

BEYOND_INT32 = "an int64 value does not fit in 32 bits, and lazy mode computes int64 as int32"


def _tolerant_ledger() -> Ledger | None:
    return device.ledger if device.ledger is not None and device.ledger.tolerant else None


def _tolerating() -> Ledger | None:
    """Where to note what a card would get through. Only an unchanged script, outside capture, may go on."""
    return _tolerant_ledger() if thread.recorder is None else None


def _fall_back(what: object, why: str) -> None:
    ledger = _tolerating()
    if ledger is None or os.environ.get("PT_HPU_PLACE_ON_CPU") == "none":
        raise refusal(what, f"{why} {_FALLBACK}")
    device.count_fallback(str(what))
    ledger.note("fallbacks", f"{user_line()} ({what})")


def _narrow_float64(what: object) -> None:
    ledger = _tolerating()
    if ledger is None:
        raise refusal(what, "a Gaudi has no float64 and silently computes it as float32")
    ledger.note("float64", user_line())


def has_kernel(op: OpOverload, info: OpInfo) -> bool:
    # The bridge's compile back end hands functional collectives to hccl.
    return info.name in op_table.SUPPORTED or info.collective or op.namespace == "_c10d_functional"


def check_supported(op: OpOverload, info: OpInfo, arguments: dict[str, Any]) -> None:
    if not has_kernel(op, info):
        _fall_back(op, "this op has no known HPU kernel. Such an op")
    if info.name == "sort" and arguments.get("stable"):
        _check_stable_sort(op, arguments["self"], arguments.get("dim", -1))
    if info.name == "unique_dim" and arguments.get("sorted", True):
        _fall_back(op, "sorted=True")
    if info.name == "index_put" and any(map(_has_negative, arguments["indices"])):
        raise refusal(op, "the bridge does not wrap negative values in index tensors")
    if info.name == "scatter_add" and "self" in info.written and device.lazy:
        _check_in_place_scatter_add(op)


def _check_in_place_scatter_add(op: OpOverload) -> None:
    # A card raises nothing, in a graph or outside one, so an unchanged script goes on in both.
    ledger = _tolerant_ledger()
    if ledger is None:
        raise refusal(
            op,
            "in lazy mode this op takes a kernel that is sometimes wrong. Use the out-of-place scatter_add",
        )
    ledger.note("unreliable", f"{user_line()} ({op})")


def _check_stable_sort(op: OpOverload, values: torch.Tensor, dim: int) -> None:
    if values.dim() and (dim % values.dim() == 0 or values.shape[dim] > _LONGEST_STABLE_SORT):
        _fall_back(op, f"a stable sort of dim 0, or of over {_LONGEST_STABLE_SORT} values,")


def _has_negative(index: torch.Tensor | None) -> bool:
    return index is not None and not index.is_meta and bool((index < 0).any())


def check_storable(what: object, tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        if tensor.dtype == torch.float64:
            _narrow_float64(what)
        elif tensor.dtype not in op_table.DEVICE_DTYPES:
            _fall_back(what, str(tensor.dtype))
        if device.lazy and not fits_int32(tensor):
            raise refusal(what, BEYOND_INT32)


def check_dtype(
    op: OpOverload, info: OpInfo, inputs: list[torch.Tensor], outputs: list[torch.Tensor]
) -> None:
    allowed = op_table.DTYPES.get(info.name)
    if allowed is None:
        return
    deciding = outputs if info.name in op_table.PROMOTING else inputs
    dtype = deciding[0].dtype
    if dtype in op_table.DEVICE_DTYPES and dtype not in allowed:
        _fall_back(op, f"in {dtype} this op")


def check_scalars(op: OpOverload, args: tuple[Any, ...], inputs: list[torch.Tensor]) -> None:
    """Catch a wide constant whose result is narrow, as in `x % 2**32`."""
    wide = any(type(arg) is int and not _INT32.min <= arg <= _INT32.max for arg in args)
    if wide and device.lazy and inputs and inputs[0].dtype == torch.int64:
        raise refusal(op, BEYOND_INT32)


def fits_int32(tensor: torch.Tensor) -> bool:
    if tensor.dtype != torch.int64 or tensor.is_meta or not tensor.numel():
        return True
    low, high = torch.aminmax(tensor)
    return _INT32.min <= int(low) and int(high) <= _INT32.max


def reads_value(info: OpInfo) -> bool:
    return info.name in _READS


def has_dynamic_shape(info: OpInfo, arguments: dict[str, Any]) -> bool:
    """Whether the host has to read device data to learn a size."""
    if info.name == "repeat_interleave":
        return arguments.get("output_size") is None
    if info.name == "index" or (info.name == "index_put" and arguments["values"].numel() != 1):
        return any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in arguments["indices"])
    return info.name in _DYNAMIC_SHAPES


def check_capturable(op: OpOverload, info: OpInfo, arguments: dict[str, Any]) -> None:
    if info.name == "resize" or has_dynamic_shape(info, arguments):
        raise refusal(op, "a data-dependent shape cannot be captured; a graph's shapes are fixed")


def check_view_writes(op: OpOverload, targets: list[torch.Tensor]) -> None:
    recorder = thread.recorder
    if recorder is None or not any(is_partial(t) and not recorder.is_temporary(t) for t in targets):
        return
    # optimum-habana's models do this in places, and its CI runs them on cards.
    if not called_by_optimum_habana():
        raise refusal(
            op,
            "HPU graphs do not support an in-place write through a view of a tensor that outlives the "
            "graph. Write to the whole tensor, with index_copy_ for example",
        )
