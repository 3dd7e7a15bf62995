"""A prompt's images, videos and sounds, as inputs for the decoder.

They are kept on the host, where any chunk can take its part without compiling a new recipe.
Shapes: B rows, W padded columns, M media tokens, Q a chunk's width, H the hidden size.
"""

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from optimum_gen_hpu.runtime.tracing import end_region

from .patches.overrides import Overrides

Span = tuple[int, int]


@dataclass(frozen=True)
class Media:
    """One prompt's media, on the host."""

    places: np.ndarray  # [M] ascending positions whose embedding is given
    embeds: Tensor  # [M, layers, H]: the embedding, then what Qwen3-VL adds after each of its first layers
    position_ids: np.ndarray | None  # [axes, prompt], where they are not the positions
    # Runs of tokens that all see each other, so that no chunk may end inside one, and the layers' windows
    # for which they do.
    groups: Sequence[Span] = ()
    group_windows: frozenset[int | None] = frozenset()

    @property
    def end(self) -> int:
        """The position from which all tokens are text, and have the rotary position `position + shift`."""
        return max([int(self.places.max(initial=-1)) + 1, *(end for _, end in self.groups)])

    @property
    def shift(self) -> int:
        """What later text adds to its positions. An image takes fewer rotary ones than it has tokens."""
        ids = self.position_ids
        return 0 if ids is None else int(ids[-3:].max()) + 1 - ids.shape[1]

    def digests(self) -> Iterator[tuple[Span, bytes]]:
        """For each run of media tokens, a digest of all that its keys and values depend on but the text."""
        is_special = np.zeros(self.end, bool)
        is_special[self.places] = True
        for start, end in self.groups:
            is_special[start:end] = True
        edges = np.flatnonzero(np.diff(is_special, prepend=False, append=False)).tolist()
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            first, last = self.places.searchsorted([start, end])
            groups = [group for group in self.groups if start <= group[0] < end]
            digest = hashlib.sha256(repr((end - start, groups)).encode())
            digest.update(self.places[first:last].tobytes())
            digest.update(self.embeds[first:last].contiguous().view(torch.uint8).numpy().tobytes())
            if self.position_ids is not None:
                digest.update(self.position_ids[:, start : end + 1].tobytes())
            yield (start, end), digest.digest()


def pack_media(
    parts: Sequence[tuple[Media | None, int, int]], rows: int, width: int, windows: Sequence[int | None]
) -> dict[str, Tensor]:
    """Host tensors for a prefill whose rows each have their (media, start, count). Empty if none are needed.

    `embeds` is [B, Q, layers, H], `is_media` [B, Q], `position_ids` [axes, B, Q], and `ends` [windows, B, Q]
    is the last position that each token sees.
    """
    active = [
        (row, media, start, count)
        for row, (media, start, count) in enumerate(parts)
        if media and start < media.end
    ]
    if not active:
        return {}
    first = active[0][1]
    positions = np.zeros((rows, width), np.int64)
    shifts = np.zeros((rows, 1), np.int64)
    for row, (given, start, count) in enumerate(parts):
        positions[row] = start + np.minimum(np.arange(width), count - 1)
        shifts[row] = given.shift if given else 0
    axes = 0 if first.position_ids is None else len(first.position_ids)
    embeds = torch.zeros(rows, width, *first.embeds.shape[1:], dtype=first.embeds.dtype, device="cpu")
    arrays = {
        "is_media": np.zeros((rows, width), bool),
        # The padding of a chunk that ends before its images do may be shifted below 0.
        "position_ids": np.tile(np.maximum(positions + shifts, 0), (axes, 1, 1)),
        "ends": np.tile(positions, (len(windows) * any(media.groups for _, media, _, _ in active), 1, 1)),
    }
    for row, media, start, count in active:
        low, high = media.places.searchsorted([start, start + count])
        columns = media.places[low:high] - start
        embeds[row][torch.from_numpy(columns)] = media.embeds[low:high]
        arrays["is_media"][row, columns] = True
        if media.position_ids is not None:
            known = media.position_ids[:, start : start + count]
            arrays["position_ids"][:, row, : known.shape[1]] = known
        for (begin, end), (index, window) in itertools.product(media.groups, enumerate(windows)):
            if window in media.group_windows and end > start:
                arrays["ends"][index, row, max(begin - start, 0) : min(end - start, count)] = end - 1
    return {"embeds": embeds} | {
        name: torch.from_numpy(array) for name, array in arrays.items() if array.size
    }


def feed_media(language_model: nn.Module, media: Mapping[str, Tensor], overrides: Overrides) -> None:
    """Hand the decoder what `pack_media` has made, once it is on the device."""
    embeds, *added = (layer.contiguous() for layer in media["embeds"].unbind(2))
    is_media = media["is_media"][:, :, None]
    overrides.argument(
        language_model, "inputs_embeds", lambda text: torch.where(is_media, embeds.to(text.dtype), text)
    )
    if added:
        # The model's own method picks the image's tokens by a mask, which gives a new shape each time.
        overrides.argument(language_model, "deepstack_visual_embeds", lambda _: added)
        overrides.function(language_model, "_deepstack_process", _add_to_states)


def _add_to_states(states: Tensor, _: object, more: Tensor) -> Tensor:
    end_region()  # so that the layer's recipe is the one that text has
    return states + more
