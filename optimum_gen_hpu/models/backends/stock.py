"""The backend for decoder-only models that take a transformers `Cache`."""

import functools

import torch
from torch import Tensor
from transformers import PreTrainedModel

from optimum_gen_hpu.attention.access import CacheAccess, Store
from optimum_gen_hpu.models.code import forward_parameters
from optimum_gen_hpu.models.inspect.survey import Description
from optimum_gen_hpu.models.media import feed_media
from optimum_gen_hpu.models.moe.forms import can_skip_kernel, copied_bytes
from optimum_gen_hpu.models.patches.attention import CausalBuffers
from optimum_gen_hpu.models.patches.cache_view import CacheView
from optimum_gen_hpu.models.patches.indexers import Indexing
from optimum_gen_hpu.models.patches.overrides import Overrides
from optimum_gen_hpu.models.patches.positions import PositionEmbeddings
from optimum_gen_hpu.models.patches.rewrites import Rewrites, call_arguments
from optimum_gen_hpu.models.patches.rotary import RotaryTables
from optimum_gen_hpu.models.patches.scans import Scans
from optimum_gen_hpu.models.quant.weights import Int4Weight, has_fp8_weights, sharing_rounded_inputs

from .base import Batch, DecoderOnlyBackend, ModelOptions, Speedup
from .fused import FusedKernels
from .our_attention import OurAttention
from .static_scales import StaticScales


class StockBackend(DecoderOnlyBackend):
    """Runs transformers' code with our `attention`, or with the model's own if that is None."""

    takes_chunks = True

    def __init__(
        self,
        model: PreTrainedModel,
        description: Description,
        rewrites: Rewrites,
        attention: OurAttention | None,
    ) -> None:
        super().__init__(model, description)
        self.uses_our_attention = attention is not None
        self.has_wide_scores = attention is not None and attention.wide_scores
        self.cache_shapes = attention.cache_shapes if attention else list(description.own_shapes.values())
        self.state_shapes = description.states
        self.takes_back_drafts = description.keeps_each_state
        is_passed_on = attention is None or description.attends_to_cache
        self.stores_as_stock = is_passed_on and self._has_stock_shapes(description)
        self.language_model = description.language_model if attention else None
        self.logits_size = description.logits_size
        self.rewrites = rewrites
        # Gemma 4 needs the ids too, and would search its vocabulary for them.
        self.takes_embeds = not any(hasattr(module, "get_per_layer_inputs") for module in model.modules())
        self._attention = attention
        self._cache_layers = {index: layer for layer, index in enumerate(description.own_shapes)}
        takes_positions = "position_ids" in forward_parameters(model)
        self._positions = None if takes_positions else PositionEmbeddings(model)
        has_positions = self._positions is None or self._positions.taking_positions
        has_alibi = getattr(model.config, "alibi", not has_positions)
        has_windows = any(reach.window for reach in self.reaches)
        self._has_alibi = bool(has_alibi and attention is None and self.cache_shapes and not has_windows)
        if self._has_alibi:
            self.max_length = (
                None  # ALiBi takes the fed tokens for the last columns, so padding needs room too
            )
        self._rotaries = description.rotaries
        self._causal_buffers = None if attention else CausalBuffers(model)
        self._fused = FusedKernels(model, [call.module for call in description.attention_calls])
        norms = self._fused.norms if has_fp8_weights(model) else ()
        size = (self.text_config.hidden_size,)
        self._static_scales = StaticScales([norm for norm in norms if norm.weight.shape == size])
        self._scans = Scans(list(model.modules()))
        self.speedups = self._fused.speedups | (
            {Speedup.STATISTICS, Speedup.ATTENTION} if attention else set()
        )
        if any(use_kernel for _, use_kernel in rewrites.moe_layers):
            self.speedups.add(Speedup.EXPERTS)
        if any(use_kernel and can_skip_kernel(layer.experts()) for layer, use_kernel in rewrites.moe_layers):
            self.speedups.add(Speedup.EXPERT_PRODUCTS)

    @property
    def query_heads(self) -> int:
        return self._attention.query_heads if self._attention else super().query_heads

    @property
    def copied_bytes(self) -> int:
        allows_kernel = Speedup.EXPERTS not in self.turned_off
        copies = [
            copied_bytes(moe_layer.experts(), use and allows_kernel)
            for moe_layer, use in self.rewrites.moe_layers
        ]
        packed = (module for module in self.model.modules() if isinstance(module, Int4Weight))
        copies += [weight.nbytes for weight in packed if len(weight.shape) == 2]  # stacks are counted above
        return max(copies, default=0)

    def rotary_tables(self, length: int) -> RotaryTables:
        return self._rotaries.tables(length, self.model.device, takes_media=self.language_model is not None)

    def overwritten(self) -> str | None:
        if self._rotaries.are_stale():
            return "inv_freq"
        return "norm.weight" if self._static_scales.are_stale() else None

    def refused_options(self, options: ModelOptions) -> list[str]:
        return [] if self._attention and self._attention.takes_kernel_options else options.kernel_options()

    def why_no_beams(self, columns: int) -> str | None:
        if self._has_alibi and self.model.config.model_type != "bloom":
            return "it folds ALiBi into its mask"
        # Some models keep a causal mask of their own, with a column for each position.
        if self._attention is None and columns > (self.max_length or columns):
            return f"its own attention takes {self.max_length} keys at most"
        return super().why_no_beams(columns)

    def forward(
        self, batch: Batch, store: Store, options: ModelOptions, source: object = None
    ) -> Tensor | None:
        def update(index: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            return store.update(self._cache_layers[index], keys, values)

        # ALiBi comes from the cache's length, which is right only because it counts the columns.
        length = batch.length if self._has_alibi else batch.feigned_length or batch.length
        cache = CacheView(batch.tokens.shape[1], length, None if self._attention else update, batch.states)
        positions = batch.positions if batch.position_ids is None else batch.position_ids
        kwargs = call_arguments(self.model, cache, positions)
        with Overrides() as overrides:
            self.rewrites.apply(
                overrides,
                allows_kernel=Speedup.EXPERTS not in self.turned_off,
                may_skip_kernel=Speedup.EXPERT_PRODUCTS not in self.turned_off,
                is_one_token=not batch.is_prefill and batch.tokens.shape[1] == 1,
            )
            if self._attention is not None:
                assert isinstance(store, CacheAccess)
                indexing = Indexing(self.rewrites.indexers, overrides, cache, batch.positions, batch.states)
                self._attention.apply(overrides, batch, store, options, self.turned_off, indexing)
                # A model builds no mask if it is given one of four dimensions. Nothing reads this one.
                kwargs["attention_mask"] = batch.tokens.new_zeros(
                    len(batch.tokens), 1, 1, 1, dtype=self.model.dtype
                ).expand(-1, -1, batch.tokens.shape[1], -1)
            elif self.cache_shapes:
                kwargs["attention_mask"] = self._set_masks(batch, overrides)
            if self._positions is not None:
                self._positions.feed(overrides, positions)
            if self._causal_buffers is not None:
                self._causal_buffers.apply(overrides)
            self._scans.apply(overrides, batch.states)
            if batch.media:
                assert self.language_model is not None
                feed_media(self.language_model, batch.media, overrides)
            self._fused.apply(overrides, options, batch.positions, self.turned_off)
            self._static_scales.apply(overrides, overrides.enter_context(sharing_rounded_inputs()))
            self._rotaries.apply(overrides, batch.rotary_tables, clamps=self.is_sparse)
            output = self.call_model(batch, options, overrides, **kwargs)
        return None if output is None else batch.pick_last(output.logits).flatten(0, 1)

    def _set_masks(self, batch: Batch, overrides: Overrides) -> Tensor | None:
        """Return the mask for the model, and give the layers that need another one theirs."""
        if self._has_alibi:
            # Given no mask, these derive ALiBi from the columns, which is right here. Falcon folds it
            # into the mask that it builds, so that one is narrowed and not replaced.
            hidden = ~batch.visible()
            narrow = functools.cache(lambda mask: torch.where(hidden, torch.finfo(mask.dtype).min, mask))
            for layer in self.layers:
                overrides.argument(layer, "attention_mask", narrow)
            if batch.tree is not None:
                by_position = functools.cache(functools.partial(_at_positions, batch.key_positions()))
                for layer in self.layers:
                    overrides.argument(layer, "alibi", by_position)
            return None
        mask = next(iter(self.give_masks(batch, overrides).values()))
        if batch.feigned_length:
            # Some models check its width against the cache's length. The layers still get the true one.
            return mask[..., :1].expand(-1, -1, -1, batch.feigned_length)
        return mask


def _at_positions(positions: Tensor, alibi: Tensor) -> Tensor:
    """BLOOM's [B x heads, 1, L] bias, for columns that hold the tokens of these [B, L] positions."""
    by_row = alibi.view(len(positions), -1, alibi.shape[2])
    return by_row.gather(2, positions[:, None].expand_as(by_row)).view_as(alibi)
