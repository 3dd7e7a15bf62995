"""The cache that a call returns. It records its tokens, and copies keys and values only when it is used.

When another call needs that place, those of a cache that has been used are copied out. The others are
dropped, and computed again if they are wanted after all. So a cache that is never used costs nothing.
"""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, SupportsIndex

import numpy as np
import torch
from torch import Tensor
from transformers import (
    Cache,
    DynamicCache,
    EncoderDecoderCache,
    GenerationConfig,
    PretrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_outputs import BaseModelOutput

from optimum_gen_hpu import runtime as runtimes
from optimum_gen_hpu.cache.groups import RowPages
from optimum_gen_hpu.cache.storage import KVCache
from optimum_gen_hpu.cache.transfer import Columns, Contents, read_rows
from optimum_gen_hpu.compat import unpatched, versions
from optimum_gen_hpu.execution.buckets import Buckets
from optimum_gen_hpu.execution.runner import ModelRunner
from optimum_gen_hpu.models.backends.base import ModelBackend
from optimum_gen_hpu.models.lora.layers import lora_layers
from optimum_gen_hpu.models.media import Media
from optimum_gen_hpu.models.patches.forms import WithoutFallbacks
from optimum_gen_hpu.models.patches.overrides import Overrides
from optimum_gen_hpu.models.patches.rewrites import bypass_graph_wrappers
from optimum_gen_hpu.runtime.device import Runtime

from .inputs import Ragged, is_audio


class Home(NamedTuple):
    cache: weakref.ref[KVCache]
    rows: Sequence[RowPages]
    window_margin: int


def _gone() -> None:
    """What a weak reference returns once its object has been deleted."""


@dataclass(frozen=True)
class Origin:
    """All but the tokens that the keys and values depend on. It does not keep the model alive."""

    model: Callable[[], PreTrainedModel | None]
    backend: Callable[[], ModelBackend | None]
    is_portable: bool  # the backend stores what transformers' cache would
    version: object  # of the model, which differs after a change
    loras: Sequence[Hashable]  # by row
    named_layers: Sequence[str] = ()  # that were given `adapter_names`
    adapter_names: Sequence[str] = ()  # by row
    media: Sequence[Media | None] = ()  # by row
    media_inputs: Mapping[str, object] = field(default_factory=dict)
    embeds: Tensor | None = None  # [B, W, hidden] that stood for the first ids
    source: Ragged | None = None  # the encoder's input, or its output if `is_encoded`
    is_encoded: bool = False
    mode: Hashable = None  # as `mode_of` gives it
    why_not_computed: str | None = None  # a prefill would give other keys and values than the steps did

    def repeated(self, times: int) -> "Origin":
        """For so many rows of each prompt."""
        by_row = {
            name: [value for value in getattr(self, name) for _ in range(times)]
            for name in ("loras", "adapter_names", "media")
        }
        embeds = None if self.embeds is None else self.embeds.repeat_interleave(times, 0)
        source = self.source and self.source.repeated(times)
        return replace(self, **by_row, embeds=embeds, source=source)  # type: ignore[arg-type]


@dataclass(eq=False)
class Past:
    ids: Ragged  # [B, W]: a call's output but for its last column, as transformers' cache covers it
    origin: Origin
    stored: Sequence[int]  # by row: the leading tokens whose keys and values are kept
    home: Home | None = None
    copy: Contents | None = None  # in the columns of `ids`, once it has been evicted
    is_wanted: bool = False
    is_shared: bool = False  # by copies of its cache
    # By row, if windows or recurrent states have moved on: fewer tokens than these cannot be reused.
    fewest: Sequence[int] = ()
    sliding_config: PretrainedConfig | None = None  # if transformers' cache is to have sliding layers
    _held: KVCache | None = None

    def want(self) -> None:
        """From now on its keys and values are kept, even if the model is deleted."""
        self.is_wanted = True
        self._held = self.home.cache() if self.home else None

    def is_in(self, runner: ModelRunner) -> bool:
        return self.home is not None and self.home.cache() is runner.cache

    def known_columns(self) -> int:
        """Those that it can give transformers' layout. A row that ended early lacks those of its padding."""
        has_tensors = self.copy is not None or (self.home is not None and self.home.cache() is not None)
        # After an image, a model keeps state of its own, such as the shift of its positions.
        if not has_tensors or not self.origin.is_portable or any(self.origin.media):
            return 0
        known = int((self.ids.real.cumsum(1) <= np.array(self.stored)[:, None]).all(0).sum())
        if not any(self.fewest):
            return known
        has_windows = (self.ids.real[:, :known].sum(1) >= self.fewest).all()
        return known if has_windows and self.sliding_config is not None else 0

    def contents(self) -> Contents | None:
        """With a bucket of rows and of columns, or None if they are gone."""
        cache = self.home.cache() if self.home else None
        if self.home is None or cache is None:
            return self.copy
        columns = Columns.of_rows(self.ids.real, self.stored, self.home.rows)
        buckets = Buckets()
        runtime = runtimes.current()
        with runtime.launch():
            rows = buckets.rows(len(self.stored))
            return read_rows(cache, columns, self.home.window_margin, rows, buckets.length, runtime)

    def evict(self) -> None:
        """Another call needs its place in the runner's cache."""
        self.copy = self.contents() if self.is_wanted and any(self.stored) else None
        self.home = None
        self._held = None
        if self.copy is None:
            self.stored = [0] * len(self.stored)

    def tokens_only(self) -> "Past":
        """What can be pickled, and is enough for `generate()` to go on from."""
        origin = replace(self.origin, model=_gone, backend=_gone, version=None, loras=[()] * len(self.stored))
        return Past(self.ids, origin, [0] * len(self.stored))


def mode_of(model: PreTrainedModel) -> Hashable:
    """Whether it trains, and which of its LoRAs are active."""
    layers = lora_layers(model).values()
    return model.training, frozenset((layer.disable_adapters, *layer.active_adapters) for layer in layers)


class DeferredCache:
    """At the first look at its contents, it turns into the cache that transformers would have returned."""

    past: Past
    _contents: ClassVar[frozenset[str]]  # the attributes of the cache that it turns into

    def __init__(self, past: Past) -> None:
        self.__dict__["past"] = past

    def get_seq_length(self, *_: object, **__: object) -> int:
        return int(self.past.ids.real.shape[1])

    def fill(self, caller: PreTrainedModel | None = None) -> None:
        """What it lacks is computed by the model that it is being passed to, or else by its own."""
        real = _real_cache(self.past, caller)
        del self.__dict__["past"]
        self.__dict__.update(vars(real))
        object.__setattr__(self, "__class__", type(real))

    def __getattr__(self, name: str) -> Any:
        if name not in self._contents:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        self.fill()
        return getattr(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in self._contents:
            self.fill()
        object.__setattr__(self, name, value)

    def __copy__(self) -> "DeferredCache":
        """A past is never changed, only replaced, so copies share it."""
        self.past.want()
        self.past.is_shared = True
        twin = type(self)(self.past)
        twin.__dict__.update(self.__dict__)
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> "DeferredCache":
        return self.__copy__()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Saving an output never runs the model, and leaves this cache its tokens."""
        if self.past.known_columns() < self.get_seq_length():
            return type(self), (self.past.tokens_only(),)
        self.past.want()
        real = _real_cache(self.past, None)
        own = {name: value for name, value in vars(self).items() if name != "past"}
        return type(real), (), own | vars(real)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(rows={len(self.past.stored)}, tokens={self.get_seq_length()})"


class ReturnedCache(DeferredCache, DynamicCache):
    _contents = frozenset(vars(DynamicCache()))

    @classmethod
    def adopt(cls, cache: DynamicCache, past: Past) -> "ReturnedCache":
        """transformers updates the cache that it is given, and scripts count on that."""
        for name in cls._contents:
            cache.__dict__.pop(name, None)
        object.__setattr__(cache, "__class__", cls)
        cache.__dict__["past"] = past
        return cache


class ReturnedEncoderDecoderCache(DeferredCache, EncoderDecoderCache):
    """The step never continues from it, so all of it is computed at the first look."""

    _contents = frozenset(vars(EncoderDecoderCache(DynamicCache(), DynamicCache())))


def _real_cache(past: Past, caller: PreTrainedModel | None) -> Cache:
    runtime = runtimes.current()
    with runtime.launch():
        rows, width = past.ids.real.shape
        known = past.known_columns()
        if caller is past.origin.model() and caller is not None and not _is_current(past, caller, runtime):
            known = 0  # all of it comes from the model as it is now
        contents = past.contents() if known else None
        settings = {} if past.sliding_config is None else {"config": past.sliding_config}
        cache = DynamicCache(**settings) if past.origin.is_portable and not past.origin.source else None
        for index, parts in enumerate(contents.layers if contents else ()):
            assert cache is not None and contents is not None
            runtime.flush()
            if first := contents.firsts[index]:  # a sliding layer counts the columns before its window too
                parts = [torch.nn.functional.pad(part, (0, 0, first, 0)) for part in parts]
            cache.update(*(part[:rows, :, :known] for part in parts), index)
        if known == width:
            return cache
        if past.origin.why_not_computed:
            raise RuntimeError(f"This cache cannot compute what it lacks: {past.origin.why_not_computed}.")
        return _computed(past, cache, caller or _own_model(past, runtime), runtime)


def _is_current(past: Past, model: PreTrainedModel, runtime: Runtime) -> bool:
    """A model that has been disabled since is no longer watched."""
    session = getattr(model, "_session", None)
    return session is None or session.verified.is_as_at(past.origin.version)


def _own_model(past: Past, runtime: Runtime) -> PreTrainedModel:
    model = past.origin.model()
    if model is None:
        cause = "it is gone with its model, or was pickled without them"
    elif mode_of(model) != past.origin.mode:
        cause = "the model now has other active adapters, or another training mode"
    elif not _is_current(past, model, runtime):
        cause = "the model has changed since the call that returned it"
    else:
        return model
    raise RuntimeError(f"This cache cannot compute its keys and values: {cause}. generate() still takes it.")


def _computed(past: Past, cache: Cache | None, model: PreTrainedModel, runtime: Runtime) -> Cache:
    """transformers' own prefill adds what the cache lacks."""
    origin = past.origin
    twin = unpatched.on_stock_loops(model)
    twin.generation_config = GenerationConfig(max_new_tokens=1, return_dict_in_generate=True, pad_token_id=0)
    arguments = _inputs(past, model, runtime) | ({} if cache is None else {versions.CACHE_NAME: cache})
    with Overrides() as overrides:
        bypass_graph_wrappers(twin, overrides)
        if origin.media_inputs:
            overrides.enter_context(WithoutFallbacks())
        for path in origin.named_layers:
            overrides.argument(model.get_submodule(path), "adapter_names", lambda _: origin.adapter_names)
        output = unpatched.generation_mixin().generate(twin, **arguments)
    computed = getattr(output, versions.CACHE_NAME)
    return DynamicCache() if computed is None else computed


def _inputs(past: Past, model: PreTrainedModel, runtime: Runtime) -> dict[str, object]:
    origin = past.origin
    width = past.ids.real.shape[1]
    ids = runtime.upload(past.ids.values)
    mask = runtime.upload(past.ids.real.astype(np.int64))
    if origin.source is not None:
        # transformers would put its start token before ids that begin with another.
        start = int(past.ids.values[0, 0])
        decoded = {"decoder_input_ids": ids, "decoder_attention_mask": mask, "decoder_start_token_id": start}
        return _encoder_inputs(origin.source, origin.is_encoded, model, runtime) | decoded
    inputs: dict[str, object] = {"attention_mask": mask}
    if origin.embeds is not None:
        generated = model.get_input_embeddings()(ids[:, origin.embeds.shape[1] :])
        return inputs | {"inputs_embeds": torch.cat([runtime.upload(origin.embeds), generated], dim=1)}
    if len({id(media) for media in origin.media if media}) < sum(map(bool, origin.media)):
        raise RuntimeError(
            "With `num_return_sequences`, the cache of a prompt with images is only for generate()."
        )
    for name, value in origin.media_inputs.items():
        if name.endswith("token_type_ids") and isinstance(value, Tensor):
            value = torch.nn.functional.pad(value, (0, width - value.shape[1]))  # the later tokens are text
        inputs[name] = value.to(runtime.device) if isinstance(value, Tensor) else value
    return inputs | {"input_ids": ids}


def _encoder_inputs(
    source: Ragged, is_encoded: bool, model: PreTrainedModel, runtime: Runtime
) -> dict[str, object]:
    values = runtime.upload(source.values)
    inputs: dict[str, object] = {}
    if not is_audio(model):  # Whisper attends to its padding
        inputs["attention_mask"] = runtime.upload(source.real.astype(np.int64))
    if is_encoded:
        return inputs | {"encoder_outputs": BaseModelOutput(values)}
    is_embedded = values.is_floating_point() and model.main_input_name == "input_ids"
    return inputs | {"inputs_embeds" if is_embedded else model.main_input_name: values}
