"""One call's dealings with caches that outlive it: the one that it is given, and the one that it returns."""

import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from ...decoding.decoder import Decoder
from ...models.adapter import Adapter
from ...models.description import NotCapturable
from ...models.media import Media
from ..call import GenerateCall
from ..inputs import Prompts, Ragged
from ..lora import LoraChoice
from ..session import Session
from .past import Home, Origin, Past
from .returned import ReturnedCache
from .reuse import Reuse, media_of, own_length, reuse_own, reuse_past


class Turn:
    def __init__(self, model: PreTrainedModel, call: GenerateCall, session: Session) -> None:
        """Raises NotCapturable, before any input is read, for a cache that the step cannot take."""
        self._model = model
        self._call = call
        self._session = session
        self._given: DynamicCache | None = call.cache
        self._past: Past | None = None
        self.reuse: Reuse | None = None
        self.is_continued = self._given is not None and self._check_given(self._given)

    @property
    def has_earlier_media(self) -> bool:
        return self._past is not None and any(self._past.origin.media)

    def plan(
        self, prompts: Prompts, adapter: Adapter, media: Sequence[Media | None], lora: LoraChoice | None
    ) -> Sequence[Media | None]:
        """Decides what is reused. Returns the rows' media, which may be those of an earlier turn."""
        inputs = self._call.media_inputs(self._model)
        past = self._past
        if past is not None and not any(media):
            media = media_of(past, prompts)
            inputs = dict(past.origin.media_inputs) if any(media) else inputs
        self._prompts = prompts
        self._origin = Origin(
            weakref.ref(self._model),
            weakref.ref(adapter),
            adapter.stores_as_stock,
            self._session.version,
            _loras_by_row(lora, len(prompts.ids.real)),
            () if lora is None or lora.shared else list(lora.layers),
            media,
            inputs,
            None if prompts.embeds is None else prompts.embeds.values,
        )
        # To score a prompt takes the logits of all its tokens.
        if not self.is_continued or self._call.options.get("prompt_logprobs") is not None:
            return media
        if past is None:
            self.reuse = reuse_own(self._given, prompts, adapter)
        elif adapter.takes_chunks:
            self.reuse = reuse_past(past, prompts, self._origin)
        return media

    def move_in(self, decoder: Decoder, blocks: Sequence[Sequence[int]]) -> None:
        """Make the decoder's cache this call's, with what it reuses in place."""
        reuse = self.reuse
        if reuse is not None and reuse.past is not None and reuse.stays_in(decoder, blocks):
            self._session.vacate(decoder, keep=reuse.past)
            reuse.past.stored = reuse.starts  # the call writes over the rest
            return
        self._session.vacate(decoder)
        if reuse is not None:
            reuse.move_into(decoder, blocks)

    def finish(
        self, decoder: Decoder, blocks: Sequence[Sequence[int]], new_ids: np.ndarray, counts: Sequence[int]
    ) -> ReturnedCache | None:
        """`new_ids` [B, N] are the output's new columns, of which each row has made `counts`."""
        if self._given is None and not self._call.config.return_dict_in_generate:
            return None
        fed = self._prompts.fed
        first = np.zeros(fed.real.shape, np.int64) if self._prompts.embeds else fed.values.numpy()
        values = np.concatenate([first, new_ids[:, :-1]], axis=1)
        real = np.pad(fed.real, [(0, 0), (0, new_ids.shape[1] - 1)], constant_values=True)
        stored = [length + count - 1 for length, count in zip(fed.lengths, counts, strict=True)]
        if decoder.adapter.state_shapes:
            stored = [0] * len(stored)  # no block holds a recurrent state
        past = Past(
            Ragged(torch.from_numpy(values), real), self._origin, stored, Home(weakref.ref(decoder), blocks)
        )
        past.is_wanted = self._given is not None
        past.fewest = self.reuse.fewest if self.reuse else ()
        self._session.residents.add(past)
        return ReturnedCache(past) if self._given is None else ReturnedCache.adopt(self._given, past)

    def _check_given(self, cache: DynamicCache) -> bool:
        """Whether it holds any tokens."""
        if type(cache) not in (DynamicCache, ReturnedCache):
            raise NotCapturable(f"the call passes a cache of the class {type(cache).__name__}")
        if isinstance(cache, ReturnedCache) and cache.past.origin.model() is not self._model:
            cache.fill()
            return self._check_given(cache)
        if isinstance(cache, ReturnedCache):
            self._past = cache.past
            self._past.is_wanted = True
        elif not own_length(cache):
            return False
        inputs = self._call.model_inputs
        if "inputs_embeds" in inputs or (self._past and self._past.origin.embeds is not None):
            raise NotCapturable("the call passes a filled cache, and a prompt of embeddings")
        mask = inputs.get("attention_mask")
        if isinstance(mask, Tensor) and mask.shape[-1] > self._call.prompt_width(self._model):
            raise NotCapturable("the call passes only the ids that its cache lacks")
        return True


def _loras_by_row(lora: LoraChoice | None, rows: int) -> list[tuple[str, ...]]:
    if lora is None or lora.shared:
        return [tuple(lora.names) if lora else ()] * rows
    return [(name,) for name in lora.names]
