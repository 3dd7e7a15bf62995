"""The adapter for optimum-habana's decoder-only classes."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from .adapter import Adapter, ModelOptions
from .batch import Batch
from .families import decoder_layers, layer_windows
from .kv_cache import CacheAccess, Store
from .overrides import Overrides
from .positions import fixed_rotaries


class GaudiAdapter(Adapter):
    """Prefill returns keys and values, which we store. A decode step writes into the tensors it is given."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._layers = list(zip(decoder_layers(model), layer_windows(model.config), strict=False))
        self._rotaries = fixed_rotaries(model)
        self._parameters = set(inspect.signature(type(model).forward).parameters)

    def refused_options(self, options: ModelOptions) -> list[str]:
        return [name for name in options.kernel_options() if name not in self._parameters]

    def forward(self, batch: Batch, store: Store, options: ModelOptions, source: Any = None) -> Tensor:
        kwargs: dict[str, Any] = dict.fromkeys(options.kernel_options(), True)
        if "position_ids" in self._parameters:
            kwargs["position_ids"] = batch.positions
        if "lazy_mode" in self._parameters:
            # It flushes after each layer. That bounds a prefill's recipes, but would split the step's.
            kwargs["lazy_mode"] = batch.fresh
        if batch.fresh:
            kwargs["attention_mask"] = torch.ones_like(batch.tokens)  # causality hides padding on the right
        else:
            assert isinstance(store, CacheAccess)
            kwargs.update(self.step_arguments(batch, store))
        with Overrides() as overrides:
            self.correct(batch, overrides)
            output = self.call_model(batch, options, overrides, **kwargs)
        self.keep(output.past_key_values, batch, store)
        return batch.pick_last(output.logits)[:, 0].float()

    def step_arguments(self, batch: Batch, cache: CacheAccess) -> dict[str, Any]:
        past = [[_writable(cache, layer, part) for part in (0, 1)] for layer in range(len(self._layers))]
        return {
            "past_key_values": past,
            "attention_mask": batch.visible()[:, 0, 0].long(),
            "token_idx": batch.positions[0, 0] + 1,  # only selects the in-place path; see `_writable`
        }

    def keep(self, presents: Any, batch: Batch, store: Store) -> None:
        if batch.fresh:
            for layer, (keys, values) in enumerate(presents):
                store.update(layer, keys, values)

    def correct(self, batch: Batch, overrides: Overrides) -> None:
        """Mend the places where these classes depart from transformers."""
        for module, twin in self._rotaries.items():
            overrides.forward(module, twin.forward)
        if any(window for _, window in self._layers):
            # Some ignore the window; the others take it from the first row, one column too wide.
            mask = functools.cache(lambda window: batch.mask(self.model.dtype, window))
            for layer, window in self._layers:
                overrides.argument(layer, "attention_mask", lambda _, window=window: mask(window))  # type: ignore[misc]
        if self.model.config.model_type == "opt":
            # It takes a step's position from `token_idx`, which is one too many and the same for all rows.
            table = self.model.model.decoder.embed_positions
            overrides.forward(table, lambda *_: torch.embedding(table.weight, batch.positions + table.offset))


class ConcatenatingAdapter(GaudiAdapter):
    """BLOOM and GPTBigCode, whose own layouts make every step copy the cache anyway.

    They get all columns but the last as the past, and append the new token there. We store that column.
    """

    def step_arguments(self, batch: Batch, cache: CacheAccess) -> dict[str, Any]:
        past = [
            self._to_layout(cache.read(layer, 0)[:, :, :-1], cache.read(layer, 1)[:, :, :-1])
            for layer in range(len(self._layers))
        ]
        columns = torch.arange(batch.length, device=batch.tokens.device)
        visible = (columns < batch.positions) | (columns == batch.length - 1)
        return {"past_key_values": past, "attention_mask": visible.long()}

    def keep(self, presents: Any, batch: Batch, store: Store) -> None:
        rows, new = batch.tokens.shape
        for layer, present in enumerate(presents):
            keys, values = self._from_layout(present, rows)
            store.update(layer, keys[:, :, -new:], values[:, :, -new:])

    def correct(self, batch: Batch, overrides: Overrides) -> None:
        if self.model.config.model_type != "bloom" or batch.fresh:
            return

        @functools.cache
        def move_last_column(alibi: Tensor) -> Tensor:  # [B * heads, 1, length]
            by_row = alibi.view(batch.tokens.shape[0], -1, batch.length)
            own = by_row.gather(2, batch.positions[:, :, None].expand(-1, by_row.shape[1], 1))
            return torch.cat([by_row[:, :, :-1], own], 2).view(alibi.shape)

        for layer, _ in self._layers:
            overrides.argument(layer, "alibi", move_last_column)

    def _to_layout(self, keys: Tensor, values: Tensor) -> Any:
        if self.model.config.model_type == "bloom":
            return keys.flatten(0, 1).transpose(1, 2), values.flatten(0, 1)
        fused = torch.cat([keys, values], 3)
        return fused[:, 0] if self.model.config.multi_query else fused

    def _from_layout(self, present: Any, rows: int) -> tuple[Tensor, ...]:
        if self.model.config.model_type == "bloom":
            return present[0].transpose(1, 2).unflatten(0, (rows, -1)), present[1].unflatten(0, (rows, -1))
        return tuple((present[:, None] if self.model.config.multi_query else present).chunk(2, dim=3))


def _writable(cache: CacheAccess, layer: int, part: int) -> Tensor:
    """A view of the cache whose `index_copy_` writes each row at its own position, on the cache itself.

    The model would write one column for all rows, and through the view, which graphs do not support.
    """
    view = cache.read(layer, part)

    def write(dim: int, index: Tensor, states: Tensor) -> Tensor:
        cache.write(layer, part, states)
        return cache.read(layer, part)

    view.index_copy_ = write  # type: ignore[method-assign, assignment]
    return view
