"""From a request body to token ids, a grammar and settings, away from both the event loop and the device."""

from __future__ import annotations

import asyncio
import copy
import functools
import json
import sys
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from optimum_gen_hpu import checks
from optimum_gen_hpu.params import SamplingParams, check_grammar_size
from optimum_gen_hpu.text.formats.parts import Wanted
from optimum_gen_hpu.text.grammars.compiler import Grammar, GrammarCompiler
from optimum_gen_hpu.text.grammars.source import GrammarSource
from optimum_gen_hpu.text.prompts import PromptEncoder, SpeltWord
from optimum_gen_hpu.text.tokens import KnownIds

from .body import Body, TextBody
from .chats import Chats, ChatSetup, image_urls
from .conversation import Conversation
from .engine_loop import EncodedPrompt
from .errors import ApiError, invalid
from .images import Expansion, ImageTokens, read_images
from .limits import MAX_BODY_BYTES, Charge, check_prompt_size, prompt_bytes
from .protocols.tokenize import TokenizeChat, TokenizeText

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase
if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin


_LONG_GRAMMAR = 2**15  # characters; a schema of this length takes some tens of milliseconds
_SHORT_THREADS = 4  # a short grammar can be a slow one too


class GrammarThreads:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._compiler = GrammarCompiler(tokenizer)
        self._compiler.prepare()  # it holds the GIL, so not while requests run
        self._short = ThreadPoolExecutor(_SHORT_THREADS, "grammar")
        self._long = ThreadPoolExecutor(1, "grammar")

    async def compile(self, wanted: Wanted, write: Callable[[Wanted], GrammarSource]) -> Grammar:
        """Raises ValueError."""
        schemas = json.dumps([tool.schema for tool in wanted.tools], ensure_ascii=False)
        check_grammar_size("tools", schemas)
        is_long = len(schemas) + len(json.dumps(wanted.answer)) > _LONG_GRAMMAR
        threads = self._long if is_long else self._short
        return await asyncio.wrap_future(threads.submit(lambda: self._compiler.compile(write(wanted))))

    def close(self) -> None:
        for threads in (self._short, self._long):
            threads.shutdown(wait=False, cancel_futures=True)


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


class _ImageLane(_Lane):
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, vocab_size: int, processor: ProcessorMixin
    ) -> None:
        super().__init__(tokenizer, vocab_size, processor.chat_template)
        self.processor = processor
        self.tokens = ImageTokens(processor, self.encoder)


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
        self._images = None if processor is None else _ImageLane(tokenizer, vocab_size, processor)
        self._why_no_images = setup.why_no_images
        self.chats = Chats(tokenizer, setup.separates_reasoning)
        self._grammars = GrammarThreads(tokenizer)
        self._known = KnownIds(tokenizer)
        self._vocab_size = vocab_size
        self._max_sequence_len = max_sequence_len
        self._defaults = defaults
        self._adapters = adapters

    async def encode(self, body: Body, charge: Charge) -> list[EncodedPrompt]:
        """One per prompt. Images are only checked, and left to `process_images`."""
        prompts = body.prompts()
        for prompt in prompts:
            self._check_size(body, prompt)
        # One at a time, so that other clients' prompts get their turn in between.
        encoded = []
        for prompt in prompts:
            encoded.append(await _on(self._lane(body, prompt).thread, self._encode_one, body, prompt))
            charge(prompt_bytes(len(encoded[-1].token_ids), encoded[-1].rules, body.n))
        try:
            shared = await self._shared_settings(body, encoded[0].wanted)
            if not shared:
                return encoded
            return [prompt._replace(params=replace(prompt.params, **shared)) for prompt in encoded]
        except ValueError as error:
            raise invalid(error) from None

    async def process_images(self, body: Body, checked: EncodedPrompt) -> EncodedPrompt:
        """The prompt that `encode` has made, with its images' tokens and pixel tensors."""
        assert isinstance(body, Conversation)
        turns = body.turns()

        def work() -> EncodedPrompt:
            try:
                wanted = self.chats.wanted(body)
                ids, media = self._with_images(body, turns, wanted)
                prompt = self._chat_prompt(body, wanted, self._lane(body, turns).encoder.encode(ids))
            except ValueError as error:
                raise _refusal(error, body.prompt_field) from None
            own = prompt.params  # default lengths follow the prompt's
            params = replace(checked.params, max_tokens=own.max_tokens, min_tokens=own.min_tokens)
            return prompt._replace(params=params, media=media)

        return await _on(self._lane(body, turns).thread, work)

    async def tokenize(self, body: TokenizeText | TokenizeChat) -> tuple[list[int], list[str] | None]:
        """The ids, and their pieces if they are asked for. Only images must fit the context here."""
        prompt: Any = body.prompt if isinstance(body, TokenizeText) else body.turns()
        lane = self._lane(body, prompt)
        if _size(body, prompt) > MAX_BODY_BYTES:
            raise ApiError(413, f"The text has more than {MAX_BODY_BYTES} characters.")

        def work() -> tuple[list[int], list[str] | None]:
            try:
                if isinstance(body, TokenizeText):
                    ids = lane.encoder.text(body.prompt, body.add_special_tokens)
                elif isinstance(lane, _ImageLane):
                    self._check_images(lane, "messages", prompt, 0, 0)
                    ids, _ = self._with_images(body, prompt, self.chats.wanted(body))
                else:
                    ids = self.chats.encode(body, prompt, self.chats.wanted(body), lane.encoder.chats, None)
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
        lane = self._lane(body, prompt)
        try:
            if isinstance(body, TextBody):
                return self._encode_text(body, prompt, lane.encoder)
            assert isinstance(body, Conversation)
            return self._encode_chat(body, prompt, lane)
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

    def _encode_chat(self, body: Conversation, turns: list[Any], lane: _Lane) -> EncodedPrompt:
        wanted = self.chats.wanted(body)
        encoder = lane.encoder
        if not isinstance(lane, _ImageLane):
            ids = self.chats.encode(body, turns, wanted, encoder.chats, None)
            return self._chat_prompt(body, wanted, encoder.encode(ids))
        ids = self.chats.encode(body, turns, wanted, encoder.chats, lambda text: encoder.text(text, False))
        self._check_images(lane, body.prompt_field, turns, len(ids), body.settings().get("max_tokens", 1))
        return self._chat_prompt(body, wanted, ids)._replace(lacks_images=True)

    def _check_images(self, lane: _ImageLane, field: str, turns: list[Any], text: int, new: int) -> None:
        images = lane.tokens.at_least(image_urls(turns), self._max_sequence_len - text - new)
        self._check_room(field, text + images, new, "at least ")

    def _with_images(
        self, body: Conversation, turns: list[Any], wanted: Wanted
    ) -> tuple[list[int], dict[str, Any]]:
        """The ids, and the model's other inputs."""
        lane = self._images
        assert lane is not None
        images = read_images(image_urls(turns))
        expansion = Expansion(lane.processor, images, may_add_bos=not body.add_special_tokens)
        ids = self.chats.encode(body, turns, wanted, lane.encoder.chats, expansion.ids)
        return ids, expansion.inputs(ids)

    def _chat_prompt(self, body: Conversation, wanted: Wanted, ids: list[int]) -> EncodedPrompt:
        wanted = self.chats.after_prompt(body, wanted, ids)
        given = body.settings()
        if wanted.tools and not body.ignore_eos:
            given["stop_token_ids"] = [*given.get("stop_token_ids", ()), *self.chats.formats.own.stop_ids]
        params = self._params(body, given, len(ids), wanted)
        return EncodedPrompt(ids, params, wanted, make_parser=self.chats.parser(body, wanted, ids))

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

    def _check_room(self, field: str, prompt: int, new: int, bound: str = "") -> None:
        if prompt + new > self._max_sequence_len:
            # Python refuses to print an integer of thousands of digits, which JSON can hold.
            new = min(new, sys.maxsize)
            message = (
                f"This model's maximum context length is {self._max_sequence_len} tokens, but the request "
                f"needs {bound}{prompt + new}: {prompt} in `{field}` and {new} for the completion."
            )
            raise ApiError(400, message, field, "context_length_exceeded")


async def _on(thread: ThreadPoolExecutor, work: Callable[..., T], *arguments: object) -> T:
    job = [functools.partial(work, *arguments)]
    try:
        return await asyncio.get_running_loop().run_in_executor(thread, lambda: job[0]())
    finally:
        job.clear()  # a cancelled job stays in the thread's queue, and must not keep its request there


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
