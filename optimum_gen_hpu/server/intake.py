"""From a request body to token ids and settings, away from both the event loop and the device."""

from __future__ import annotations

import asyncio
import copy
import sys
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from ..params import SamplingParams
from ..text.prompts import PromptEncoder
from .errors import ApiError, invalid
from .limits import check_prompt_size
from .protocol import Body
from .submission import EncodedPrompt

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LONG_PROMPT = 2**15  # characters or ids; prose of this length takes some tens of milliseconds


class _Lane:
    """Encoding changes a tokenizer's settings, so each thread has a copy to itself."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocab_size: int) -> None:
        self.encoder = PromptEncoder(copy.deepcopy(tokenizer), vocab_size)
        self.thread = ThreadPoolExecutor(1, "tokenizer")


class Intake:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        vocab_size: int,
        max_sequence_len: int,
        defaults: Mapping[str, Any],
        adapters: Collection[str] = (),
    ) -> None:
        # A prompt of megabytes takes seconds, even to be refused, and short ones must not wait for that.
        self._short = _Lane(tokenizer, vocab_size)
        self._long = _Lane(tokenizer, vocab_size)
        self._max_sequence_len = max_sequence_len
        self._defaults = defaults
        self._adapters = adapters

    async def encode(self, body: Body) -> list[EncodedPrompt]:
        """One per prompt."""
        loop = asyncio.get_running_loop()
        prompts = body.prompts()
        for prompt in prompts:
            self._check_size(body.prompt_field, prompt)
        # One at a time, so that other clients' prompts get their turn in between.
        return [
            await loop.run_in_executor(self._lane(prompt).thread, self._encode_one, body, prompt)
            for prompt in prompts
        ]

    def close(self) -> None:
        for lane in (self._short, self._long):
            lane.thread.shutdown(wait=False, cancel_futures=True)

    def _lane(self, prompt: Any) -> _Lane:
        return self._long if _size(prompt) > _LONG_PROMPT else self._short

    def _check_size(self, field: str, prompt: Any) -> None:
        if isinstance(prompt, str) or field == "messages":
            check_prompt_size(field, _size(prompt), self._max_sequence_len)
        else:
            self._check_room(field, len(prompt), 1)

    def _encode_one(self, body: Body, prompt: Any) -> EncodedPrompt:
        try:
            ids = self._lane(prompt).encoder.encode(prompt)
        except ValueError as error:
            raise ApiError(400, str(error), body.prompt_field) from None
        given = body.settings()
        settings = {**self._defaults, **given}
        if body.model in self._adapters:
            settings["adapter"] = body.model
        if "max_tokens" not in given:
            # A default yields to the context's size and to the client's own minimum.
            room = self._max_sequence_len - len(ids)
            usual = settings.get("max_tokens") or body.default_max_tokens or room
            settings["max_tokens"] = max(min(usual, room), given.get("min_tokens", 0), 1)
        if "min_tokens" not in given:
            settings["min_tokens"] = min(settings.get("min_tokens", 0), settings["max_tokens"])
        self._check_room(body.prompt_field, len(ids), settings["max_tokens"])
        try:
            return EncodedPrompt(ids, SamplingParams(**settings))
        except ValueError as error:
            raise invalid(error) from None

    def _check_room(self, field: str, prompt: int, new: int) -> None:
        if prompt + new > self._max_sequence_len:
            # Python refuses to print an integer of thousands of digits, which JSON can hold.
            new = min(new, sys.maxsize)
            message = (
                f"This model's maximum context length is {self._max_sequence_len} tokens, but the request "
                f"needs {prompt + new}: {prompt} in `{field}` and {new} for the completion."
            )
            raise ApiError(400, message, field, "context_length_exceeded")


def _size(prompt: Any) -> int:
    """In characters or ids."""
    is_chat = prompt and isinstance(prompt[0], Mapping)
    return sum(len(message["content"]) for message in prompt) if is_chat else len(prompt)
