"""Prompts that a processor has made, with images, videos or sounds in them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from optimum_gen_hpu.cache.prefixes import KeyNumbers
from optimum_gen_hpu.errors import Refusal, first_line
from optimum_gen_hpu.models.backends.base import ModelBackend
from optimum_gen_hpu.models.backends.media_encoder import MediaEncoder, is_media_input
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
        ids = torch.from_numpy(np.array([prompt], np.int64))
        try:
            with self._own_changes():
                (media,) = self._encoder.encode(ids, np.ones(ids.shape, bool), inputs, self._counters)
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
