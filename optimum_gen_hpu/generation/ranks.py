"""Tensor parallelism. Every rank makes the same call and gets the same logits, so all choose the same
tokens and stop on the same step, provided that nothing rank-local enters the choice."""

import torch
from transformers import PreTrainedModel

from optimum_gen_hpu.models.families import has_dtensors, is_sharded, rank_count
from optimum_gen_hpu.runtime import ranks
from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.sampling.draw import fresh_seed

from .call import GenerateCall


def check_call(model: PreTrainedModel, call: GenerateCall, runtime: Runtime) -> None:
    if not is_sharded(model):
        return
    if has_dtensors(model) and runtime.mode == "lazy":
        raise ValueError(
            "transformers' tensor parallelism needs eager mode: Intel supports DTensor only there. "
            "load_model(parallel_strategy='tp') works in both modes."
        )
    if rank_count(model) > 1 and ranks.joined().is_leading:
        raise RuntimeError("The other ranks are following an engine. Close it before calling generate().")
    if call.config.max_time is not None:
        raise ValueError("`max_time` is not supported with tensor parallelism: ranks would stop apart.")


def free_memory(model: PreTrainedModel, runtime: Runtime) -> int:
    """The least of any rank, so that all lay a call out alike and keep the same graphs."""
    free = runtime.free_memory()
    return ranks.joined().least(free) if rank_count(model) > 1 else free


def shared_seed(model: PreTrainedModel) -> int:
    """A fresh seed: the first rank's, for a sharded model."""
    seed = [fresh_seed()]
    if is_sharded(model):
        torch.distributed.broadcast_object_list(seed, src=0)
    return seed[0]
