"""Copies between host and device, and the figures that the bridge reports."""

import contextlib
from collections.abc import Callable

import habana_frameworks.torch.core as htcore
import numpy as np
import torch

from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.runtime.guard import Guard, GuardError

from .probe import (
    NO_GRAPHS,
    NO_SETTING,
    as_graph,
    expect,
    probe,
    recipes_compiled,
    require,
    unseen_constant,
    upload,
)

_MEBIBYTE = 2**20


@probe("Integers, floats and flags come back from the device unchanged.", NO_SETTING)
def round_trip(runtime: Runtime) -> None:
    examples = {
        np.int64: [0, -1, 2**24 + 1, 2**31 - 1],
        np.int32: [0, -1, 2**24 + 1, -(2**31)],
        np.float32: [0.0, -1.5, 2.0**-100, -np.inf],
        np.bool_: [True, False],
    }
    for dtype, values in examples.items():
        expect(dtype.__name__, upload(runtime, values, dtype), values)


@probe("A non-blocking copy has landed once its event has, even with later steps queued.", NO_SETTING)
def readback_order(runtime: Runtime) -> None:
    # Large, so that a copy which the event does not cover is still under way when it is read.
    size = _MEBIBYTE // 4
    steps = 8
    counter = upload(runtime, np.zeros(size), np.int32)
    step = as_graph(runtime, lambda: counter.add_(1) * 2)
    pending = []
    for _ in range(steps):
        pending.append(runtime.start_read([step()]))
    for number, readback in enumerate(pending, 1):
        expect(f"the copy of step {number}", readback.wait()[0].copy(), np.full(size, 2 * number))


@probe("A non-blocking upload of a temporary reaches the graph that takes it, on each call.", NO_SETTING)
def upload_order(runtime: Runtime) -> None:
    # Large, so that a copy may still be under way when its source is dropped and the memory used again.
    size = _MEBIBYTE // 4
    for dtype in (np.int32, np.int64, np.float32):
        step = as_graph(runtime, lambda x: x * 2)  # the wrapper's key leaves out the dtype
        results = []
        argument = runtime.start_upload(np.full(size, 1, dtype))
        for number in range(1, 5):
            if number > 1:
                argument.copy_(torch.from_numpy(np.full(size, number, dtype)), non_blocking=True)
            results.append(step(argument).clone())
            runtime.flush()
        for number, result in enumerate(results, 1):
            expect(f"call {number} with {dtype.__name__}", result, np.full(size, 2 * number))


@probe(
    "A weight's data_ptr() stays the same while it is only read, and changes when its data is replaced.",
    f"{NO_GRAPHS}. If the address merely stays the same, call disable(model) and "
    "enable(model) after replacing a weight",
)
def weight_addresses(runtime: Runtime) -> None:
    layer = torch.nn.Linear(4, 4, bias=False).to(runtime.device)
    before = layer.weight.data_ptr()
    step = as_graph(runtime, lambda x: layer(x))
    for _ in range(2):
        step(upload(runtime, np.ones((1, 4)))).cpu()
    require(layer.weight.data_ptr() == before, "the address moved, so each call would capture again")
    layer.weight.data = upload(runtime, np.eye(4))
    require(layer.weight.data_ptr() != before, "new data has the old address, so old graphs would be kept")


@probe(
    "The graph_compilation metric counts new work, and not repeated work.",
    "none needed for generate(), but the no_recompilation probe then proves nothing",
)
def compilation_metric(runtime: Runtime) -> None:
    limit = unseen_constant()
    step = as_graph(runtime, lambda x: (x * x).clamp(max=limit).sum(0))
    values = upload(runtime, np.ones((3, 7)))
    totals = [recipes_compiled(runtime)]
    for _ in range(4):
        step(values)
        if runtime.mode == "lazy":
            htcore.mark_step()
        totals.append(recipes_compiled(runtime))
    require(totals[1] > totals[0], "new work was not counted")
    require(totals[-1] == totals[-2], "repeated work was compiled again")


@probe(
    "The memory functions report a limit, and use within it.",
    "none: the memory figures that are printed, and sizes derived from them, will be wrong",
)
def memory_figures(runtime: Runtime) -> None:
    held = upload(runtime, np.ones(_MEBIBYTE // 4))
    runtime.synchronize()
    stats = runtime.memory_stats()
    used = stats["InUse"]
    peak = stats["MaxInUse"]
    limit = stats["Limit"]
    require(held.nbytes <= used <= peak <= limit, f"InUse is {used}, MaxInUse {peak} and Limit {limit}")
    require(
        0 < runtime.free_memory() < limit, f"{runtime.free_memory()} of {limit} bytes are said to be free"
    )


@probe(
    "A torch mode sees host reads and data-dependent shapes.",
    "none needed: verification then rests on replayed results",
)
def guard_sees_reads(runtime: Runtime) -> None:
    values = upload(runtime, np.arange(4.0))
    faults: dict[str, Callable[[], object]] = {
        "item()": lambda: values.sum().item(),
        "bool()": lambda: bool(values[1] > 0),
        "a copy to the host": lambda: values.to("cpu"),
        "nonzero": lambda: torch.nonzero(values),
        "indexing by a mask": lambda: values[values > 1],
    }
    for name, fault in faults.items():
        with contextlib.suppress(GuardError):
            with Guard(runtime.device).watching():
                fault()
            require(False, f"{name} went unseen")
