"""The least time that a run's passes could take at the same efficiencies, with no padding and no copy."""

import functools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from optimum_gen_hpu.cache.groups import Reach, blocks_for
from optimum_gen_hpu.emulator.weightless.fusion import Fusion, Role
from optimum_gen_hpu.execution.plans import Prefill, Shape, Step
from optimum_gen_hpu.models.backends.base import ModelBackend
from optimum_gen_hpu.models.families import rank_count

from .timeline import STEP, Prices, Work


class Need(NamedTuple):
    """The part of a pass that is not padding."""

    work: Work
    shape: Shape
    tokens: int
    pairs: dict[int | None, int]  # of a query and a key that it attends to, in one layer with this window
    read: dict[int | None, int]  # the different keys among those of a step

    @classmethod
    def of(cls, plan: Prefill | Step, work: Work, windows: Collection[int | None], block_size: int) -> "Need":
        if isinstance(plan, Prefill):
            starts = np.array([chunk.start for chunk in plan.chunks], np.int64)
            ends = np.array([chunk.start + len(chunk.tokens) for chunk in plan.chunks], np.int64)
        else:
            starts = np.array([row.first for row in plan.rows if row.blocks], np.int64)
            ends = starts + 1
        pairs = {window: _pairs(ends, window) - _pairs(starts, window) for window in windows}
        read = dict.fromkeys(windows, 0)
        if isinstance(plan, Step):
            read = {window: pairs[window] - _read_again(plan, window, block_size) for window in windows}
        return cls(work, plan.shape, int((ends - starts).sum()), pairs, read)


def _read_again(step: Step, window: int | None, block_size: int) -> int:
    """The keys of whole blocks that an earlier row of the step reads too."""
    pages = [
        page
        for row in (step.rows if step.shape.tiers else ())
        for page in row.blocks[
            blocks_for(Reach(window).oldest(row.first), block_size) : row.first // block_size
        ]
    ]
    return (len(pages) - len(set(pages))) * block_size


def limit_seconds(needs: Sequence[Need], backend: ModelBackend, prices: Prices) -> float:
    """A step reads the weights and the live keys and values once, or does its FLOPs, whichever is slower.

    A shared prefix counts once. The prompts that were launched since the step before count as part of
    it, so they read no weights.
    """
    layers = Counter(backend.cache_shapes)
    heads = backend.query_heads
    weight_products = functools.cache(functools.partial(_weight_products, prices=prices))
    total = 0.0
    computing = 0.0
    for number, need in enumerate(needs, 1):
        read_bytes, seconds = weight_products(need.work)
        computing += seconds * need.tokens / need.shape.tokens
        for shape, count in layers.items():
            most = need.tokens * shape.chosen or math.inf
            pairs, read = (min(each[shape.window] / shape.stride, most) for each in (need.pairs, need.read))
            per_pair = shape.index_heads * shape.key_size / rank_count(backend.model) or heads * (
                shape.key_size + shape.sizes[-1]
            )
            computing += prices.matrix_seconds(int(2 * per_pair * pairs * count), shape.in_fp8)
            read_bytes += int(shape.entry_bytes * count * read / backend.sharing_ranks)
        if need.work.stage == STEP or number == len(needs):
            total += max(computing, prices.memory_seconds(read_bytes))
            computing = 0.0
    return total


def _weight_products(work: Work, prices: Prices) -> tuple[int, float]:
    """The bytes of weights that they read, and the seconds that their FLOPs take."""
    kernels = (kernel for recipe in work.recipes for kernel in recipe.kernels[Fusion.MOST].elements())
    products = [kernel for kernel in kernels if kernel.role is Role.PRODUCT and kernel.weight_bytes]
    seconds = sum(prices.matrix_seconds(kernel.flops, kernel.is_fp8) for kernel in products)
    return sum(kernel.weight_bytes for kernel in products), seconds


def _pairs(lengths: np.ndarray, window: int | None) -> int:
    """In sequences of these lengths."""
    rising = lengths if window is None else np.minimum(lengths, window)
    return int((rising * (rising + 1) // 2 + (lengths - rising) * rising).sum())
