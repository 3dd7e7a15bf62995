"""The adapter for transformers' own decoder-only classes."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from .. import compat
from .adapter import Adapter, ModelOptions
from .batch import Batch
from .experts import is_routed_block, mix_experts
from .families import decoder_layers, layer_windows, uses_alibi
from .fused import FusedKernels
from .kv_cache import Store
from .overrides import Overrides
from .positions import fixed_rotaries


class _StoreAsCache(Cache):
    """A store behind transformers' interface. It claims that the new tokens fill the last columns."""

    is_compileable = False
    offloading = False

    def __init__(self, store: Store, batch: Batch) -> None:
        self.layers: list[Any] = []
        self._store = store
        self._length, self._new = batch.length, batch.tokens.shape[1]

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        return self._store.update(layer_idx, keys, values)

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return self._length - self._new

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return self._length, 0


class StockAdapter(Adapter):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._layers = list(zip(decoder_layers(model), layer_windows(model.config), strict=False))
        self._rotaries = fixed_rotaries(model)
        self._routed = [module for module in model.modules() if is_routed_block(module)]
        self._takes_positions = "position_ids" in inspect.signature(type(model).forward).parameters
        self._cache_keyword = compat.cache_keyword(model)
        self._fused = FusedKernels(model)

    def refused_options(self, options: ModelOptions) -> list[str]:
        return [] if self._fused.replaces_attention else options.kernel_options()

    def forward(self, batch: Batch, store: Store, options: ModelOptions, source: Any = None) -> Tensor:
        kwargs: dict[str, Any] = {self._cache_keyword: _StoreAsCache(store, batch)}
        if self._takes_positions:
            kwargs["position_ids"] = batch.positions
        with Overrides() as overrides:
            kwargs["attention_mask"] = self._set_masks(batch, options, overrides)
            self._fused.apply(overrides, options, batch.fresh)
            for module, twin in self._rotaries.items():
                overrides.function(module, "forward", twin.forward)
            for block in self._routed:
                overrides.function(block, "forward", functools.partial(mix_experts, block))
            logits = self.call_model(batch, options, overrides, **kwargs).logits
        return batch.pick_last(logits).flatten(0, 1).float()

    def _set_masks(self, batch: Batch, options: ModelOptions, overrides: Overrides) -> Tensor | None:
        """Return the mask for the model, and give the layers that need another one theirs."""
        dtype = self.model.dtype
        if uses_alibi(self.model.config):
            # Given no mask, these derive ALiBi from the columns, which is right here. Falcon folds it
            # into the mask that it builds, so that one is narrowed and not replaced.
            hidden = ~batch.visible()
            narrow = functools.cache(lambda mask: torch.where(hidden, torch.finfo(mask.dtype).min, mask))
            for layer, _ in self._layers:
                overrides.argument(layer, "attention_mask", narrow)
            return None
        mask = functools.cache(lambda window: batch.mask(dtype, window))
        # Given no mask, SDPA is causal: right for a fresh prompt, and it skips half the scores.
        is_sdpa = self.model.config._attn_implementation == "sdpa" and self._fused.replaces_attention
        needs_none = is_sdpa and batch.fresh and not options.kernel_options()
        for layer, window in self._layers:
            if window is None and needs_none:
                overrides.argument(layer, "attention_mask", lambda _: None)
            elif window is not None:
                overrides.argument(layer, "attention_mask", lambda _, window=window: mask(window))  # type: ignore[misc]
        return mask(None)
