"""Shows each request's own Python logits processors what they expect to see."""

import functools
import inspect
from collections.abc import Callable

import numpy as np
from torch import Tensor
from transformers import LogitsProcessor

from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.sampling.hooks import Processor, ProcessorGroup, name_of

from .open_request import CompletionBuilder
from .requests import Request


def processor_group(
    row: int, request: Request, builder: CompletionBuilder, runtime: Runtime
) -> ProcessorGroup:
    """For one row of a pass. An error in a processor ends that row's sequence alone."""

    def fail(error: Exception) -> None:
        builder.error = f"A logits processor failed: {type(error).__name__}: {error}"

    processors = [
        Processor(name_of(each), functools.partial(_call, each, request.prompt, builder.token_ids, runtime))
        for each in request.params.logits_processors or ()
    ]
    return ProcessorGroup([row], processors, fail)


def _call(
    processor: Callable[..., object], prompt: list[int], output: list[int], runtime: Runtime, scores: Tensor
) -> object:
    """transformers' classes get a batch of one. Other callables get vLLM's two or three arguments."""
    if isinstance(processor, LogitsProcessor):
        return processor(runtime.upload(np.array([prompt + output], np.int64)), scores)
    parameters = inspect.signature(processor).parameters.values()
    required = [
        p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    ids = (list(prompt), list(output)) if len(required) == 3 else (list(output),)
    result = processor(*ids, scores[0])
    return result[None] if isinstance(result, Tensor) else result
