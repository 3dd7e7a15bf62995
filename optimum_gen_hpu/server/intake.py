"""From a request body to token ids, a grammar and settings, away from both the event loop and the device."""

from __future__ import annotations

import asyncio
import copy
import sys
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from .. import checks
from ..params import SamplingParams
from ..text.backend import KnownIds
from ..text.formats.parts import Wanted
from ..text.grammars.source import GrammarSource
from ..text.prompts import PromptEncoder
from ..text.words import SpeltWord
from .chat_setup import ChatSetup
from .chats import Chats, image_urls
from .conversation import Conversation
from .errors import ApiError, invalid
from .grammar_threads import GrammarThreads
from .limits import MAX_BODY_BYTES, check_prompt_size
from .protocol import Body, TextBody
from .submission import EncodedPrompt
from .tokens_protocol import TokenizeChat, TokenizeText

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LONG_PROMPT = 2**15  # characters or ids; prose of this length takes some tens of milliseconds
_MANY_WORDS = 32  # of `bad_words`; likewise

T = TypeVar("T")


class _Lane:
    """Encoding changes a tokenizer's settings, so each thread has a copy to itself."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocab_size: int, template: object = None) -> None:
        self.tokenizer = copy.deepcopy(tokenizer)
        self.tokenizer.chat_template = template or tokenizer.chat_template
        self.encoder = PromptEncoder(self.tokenizer, vocab_size)
        self.thread = ThreadPoolExecutor(1, "tokenizer")


class Intake:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        vocab_size: int,
        max_sequence_len: int,
        defaults: Mapping[str, Any],
        adapters: Collection[str],
        setup: ChatSetup,
    ) -> None:
        # A prompt of megabytes takes seconds, even to be refused, and short ones must not wait for that.
        self._short = _Lane(tokenizer, vocab_size)
        self._long = _Lane(tokenizer, vocab_size)
        processor = setup.processor
        self._images = None if processor is None else _Lane(tokenizer, vocab_size, processor.chat_template)
        self._why_no_images = setup.why_no_images
        self.chats = Chats(tokenizer, processor, setup.separates_reasoning)
        self._grammars = GrammarThreads(tokenizer)
        self._known = KnownIds(tokenizer)
        self._vocab_size = vocab_size
        self._max_sequence_len = max_sequence_len
        self._defaults = defaults
        self._adapters = adapters

    async def encode(self, body: Body) -> list[EncodedPrompt]:
        """One per prompt."""
        prompts = body.prompts()
        for prompt in prompts:
            self._check_size(body, prompt)
        # One at a time, so that other clients' prompts get their turn in between.
        encoded = [
            await _on(self._lane(body, prompt).thread, self._encode_one, body, prompt) for prompt in prompts
        ]
        try:
            shared = await self._shared_settings(body, encoded[0].wanted)
            if not shared:
                return encoded
            return [prompt._replace(params=replace(prompt.params, **shared)) for prompt in encoded]
        except ValueError as error:
            raise invalid(error) from None

    async def tokenize(self, body: TokenizeText | TokenizeChat) -> tuple[list[int], list[str] | None]:
        """The ids, and their pieces if they are asked for. The context's length is no limit here."""
        prompt: Any = body.prompt if isinstance(body, TokenizeText) else body.turns()
        lane = self._lane(body, prompt)
        if _size(body, prompt) > MAX_BODY_BYTES:
            raise ApiError(413, f"The text has more than {MAX_BODY_BYTES} characters.")

        def work() -> tuple[list[int], list[str] | None]:
            try:
                if isinstance(body, TokenizeText):
                    ids = lane.encoder.text(body.prompt, body.add_special_tokens)
                else:
                    ids, _ = self.chats.encode(body, prompt, self.chats.wanted(body), lane.encoder.chats)
            except ValueError as error:
                raise _refusal(error, "prompt" if isinstance(body, TokenizeText) else "messages") from None
            return ids, lane.tokenizer.convert_ids_to_tokens(ids) if body.return_token_strs else None

        return await _on(lane.thread, work)

    async def detokenize(self, ids: list[int]) -> str:
        lane = self._long if len(ids) > _LONG_PROMPT else self._short

        def work() -> str:
            try:
                known = filter(self._known.__contains__, checks.token_ids("tokens", ids, self._vocab_size))
            except ValueError as error:
                raise invalid(error) from None
            return lane.tokenizer.decode(list(known), clean_up_tokenization_spaces=False)

        return await _on(lane.thread, work)

    def close(self) -> None:
        self._grammars.close()
        for lane in filter(None, (self._short, self._long, self._images)):
            lane.thread.shutdown(wait=False, cancel_futures=True)

    def _lane(self, body: Body | TokenizeText, prompt: Any) -> _Lane:
        if not (isinstance(body, Conversation) and image_urls(prompt)):
            return self._long if _size(body, prompt) > _LONG_PROMPT else self._short
        if self._images is None:
            message = f"An `image_url` is not supported here, since {self._why_no_images}."
            raise ApiError(400, message, body.prompt_field, "unsupported_value")
        return self._images

    def _check_size(self, body: Body, prompt: Any) -> None:
        if isinstance(prompt, str) or isinstance(body, Conversation):
            check_prompt_size(body.prompt_field, _size(body, prompt), self._max_sequence_len)
        else:
            fewest = 0 if body.max_tokens == 0 else 1
            self._check_room(body.prompt_field, len(prompt), fewest)

    def _encode_one(self, body: Body, prompt: Any) -> EncodedPrompt:
        encoder = self._lane(body, prompt).encoder
        try:
            if isinstance(body, TextBody):
                return self._encode_text(body, prompt, encoder)
            assert isinstance(body, Conversation)
            return self._encode_chat(body, prompt, encoder)
        except ValueError as error:
            raise _refusal(error, body.prompt_field) from None

    def _encode_text(self, body: TextBody, prompt: str | list[int], encoder: PromptEncoder) -> EncodedPrompt:
        ids = encoder.encode(prompt, body.add_special_tokens)
        origin, answer = body.constraint or ("", None)
        wanted = Wanted(answer=answer, answer_origin=f"`{origin}`")
        encoded = EncodedPrompt(ids, self._params(body, body.settings(), len(ids), wanted), wanted)
        if body.echo and body.logprobs is not None and isinstance(prompt, str):
            return encoded._replace(offsets=encoder.offsets(prompt, body.add_special_tokens))
        return encoded

    def _encode_chat(self, body: Conversation, turns: list[Any], encoder: PromptEncoder) -> EncodedPrompt:
        wanted = self.chats.wanted(body)
        ids, media = self.chats.encode(body, turns, wanted, encoder.chats)
        ids = encoder.encode(ids)
        wanted = self.chats.after_prompt(body, wanted, ids)
        given = body.settings()
        if wanted.tools and not body.ignore_eos:
            given["stop_token_ids"] = [*given.get("stop_token_ids", ()), *self.chats.formats.own.stop_ids]
        params = self._params(body, given, len(ids), wanted)
        return EncodedPrompt(ids, params, wanted, media, self.chats.parser(body, wanted, ids))

    async def _shared_settings(self, body: Body, wanted: Wanted) -> dict[str, Any]:
        """The work on settings that would otherwise fall to the device's thread."""
        shared: dict[str, Any] = {}
        if words := body.bad_words:
            lane = self._long if len(words) > _MANY_WORDS else self._short
            spell = lane.encoder.spellings
            shared["bad_words"] = await _on(lane.thread, lambda: [SpeltWord(w, spell(w)) for w in words])
        if wanted.needs_grammar:
            write = self.chats.formats.own.grammar if isinstance(body, Conversation) else _plain_grammar
            shared["structured_outputs"] = await self._grammars.compile(wanted, write)
        return shared

    def _params(self, body: Body, given: dict[str, Any], prompt: int, wanted: Wanted) -> SamplingParams:
        settings = {**self._defaults, **given}
        if body.model in self._adapters:
            settings["adapter"] = body.model
        if "max_tokens" not in given:
            # A default yields to the context's size and to the client's own minimum.
            room = self._max_sequence_len - prompt
            usual = settings.get("max_tokens") or body.default_max_tokens or room
            settings["max_tokens"] = max(min(usual, room), given.get("min_tokens", 0), 1)
        if "min_tokens" not in given:
            # And to a grammar, whose text may be shorter.
            fewest = 0 if wanted.needs_grammar else settings.get("min_tokens", 0)
            settings["min_tokens"] = min(fewest, settings["max_tokens"])
        self._check_room(body.prompt_field, prompt, settings["max_tokens"])
        try:
            return SamplingParams(**settings)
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


async def _on(thread: ThreadPoolExecutor, work: Callable[..., T], *arguments: object) -> T:
    return await asyncio.get_running_loop().run_in_executor(thread, work, *arguments)


def _plain_grammar(wanted: Wanted) -> GrammarSource:
    assert wanted.answer is not None
    return GrammarSource.of(wanted.answer, wanted.answer_origin)


def _refusal(error: ValueError, prompt_field: str) -> ApiError:
    """It is the prompt's fault, unless the message begins with another field."""
    refusal = invalid(error)
    is_other = refusal.param not in (None, "prompt", "text")
    return refusal if is_other else ApiError(400, str(error), prompt_field)


def _size(body: Body | TokenizeText, prompt: Any) -> int:
    """In characters or ids."""
    return body.size(prompt) if isinstance(body, Conversation) else len(prompt)
