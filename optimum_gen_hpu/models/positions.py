"""How many positions a model has, and rotary embeddings that do not read them on the host."""

import copy
import inspect
from typing import Any

from torch import nn

from .. import compat
from .overrides import Overrides

# Those whose frequencies stay the same, and the two that change them at a known length.
_ROPE_TYPES = {"default", "linear", "yarn", "llama3", "proportional", "mrope", "dynamic", "longrope"}


def position_limit(config: Any) -> int | None:
    """The most tokens that a sequence may hold; None where nothing limits it."""
    config = compat.text_config(config)
    limit = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    if limit is None or getattr(config, "alibi", False):
        return None
    rope = compat.rope_parameters(config)
    if rope["rope_type"] in ("linear", "dynamic", "yarn"):
        # Checkpoints often leave `max_position_embeddings` at its value before scaling.
        unscaled = rope.get("original_max_position_embeddings") or limit
        return max(limit, int(unscaled * (rope.get("factor") or 1)))
    return int(limit)


def static_limit(config: Any) -> int | None:
    """The most tokens that a graph can serve. Dynamic and long rope change their frequencies past it."""
    config = compat.text_config(config)
    rope = compat.rope_parameters(config)
    if rope["rope_type"] == "dynamic":
        return int(config.max_position_embeddings)
    if rope["rope_type"] == "longrope":
        return int(rope.get("original_max_position_embeddings") or config.max_position_embeddings)
    return position_limit(config)


def unknown_rope_type(config: Any) -> str | None:
    kind = compat.rope_parameters(compat.text_config(config))["rope_type"]
    return None if kind in _ROPE_TYPES else str(kind)


def fixed_rotaries(model: Any) -> dict[nn.Module, nn.Module]:
    """For each rotary module that switches frequencies, a twin that keeps those below `static_limit`."""
    twins = {}
    for module in model.modules():
        switches = getattr(module, "rope_type", None) in ("dynamic", "longrope")
        if switches and "position_ids" in inspect.signature(module.forward).parameters:
            twin = copy.copy(module)
            twin._buffers = {**module._buffers, "inv_freq": module.original_inv_freq.to(model.device)}
            twin.rope_type = "default"
            twins[module] = twin
    return twins


def fix_rotaries(twins: dict[nn.Module, nn.Module], overrides: Overrides) -> None:
    for module, twin in twins.items():
        overrides.function(module, "forward", twin.forward)
