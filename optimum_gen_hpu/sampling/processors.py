"""Runs logits processors that are Python objects, between the stages of an uncaptured sampler."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from optimum_gen_hpu.runtime.device import Runtime


class Processor(NamedTuple):
    name: str
    call: Callable[[Tensor], object]  # of the [rows, V] scores of its group


class ProcessorGroup(NamedTuple):
    """Rows that are shown to the same processors, as one batch."""

    rows: Sequence[int]
    processors: Sequence[Processor]
    on_error: Callable[[Exception], None] | None = None  # without it, an error ends the pass


def run_processors(groups: Sequence[ProcessorGroup], runtime: Runtime, scores: Tensor) -> Tensor:
    """Processors may write in place, so they get copies. The logits are still needed afterwards."""
    scores = scores.clone()
    for group in groups:
        index = runtime.upload(np.array(group.rows, np.int64))
        try:
            processed = _run_in_turn(group.processors, scores.index_select(0, index))
            scores.index_copy_(0, index, processed.to(runtime.device, torch.float32))
        except Exception as error:
            if group.on_error is None:
                raise
            group.on_error(error)
    return scores


def _run_in_turn(processors: Sequence[Processor], scores: Tensor) -> Tensor:
    shape = scores.shape
    for processor in processors:
        result = processor.call(scores)
        if not isinstance(result, Tensor) or result.shape != shape:
            raise ValueError(f"{processor.name} must return scores of the shape that it got.")
        scores = result
    return scores


def name_of(processor: object) -> str:
    return getattr(processor, "__name__", type(processor).__name__)
