"""Reads which tokens a layer attends to from the model's own mask functions.

A short pass cannot show a window of thousands of positions, but the function that would make the mask can.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from optimum_gen_hpu.cache.storage import Reach
from optimum_gen_hpu.models.patches.overrides import Overrides

from .description import NotCapturable


class MaskRule(NamedTuple):
    reach: Reach = Reach()
    # [B, W] a number for each run of tokens that all see each other, as an image's may, and else -1.
    groups: Tensor | None = None
    groups_outreach: bool = False  # a group also sees those of its tokens that lie before the window


class MaskRecorder:
    """In place of each mask, the model gets a blank one, by which its rule can be looked up."""

    def __init__(self, model: PreTrainedModel, overrides: Overrides) -> None:
        self._functions: list[tuple[Tensor, Callable[..., Tensor]]] = []
        self.padding_masks: list[Tensor] = []  # [B, W], as the model has passed them on
        self._zero = functools.partial(torch.zeros, (), dtype=model.dtype, device=model.device)
        makers = {
            name: overrides.in_this_thread(self._make, ALL_MASK_ATTENTION_FUNCTIONS[name])
            for name in ("eager", "sdpa")
        }
        overrides.attribute(ALL_MASK_ATTENTION_FUNCTIONS, "_local_mapping", makers)

    @property
    def rules(self) -> list[MaskRule]:
        """Those that we know. Another matters only if a layer uses it."""
        rules = []
        for _, function in self._functions:
            with contextlib.suppress(NotCapturable):
                rules.append(_parse(function))
        return rules

    def rule_of(self, mask: object) -> MaskRule | None:
        """None for a mask that the model has made by other means, or has done more to than slice it."""
        base = mask._base if isinstance(mask, Tensor) else None
        return next((_parse(function) for zero, function in self._functions if zero is base), None)

    def _make(
        self,
        batch_size: int,
        kv_length: int,
        mask_function: Callable[..., Tensor],
        attention_mask: Tensor | None = None,
        **_: object,
    ) -> Tensor:
        if attention_mask is not None:
            self.padding_masks.append(attention_mask)
        zero = self._zero()
        self._functions.append((zero, mask_function))
        return zero.expand(batch_size, 1, kv_length, kv_length)  # nothing is cached in these passes


def _parse(function: Callable[..., Tensor]) -> MaskRule:
    """transformers builds these from pieces. We know a causal core, one window and one set of groups."""
    name, values = _unpack(function)
    if name == "causal_mask_function":
        return MaskRule()
    if name in ("and_masks", "or_masks") and len(values["mask_functions"]) == 2:
        first, second = values["mask_functions"]
        for overlay, core in ((first, second), (second, first)):
            rule = _with_window(core, overlay) if name == "and_masks" else _with_groups(core, overlay)
            if rule is not None:
                return rule
    raise NotCapturable(f"its attention mask has a rule that we do not know ({name})")


def _with_window(core: Callable[..., Tensor], overlay: Callable[..., Tensor]) -> MaskRule | None:
    name, values = _unpack(overlay)
    if name not in ("sliding_window_overlay", "chunked_overlay"):
        return None
    rule = _parse(core)
    reach = (
        Reach(values["chunk_size"], True) if name == "chunked_overlay" else Reach(values["sliding_window"])
    )
    return rule._replace(reach=reach) if rule.reach == Reach() else None


def _with_groups(core: Callable[..., Tensor], overlay: Callable[..., Tensor]) -> MaskRule | None:
    name, values = _unpack(overlay)
    variable = {
        "blockwise_overlay": "block_sequence_ids",
        "token_type_ids_mask_function": "image_group_ids",
    }.get(name)
    if variable not in values:
        return None
    rule = _parse(core)
    return MaskRule(rule.reach, values[variable], groups_outreach=True) if rule.groups is None else None


def _unpack(function: Callable[..., Tensor]) -> tuple[str, dict[str, Any]]:
    """The name of the function that made it, and the values that it closes over."""
    if not inspect.isfunction(function) or not function.__module__.startswith("transformers."):
        return "a function of its own", {}
    return function.__qualname__.partition(".")[0], dict(inspect.getclosurevars(function).nonlocals)
