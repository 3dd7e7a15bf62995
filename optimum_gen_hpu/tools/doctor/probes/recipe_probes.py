"""When the bridge uses a compiled recipe again: in another layer, or in another process."""

import time
from pathlib import Path

import numpy as np
from torch import Tensor

from optimum_gen_hpu.runtime import recipe_cache
from optimum_gen_hpu.runtime.device import Runtime

from .probe import as_graph, expect, probe, recipes_compiled, require, unseen_constant, upload

_SLOW_START = "none: results stay right, but warm-up takes longer the more layers a model has"
_SIZE = 4
_SECONDS_TO_WRITE = 10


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
    excuse=_without_disk_cache,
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
