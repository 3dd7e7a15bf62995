"""Puts our attention into a stock model, through transformers' `AttentionInterface`."""

import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PretrainedConfig, PreTrainedModel

from ..cache.access import Store
from ..cache.attention import Scoring
from .adapter import ModelOptions
from .families import has_own_attention_maths, needs_wide_scores
from .overrides import Overrides

_NAME = "optimum_gen_hpu"


class _ConfigView:
    """An attention module's config. To the thread that made it, it names our attention function."""

    def __init__(self, config: PretrainedConfig, attend: Callable[..., Tensor]) -> None:
        self._config = config
        self._thread = threading.get_ident()
        self.attend = attend

    def __getattr__(self, name: str) -> Any:
        if name == "_attn_implementation" and threading.get_ident() == self._thread:
            return _NAME
        return getattr(self._config, name)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **settings: Any
) -> tuple[Tensor, None]:
    scale = settings.get("scaling") or query.shape[3] ** -0.5
    mixed = module.config.attend(query, key, value, scale, settings.get("softcap"))
    return mixed.transpose(1, 2).contiguous(), None


AttentionInterface.register(_NAME, _attention)


class AttentionPlug:
    def __init__(self, model: PreTrainedModel, layers: Sequence[nn.Module]) -> None:
        config = model.config
        self.modules = [module for layer in layers for module in layer.modules() if _is_pluggable(module)]
        is_eager = config._attn_implementation == "eager"
        # Only the model's eager attention returns the weights, which is what such a hook is there to read.
        is_watched = is_eager and any(module._forward_hooks for module in self.modules)
        self.fits = len(self.modules) == len(layers) and not is_watched and not has_own_attention_maths(model)
        self.takes_kernel_options = self.fits and not getattr(config, "attn_logit_softcapping", None)
        self._caps_scores = is_eager  # transformers' SDPA ignores a soft cap
        self._wide_scores = needs_wide_scores(config)

    def apply(self, overrides: Overrides, store: Store, options: ModelOptions, prefill: bool) -> None:
        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float | None
        ) -> Tensor:
            scoring = self._scoring(options, prefill, scale, softcap if self._caps_scores else None)
            return store.attend(layer, query, key, value, scoring)

        for layer, module in enumerate(self.modules):
            overrides.attribute(
                module, "config", _ConfigView(module.config, functools.partial(attend, layer))
            )

    def _scoring(self, options: ModelOptions, prefill: bool, scale: float, softcap: float | None) -> Scoring:
        flash = options.use_flash_attention
        narrow_softmax = options.attn_softmax_bf16 and not flash
        return Scoring(
            scale,
            fused=(prefill or flash) and not narrow_softmax and softcap is None,  # the kernel has no soft cap
            softcap=softcap,
            wide_scores=self._wide_scores and not narrow_softmax,
            narrow_softmax=narrow_softmax,
            fast_softmax=prefill and flash and options.flash_attention_fast_softmax,
            recompute=prefill,
        )


def _is_pluggable(module: torch.nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names and "config" in vars(module)
