"""The adapter for transformers' own decoder-only classes."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import Cache

from .. import compat
from ..cache.access import Store
from .adapter import DecoderOnlyAdapter, ModelOptions
from .attention_plug import AttentionPlug
from .batch import Batch
from .experts import is_routed_block, mix_experts
from .families import uses_alibi
from .fused import FusedKernels
from .overrides import Overrides
from .positions import fixed_rotaries


class _StoreAsCache(Cache):
    """A store behind transformers' interface. It claims that the new tokens fill the last columns.

    Without a store it hands the new keys and values on to our attention, which stores them itself.
    """

    is_compileable = False
    offloading = False

    def __init__(self, store: Store | None, batch: Batch) -> None:
        self.layers: list[Any] = []
        self._store = store
        self._new = batch.tokens.shape[1]
        self._length = max(batch.length, self._new)

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        return (keys, values) if self._store is None else self._store.update(layer_idx, keys, values)

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return self._length - self._new

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return self._length, 0


class StockAdapter(DecoderOnlyAdapter):
    takes_chunks = True

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self._rotaries = fixed_rotaries(model)
        self._routed = [module for module in model.modules() if is_routed_block(module)]
        self._takes_positions = "position_ids" in inspect.signature(type(model).forward).parameters
        self._cache_keyword = compat.cache_keyword(model)
        self._attention = AttentionPlug(model, self.layers)
        self._fused = FusedKernels(model, self._attention.modules)
        self.uses_our_attention = self._attention.fits

    def refused_options(self, options: ModelOptions) -> list[str]:
        return [] if self._attention.takes_kernel_options else options.kernel_options()

    def window_read_by(self, layer: int) -> int | None:
        return self.windows[layer] if self.uses_our_attention else None

    def forward(self, batch: Batch, store: Store, options: ModelOptions, source: Any = None) -> Tensor | None:
        cache = _StoreAsCache(None if self.uses_our_attention else store, batch)
        kwargs: dict[str, Any] = {self._cache_keyword: cache}
        if self._takes_positions:
            kwargs["position_ids"] = batch.positions
        with Overrides() as overrides:
            if self.uses_our_attention:
                self._attention.apply(overrides, store, options, batch.is_prefill)
                # A model builds no mask if it is given one of four dimensions. Nothing reads this one.
                kwargs["attention_mask"] = batch.tokens.new_zeros(
                    len(batch.tokens), 1, 1, 1, dtype=self.model.dtype
                )
            else:
                kwargs["attention_mask"] = self._set_masks(batch, overrides)
            self._fused.apply(overrides, options)
            for module, twin in self._rotaries.items():
                overrides.function(module, "forward", twin.forward)
            for block in self._routed:
                overrides.function(block, "forward", functools.partial(mix_experts, block))
            output = self.call_model(batch, options, overrides, **kwargs)
        return None if output is None else batch.pick_last(output.logits).flatten(0, 1)

    def _set_masks(self, batch: Batch, overrides: Overrides) -> Tensor | None:
        """Return the mask for the model, and give the layers that need another one theirs."""
        if uses_alibi(self.model.config):
            # Given no mask, these derive ALiBi from the columns, which is right here. Falcon folds it
            # into the mask that it builds, so that one is narrowed and not replaced.
            hidden = ~batch.visible()
            narrow = functools.cache(lambda mask: torch.where(hidden, torch.finfo(mask.dtype).min, mask))
            for layer in self.layers:
                overrides.argument(layer, "attention_mask", narrow)
            return None
        masks = self.give_masks(batch, overrides)
        return next(iter(masks.values()))
