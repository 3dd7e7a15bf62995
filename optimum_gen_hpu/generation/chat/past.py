"""What a returned cache stands for. The keys and values stay where the call wrote them, while they can.

When another call needs that place, those of a cache that has been used are copied out. The others are
dropped, and computed again if they are wanted after all. So a cache that is never used costs nothing.
"""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor
from transformers import PreTrainedModel

from ...cache.transfer import Layers, Places, read_tokens
from ...decoding.buckets import Buckets
from ...decoding.decoder import Decoder
from ...models.adapter import Adapter
from ...models.media import Media
from ..inputs import Ragged


class Home(NamedTuple):
    decoder: weakref.ref[Decoder]
    blocks: Sequence[Sequence[int]]  # by row


@dataclass(frozen=True)
class Origin:
    """All but the tokens that the keys and values depend on. It keeps neither a model nor a cache alive."""

    model: weakref.ref[PreTrainedModel]
    adapter: weakref.ref[Adapter]
    is_portable: bool  # the adapter stores what transformers' cache would
    version: object  # of the model, which differs after a change
    loras: Sequence[tuple[str, ...]]  # by row
    named_layers: Sequence[str] = ()  # that were given `adapter_names`
    media: Sequence[Media | None] = ()  # by row
    media_inputs: Mapping[str, object] = field(default_factory=dict)
    embeds: Tensor | None = None  # [B, W, hidden] that stood for the first ids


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

    def is_in(self, decoder: Decoder) -> bool:
        return self.home is not None and self.home.decoder() is decoder

    def layers(self) -> Layers | None:
        """[rows, G, width, D] with a bucket of each, or None if they are gone."""
        decoder = self.home and self.home.decoder()
        if self.home is None or decoder is None:
            return self.copy
        cache = decoder.cache
        rows, width = self.ids.real.shape
        places = Places.of_rows(self.ids.real, self.stored, self.home.blocks, cache.block_size)
        buckets = Buckets()
        with decoder.runtime.launch():
            return read_tokens(
                cache, places.window(0, buckets.rows(rows), buckets.length(width)), decoder.runtime
            )

    def leave_home(self) -> None:
        self.copy = self.layers() if self.is_wanted and any(self.stored) else None
        self.home = None
        if self.copy is None:
            self.stored = [0] * len(self.stored)
