"""Shows each request's own Python logits processors what they expect to see."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from transformers import LogitsProcessor

from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.sampling.hooks import Hooks, Processor, ProcessorGroup, name_of, run_processors

from .open_request import Sample


def hooks_for(samples: Sequence[Sample], runtime: Runtime) -> Hooks | None:
    """`samples` are the rows of the pass."""
    groups = [_group(row, s, runtime) for row, s in enumerate(samples) if s.request.params.logits_processors]
    timed = any(sample.request.params.enable_latency_breakdown for sample in samples)
    if not groups and not timed:
        return None
    process = functools.partial(run_processors, groups, runtime) if groups else None
    return Hooks(before_truncation=process, timed=timed)


def _group(row: int, sample: Sample, runtime: Runtime) -> ProcessorGroup:
    def fail(error: Exception) -> None:
        sample.error = f"A logits processor failed: {type(error).__name__}: {error}"

    processors = [
        Processor(name_of(processor), functools.partial(_call, processor, sample, runtime))
        for processor in sample.request.params.logits_processors or ()
    ]
    return ProcessorGroup([row], processors, fail)


def _call(processor: Callable[..., Any], sample: Sample, runtime: Runtime, scores: Tensor) -> object:
    """transformers' classes get a batch of one. Other callables get vLLM's two or three arguments."""
    prompt = list(sample.prompt)
    output = list(sample.token_ids)
    if isinstance(processor, LogitsProcessor):
        return processor(runtime.upload(np.array([prompt + output], np.int64)), scores)
    parameters = inspect.signature(processor).parameters.values()
    required = [
        p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    ids = (prompt, output) if len(required) == 3 else (output,)
    result = processor(*ids, scores[0])
    return result[None] if isinstance(result, Tensor) else result
