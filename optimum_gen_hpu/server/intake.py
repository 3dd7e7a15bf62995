"""From a request body to token ids and settings, away from both the event loop and the device."""

from __future__ import annotations

import asyncio
import copy
import sys
from collections.abc import Mapping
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


class Intake:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        vocab_size: int,
        max_sequence_len: int,
        defaults: Mapping[str, Any],
    ) -> None:
        # Encoding changes a tokenizer's settings, so this one is a copy with a thread to itself.
        self._encoder = PromptEncoder(copy.deepcopy(tokenizer), vocab_size)
        self._thread = ThreadPoolExecutor(1, "tokenizer")
        self._max_sequence_len = max_sequence_len
        self._defaults = defaults

    async def encode(self, body: Body) -> list[EncodedPrompt]:
        """One per prompt."""
        loop = asyncio.get_running_loop()
        prompts = body.prompts()
        for prompt in prompts:
            self._check_size(body.prompt_field, prompt)
        # One at a time, so that other clients' prompts get their turn in between.
        return [
            await loop.run_in_executor(self._thread, self._encode_one, body, prompt) for prompt in prompts
        ]

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _check_size(self, field: str, prompt: Any) -> None:
        if isinstance(prompt, str):
            check_prompt_size(field, len(prompt), self._max_sequence_len)
        elif field == "messages":
            check_prompt_size(
                field, sum(len(message["content"]) for message in prompt), self._max_sequence_len
            )
        else:
            self._check_room(field, len(prompt), 1)

    def _encode_one(self, body: Body, prompt: Any) -> EncodedPrompt:
        try:
            ids = self._encoder.encode(prompt)
        except ValueError as error:
            raise ApiError(400, str(error), body.prompt_field) from None
        given = body.settings()
        settings = {**self._defaults, **given}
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
