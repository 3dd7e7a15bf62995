"""From a request body to token ids, a grammar and settings, away from both the event loop and the device."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import functools
import json
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from optimum_gen_hpu import checks
from optimum_gen_hpu.params import SamplingParams, check_grammar_size
from optimum_gen_hpu.text.formats.parts import Json, Wanted
from optimum_gen_hpu.text.grammars.compiler import Grammar, GrammarCompiler
from optimum_gen_hpu.text.grammars.source import GrammarSource
from optimum_gen_hpu.text.prompts import PromptEncoder, SpeltWord
from optimum_gen_hpu.text.tokens import KnownIds

from .body import Body, TextBody
from .chats import Chats, ChatSetup, image_urls
from .conversation import Conversation
from .engine_loop import EncodedPrompt
from .errors import ApiError, ContextOverflow, invalid, needs
from .images import ImageTokens, ProcessorCall, read_images
from .limits import MAX_BODY_BYTES, Charge, check_prompt_size, prompt_bytes

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

# Work of these sizes takes some tens of milliseconds. Larger work goes to other threads than the small.
_LONG_PROMPT = 2**15  # characters or ids
_LONG_GRAMMAR = 2**15  # characters
_MANY_BAD_WORDS = 32
_SHORT_GRAMMAR_THREADS = 4  # a short grammar can be a slow one too

T = TypeVar("T")


class _TokenizerThread:
    """Encoding changes a tokenizer's settings, so each thread has a copy to itself."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocab_size: int, template: object = None) -> None:
        self.tokenizer = copy.deepcopy(tokenizer)
        self.tokenizer.chat_template = template or tokenizer.chat_template
        self.encoder = PromptEncoder(self.tokenizer, vocab_size)
        self.executor = ThreadPoolExecutor(1, "tokenizer")

    async def run(self, work: Callable[..., T], *arguments: object) -> T:
        job = [functools.partial(work, *arguments)]
        try:
            return await asyncio.get_running_loop().run_in_executor(self.executor, lambda: job[0]())
        finally:
            job.clear()  # a cancelled job stays in the thread's queue, and must not keep its request there


class _ProcessorThread(_TokenizerThread):
    """The thread for chats with images."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, vocab_size: int, processor: ProcessorMixin
    ) -> None:
        super().__init__(tokenizer, vocab_size, processor.chat_template)
        self.processor = processor
        self.image_tokens = ImageTokens(processor, self.encoder)


class Intake:
    """The event loop awaits the public methods, which hand the work to the threads."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        vocab_size: int,
        max_sequence_len: int,
        defaults: Mapping[str, object],
        adapters: Collection[str],
        setup: ChatSetup,
    ) -> None:
        # A prompt of megabytes takes seconds, even to be refused, and short ones must not wait for that.
        self._short = _TokenizerThread(tokenizer, vocab_size)
        self._long = _TokenizerThread(tokenizer, vocab_size)
        processor = setup.processor
        self._images = None if processor is None else _ProcessorThread(tokenizer, vocab_size, processor)
        self._why_no_images = setup.why_no_images
        self.chats = Chats(tokenizer, setup.separates_reasoning)
        self._compiler = GrammarCompiler(tokenizer)
        self._compiler.prepare()  # this holds the GIL, so it must not happen while requests run
        self._short_grammars = ThreadPoolExecutor(_SHORT_GRAMMAR_THREADS, "grammar")
        self._long_grammars = ThreadPoolExecutor(1, "grammar")
        self._known = KnownIds(tokenizer)
        self._vocab_size = vocab_size
        self._max_sequence_len = max_sequence_len
        self._defaults = defaults
        self._adapters = adapters

    async def encode(self, body: TextBody | Conversation, charge: Charge) -> list[EncodedPrompt]:
        """Encodes each prompt of the body. Images are only checked, and left to `process_images`."""
        encoded = []
        # The prompts go one at a time, so that other clients' prompts get their turn in between.
        for thread, work in self._checked_jobs(body):
            with _blaming(body.prompt_field):
                prompt = await thread.run(work, thread)
            charge(prompt_bytes(len(prompt.token_ids), prompt.rules, body.n))
            encoded.append(prompt)
        try:
            shared = await self._shared_settings(body, encoded[0].wanted)
            if not shared:
                return encoded
            return [prompt._replace(params=replace(prompt.params, **shared)) for prompt in encoded]
        except ValueError as error:
            raise invalid(error) from None

    async def process_images(self, body: Conversation, checked: EncodedPrompt) -> EncodedPrompt:
        """Completes the prompt that `encode` has made with its images' tokens and pixel tensors."""
        thread = self._image_thread(body)

        def work() -> EncodedPrompt:
            turns = body.turns()
            wanted = self.chats.wanted(body, turns)
            ids, media = self._encode_with_images(body, turns, wanted, thread)
            prompt = self._chat_prompt(body, wanted, thread.encoder.encode(ids))
            # The default lengths depend on the length of the prompt, which has grown.
            lengths = prompt.params
            params = replace(checked.params, max_tokens=lengths.max_tokens, min_tokens=lengths.min_tokens)
            return prompt._replace(params=params, media=media)

        with _blaming(body.prompt_field):
            return await thread.run(work)

    async def tokenize_text(self, text: str, add_special_tokens: bool) -> list[int]:
        """The text need not fit the context."""
        _check_length(len(text))
        thread = self._thread_for(len(text))
        with _blaming("prompt"):
            return await thread.run(thread.encoder.text, text, add_special_tokens)

    async def tokenize_chat(self, body: Conversation) -> list[int]:
        """Only the chat's images must fit the context."""
        if body.truncate_prompt_tokens:
            body.ignore("truncate_prompt_tokens")
        turns = body.turns()
        size = body.size(turns)
        thread = self._image_thread(body) if image_urls(turns) else self._thread_for(size)
        _check_length(size)

        def work() -> list[int]:
            wanted = self.chats.wanted(body, turns)
            if not isinstance(thread, _ProcessorThread):
                return self.chats.encode(body, turns, wanted, thread.encoder.chats)
            self._check_images(thread, body.prompt_field, turns, text_tokens=0, new=0)
            return self._encode_with_images(body, turns, wanted, thread)[0]

        with _blaming(body.prompt_field):
            return await thread.run(work)

    async def pieces(self, ids: list[int]) -> list[str]:
        thread = self._thread_for(len(ids))
        return await thread.run(thread.tokenizer.convert_ids_to_tokens, ids)

    async def detokenize(self, ids: list[int]) -> str:
        thread = self._thread_for(len(ids))

        def work() -> str:
            known = filter(self._known.__contains__, checks.token_ids("tokens", ids, self._vocab_size))
            return thread.tokenizer.decode(list(known), clean_up_tokenization_spaces=False)

        with _blaming("tokens"):
            return await thread.run(work)

    def close(self) -> None:
        tokenizers = [thread.executor for thread in (self._short, self._long, self._images) if thread]
        for executor in (self._short_grammars, self._long_grammars, *tokenizers):
            executor.shutdown(wait=False, cancel_futures=True)

    def _thread_for(self, size: int) -> _TokenizerThread:
        return self._long if size > _LONG_PROMPT else self._short

    def _image_thread(self, body: Conversation) -> _ProcessorThread:
        if self._images is None:
            message = f"An `{body.image_part}` is not supported here, since {self._why_no_images}."
            raise ApiError(400, message, body.prompt_field, "unsupported_value")
        return self._images

    def _checked_jobs(
        self, body: TextBody | Conversation
    ) -> list[tuple[_TokenizerThread, Callable[[_TokenizerThread], EncodedPrompt]]]:
        """For each prompt, its thread and the work there. A prompt that cannot fit is refused first."""
        if isinstance(body, Conversation):
            turns = body.turns()
            size = body.size(turns)
            self._check_size(body, size)
            if body.truncate_prompt_tokens and image_urls(turns):
                raise needs("truncate_prompt_tokens", "a chat without images, since it could cut one in two")
            thread = self._image_thread(body) if image_urls(turns) else self._thread_for(size)
            return [(thread, functools.partial(self._encode_chat, body, turns))]
        for prompt in body.prompt:
            if isinstance(prompt, str):
                self._check_size(body, len(prompt))
            elif not body.truncate_prompt_tokens:
                self._check_room(body.prompt_field, len(prompt), new=0 if body.max_tokens == 0 else 1)
        return [
            (self._thread_for(len(prompt)), functools.partial(self._encode_text, body, prompt))
            for prompt in body.prompt
        ]

    def _check_size(self, body: Body, characters: int) -> None:
        if body.truncate_prompt_tokens:
            _check_length(characters)
        else:
            check_prompt_size(body.prompt_field, characters, self._max_sequence_len)

    def _truncated(self, body: Body, ids: list[int]) -> list[int]:
        """The end of the prompt, as `truncate_prompt_tokens` asks."""
        kept = body.truncate_prompt_tokens
        if kept == -1:
            given = body.settings()
            new = given.get("max_tokens", max(body.default_max_tokens or 1, given.get("min_tokens", 0)))
            if body.shortens_to_fit and new >= self._max_sequence_len:
                new = 1  # such a limit asks for no room, and would leave the prompt none
            kept = max(self._max_sequence_len - new, 1)
        return type(ids)(ids[-kept:]) if kept else ids

    def _encode_text(
        self, body: TextBody, prompt: str | list[int], thread: _TokenizerThread
    ) -> EncodedPrompt:
        ids = self._truncated(body, thread.encoder.encode(prompt, body.add_special_tokens))
        origin, answer = body.constraint or ("", None)
        wanted = Wanted(answer=answer, answer_origin=f"`{origin}`")
        encoded = EncodedPrompt(ids, self._params(body, body.settings(), len(ids), wanted), wanted)
        if body.wants_offsets and isinstance(prompt, str):
            return encoded._replace(offsets=thread.encoder.offsets(prompt, body.add_special_tokens))
        return encoded

    def _encode_chat(self, body: Conversation, turns: list[Json], thread: _TokenizerThread) -> EncodedPrompt:
        wanted = self.chats.wanted(body, turns)
        encoder = thread.encoder
        if not isinstance(thread, _ProcessorThread):
            ids = self.chats.encode(body, turns, wanted, encoder.chats)
            return self._chat_prompt(body, wanted, self._truncated(body, encoder.encode(ids)))
        ids = self.chats.encode(body, turns, wanted, encoder.chats, lambda text: encoder.text(text, False))
        new = 1 if body.shortens_to_fit else body.settings().get("max_tokens", 1)
        self._check_images(thread, body.prompt_field, turns, len(ids), new)
        return self._chat_prompt(body, wanted, ids)._replace(lacks_images=True)

    def _encode_with_images(
        self, body: Conversation, turns: list[Json], wanted: Wanted, thread: _ProcessorThread
    ) -> tuple[list[int], dict[str, Tensor]]:
        """Runs the processor. Returns the ids and the model's other inputs."""
        images = read_images(image_urls(turns))
        call = ProcessorCall(thread.processor, images, may_add_bos=not body.add_special_tokens)
        ids = self.chats.encode(body, turns, wanted, thread.encoder.chats, call.ids)
        return ids, call.inputs(ids)

    def _chat_prompt(self, body: Conversation, wanted: Wanted, ids: list[int]) -> EncodedPrompt:
        wanted = self.chats.after_prompt(body, wanted, ids)
        given = body.settings()
        if wanted.tools and not body.ignore_eos:
            given |= self.chats.stops(wanted, given)
        params = self._params(body, given, len(ids), wanted)
        return EncodedPrompt(ids, params, wanted, make_parser=self.chats.parser_factory(body, wanted, ids))

    async def _shared_settings(self, body: Body, wanted: Wanted) -> dict[str, Any]:
        """Spells the bad words and compiles the grammar, which the engine's thread would otherwise do."""
        shared: dict[str, Any] = {}
        if words := body.bad_words:
            thread = self._long if len(words) > _MANY_BAD_WORDS else self._short
            spell = thread.encoder.spellings
            shared["bad_words"] = await thread.run(lambda: [SpeltWord(word, spell(word)) for word in words])
        if wanted.needs_grammar:
            schemas = json.dumps([tool.held_schema for tool in wanted.tools], ensure_ascii=False)
            check_grammar_size("tools", schemas)
            is_long = len(schemas) + len(json.dumps(wanted.answer)) > _LONG_GRAMMAR
            executor = self._long_grammars if is_long else self._short_grammars
            compiling = executor.submit(self._compile, wanted, isinstance(body, Conversation))
            shared["structured_outputs"] = await asyncio.wrap_future(compiling)
        return shared

    def _compile(self, wanted: Wanted, is_chat: bool) -> Grammar:
        if is_chat:
            return self.chats.compile(wanted, self._compiler)
        assert wanted.answer is not None
        return self._compiler.compile(GrammarSource.of(wanted.answer, wanted.answer_origin))

    def _params(
        self, body: Body, given: dict[str, Any], prompt_tokens: int, wanted: Wanted
    ) -> SamplingParams:
        settings: dict[str, Any] = {**self._defaults, **given}
        if body.model in self._adapters:
            settings["adapter"] = body.model
        if "max_tokens" not in given or body.shortens_to_fit:
            # A default yields to the context's size and to the client's own minimum.
            room = self._max_sequence_len - prompt_tokens
            usual = settings.get("max_tokens") or body.default_max_tokens or room
            settings["max_tokens"] = max(min(usual, room), given.get("min_tokens", 0), 1)
        if "min_tokens" not in given:
            # The default minimum yields to a grammar, whose text may be shorter.
            fewest = 0 if wanted.needs_grammar else settings.get("min_tokens", 0)
            settings["min_tokens"] = min(fewest, settings["max_tokens"])
        self._check_room(body.prompt_field, prompt_tokens, settings["max_tokens"])
        try:
            return SamplingParams(**settings)
        except ValueError as error:
            raise invalid(error) from None

    def _check_images(
        self, thread: _ProcessorThread, field: str, turns: list[Json], text_tokens: int, new: int
    ) -> None:
        """Refuses a chat that its images make too long, before they are processed."""
        room = self._max_sequence_len - text_tokens - new
        image_tokens = thread.image_tokens.at_least(image_urls(turns), room)
        self._check_room(field, text_tokens + image_tokens, new, "at least ")

    def _check_room(self, field: str, prompt: int, new: int, bound: str = "") -> None:
        if prompt + new > self._max_sequence_len:
            # Python refuses to print an integer of thousands of digits, which JSON can hold.
            new = min(new, sys.maxsize)
            cause = (
                f"the request needs {bound}{prompt + new}: {prompt} in `{field}` and {new} for the completion"
            )
            raise ContextOverflow(field, cause, prompt + new, self._max_sequence_len)


def _check_length(characters: int) -> None:
    if characters > MAX_BODY_BYTES:
        raise ApiError(413, f"The text has more than {MAX_BODY_BYTES} characters.")


@contextlib.contextmanager
def _blaming(prompt_field: str) -> Iterator[None]:
    """Turns a ValueError into a 400 that blames the prompt, unless its message begins with another field."""
    try:
        yield
    except ValueError as error:
        refusal = invalid(error)
        if refusal.param in (None, "prompt", "text"):
            refusal = ApiError(400, str(error), prompt_field)
        raise refusal from None
