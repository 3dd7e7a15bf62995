"""What a call reuses of the cache that it is given, and how it makes the one that it returns."""

import dataclasses
import itertools
import weakref
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer

from optimum_gen_hpu.cache.groups import RowPages
from optimum_gen_hpu.cache.prefixes import as_key, shared_tokens
from optimum_gen_hpu.cache.transfer import Columns, Contents, write_rows
from optimum_gen_hpu.compat import versions
from optimum_gen_hpu.errors import Refusal
from optimum_gen_hpu.execution.plans import positions_fed
from optimum_gen_hpu.execution.prefill_shapes import cut_before_groups
from optimum_gen_hpu.execution.runner import ModelRunner
from optimum_gen_hpu.models.backends.base import ModelBackend
from optimum_gen_hpu.models.backends.media_encoder import placeholder_ids
from optimum_gen_hpu.models.media import Media

from .call import GenerateCall
from .inputs import Prompts, Ragged
from .lora import LoraChoice
from .returned_cache import (
    DeferredCache,
    Home,
    Origin,
    Past,
    ReturnedCache,
    ReturnedEncoderDecoderCache,
    mode_of,
)
from .session import Session


@dataclass(frozen=True)
class Reuse:
    starts: Sequence[int]  # by row: the leading tokens that need no prefill
    is_token: np.ndarray  # [B, W]: the cache's columns that are no padding
    past: Past | None = None  # of a cache that a call returned
    contents: Contents | None = None  # or else, of a user's own
    fewest: Sequence[int] = ()  # as in `Past`

    def stays_in(self, runner: ModelRunner, rows: Sequence[RowPages]) -> bool:
        """Whether the tokens lie where this call wants them, and no copy of the cache needs them."""
        past = self.past
        if past is None or past.home is None or not past.is_in(runner) or past.home.rows != rows:
            return False
        return not (past.is_shared and _overwrites_its_past(runner))

    def move_into(self, runner: ModelRunner, rows: Sequence[RowPages]) -> None:
        contents = self.contents if self.past is None else self.past.contents()
        assert contents is not None
        columns = Columns.of_rows(self.is_token, self.starts, rows)
        with runner.runtime.launch():
            write_rows(runner.cache, columns, runner.size.window_margin, contents, runner.runtime)


def _overwrites_its_past(runner: ModelRunner) -> bool:
    return bool(runner.size.window_margin or runner.backend.state_shapes)


def reuse_past(past: Past, prompts: Prompts, origin: Origin) -> Reuse | None:
    """Each row reuses what it shares with the cache, so a chat template may rewrite an earlier turn."""
    old = past.origin
    rows = prompts.ids.lists()
    is_alike = old.backend() is origin.backend() or (old.is_portable and origin.is_portable)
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
    """Raises Refusal unless it is one with plain tensors."""
    is_plain = all(
        isinstance(layer, DynamicLayer) and "Quant" not in type(layer).__name__ for layer in cache.layers
    )
    if not is_plain or getattr(cache, "offloading", False) or getattr(cache, "cache_processor", None):
        raise Refusal("the call passes a cache that is offloaded, quantized or recurrent")
    return max((int(layer.get_seq_length()) for layer in cache.layers), default=0)


def reuse_own(cache: DynamicCache, prompts: Prompts, backend: ModelBackend) -> Reuse:
    """As in transformers, a cache that the user filled stands for the prompt's first columns."""
    length = own_length(cache)
    rows, width = prompts.ids.real.shape
    layers = [(layer.keys, layer.values) for layer in cache.layers]
    expected = [[(rows, shape.heads, size) for size in shape[1:3]] for shape in backend.cache_shapes]
    if not backend.stores_as_stock or not backend.takes_chunks or any(keys is None for keys, _ in layers):
        raise Refusal("the call passes a filled cache, and the step stores this model's in another way")
    if [[(*part.shape[:2], part.shape[3]) for part in parts] for parts in layers] != expected:
        raise Refusal("the call passes a cache of other rows or layers than its own")
    is_token = prompts.ids.real[:, :length]
    starts = is_token.sum(1).tolist()
    if length >= width or any(np.greater_equal(starts, prompts.ids.lengths)):
        raise Refusal("the call passes a cache that leaves no token of a prompt to feed")
    if np.isin(prompts.ids.values.numpy(), placeholder_ids(backend.model.config)).any():
        raise Refusal("the call passes a cache of its own with a prompt that has images")
    firsts = [max(length - keys.shape[2], 0) for keys, _ in layers]
    return Reuse(starts, is_token, contents=Contents(layers, firsts), fewest=starts if any(firsts) else ())


def _first_difference(old: Media | None, new: Media | None, otherwise: int) -> int:
    """The position of the first image that only one of them has."""
    if old is new:
        return otherwise
    runs = (media.digests() if media else () for media in (old, new))
    for pair in itertools.zip_longest(*runs):
        if pair[0] != pair[1]:
            return min(run[0][0] for run in pair if run)
    return otherwise


class Turn:
    def __init__(self, model: PreTrainedModel, call: GenerateCall, session: Session) -> None:
        """Raises Refusal, before any input is read, for a cache that the step cannot take."""
        self._model = model
        self._call = call
        self._session = session
        self._given: DynamicCache | None = call.cache
        self._past: Past | None = None
        self.reuse: Reuse | None = None
        self.is_continued = self._given is not None and self._check_given(self._given)
        self.keeps_cache = self._given is not None or bool(call.config.return_dict_in_generate)

    @property
    def has_earlier_media(self) -> bool:
        return self._past is not None and any(self._past.origin.media)

    def plan(
        self, prompts: Prompts, backend: ModelBackend, media: Sequence[Media | None], lora: LoraChoice | None
    ) -> Sequence[Media | None]:
        """Decides what is reused. Returns the rows' media, which may be those of an earlier turn."""
        inputs = self._call.media_inputs(self._model)
        past = self._past
        if past is not None and not any(media):
            media = media_of(past, prompts)
            inputs = dict(past.origin.media_inputs) if any(media) else inputs
        self._prompts = prompts
        self._why_not_computed = backend.needs.exact_prompts
        self._origin = Origin(
            weakref.ref(self._model),
            weakref.ref(backend),
            backend.stores_as_stock,
            self._session.verified.version if self.is_continued else None,  # asking waits for the card
            _loras_by_row(lora, len(prompts.ids.real)),
            () if lora is None or lora.shared else list(lora.layers),
            () if lora is None or lora.shared else lora.names,
            media,
            inputs,
            None if prompts.embeds is None else prompts.embeds.values,
            prompts.source,
            prompts.encoded,
        )
        if not self.is_continued:
            return media
        is_scored = self._call.options.get("prompt_logprobs") is not None  # which takes every token's logits
        if past is None:
            if is_scored:
                raise Refusal("the call passes a filled cache of its own")
            self.reuse = reuse_own(self._given, prompts, backend)
        elif "attention_mask" not in self._call.model_inputs and lacks_history(past, prompts):
            raise Refusal("the call passes only the ids that its cache lacks")
        elif backend.takes_chunks and not is_scored:
            self.reuse = reuse_past(past, prompts, self._origin)
        return media

    def move_in(self, runner: ModelRunner, rows: Sequence[RowPages]) -> None:
        """Make the runner's cache this call's, with what it reuses in place."""
        reuse = self.reuse
        if reuse is not None and reuse.past is not None and reuse.stays_in(runner, rows):
            self._session.vacate(runner, keep=reuse.past)
            # The call writes over the rest, and in windows and states over all of it.
            reuse.past.stored = [0] * len(rows) if _overwrites_its_past(runner) else reuse.starts
            return
        self._session.vacate(runner)
        if reuse is not None:
            reuse.move_into(runner, rows)

    def finish(
        self,
        runner: ModelRunner,
        rows: Sequence[RowPages],
        new_ids: np.ndarray,
        counts: Sequence[int],
        overrun: Collection[int],
        drafts: int,
    ) -> ReturnedCache | None:
        """`new_ids` [B, N] are the output's new columns, of which each row has made `counts`.

        The device has gone on further with the `overrun` rows.
        """
        if not self.keeps_cache:
            return None
        past = self._past_of(new_ids)
        past.stored = [
            0 if row in overrun and _overwrites_its_past(runner) else length + count - 1
            for row, (length, count) in enumerate(zip(self._prompts.fed.lengths, counts, strict=True))
        ]
        past.home = Home(weakref.ref(runner.cache), rows, runner.size.window_margin)
        self._session.residents.add(past)
        past.fewest = _fewest_reusable(runner, past.stored, drafts)
        if self.reuse is not None and self.reuse.fewest:
            past.fewest = np.maximum(past.fewest, np.minimum(self.reuse.fewest, self.reuse.starts)).tolist()
        if self._past is not None:
            past.sliding_config = self._past.sliding_config
        elif self._given is not None and any(layer.is_sliding for layer in self._given.layers):
            past.sliding_config = self._model.config
        if any(past.fewest) and versions.CACHE_SLIDES_BY_CONFIG:
            past.sliding_config = self._model.config
        if self._given is not None or self._why_not_computed:
            past.want()
        return ReturnedCache(past) if self._given is None else ReturnedCache.adopt(self._given, past)

    def finish_beams(self, new_ids: np.ndarray) -> DeferredCache:
        """The beams lie mixed in their row, so this cache is computed if it is used."""
        kind = ReturnedEncoderDecoderCache if self._prompts.source else ReturnedCache
        return kind(self._past_of(new_ids))

    def _past_of(self, new_ids: np.ndarray) -> Past:
        """With nothing stored."""
        copies = len(new_ids) // len(self._prompts.fed.real)
        fed = self._prompts.fed.repeated(copies)
        first = np.zeros(fed.real.shape, np.int64) if self._prompts.embeds else fed.values.numpy()
        values = np.concatenate([first, new_ids[:, :-1].clip(min=0)], axis=1)  # beams may be filled with -1
        real = np.pad(fed.real, [(0, 0), (0, new_ids.shape[1] - 1)], constant_values=True)
        origin = dataclasses.replace(
            self._origin.repeated(copies),
            mode=mode_of(self._model),
            version=self._session.verified.version,
            why_not_computed=self._why_not_computed,
        )
        return Past(Ragged(torch.from_numpy(values), real), origin, [0] * len(values))

    def _check_given(self, cache: DynamicCache) -> bool:
        """Whether it holds any tokens."""
        if type(cache) not in (DynamicCache, ReturnedCache):
            raise Refusal(f"the call passes a cache of the class {type(cache).__name__}")
        is_ours = isinstance(cache, ReturnedCache) and cache.past.origin.model() is self._model
        if isinstance(cache, ReturnedCache) and not is_ours and cache.past.known_columns():
            cache.fill(self._model)  # it is then trusted, as a user's own is
        if isinstance(cache, ReturnedCache):
            self._past = cache.past
            self._past.want()
        elif not own_length(cache):
            return False
        inputs = self._call.model_inputs
        if "inputs_embeds" in inputs or (self._past and self._past.origin.embeds is not None):
            raise Refusal("the call passes a filled cache, and a prompt of embeddings")
        mask = inputs.get("attention_mask")
        if isinstance(mask, Tensor) and mask.shape[-1] > self._call.prompt_width(self._model):
            raise Refusal("the call passes only the ids that its cache lacks")
        return True


def _fewest_reusable(runner: ModelRunner, stored: Sequence[int], drafts: int) -> list[int]:
    """By row. A recurrent state cannot go back at all, and a window only by its margin."""
    if runner.backend.state_shapes:
        return list(stored)
    if not runner.size.window_margin:
        return [0] * len(stored)
    back = runner.size.window_margin - positions_fed(drafts)  # rejected drafts have taken some of it
    narrowest = runner.backend.windows_read[-1]
    assert narrowest is not None
    return [count - back if count > narrowest + back else 0 for count in stored]


def _loras_by_row(lora: LoraChoice | None, rows: int) -> list[Hashable]:
    """By their modules, since a name may be given to other weights."""
    if lora is None:
        return [()] * rows
    modules = {
        name: weakref.ref(layer.lora_A[name]) for layer in lora.layers.values() for name in layer.lora_A
    }
    if lora.shared:
        return [tuple(map(modules.get, lora.names))] * rows
    return [(modules.get(name),) for name in lora.names]
