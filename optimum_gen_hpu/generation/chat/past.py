"""What a returned cache stands for. The keys and values stay where the call wrote them, while they can.

When another call needs that place, those of a cache that has been used are copied out. The others are
dropped, and computed again if they are wanted after all. So a cache that is never used costs nothing.
"""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel

from optimum_gen_hpu import runtime as runtimes
from optimum_gen_hpu.cache.storage import KVCache
from optimum_gen_hpu.cache.transfer import Layers, Places, read_tokens
from optimum_gen_hpu.execution.buckets import Buckets
from optimum_gen_hpu.execution.runner import Decoder
from optimum_gen_hpu.generation.inputs import Ragged
from optimum_gen_hpu.models.backends.base import Adapter
from optimum_gen_hpu.models.lora.peft_layers import lora_layers
from optimum_gen_hpu.models.media import Media


class Home(NamedTuple):
    cache: weakref.ref[KVCache]
    blocks: Sequence[Sequence[int]]  # by row


def _gone() -> None:
    """What a weak reference returns once its object has been deleted."""


@dataclass(frozen=True)
class Origin:
    """All but the tokens that the keys and values depend on. It does not keep the model alive."""

    model: Callable[[], PreTrainedModel | None]
    adapter: Callable[[], Adapter | None]
    is_portable: bool  # the adapter stores what transformers' cache would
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
    copy: Layers | None = None  # in the columns of `ids`, once it has left its home
    is_wanted: bool = False
    # By row, if a user's sliding layers had forgotten early tokens: fewer than these cannot be reused.
    fewest: Sequence[int] = ()
    sliding_config: PretrainedConfig | None = None  # if the user's cache had such layers
    _held: KVCache | None = None

    def want(self) -> None:
        """From now on its keys and values are kept, even if the model is deleted."""
        self.is_wanted = True
        self._held = self.home.cache() if self.home else None

    def is_in(self, decoder: Decoder) -> bool:
        return self.home is not None and self.home.cache() is decoder.cache

    def known_columns(self) -> int:
        """Those that it can give transformers' layout. A row that ended early lacks those of its padding."""
        has_tensors = self.copy is not None or (self.home is not None and self.home.cache() is not None)
        # After an image, a model keeps state of its own, such as the shift of its positions.
        if not has_tensors or not self.origin.is_portable or any(self.origin.media):
            return 0
        return int((self.ids.real.cumsum(1) <= np.array(self.stored)[:, None]).all(0).sum())

    def layers(self) -> Layers | None:
        """[rows, G, width, D] with a bucket of each, or None if they are gone."""
        cache = self.home.cache() if self.home else None
        if self.home is None or cache is None:
            return self.copy
        rows, width = self.ids.real.shape
        places = Places.of_rows(self.ids.real, self.stored, self.home.blocks, cache.block_size)
        buckets = Buckets()
        runtime = runtimes.current()
        with runtime.launch():
            return read_tokens(cache, places.window(0, buckets.rows(rows), buckets.length(width)), runtime)

    def leave_home(self) -> None:
        self.copy = self.layers() if self.is_wanted and any(self.stored) else None
        self.home = None
        self._held = None
        if self.copy is None:
            self.stored = [0] * len(self.stored)

    def tokens_only(self) -> "Past":
        """What can be pickled, and is enough for `generate()` to go on from."""
        origin = replace(self.origin, model=_gone, adapter=_gone, version=None, loras=[()] * len(self.stored))
        return Past(self.ids, origin, [0] * len(self.stored))


def mode_of(model: PreTrainedModel) -> Hashable:
    """Whether it trains, and which of its LoRAs are active."""
    layers = lora_layers(model).values()
    return model.training, frozenset((layer.disable_adapters, *layer.active_adapters) for layer in layers)
