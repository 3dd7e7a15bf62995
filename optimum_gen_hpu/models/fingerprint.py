"""Notices the changes to a model that a captured graph would miss."""

from collections.abc import Hashable
from typing import Any

import torch

_ADAPTER_STATE = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")


def fingerprint(model: Any) -> list[Hashable]:
    """Equal for as long as old graphs stay right. A graph sees writes to a weight, but not a new weight."""
    device = model.device.type
    parts: list[Hashable] = [
        model.config._attn_implementation,
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
    ]
    for module in model.modules():
        state = vars(module)
        parts.append((id(module), module.training, id(state.get("forward"))))
        parts.append((*module._forward_pre_hooks, *module._forward_hooks))
        if "merged_adapters" in state:
            parts.append(repr([state.get(name) for name in _ADAPTER_STATE]))
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None:
                parts.append((id(tensor), _address(tensor), tensor.dtype, tensor.shape))
    return parts


def _address(tensor: torch.Tensor) -> int:
    """torch counts `data_ptr` as a write, which would throw away anything derived from the weight."""
    local = getattr(tensor, "_local_tensor", tensor)  # this rank's part of a sharded weight
    local.untyped_storage()  # a lazy tensor's address is stale until its storage is asked for
    return getattr(local, "const_data_ptr", local.data_ptr)()
