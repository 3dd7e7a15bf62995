"""Prompts that a processor has made, with images, videos or sounds in them."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from optimum_gen_hpu.cache.prefixes import KeyNumbers
from optimum_gen_hpu.errors import Notices, Refusal, first_line
from optimum_gen_hpu.models.backends.base import ModelBackend
from optimum_gen_hpu.models.backends.bucketed_encoder import Verified, verify_buckets
from optimum_gen_hpu.models.backends.media_encoder import MediaEncoder, is_media_input
from optimum_gen_hpu.models.inspect.tower import TiledTower, describe_tower
from optimum_gen_hpu.models.media import Media
from optimum_gen_hpu.runtime import PassCounters
from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.text.chat import ChatIds

from .sizes import EngineSizes


def is_processed_list(prompts: object) -> bool:
    """A chat is a list of mappings too."""
    return isinstance(prompts, list | tuple) and bool(prompts) and _is_processed(prompts[0])


def split_processed(prompt: Any) -> tuple[Any, dict[str, Any]]:
    """A processor's output for one prompt becomes its ids and its other inputs. Any other prompt stays."""
    if not _is_processed(prompt):
        return prompt, {}
    inputs = {name: value for name, value in prompt.items() if value is not None}
    ids = torch.as_tensor(inputs.pop("input_ids"))
    mask = inputs.pop("attention_mask", None)
    if ids.dim() > 2 or (ids.dim() == 2 and len(ids) != 1):
        raise ValueError(f"A request is one prompt, but `input_ids` has the shape {tuple(ids.shape)}.")
    if mask is not None and not torch.as_tensor(mask).all():
        raise ValueError("A request's `attention_mask` shows padding. Process each prompt by itself.")
    for name in inputs:
        if not is_media_input(name):
            raise ValueError(f"The engine does not take the input `{name}`.")
    kind = ChatIds if isinstance(prompt["input_ids"], ChatIds) else list
    return kind(ids.flatten().tolist()), inputs


def _is_processed(prompt: object) -> bool:
    return isinstance(prompt, Mapping) and "input_ids" in prompt


class MediaReader:
    def __init__(
        self,
        backend: ModelBackend,
        sizes: EngineSizes,
        runtime: Runtime,
        counters: PassCounters,
        own_changes: Callable[[], AbstractContextManager[None]],
    ) -> None:
        decoder = backend.language_model
        self._encoder = None if decoder is None else MediaEncoder(backend.model, decoder, runtime)
        self._tower = describe_tower(backend.model, sizes.image_tokens)
        self._image_id = getattr(backend.model.config, "image_token_id", None)
        self._most_tokens = sizes.image_tokens
        self._notices = Notices()
        self._widest = sizes.prefill_shapes.widest
        self._why_text_only = backend.needs.exact_passes
        self._counters = counters
        self._own_changes = own_changes
        self._numbers = KeyNumbers()

    def read(
        self, prompt: Sequence[int], inputs: Mapping[str, object]
    ) -> tuple[Media | None, list[int] | None]:
        """Runs the vision tower. Returns the prompt's media, and its keys for the prefix cache."""
        if self._why_text_only:
            raise ValueError(
                f"Engine cannot run images, because {self._why_text_only}. Use model.generate()."
            )
        if self._encoder is None:
            raise ValueError(f"This model takes text only, but the prompt has `{next(iter(inputs))}`.")
        if self._encoder.is_text(inputs, self._counters):
            return None, None
        ids = torch.from_numpy(np.array([prompt], np.int64))
        try:
            with self._own_changes():
                self._check_size(prompt, inputs)
                encoder = self._bucketed_encoder(inputs) or self._encoder
                (media,) = encoder.encode(ids, np.ones(ids.shape, bool), inputs, self._counters)
        except Refusal as refusal:
            raise ValueError(
                f"Engine cannot run this prompt, because {refusal}. Use model.generate()."
            ) from None
        except (RuntimeError, TypeError, IndexError, AttributeError) as error:
            raise ValueError(
                f"The model failed on this prompt's inputs ({first_line(error)}). They must be its "
                "processor's, with return_tensors='pt'."
            ) from error
        if media is None:
            return None, None
        for start, end in media.groups:
            if end - start > self._widest:
                raise ValueError(
                    f"An image's {end - start} tokens attend to each other, so `prefill_chunk_size` must "
                    f"be at least that, but it is {self._widest}."
                )
        keys = list(prompt)
        for (start, end), digest in media.digests():
            number = self._numbers.number(digest + repr(prompt[start:end]).encode())
            keys[start:end] = [number] * (end - start)
        return media, keys

    def sample(self) -> Media | None:
        """Media of the form that images have, for warming prefills up. The first call runs the tower."""
        return self._verified.media if self._tower else None

    def warm_up_tower(self) -> None:
        if self._tower and (encoder := self._verified.encoder):
            for pixels in self._tower.all_sizes():
                encoder.count_tokens(pixels, self._counters)

    @functools.cached_property
    def _verified(self) -> Verified:
        assert self._encoder is not None
        verified = verify_buckets(self._encoder, self._tower, self._counters)
        if verified.encoder is None:
            self._notices.say(f"each new size of this model's media compiles, because {verified.why_not}.")
        return verified

    def _bucketed_encoder(self, inputs: Mapping[str, object]) -> MediaEncoder | None:
        """None unless it was verified on inputs of these names."""
        if self._verified.encoder and (other := sorted(inputs.keys() - self._verified.names)):
            self._notices.say(f"each new size of `{other[0]}` compiles, because that input has no buckets.")
            return None
        return self._verified.encoder

    def _check_size(self, prompt: Sequence[int], inputs: Mapping[str, object]) -> None:
        """No memory is set aside for a larger image."""
        if not self._most_tokens:
            raise ValueError("This engine takes text only, because `max_image_tokens` is 0.")
        if isinstance(self._tower, TiledTower) and self._bucketed_encoder(inputs):
            return  # it takes a few tiles at a time, however many there are
        runs = (len(list(run)) for token, run in itertools.groupby(prompt) if token == self._image_id)
        if (tokens := max(runs, default=0)) > self._most_tokens:
            raise ValueError(
                f"An image has {tokens} tokens, but `max_image_tokens` is {self._most_tokens}. "
                "Raise that, or scale the image down."
            )
