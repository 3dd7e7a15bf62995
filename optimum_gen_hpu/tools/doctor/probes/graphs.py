"""Capture and replay in lazy mode, their counterparts under torch.compile, and the reuse of recipes."""

import inspect
import time
from pathlib import Path
from typing import Any

import habana_frameworks.torch.hpu as hpu
import numpy as np
import torch
from torch import Tensor

from optimum_gen_hpu.runtime import recipe_cache
from optimum_gen_hpu.runtime.device import Runtime

from .probe import (
    NO_GRAPHS,
    NOT_RELIED_ON,
    as_graph,
    expect,
    probe,
    recipes_compiled,
    require,
    to_host,
    unseen_constant,
    upload,
)

_ARGUMENTS = f"keep limit_hpu_graphs=True, since only prefill takes arguments; or {NO_GRAPHS}"
_SLOW_START = "none: results stay right, but warm-up takes longer the more layers a model has"
_SIZE = 4
_SECONDS_TO_WRITE = 10


def wrapper_options() -> list[str]:
    """The options of the bridge's graph wrapper, which tell its releases apart."""
    return list(inspect.signature(hpu.wrap_in_hpu_graph_func).parameters)[1:]


@probe("A graph computes from the arguments of each call.", _ARGUMENTS)
def graph_arguments(runtime: Runtime) -> None:
    step = as_graph(runtime, lambda x: x * 2 + 1)
    for values in ([1, 2], [3, 4], [5, 6, 7], [8, 9]):
        expect(f"2 * {values} + 1", step(upload(runtime, values)), np.array(values) * 2 + 1)


@probe(
    "The wrapper runs its body once per shape, and on each call with bypass_hpu_graphs.",
    "none: hpu_graphs=False passes bypass_hpu_graphs too. Use eager mode",
    mode="lazy",
)
def graph_cache(runtime: Runtime) -> None:
    sizes = []

    def body(x: Tensor) -> Tensor:
        sizes.append(x.shape[0])
        return x + 1

    step = as_graph(runtime, body)
    for size, bypass in [(1, False), (1, False), (2, False), (1, True), (1, True), (2, False)]:
        result = step(upload(runtime, np.full(size, size)), bypass_hpu_graphs=bypass)
        expect("the result", result, np.full(size, size + 1))
    require(sizes == [1, 2, 1, 1], f"the body ran for the sizes {sizes}, not [1, 2, 1, 1]")


@probe("A replay overwrites the graph's outputs, but not a clone made before it.", NO_GRAPHS, mode="lazy")
def graph_outputs(runtime: Runtime) -> None:
    counter = upload(runtime, [0])
    step = as_graph(runtime, lambda: counter.add_(1) * 10)
    first = step()
    kept = first.clone()
    step()
    expect("the clone", kept, [10])
    expect("the first call's output", first, [20])


@probe("A graph's writes to a closed-over tensor persist, and it sees writes between calls.", NO_GRAPHS)
def closed_over_state(runtime: Runtime) -> None:
    table = upload(runtime, [[0], [10], [20]], np.int64)
    slots = upload(runtime, [2, 0], np.int64)

    def body() -> Tensor:
        rows = table.index_select(0, slots) + 1
        table.index_copy_(0, slots, rows)
        return rows.int()

    step = as_graph(runtime, body)
    expect("the first call", step(), [[21], [1]])
    expect("the second call", step(), [[22], [2]])
    table.index_copy_(0, upload(runtime, [0], np.int64), upload(runtime, [[100]], np.int64))
    expect("the call after a write", step(), [[23], [101]])
    expect("the table", table, [[101], [10], [23]])


@probe("In one graph, slices of a cache show what index_copy_ has just written to it.", NO_GRAPHS)
def cache_write_then_read(runtime: Runtime) -> None:
    rows = 2
    capacity = 6
    visible = 4
    flat = upload(runtime, np.zeros((rows * capacity + 1, 2)))
    cells = upload(runtime, [0, 7], np.int64)

    def body() -> Tensor:
        flat.index_copy_(0, cells, (cells[:, None] + 1).expand(rows, 2).float())
        seen = flat[:-1].view(rows, capacity, 2)[:, :visible] * 2
        cells.add_(1)
        return seen

    step = as_graph(runtime, body)
    expected = np.zeros((rows, capacity, 2))
    for column in range(3):
        expected[0, column] = column + 1
        expected[1, column + 1] = column + 8
        expect(f"the slice at step {column + 1}", step(), expected[:, :visible] * 2)


@probe("In one graph, blocks gathered from a view of a pool show what was just written to it.", NO_GRAPHS)
def pool_write_then_gather(runtime: Runtime) -> None:
    blocks = 4
    block_size = 3
    table = [3, 1, 3]
    flat = upload(runtime, np.zeros((blocks * block_size, 2)))
    cells = upload(runtime, [3, 9], np.int64)
    block_ids = upload(runtime, table, np.int64)

    def body() -> Tensor:
        flat.index_copy_(0, cells, cells[:, None].expand(2, 2).float())
        gathered = flat.view(blocks, block_size, 2).index_select(0, block_ids)
        cells.add_(1)
        return gathered

    step = as_graph(runtime, body)
    expected = np.zeros((blocks, block_size, 2))
    for offset in range(block_size):
        expected[1, offset] = 3 + offset
        expected[3, offset] = 9 + offset
        expect(f"the blocks at step {offset + 1}", step(), expected[table])


@probe("What one graph copies into a closed-over tensor, another graph reads.", NO_GRAPHS)
def state_between_graphs(runtime: Runtime) -> None:
    shared = upload(runtime, [0, 0])

    def produce(values: Tensor) -> Tensor:
        shared.copy_(values * 2)
        return values + 0

    producer = as_graph(runtime, produce)
    consumer = as_graph(runtime, lambda: shared + 1)
    for number in (1, 2, 3):
        producer(upload(runtime, [number, -number]))
        expect(f"the second graph's call {number}", consumer(), [2 * number + 1, 1 - 2 * number])


@probe("A mark_step inside a capture splits the graph, and a replay runs every part.", NO_GRAPHS, mode="lazy")
def split_capture(runtime: Runtime) -> None:
    total = upload(runtime, [0])

    def body(x: Tensor) -> Tensor:
        doubled = x * 2
        runtime.flush()
        total.add_(doubled)
        runtime.flush()
        # From the first part, the second part and the argument.
        return doubled * 100 + total * 10 + x

    step = as_graph(runtime, body)
    for value, expected in [(1, 221), (2, 462), (0, 60)]:
        expect(f"the result for {value}", step(upload(runtime, [value])), [expected])


@probe(
    "A view of a cache can carry its own index_copy_, through which a model writes to the cache itself.",
    "use transformers' model classes, not optimum-habana's (--model_classes transformers)",
    mode="lazy",
)
def redirected_view_write(runtime: Runtime) -> None:
    flat = upload(runtime, np.zeros((5, 1)))
    cell = upload(runtime, [1], np.int64)

    def write(dim: int, index: Tensor, states: Tensor) -> Tensor:
        return flat.index_copy_(0, cell, states)[:-1].view(2, 2)

    def body() -> Tensor:
        view: Any = flat[:-1].view(2, 2)
        view.index_copy_ = write
        view.index_copy_(1, cell, cell[:, None].float())
        # The model goes on with the view that it took before the write.
        seen = view + 0
        cell.add_(1)
        return seen

    step = as_graph(runtime, body)
    expect("the view at step 1", step(), [[0, 1], [0, 0]])
    expect("the view at step 2", step(), [[0, 1], [2, 0]])


def _increment_twice(runtime: Runtime, **options: bool) -> tuple[Tensor, Tensor]:
    step = as_graph(runtime, lambda x: x.add_(1) * 2, **options)
    first, second = upload(runtime, [1]), upload(runtime, [10])
    expect("the first result", step(first), [4])
    expect("the second result", step(second), [22])
    return first, second


@probe("With the tensor cache on, a write to an argument lands in the first call's.", NOT_RELIED_ON, "lazy")
def copied_argument_write(runtime: Runtime) -> None:
    first, second = _increment_twice(runtime)
    expect("the first call's argument", first, [11])
    expect("the second call's argument", second, [10])


@probe("With the tensor cache off, a write to an argument lands in that call's.", NOT_RELIED_ON, "lazy")
def rebound_argument_write(runtime: Runtime) -> None:
    first, second = _increment_twice(runtime, disable_tensor_cache=True)
    expect("the first call's argument", first, [2])
    expect("the second call's argument", second, [11])


@probe(
    "Random ops in a graph draw afresh on each replay, and repeat after reseeding.",
    "none needed: generate() draws its random numbers on the host",
    mode="lazy",
)
def random_in_graph(runtime: Runtime) -> None:
    step = as_graph(runtime, lambda: torch.rand(64, device=runtime.device))
    step()
    runs = []
    for _ in range(2):
        hpu.random.manual_seed(7)
        runs.append([to_host(step()) for _ in range(2)])
    require(not np.array_equal(runs[0][0], runs[0][1]), "two replays drew the same numbers")
    expect("the numbers after reseeding", np.array(runs[1]), runs[0])


@probe(
    "After a capture whose body failed is ended and dropped, other graphs still work.",
    f"restart the process after an error in generate(); or {NO_GRAPHS}",
    mode="lazy",
)
def failed_capture(runtime: Runtime) -> None:
    counter = upload(runtime, [0])
    older = as_graph(runtime, lambda: counter.add_(1) + 0)
    older()

    def failing() -> None:
        counter.mul(3)
        raise LookupError

    try:
        as_graph(runtime, failing)()
    except LookupError:
        counter.add_(10)
    newer = as_graph(runtime, lambda: counter.add_(100) + 0)
    for name, step, expected in [
        ("a new graph", newer, 111),
        ("its replay", newer, 211),
        ("an old one", older, 212),
    ]:
        expect(name, step(), [expected])


def _rotation(shift: int) -> np.ndarray:
    """A weight whose product is exact in any precision: it moves each column `shift` places on."""
    return np.roll(np.eye(_SIZE), shift, axis=1)


@probe(
    "Equal layers with other weights share a recipe when mark_step separates them, in a capture too.",
    _SLOW_START,
    mode="lazy",
)
def layers_share_recipes(runtime: Runtime) -> None:
    host = np.linspace(0, 0.75, _SIZE)[None]

    def compiled_for(layers: int, limit: float, captured: bool) -> int:
        weights = [upload(runtime, _rotation(shift)) for shift in range(layers)]
        first = upload(runtime, host)

        def body() -> Tensor:
            states = first
            for weight in weights:
                states = (states @ weight).clamp(max=limit)
                runtime.flush()
            return states

        before = recipes_compiled(runtime)
        result = as_graph(runtime, body)() if captured else body()
        compiled = recipes_compiled(runtime) - before
        expect(f"the output of {layers} layers", result, np.roll(host, sum(range(layers)), axis=1))
        return compiled

    for captured in (False, True):
        limit = unseen_constant()
        # Three, in case the first layer or the last gets a recipe of its own.
        compiled_for(3, limit, captured)
        more = compiled_for(10, limit, captured)
        where = "in a capture" if captured else "outside a capture"
        require(not more, f"{where}, 10 layers compiled {more} recipes that 3 layers had not")


@probe(
    "One compiled function that writes to an argument serves every layer's weights and cache.",
    f"if a result is wrong, generate(torch_compile=False). Else {_SLOW_START}",
    mode="eager",
)
def layers_share_function(runtime: Runtime) -> None:
    limit = unseen_constant()

    def layer(states: Tensor, weight: Tensor, cache: Tensor, cell: Tensor) -> Tensor:
        cache.index_copy_(0, cell, (states @ weight).clamp(max=limit))
        return cache.sum(0, keepdim=True)

    compiled = as_graph(runtime, layer)
    host = np.linspace(0, 0.75, _SIZE)[None]
    states = upload(runtime, host)
    cell = upload(runtime, [1], np.int64)
    weights = [upload(runtime, _rotation(shift)) for shift in range(_SIZE)]
    caches = [upload(runtime, np.zeros((2, _SIZE))) for _ in weights]
    outputs = [compiled(states, weights[0], caches[0], cell)]
    before = recipes_compiled(runtime)
    for weight, cache in zip(weights[1:], caches[1:], strict=True):
        outputs.append(compiled(states, weight, cache, cell))
    more = recipes_compiled(runtime) - before
    for shift, (output, cache) in enumerate(zip(outputs, caches, strict=True)):
        written = np.roll(host, shift, axis=1)
        expect(f"the output of layer {shift}", output, written)
        expect(f"the cache of layer {shift}", cache, [np.zeros(_SIZE), written[0]])
    require(not more, f"the later layers compiled {more} more recipes")


def _without_disk_cache(runtime: Runtime) -> str | None:
    if runtime.emulated:
        return "not applicable: the emulator writes no recipes"
    return None if recipe_cache.configured_folder() else f"{recipe_cache.VARIABLE} turns the cache off"


@probe(
    "A new recipe is written to the recipe cache's folder.",
    "use a folder on a local disk; else leave out recipe_cache, and each start compiles again",
    skip_reason=_without_disk_cache,
)
def recipes_on_disk(runtime: Runtime) -> None:
    folder = Path(str(recipe_cache.configured_folder()))
    limit = unseen_constant()
    values = upload(runtime, np.ones((3, 5)))
    runtime.synchronize()
    before = set(folder.rglob("*"))
    as_graph(runtime, lambda x: (x * x).clamp(max=limit).sum(0))(values).cpu()
    # The bridge may write from a thread of its own.
    deadline = time.monotonic() + _SECONDS_TO_WRITE
    while not any(path.is_file() for path in set(folder.rglob("*")) - before):
        require(time.monotonic() < deadline, f"no new file appeared in {folder}")
        time.sleep(0.1)
