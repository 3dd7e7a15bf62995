"""Times the few ops on which `estimate` rests, beside what it assumes. Import this after `init`."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from optimum_gen_hpu.emulator.weightless.nodes import ADDS_PER_EXP, ADDS_PER_RANKED
from optimum_gen_hpu.runtime import PassCounters
from optimum_gen_hpu.runtime.bridge import is_gaudi2
from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.runtime.experts import Routing, mixture_of_experts
from optimum_gen_hpu.runtime.graphs import CapturePolicy, GraphCache
from optimum_gen_hpu.runtime.tracing import end_region
from optimum_gen_hpu.tools.estimate import cards

SIDE = 8192  # of a matrix. In bfloat16 it is larger than a card's cache.
_SMALL_SIDE = 128
_REPEATS = 20
_MATRICES = 8
_CHAIN = 512  # of small ops, which then take much longer than a replay's start
_EXPERTS = 64
_MICROSECONDS = 1e6


class Timing(NamedTuple):
    unit: str
    assumed: float
    measure: Callable[[], float]


def timings(runtime: Runtime) -> dict[str, Timing]:
    spec = cards.CARDS["gaudi2" if is_gaudi2() else "gaudi3"]
    clock = _Clock(runtime)
    is_lazy = runtime.mode == "lazy"
    launch = spec.launch_seconds + (0 if is_lazy else cards.HOST_REGION_SECONDS)
    op = cards.HOST_LAZY_OP_SECONDS if is_lazy else cards.HOST_EAGER_OP_SECONDS
    per_matrix = cards.EXPERT_MATRIX_SECONDS * _MICROSECONDS
    terabytes = spec.bandwidth / 1e12
    return {
        "reading_weights": Timing("TB/s", terabytes * spec.memory_efficiency, clock.reading_weights),
        "large_products": Timing("TFLOP/s", spec.matrix_rate * spec.matrix_efficiency / 1e12, clock.products),
        "exponentials": Timing("a nanosecond", spec.vector_rate / ADDS_PER_EXP / 1e9, clock.exponentials),
        "ranking": Timing("a nanosecond", spec.vector_rate / ADDS_PER_RANKED / 1e9, clock.ranking),
        "gathers": Timing(
            "TB/s", terabytes * cards.GATHER_EFFICIENCY, functools.partial(clock.gathers, SIDE)
        ),
        "small_gathers": Timing(
            "TB/s", terabytes * cards.SMALL_GATHER_EFFICIENCY, functools.partial(clock.gathers, 32)
        ),
        "kernel_start": Timing("us", spec.kernel_seconds * _MICROSECONDS, clock.kernel_start),
        # If the two differ, the op reads the experts that no token chose.
        "small_expert_matrix": Timing("us", per_matrix, lambda: clock.expert_op(_SMALL_SIDE, _SMALL_SIDE)),
        "large_expert_matrix": Timing("us", per_matrix, lambda: clock.expert_op(SIDE // 4, SIDE // 8)),
        "recipe_launch": Timing("us", launch * _MICROSECONDS, clock.recipe_launch),
        "uncaptured_op": Timing("us", op * _MICROSECONDS, clock.uncaptured_op),
    }


class _Clock:
    """Each method gives its figure in the unit that `timings` names."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def reading_weights(self) -> float:
        weights = [self._numbers(SIDE, SIDE) for _ in range(_MATRICES)]
        seconds = self._seconds(lambda row: functools.reduce(torch.mm, weights, row), self._numbers(1, SIDE))
        return _MATRICES * weights[0].nbytes / seconds / 1e12

    def products(self) -> float:
        weights = [self._numbers(SIDE, SIDE)] * _MATRICES
        seconds = self._seconds(lambda rows: functools.reduce(torch.mm, weights, rows), weights[0])
        return _MATRICES * 2 * SIDE**3 / seconds / 1e12

    def exponentials(self) -> float:
        """Several in a row, so that memory is not the limit if the compiler fuses them."""
        chain = functools.partial(_chain, lambda values: (-values).exp(), _MATRICES)
        return _MATRICES * SIDE**2 / self._seconds(chain, self._numbers(SIDE, SIDE)) / 1e9

    def ranking(self) -> float:
        """As an indexer does for a tile of a prefill."""
        scores = self._numbers(SIDE // 32, SIDE).float()
        return scores.numel() / self._seconds(lambda rows: rows.topk(SIDE // 4).values, scores) / 1e9

    def gathers(self, numbers_in_piece: int) -> float:
        pieces = self._numbers(SIDE**2 // numbers_in_piece, numbers_in_piece)
        order = self._runtime.upload(torch.randperm(len(pieces), device="cpu"))
        chain = functools.partial(_chain, lambda values: values.index_select(0, order), _MATRICES)
        return _MATRICES * 2 * pieces.nbytes / self._seconds(chain, pieces) / 1e12

    def kernel_start(self) -> float:
        """Products and activations take turns, so that no two can be fused."""
        weight = self._numbers(_SMALL_SIDE, _SMALL_SIDE)
        chain = functools.partial(_chain, lambda row: (row @ weight).relu(), _CHAIN)
        return self._seconds(chain, self._numbers(1, _SMALL_SIDE)) / (2 * _CHAIN) * _MICROSECONDS

    def expert_op(self, hidden: int, inner_size: int) -> float:
        """One token goes to one expert, so nearly all the time is what the op spends on the others."""
        inner = self._numbers(_EXPERTS, 2 * inner_size, hidden)
        down = self._numbers(_EXPERTS, hidden, inner_size)
        chosen = self._runtime.upload(torch.zeros(1, 1, dtype=torch.long, device="cpu"))
        share = self._numbers(1, 1)

        def mix(token: Tensor) -> Tensor:
            weights = [inner.unbind(), down.unbind()]
            return token + mixture_of_experts(Routing(token, chosen, share), weights, True, "silu")

        seconds = self._seconds(functools.partial(_chain, mix, _MATRICES), self._numbers(1, hidden))
        return seconds / (_MATRICES * 2 * _EXPERTS) * _MICROSECONDS

    def recipe_launch(self) -> float:
        def region(row: Tensor) -> Tensor:
            end_region()
            return row.tanh()

        chain = functools.partial(_chain, region, _CHAIN)
        return self._seconds(chain, self._numbers(1, _SMALL_SIDE)) / _CHAIN * _MICROSECONDS

    def uncaptured_op(self) -> float:
        chain = functools.partial(_chain, torch.tanh, _CHAIN)
        return self._seconds(chain, self._numbers(1, _SMALL_SIDE), captures=False) / _CHAIN * _MICROSECONDS

    def _numbers(self, *shape: int) -> Tensor:
        """Random, since a card multiplies zeros faster, and of a size that a chain of products keeps."""
        return self._runtime.upload((torch.randn(shape, device="cpu") * shape[-1] ** -0.5).bfloat16())

    def _seconds(self, body: Callable[[Tensor], Tensor], argument: Tensor, captures: bool = True) -> float:
        """Of one run, once it has been compiled."""
        runtime = self._runtime
        graphs = GraphCache(runtime.device)

        def run(times: int) -> float:
            started = time.perf_counter()
            for _ in range(times):
                with runtime.launch():
                    # Lazy mode computes only what is still held when it flushes.
                    held = graphs.run(
                        None, lambda: body(argument), [], CapturePolicy(captures), PassCounters()
                    )
                del held
            runtime.synchronize()
            return (time.perf_counter() - started) / times

        runtime.flush()
        run(2)
        return run(_REPEATS)


def _chain(link: Callable[[Tensor], Tensor], length: int, values: Tensor) -> Tensor:
    for _ in range(length):
        values = link(values)
    return values
