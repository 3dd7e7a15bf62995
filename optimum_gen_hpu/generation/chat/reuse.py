"""What a call reuses of the cache that it is given."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from optimum_gen_hpu.cache.prefixes import as_key, shared_tokens
from optimum_gen_hpu.cache.transfer import Layers, Places, write_tokens
from optimum_gen_hpu.execution.planning import cut_before_groups
from optimum_gen_hpu.execution.runner import Decoder
from optimum_gen_hpu.generation.inputs import Prompts
from optimum_gen_hpu.models.backends.base import Adapter
from optimum_gen_hpu.models.backends.media_encoder import placeholder_ids
from optimum_gen_hpu.models.inspect.description import NotCapturable
from optimum_gen_hpu.models.media import Media

from .past import Origin, Past


@dataclass(frozen=True)
class Reuse:
    starts: Sequence[int]  # by row: the leading tokens that need no prefill
    is_token: np.ndarray  # [B, W]: the cache's columns that are no padding
    past: Past | None = None  # of a cache that a call returned
    layers: Layers = ()  # or else, of a user's own
    fewest: Sequence[int] = ()  # as in `Past`

    def stays_in(self, decoder: Decoder, blocks: Sequence[Sequence[int]]) -> bool:
        """Whether the tokens already lie where this call wants them."""
        past = self.past
        return bool(past and past.home and past.is_in(decoder) and past.home.blocks == blocks)

    def move_into(self, decoder: Decoder, blocks: Sequence[Sequence[int]]) -> None:
        layers = self.layers if self.past is None else self.past.layers()
        assert layers is not None
        width = self.is_token.shape[1]
        firsts = [max(width - keys.shape[2], 0) for keys, *_ in layers]
        places = Places.of_rows(self.is_token, self.starts, blocks, decoder.cache.block_size)
        with decoder.runtime.launch():
            write_tokens(decoder.cache, places, layers, firsts, decoder.runtime)


def reuse_past(past: Past, prompts: Prompts, origin: Origin) -> Reuse | None:
    """Each row reuses what it shares with the cache, so a chat template may rewrite an earlier turn."""
    old = past.origin
    rows = prompts.ids.lists()
    is_alike = old.adapter() is origin.adapter() or (old.is_portable and origin.is_portable)
    if len(rows) != len(past.stored) or old.version is not origin.version or not is_alike:
        return None
    starts = []
    for row, (tokens, known) in enumerate(zip(rows, past.ids.lists(), strict=True)):
        # The last token is always computed, for its logits.
        start = min(shared_tokens(as_key(tokens[:-1]), as_key(known)), past.stored[row])
        media = origin.media[row] if origin.media else None
        start = min(start, _first_difference(old.media[row] if old.media else None, media, start))
        start = cut_before_groups(start, media.groups if media else ())
        is_whole = not past.fewest or start >= past.fewest[row]
        starts.append(start if is_whole and old.loras[row] == origin.loras[row] else 0)
    return Reuse(starts, past.ids.real, past, fewest=past.fewest) if any(starts) else None


def lacks_history(past: Past, prompts: Prompts) -> bool:
    """Whether no row begins as the cache does, and none is longer."""
    firsts = {row[0] for row in past.ids.lists()}
    return all(row[0] not in firsts and len(row) <= past.ids.real.shape[1] for row in prompts.ids.lists())


def media_of(past: Past, prompts: Prompts) -> list[Media | None]:
    """A call without images may count on those in its cache, as long as their tokens are still in place."""
    rows = prompts.ids.lists()
    if len(rows) != len(past.origin.media):
        return []
    return [
        media if media and tokens[: media.end] == known[: media.end] else None
        for media, tokens, known in zip(past.origin.media, rows, past.ids.lists(), strict=True)
    ]


def own_length(cache: DynamicCache) -> int:
    """Raises NotCapturable unless it is one with plain tensors."""
    is_plain = all(
        isinstance(layer, DynamicLayer) and "Quant" not in type(layer).__name__ for layer in cache.layers
    )
    if not is_plain or getattr(cache, "offloading", False) or getattr(cache, "cache_processor", None):
        raise NotCapturable("the call passes a cache that is offloaded, quantized or recurrent")
    return max((int(layer.get_seq_length()) for layer in cache.layers), default=0)


def reuse_own(cache: DynamicCache, prompts: Prompts, adapter: Adapter) -> Reuse:
    """As in transformers, a cache that the user filled stands for the prompt's first columns."""
    length = own_length(cache)
    rows, width = prompts.ids.real.shape
    layers = [(layer.keys, layer.values) for layer in cache.layers]
    expected = [[(rows, shape.heads, size) for size in shape[1:3]] for shape in adapter.cache_shapes]
    if not adapter.stores_as_stock or not adapter.takes_chunks or any(keys is None for keys, _ in layers):
        raise NotCapturable("the call passes a filled cache, and the step stores this model's in another way")
    if [[(*part.shape[:2], part.shape[3]) for part in parts] for parts in layers] != expected:
        raise NotCapturable("the call passes a cache of other rows or layers than its own")
    is_token = prompts.ids.real[:, :length]
    starts = is_token.sum(1).tolist()
    if length >= width or any(np.greater_equal(starts, prompts.ids.lengths)):
        raise NotCapturable("the call passes a cache that leaves no token of a prompt to feed")
    if np.isin(prompts.ids.values.numpy(), placeholder_ids(adapter.model.config)).any():
        raise NotCapturable("the call passes a cache of its own with a prompt that has images")
    has_forgotten = any(keys.shape[2] < length for keys, _ in layers)
    return Reuse(starts, is_token, layers=layers, fewest=starts if has_forgotten else ())


def _first_difference(old: Media | None, new: Media | None, otherwise: int) -> int:
    """The position of the first image that only one of them has."""
    if old is new:
        return otherwise
    runs = (media.digests() if media else () for media in (old, new))
    for pair in itertools.zip_longest(*runs):
        if pair[0] != pair[1]:
            return min(run[0][0] for run in pair if run)
    return otherwise
