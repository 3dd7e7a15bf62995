"""Tensor parallelism. Every rank makes the same call and gets the same logits, so all choose the same
tokens and stop on the same step, provided that nothing rank-local enters the choice."""

from typing import Any

import torch

from ..models.families import is_sharded
from ..runtime.device import Runtime
from ..sampling.draw import fresh_seed
from .call import GenerateCall


def check_call(model: Any, call: GenerateCall, runtime: Runtime) -> None:
    if not is_sharded(model):
        return
    if runtime.mode == "lazy":
        raise ValueError("Tensor parallelism needs eager mode: Intel supports DTensor only there.")
    if call.config.max_time is not None:
        raise ValueError("`max_time` is not supported with tensor parallelism: ranks would stop apart.")


def shared_seed(model: Any) -> int:
    """A fresh seed: the first rank's, for a sharded model."""
    seed = [fresh_seed()]
    if is_sharded(model):
        torch.distributed.broadcast_object_list(seed, src=0)
    return seed[0]
