"""The least time that a run's passes could take at the same efficiencies, with no padding and no copy."""

from collections import Counter
from collections.abc import Iterator

from ..decoding.plans import Prefill, Step
from ..emulator.weightless.fusion import Fusion, Kernel, Role
from ..engine.memory import query_heads
from .prices import Prices
from .run import Run
from .timeline import Work


def limit_seconds(run: Run, prices: Prices) -> float:
    """Each step reads the weights and the live keys and values once, or does the FLOPs, whichever takes longer.

    The prompts that were launched since the step before count as part of it, so they read no weights.
    """
    assert run.adapter is not None
    heads = query_heads(run.adapter) if run.adapter.cache_shapes else 0
    layers = Counter(run.adapter.cache_shapes)
    per_position = {
        work: _weights(work, plan, prices) for work, plan in {w: p for p, w in run.passes}.items()
    }
    total = 0.0
    computing = 0.0
    for plan, work in run.passes:
        weight_bytes, token_seconds = per_position[work]
        spans = list(_spans(plan))
        computing += token_seconds * sum(end - start for start, end in spans)
        cache_bytes = 0
        for shape, count in layers.items():
            reach = shape.window or run.load.context
            pairs = sum(_pairs(end, reach) - _pairs(start, reach) for start, end in spans)
            flops = 2 * heads * (shape.key_size + (shape.value_size or shape.key_size)) * pairs
            computing += count * prices.matrix_seconds(flops, shape.in_fp8)
            cache_bytes += count * shape.bytes_per_token * pairs
        if isinstance(plan, Step):
            total += max(computing, prices.memory_seconds(weight_bytes + cache_bytes))
            computing = 0.0
    return total + computing


def _weights(work: Work, plan: Prefill | Step, prices: Prices) -> tuple[int, float]:
    """The bytes of weights that the pass reads, and the seconds of its products with them for each position."""
    kernels: Counter[Kernel] = Counter()
    for recipe in work.recipes:
        kernels.update(recipe.kernels[Fusion.MOST])
    products = [(kernel, count) for kernel, count in kernels.items() if kernel.role is Role.PRODUCT]
    size = sum(count * kernel.weight_bytes for kernel, count in products)
    seconds = sum(
        count * prices.matrix_seconds(kernel.flops, kernel.is_fp8)
        for kernel, count in products
        if kernel.weight_bytes
    )
    return size, seconds / (plan.shape.rows * plan.shape.width)


def _spans(plan: Prefill | Step) -> Iterator[tuple[int, int]]:
    """The positions that each sequence feeds."""
    if isinstance(plan, Prefill):
        return ((chunk.start, chunk.start + len(chunk.tokens)) for chunk in plan.chunks)
    return ((row.first, row.first + 1) for row in plan.rows if row.blocks)


def _pairs(tokens: int, reach: int) -> int:
    """Of a query and a key that it attends to, among a sequence's first tokens."""
    rising = min(tokens, reach)
    return rising * (rising + 1) // 2 + (tokens - rising) * reach
