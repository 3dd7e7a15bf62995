"""Reads which tokens a layer attends to from the model's own mask functions, and refuses other masks.

A short pass cannot show a window of thousands of positions, but the function that would make the mask can.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from optimum_gen_hpu.cache.groups import Reach
from optimum_gen_hpu.errors import Refusal
from optimum_gen_hpu.models.code import forward_code, has_patches, is_library_code, pre_hooks
from optimum_gen_hpu.models.families import position_limit
from optimum_gen_hpu.models.patches.cache_view import CacheView
from optimum_gen_hpu.models.patches.overrides import Overrides
from optimum_gen_hpu.models.patches.rewrites import TOKEN_ID, Rewrites, call_arguments, run_as_far_as
from optimum_gen_hpu.models.patches.rotary import Rotaries

_LONG = 2**20  # positions, for a model without a limit


class MaskRule(NamedTuple):
    reach: Reach = Reach()
    # [B, W] a number for each run of tokens that all see each other, as an image's may, and else -1.
    groups: Tensor | None = None
    groups_outreach: bool = False  # a group also sees those of its tokens that lie before the window


def make_masks_with(make: Callable[..., Tensor | None] | None, overrides: Overrides) -> None:
    """In place of transformers' own functions. None brings those back."""
    makers = {
        name: overrides.in_this_thread(make, ALL_MASK_ATTENTION_FUNCTIONS[name])
        for name in ("eager", "sdpa")
        if make
    }
    overrides.attribute(ALL_MASK_ATTENTION_FUNCTIONS, "_local_mapping", makers)


class MaskRecorder:
    """In place of each mask, the model gets a blank one, by which its rule can be looked up."""

    def __init__(self, model: PreTrainedModel, overrides: Overrides) -> None:
        self._functions: list[tuple[Tensor, Callable[..., Tensor]]] = []
        self.padding_masks: list[Tensor] = []  # [B, W], as the model has passed them on
        self._zero = functools.partial(torch.zeros, (), dtype=model.dtype, device=model.device)
        make_masks_with(self._make, overrides)

    @property
    def rules(self) -> list[MaskRule]:
        """The rules that we can read. An unknown one matters only if a layer uses its mask."""
        rules = []
        for _, function in self._functions:
            with contextlib.suppress(Refusal):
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
    """transformers composes a mask function. We can read a causal core, a window and a set of groups."""
    name, values = _unpack(function)
    if name == "causal_mask_function":
        return MaskRule()
    if name in ("and_masks", "or_masks") and len(values["mask_functions"]) == 2:
        first, second = values["mask_functions"]
        for overlay, core in ((first, second), (second, first)):
            rule = _with_window(core, overlay) if name == "and_masks" else _with_groups(core, overlay)
            if rule is not None:
                return rule
    raise Refusal(f"its attention mask has a rule that we do not know ({name})")


def _with_window(core: Callable[..., Tensor], overlay: Callable[..., Tensor]) -> MaskRule | None:
    name, values = _unpack(overlay)
    if name not in ("sliding_window_overlay", "chunked_overlay"):
        return None
    rule = _parse(core)
    reach = (
        Reach(values["chunk_size"], True) if name == "chunked_overlay" else Reach(values["sliding_window"])
    )
    return rule._replace(reach=reach, groups_outreach=False) if rule.reach == Reach() else None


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


def check_mask_is_passed_on(model: PreTrainedModel, first_layer: str, rewrites: Rewrites) -> None:
    """Raises Refusal if code before the first layer changes the mask of a step at the last position."""
    names = first_layer.split(".")
    holders = [model.get_submodule(".".join(names[:depth])) for depth in range(len(names))]
    if all(map(is_library_code, _code_of(holders))) and not has_patches(holders[1:]):
        return
    length = min(position_limit(model.config.get_text_config()) or _LONG, _LONG)
    mask = torch.ones(1, length, dtype=torch.long, device=model.device)
    arguments = call_arguments(model, CacheView(1, length, None, None), mask[:, :1] * (length - 1))
    inputs = {"input_ids": mask[:, :1] * TOKEN_ID, "attention_mask": mask, **arguments}
    with Overrides() as overrides:
        recorder = MaskRecorder(model, overrides)
        Rotaries(model).apply(overrides, {})
        rewrites.apply(overrides)
        rewrites.indexers.note_masks(overrides, recorder.padding_masks)
        layer_inputs = tree_leaves(run_as_far_as(model.get_submodule(first_layer), model, inputs))
    # A decoder that does not use transformers' mask functions has made its own, [1, 1, 1, length].
    own_masks = [
        value for value in layer_inputs if isinstance(value, Tensor) and value.shape == (1, 1, 1, length)
    ]
    if not all(_hides_no_column(passed, length) for passed in (*recorder.padding_masks, *own_masks)):
        raise Refusal("its forward pass changes the attention mask")


def _code_of(modules: list[nn.Module]) -> Iterator[object]:
    for module in modules:
        yield from forward_code(module)
        yield from pre_hooks(module).values()


def _hides_no_column(mask: Tensor, length: int) -> bool:
    """The last column is the token's own, so its value means "visible" in any convention."""
    return mask.shape[-1] == length and (mask.is_meta or bool((mask == mask[..., -1:]).all()))
