"""Refuses a user's code that narrows the mask of a long sequence. Our passes give that code no such mask."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from optimum_gen_hpu.models.bridge_marks import pre_hooks
from optimum_gen_hpu.models.code import forward_code, has_patches, is_library_code
from optimum_gen_hpu.models.patches.cache_view import CacheView
from optimum_gen_hpu.models.patches.overrides import Overrides
from optimum_gen_hpu.models.patches.rewrites import TOKEN_ID, Rewrites, call_arguments, run_as_far_as
from optimum_gen_hpu.models.patches.rotary import Rotaries
from optimum_gen_hpu.models.positions import position_limit

from .description import NotCapturable
from .mask_rules import MaskRecorder

_LONG = 2**20  # positions


def check_mask_is_passed_on(model: PreTrainedModel, first_layer: str, rewrites: Rewrites) -> None:
    """Runs a step at the last position, as far as the first layer. Raises NotCapturable."""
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
        layer_inputs = tree_leaves(run_as_far_as(model.get_submodule(first_layer), model, inputs))
    # A decoder that does not use transformers' mask functions has made its own, [1, 1, 1, length].
    own_masks = [
        value for value in layer_inputs if isinstance(value, Tensor) and value.shape == (1, 1, 1, length)
    ]
    if not all(_hides_no_column(passed, length) for passed in (*recorder.padding_masks, *own_masks)):
        raise NotCapturable("its forward pass changes the attention mask")


def _code_of(modules: list[nn.Module]) -> Iterator[object]:
    for module in modules:
        yield from forward_code(module)
        yield from pre_hooks(module).values()


def _hides_no_column(mask: Tensor, length: int) -> bool:
    """The last column is the token's own, so its value means "visible" in any convention."""
    return mask.shape[-1] == length and (mask.is_meta or bool((mask == mask[..., -1:]).all()))
