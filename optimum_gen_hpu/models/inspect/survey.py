"""Describes a decoder-only model by watching it run two tokens. It reads no value, so it needs no weights.

What a short pass cannot show comes from the config, and what we do not understand there is refused.
"""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import PretrainedConfig, PreTrainedModel

from optimum_gen_hpu.attention.sparse import Search
from optimum_gen_hpu.cache.groups import Reach
from optimum_gen_hpu.cache.layout import LayerShape
from optimum_gen_hpu.cache.recurrent import StateKey, StateShape
from optimum_gen_hpu.compat import mixers, versions
from optimum_gen_hpu.errors import Refusal
from optimum_gen_hpu.models.code import is_library_code, post_hooks
from optimum_gen_hpu.models.families import position_limit
from optimum_gen_hpu.models.patches.attention import hides_nothing, is_pluggable, plug
from optimum_gen_hpu.models.patches.cache_view import CacheView
from optimum_gen_hpu.models.patches.indexers import SPARSE_LAYER_TYPES, Compressed, Indexing
from optimum_gen_hpu.models.patches.overrides import Arguments, Overrides
from optimum_gen_hpu.models.patches.rewrites import TOKEN_ID, Rewrites, bypass_graph_wrappers, call_arguments
from optimum_gen_hpu.models.patches.rotary import Rotaries
from optimum_gen_hpu.models.patches.scans import Scans
from optimum_gen_hpu.runtime.tracing import end_region

from .masks import MaskRecorder, MaskRule, check_mask_is_passed_on

_TOKENS = 2  # one would take a recurrent layer's path for a step
# Tensors that an attention function may be given. Ours applies the sinks, and needs none of the others.
_KNOWN_TENSORS = {"s_aux", "position_ids", "cache_position"}
# With these settings, a model's own attention function does more than its arguments say.
_UNUSUAL_SCORING = ("reorder_and_upcast_attn", "scale_attn_by_inverse_layer_idx")
_SHARED_CACHE = "its layers share or reuse their cache in a way that we cannot follow"
_SPAN_SETTING = re.compile(r"window|(?<!mamba_)chunk|index_top|max_seq_len")


class AttentionCall(NamedTuple):
    """One call of transformers' attention function in a forward pass."""

    module: nn.Module
    query_heads: int
    shape: LayerShape  # of the keys and values that it is given
    source: int | None  # an earlier call whose keys and values these are
    softcap: bool
    index_keys: LayerShape | None = None  # of its own indexer. A sparse layer may use an earlier layer's.


@dataclass(frozen=True)
class Description:
    """What the step needs to know about a decoder-only model."""

    layer_paths: Sequence[str]  # the names of the decoder's layers
    reaches: Sequence[Reach]  # by layer
    logits_size: int
    # Empty unless our attention can take the place of all of the model's.
    attention_calls: Sequence[AttentionCall]
    # What the model's own attention hands to its cache, by the index that it gives.
    own_shapes: Mapping[int, LayerShape]
    own_attention_fault: str | None  # why that attention cannot run on our cache
    states: Mapping[StateKey, StateShape]  # of recurrent layers
    keeps_each_state: bool  # all of those can give the state after each token, as drafts need
    language_model: nn.Module | None  # the decoder, if a wrapper feeds it images or sounds
    attends_to_cache: bool  # each call gets the very keys and values that a layer of its own has just cached
    rotaries: Rotaries


class _Call(NamedTuple):
    module: nn.Module
    query_heads: int
    keys: Tensor
    values: Tensor
    mask: Tensor | None
    settings: dict[str, object]
    search: Search | None
    compressed: Compressed | None

    @property
    def is_sparse(self) -> bool:
        return self.search is not None or self.compressed is not None


class _StateProbe:
    """Notes the shapes of recurrent states, as a sequence's first pass writes them."""

    def __init__(self, real: Tensor) -> None:
        self.real = real
        self.by_token = True
        self.keeps_each_state = True
        self.shapes: dict[StateKey, StateShape] = {}
        self._is_scanned = False

    def note_scan(self) -> None:
        self._is_scanned = True

    def read(self, key: StateKey) -> None:
        return None

    def write(self, key: StateKey, state: Tensor | Sequence[Tensor]) -> None:
        if isinstance(state, Tensor) or len(state) != _TOKENS:
            self.keeps_each_state = False
        state = state if isinstance(state, Tensor) else state[-1]
        if not self._is_scanned:
            raise Refusal("it has a recurrent state that we cannot keep padding out of")
        self._is_scanned = False
        self.shapes[key] = StateShape(tuple(state.shape[1:]), state.dtype)

    def extend(self, key: StateKey, inputs: Tensor, kept: int) -> Tensor:
        self.shapes[key] = StateShape((inputs.shape[1], kept), inputs.dtype)
        return nn.functional.pad(inputs, (kept, 0))


class Survey:
    def __init__(self, model: PreTrainedModel, rewrites: Rewrites) -> None:
        self._model = model
        self._config = model.config.get_text_config()
        self._rewrites = rewrites
        self._rotaries = Rotaries(model)
        self._layer_inputs: dict[str, list[object]] = {}  # by path, for each listed module that ran
        self._calls: list[_Call] = []
        self._updates: list[tuple[int, LayerShape]] = []
        self._updates_attended = 0  # those that a call of the attention function has followed
        self._is_update_pending = False
        self._is_cache_given = False
        self._cached: list[tuple[Tensor, Tensor]] = []

    def describe(self) -> Description:
        tokens = torch.full((1, _TOKENS), TOKEN_ID, device=self._model.device)
        states = _StateProbe(tokens == TOKEN_ID)
        with Overrides() as overrides:
            self._masks = MaskRecorder(self._model, overrides)
            logits = self._run(tokens, states, overrides)
        if not (self._calls or self._updates or states.shapes):
            raise Refusal("it keeps nothing in the cache that it is given")
        self._rotaries.learn()
        self._rewrites.isolates_experts = bool(states.shapes)
        sparse = sum(call.is_sparse for call in self._calls)
        if sparse != sum(
            kind in SPARSE_LAYER_TYPES for kind in getattr(self._config, "layer_types", None) or ()
        ):
            raise Refusal("it has sparse attention of a kind that we do not know")
        paths = self._layer_paths()
        if not self._is_cache_given:
            mixers.check_each_has_a_state(paths, states.shapes)
        reaches = [self._layer_reach(self._layer_inputs[path]) for path in paths]
        calls = self._attention_calls() if self._can_plug() else []
        if self._calls or self._updates:
            is_library = all(is_library_code(type(call.module)) for call in calls)
            is_understood = is_library and bool(calls and (self._masks.rules or sparse))
            self._check_spans([*reaches, *(call.shape.reach for call in calls)], is_understood)
            check_mask_is_passed_on(self._model, paths[0], self._rewrites)
        own_shapes = dict(self._updates)
        is_one_to_one = len(own_shapes) == len(self._updates) >= len(self._calls)
        fault = None if is_one_to_one else _SHARED_CACHE
        attended = [(id(call.keys), id(call.values)) for call in self._calls]
        return Description(
            layer_paths=paths,
            reaches=reaches,
            logits_size=logits.shape[-1],
            attention_calls=calls,
            own_shapes=own_shapes,
            own_attention_fault="our attention cannot take the place of its sparse attention"
            if sparse
            else fault,
            states=states.shapes,
            keeps_each_state=states.keeps_each_state,
            language_model=None if self._config is self._model.config else self._decoder(paths[0]),
            attends_to_cache=attended == [(id(keys), id(values)) for keys, values in self._cached],
            rotaries=self._rotaries,
        )

    def _run(self, tokens: Tensor, states: _StateProbe, overrides: Overrides) -> Tensor:
        model = self._model
        modules = list(model.modules())
        for path, layer in _listed_modules(model):
            overrides.arguments(layer, functools.partial(self._enter_layer, path))
        pluggable = list(filter(is_pluggable, modules))
        # Only the model's eager attention returns the weights, which a hook on it is there to read.
        is_watched = self._config._attn_implementation == "eager" and any(map(post_hooks, pluggable))
        for module in () if is_watched else filter(hides_nothing, pluggable):
            plug(module, self._attend, overrides)
        Scans(modules).apply(overrides, states, states.note_scan)
        self._rotaries.watch(overrides)
        bypass_graph_wrappers(model, overrides)
        real_forms = self._rewrites.apply(overrides)
        cache = CacheView(_TOKENS, _TOKENS, self._update, states)
        positions = torch.arange(_TOKENS, device=tokens.device)[None]
        self._indexing = Indexing(self._rewrites.indexers, overrides, cache, positions, states, checks=True)
        arguments = call_arguments(model, cache, positions)
        self._is_cache_given = arguments["use_cache"]
        output = model(input_ids=tokens, return_dict=True, **arguments)
        self._rewrites.needs_real_forms = real_forms.used
        return output.logits

    def _enter_layer(self, path: str, args: tuple[object, ...], kwargs: dict[str, object]) -> Arguments:
        end_region()
        self._layer_inputs[path] = tree_leaves((args, kwargs))
        return args, kwargs

    def _update(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self._updates.append((layer, _shape_of(keys, values)))
        self._cached.append((keys, values))
        self._is_update_pending = True
        return keys, values

    def _attend(
        self,
        module: nn.Module,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None,
        settings: dict[str, object],
    ) -> Tensor:
        self._calls.append(
            _Call(module, query.shape[1], keys, values, mask, settings, *self._indexing.take(keys, settings))
        )
        self._updates_attended += self._is_update_pending
        self._is_update_pending = False
        return values.new_zeros(*query.shape[:3], values.shape[3])

    def _layer_paths(self) -> list[str]:
        """The longest list of modules that ran."""
        lists: dict[str, list[str]] = {}
        for path in self._layer_inputs:
            lists.setdefault(path.rpartition(".")[0], []).append(path)
        if not lists:
            raise Refusal("it has no list of layers")
        return max(lists.values(), key=len)

    def _layer_reach(self, inputs: Sequence[object]) -> Reach:
        # The first mask counts, because one for cross-attention may follow it.
        return next(filter(None, map(self._masks.rule_of, inputs)), MaskRule()).reach

    def _can_plug(self) -> bool:
        """Whether all attention goes through transformers' attention function, in a form that ours has."""
        config = self._config
        if self._updates_attended < len(self._updates) or not getattr(config, "scale_attn_weights", True):
            return False
        if any(getattr(config, name, None) for name in _UNUSUAL_SCORING):
            return False
        for call in self._calls:
            tensors = {name for name, value in call.settings.items() if isinstance(value, Tensor)}
            has_own_mask = self._masks.rules and self._masks.rule_of(call.mask) is None and not call.is_sparse
            if tensors - _KNOWN_TENSORS or has_own_mask or call.settings.get("dropout"):
                return False
        return all(call.keys.shape[2] == _TOKENS or call.compressed for call in self._calls)

    def _attention_calls(self) -> list[AttentionCall]:
        calls: list[AttentionCall] = []
        for call in self._calls:
            shape = _shape_of(call.keys, call.values, (self._masks.rule_of(call.mask) or MaskRule()).reach)
            index_keys = None
            if call.compressed is not None:
                shape = shape._replace(value_size=0, stride=call.compressed.stride)
            if (search := call.search) is not None:
                shape = shape._replace(chosen=search.most_chosen)
                if not any(earlier.search is search for earlier in self._calls[: len(calls)]):
                    _, heads, _, size = search.query.shape
                    index_keys = LayerShape(1, size, 0, shape.dtype, stride=search.stride, index_heads=heads)
            shares = (
                earlier.keys is call.keys and earlier.values is call.values and known.shape == shape
                for earlier, known in zip(self._calls, calls, strict=False)
            )
            source = next((index for index, is_shared in enumerate(shares) if is_shared), None)
            has_softcap = call.settings.get("softcap") is not None
            calls.append(AttentionCall(call.module, call.query_heads, shape, source, has_softcap, index_keys))
        return calls

    def _check_spans(self, reaches: Sequence[Reach], is_understood: bool) -> None:
        """Refuse a setting that may limit attention at long positions, and that no mask accounts for.

        Where transformers' own layers have shown us all of their masks, only its cache could act on one.
        """
        config = self._config
        windows = {reach.window for reach in reaches}
        windows |= {call.compressed.window for call in self._calls if call.compressed}
        if any(rule.reach.window not in {None, *windows} for rule in self._masks.rules) and not is_understood:
            raise Refusal("it makes a mask for a window, and we cannot tell which layers use it")
        limit = position_limit(config)
        for name, span in (versions.cache_spans(config) if is_understood else _spans(config)).items():
            if span not in windows and (limit is None or span < limit):
                raise Refusal(f"its attention may act on `{name}={span}`, which a short check cannot show")

    def _decoder(self, layer_path: str) -> nn.Module | None:
        """The innermost model that holds the layers."""
        names = layer_path.split(".")
        parents = (
            self._model.get_submodule(".".join(names[:depth])) for depth in range(len(names) - 1, 0, -1)
        )
        return next((parent for parent in parents if isinstance(parent, PreTrainedModel)), None)


def _listed_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The members of the outermost module lists."""
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList):
            yield path + name, child
        else:
            yield from _listed_modules(child, f"{path}{name}.")


def _shape_of(keys: Tensor, values: Tensor, reach: Reach = Reach()) -> LayerShape:  # noqa: B008
    if keys.dim() != 4 or keys.shape[:3] != values.shape[:3]:
        raise Refusal("its keys and values are not [batch, heads, tokens, size]")
    return LayerShape(keys.shape[1], keys.shape[3], values.shape[3], values.dtype, reach)


def _spans(config: PretrainedConfig) -> dict[str, int]:
    """The settings whose names suggest that they limit how far attention reaches."""
    settings = {name: value for name, value in vars(config).items() if type(value) is int and value > 0}
    if getattr(config, "use_sliding_window", None) is False:
        settings.pop("sliding_window", None)
        settings.pop("max_window_layers", None)
    return {name: value for name, value in settings.items() if _SPAN_SETTING.search(name)}
