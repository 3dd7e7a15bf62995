"""The floor: the matrix products of one decode step, and nothing else."""

import time

import torch
from transformers.pytorch_utils import Conv1D

from optimum_gen_hpu.runtime.bridge import hpu
from optimum_gen_hpu.tools.bench.spec import Measurement

from .contender import Contender
from .measurement import Measure

_STEPS = 8


def floor(contender: Contender, rows: int, replayed: bool) -> Measure:
    """Replayed from a graph, the products get the kernels that a captured step gets."""
    modules = [m for m in contender.network.modules() if isinstance(m, torch.nn.Linear | Conv1D)]
    weights = [m.weight.detach() if isinstance(m, Conv1D) else m.weight.detach().t() for m in modules]
    operands = [torch.randn(rows, w.shape[0], dtype=w.dtype).to(w.device) for w in weights]

    def products() -> list[torch.Tensor]:
        return [operand @ weight for operand, weight in zip(operands, weights, strict=True)]

    step = hpu.wrap_in_hpu_graph_func(products) if replayed else products

    def run(steps: int = _STEPS) -> Measurement:
        started = time.perf_counter()
        for _ in range(steps):
            with contender.runtime.launch():
                kept = step()  # lazy mode would skip products that nobody holds
        contender.runtime.synchronize()
        return {"ms/step": 1000 * (time.perf_counter() - started) / steps, "products": len(kept)}

    run(2)
    return run
