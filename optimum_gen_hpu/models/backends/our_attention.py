"""Our attention over the cache, for each call that a model makes of transformers' attention function."""

import dataclasses
import threading
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel

from optimum_gen_hpu.attention import sparse
from optimum_gen_hpu.attention.access import CacheAccess
from optimum_gen_hpu.attention.functions import Scoring
from optimum_gen_hpu.cache.layout import LayerShape
from optimum_gen_hpu.cache.storage import KEYS, VALUES
from optimum_gen_hpu.models.families import rank_count
from optimum_gen_hpu.models.inspect.survey import AttentionCall
from optimum_gen_hpu.models.patches.attention import plug
from optimum_gen_hpu.models.patches.indexers import Compressed, Indexing
from optimum_gen_hpu.models.patches.overrides import Overrides

from .base import Batch, ModelOptions, Speedup
from .latent import LatentAttention, is_latent, latent_shape


class _Turn(NamedTuple):
    """One of a module's calls."""

    layer: int  # of the cache
    writes: bool
    index_layer: int | None  # the one for its indexer's keys


class OurAttention:
    """With `caches_latents`, a layer that has a latent stores that, and not its keys and values."""

    def __init__(self, model: PreTrainedModel, calls: Sequence[AttentionCall], caches_latents: bool) -> None:
        config = model.config.get_text_config()
        self.takes_kernel_options = not any(call.softcap for call in calls)
        self.cache_shapes: list[LayerShape] = []
        self._caps_scores = config._attn_implementation == "eager"  # transformers' SDPA ignores a soft cap
        # Qwen2's scores are too large for 16 bits, and vllm-gaudi keeps them in float32 too.
        self.wide_scores = config.model_type.startswith("qwen2")
        self._latent_modules = {call.module for call in calls if caches_latents and is_latent(call)}
        self.query_heads = max(call.query_heads for call in calls)
        self._ranks = rank_count(model)
        self._turns: defaultdict[nn.Module, list[_Turn]] = defaultdict(list)
        layers: list[int] = []
        for call in calls:
            if call.source is None:
                has_latent = call.module in self._latent_modules
                self.cache_shapes.append(latent_shape(call) if has_latent else call.shape)
            layers.append(len(self.cache_shapes) - 1 if call.source is None else layers[call.source])
            index_layer = None
            if call.index_keys is not None:
                index_layer = len(self.cache_shapes)
                self.cache_shapes.append(call.index_keys)
            self._turns[call.module].append(_Turn(layers[-1], call.source is None, index_layer))

    def apply(
        self,
        overrides: Overrides,
        batch: Batch,
        store: CacheAccess,
        options: ModelOptions,
        turned_off: Collection[Speedup],
        indexing: Indexing,
    ) -> None:
        chosen: Tensor | None = None  # by the latest indexer
        turns = {module: iter(listed) for module, listed in self._turns.items()}
        latents = {module: LatentAttention(module, batch, overrides) for module in self._latent_modules}
        tempered = [module for module in turns if _has_temperature(module)]

        def attend(
            module: nn.Module,
            query: Tensor,
            keys: Tensor,
            values: Tensor,
            _: object,
            settings: dict[str, Any],
        ) -> Tensor:
            nonlocal chosen
            layer, writes, index_layer = next(turns[module])
            scoring = self._scoring(options, turned_off, batch.is_prefill, store.in_fp8, query, settings)
            if module in tempered:
                query = _with_temperature(module, query, batch.positions)
            search, compressed = indexing.take(keys, settings)
            if search is not None and index_layer is not None:
                chosen = self._choose(store, index_layer, search, batch)
            own = None if search is None else chosen
            if compressed is not None:
                return _attend_compressed(store, layer, query, compressed, own, batch.positions, scoring)
            if module in latents:
                return latents[module].attend(store, layer, query, keys, values, own, scoring)
            if writes:
                store.write(layer, KEYS, keys)
                store.write(layer, VALUES, values)
            if own is not None:
                return sparse.attend(
                    store, layer, query, [keys, values], own, scoring, value_size=values.shape[3]
                )
            return store.attend(layer, query, keys, values, scoring)

        for module in turns:
            plug(module, attend, overrides)
        for module in tempered:
            overrides.attribute(module, "attn_temperature_tuning", _TrueElsewhere())

    def _choose(self, store: CacheAccess, layer: int, search: sparse.Search, batch: Batch) -> Tensor | None:
        """None for a prompt so short that every query would choose all that it sees."""
        store.write(layer, KEYS, search.keys)
        if batch.fresh and search.keys.shape[2] <= search.budget:
            return None
        return sparse.choose(store, layer, search, batch.positions, self._ranks)

    def _scoring(
        self,
        options: ModelOptions,
        turned_off: Collection[Speedup],
        prefill: bool,
        in_fp8: bool,
        query: Tensor,
        settings: dict[str, Any],
    ) -> Scoring:
        flash = options.use_flash_attention
        narrow_softmax = options.attn_softmax_bf16 and not flash
        softcap = settings.get("softcap") if self._caps_scores else None  # the kernel has none
        wide_scores = self.wide_scores and not narrow_softmax
        sinks = settings.get("s_aux")
        # The kernel would need a copy of the context with a sink, or widened from FP8. Its float32 softmax is
        # known to work in prefill only.
        suits_a_step = not (in_fp8 or wide_scores)
        has_kernel = not narrow_softmax and softcap is None and Speedup.ATTENTION not in turned_off
        return Scoring(
            settings.get("scaling") or query.shape[3] ** -0.5,
            fused=has_kernel and (prefill or flash or (suits_a_step and sinks is None)),
            fuses_partials=has_kernel and (prefill or suits_a_step) and Speedup.STATISTICS not in turned_off,
            softcap=softcap,
            wide_scores=wide_scores,
            narrow_softmax=narrow_softmax,
            fast_softmax=prefill and flash and options.flash_attention_fast_softmax,
            is_step=not prefill,
            sinks=sinks,
        )


def _attend_compressed(
    store: CacheAccess,
    layer: int,
    query: Tensor,
    compressed: Compressed,
    chosen: Tensor | None,
    positions: Tensor,
    scoring: Scoring,
) -> Tensor:
    entries = compressed.entries
    store.write(layer, KEYS, entries)
    window = sparse.window_piece(compressed.latents, positions, compressed.window)
    scoring = dataclasses.replace(scoring, fused=False)  # as for any latent, whose heads all share one key
    return sparse.attend(
        store, layer, query, [entries], chosen, scoring, value_size=entries.shape[3], window=window
    )


class _TrueElsewhere:
    """A flag that is off in the thread that made it."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def __bool__(self) -> bool:
        return threading.get_ident() != self._thread


def _has_temperature(module: nn.Module) -> bool:
    """Llama 4 sharpens far queries by the cache's length, which is one number for all rows."""
    return bool(getattr(module, "attn_temperature_tuning", False)) and not getattr(module, "use_rope", True)


def _with_temperature(module: Any, query: Tensor, positions: Tensor) -> Tensor:
    spans = ((positions.float() + 1) / module.floor_scale).floor()
    return (query * (1 + module.attn_scale * spans.log1p())[:, None, :, None]).to(query.dtype)
