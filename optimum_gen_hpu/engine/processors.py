"""Requests' own Python logits processors, run between the captured forward pass and the sampler."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor

from ..decoding.hooks import Hooks
from ..runtime.device import Runtime
from .sample import Sample


def hooks_for(samples: Mapping[int, Sample], runtime: Runtime) -> Hooks | None:
    """`samples` is by row of the pass."""
    rows = {row: sample for row, sample in samples.items() if sample.request.params.logits_processors}

    def process(scores: Tensor) -> Tensor:
        scores = scores.clone()  # it may be the graph's own output, which log-probabilities come from
        for row, sample in rows.items():
            index = runtime.upload(np.array([row], np.int64))
            try:
                scores.index_copy_(
                    0, index, _run_all(sample, scores.index_select(0, index)[0], runtime)[None]
                )
            except Exception as error:
                sample.error = f"A logits processor failed: {type(error).__name__}: {error}"
        return scores

    timed = any(sample.request.params.enable_latency_breakdown for sample in samples.values())
    return Hooks(before_truncation=process if rows else None, timed=timed) if rows or timed else None


def _run_all(sample: Sample, scores: Tensor, runtime: Runtime) -> Tensor:
    shape = scores.shape
    for processor in sample.request.params.logits_processors or ():
        scores = _call(processor, sample, scores, runtime)
        if not isinstance(scores, Tensor) or scores.shape != shape:
            raise ValueError("it must return scores of the shape that it got")
    return scores.to(runtime.device, torch.float32)


def _call(processor: Any, sample: Sample, scores: Tensor, runtime: Runtime) -> Any:
    """transformers' classes get a batch of one. Other callables get vLLM's two or three arguments."""
    prompt, output = list(sample.prompt), list(sample.token_ids)
    if isinstance(processor, LogitsProcessor):
        return processor(runtime.upload(np.array([prompt + output], np.int64)), scores[None])[0]
    parameters = inspect.signature(processor).parameters.values()
    required = [
        p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    return processor(prompt, output, scores) if len(required) == 3 else processor(output, scores)
