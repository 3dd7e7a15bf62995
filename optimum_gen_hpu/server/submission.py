"""One HTTP request's share of the engine, as the event loop sees it."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, NamedTuple

from optimum_gen_hpu.engine.outputs import Delta, RequestOutput
from optimum_gen_hpu.params import SamplingParams
from optimum_gen_hpu.text.formats.parser import ReplyParser
from optimum_gen_hpu.text.formats.parts import Wanted
from optimum_gen_hpu.text.prompts import Prompt

from . import limits
from .errors import ApiError


class EncodedPrompt(NamedTuple):
    token_ids: list[int]
    params: SamplingParams
    wanted: Wanted
    media: Mapping[str, Any] | None = None  # the processor's other outputs
    make_parser: Callable[[], ReplyParser] | None = None  # for each sample, if a reply is more than its text
    offsets: list[int] | None = None  # of the tokens in the prompt's text, for an echo
    lacks_images: bool = False  # its ids have only their placeholders so far

    @property
    def rules(self) -> int:
        """A bad word has two spellings."""
        return len(self.params.logit_bias or ()) + 2 * len(self.params.bad_words or ())

    @property
    def for_engine(self) -> Prompt:
        return self.token_ids if self.media is None else {"input_ids": self.token_ids, **self.media}


class Submission:
    """The device thread reads the fields set here, and has the event loop call the methods."""

    def __init__(self, stream: bool, arrived: float, on_end: Callable[["Submission"], None]) -> None:
        """`on_end` is called once, as soon as the submission needs no more of the engine."""
        self.stream = stream
        self.arrived = arrived
        self._on_end: Callable[[Submission], None] | None = on_end
        self.loop = asyncio.get_running_loop()
        self.prompts: list[EncodedPrompt] = []
        self.outputs: dict[int, RequestOutput] = {}  # by the prompt's position
        self.queued = 0.0
        self.ended = 0.0
        self._unsent: list[tuple[int, Delta]] = []
        self._error: ApiError | None = None
        self._changed = asyncio.Event()

    @property
    def complete(self) -> bool:
        return 0 < len(self.outputs) == len(self.prompts)

    def accept(self, queued: float) -> None:
        self.queued = queued
        # The vision tower has read the pixel tensors, which are far larger than its results.
        self.prompts = [prompt._replace(media=None) for prompt in self.prompts]
        self._changed.set()

    def push(self, position: int, delta: Delta) -> None:
        if self.ended:
            return
        if self.stream:
            self._unsent.append((position, delta))
        if delta.output is not None:
            self.outputs[position] = delta.output
        if self.complete:
            self.end()
        elif len(self._unsent) > limits.MAX_UNSENT_TOKENS:
            self._unsent.clear()
            message = f"The client fell more than {limits.MAX_UNSENT_TOKENS} tokens behind the stream."
            self.end(ApiError(408, message, code="slow_reader"))
        self._changed.set()

    def end(self, error: ApiError | None = None) -> None:
        if (on_end := self._on_end) is not None:
            self._on_end = None  # it refers back to this, so the request would wait for the garbage collector
            self.ended = time.perf_counter()
            self._error = error
            on_end(self)
            self._changed.set()

    async def accepted(self) -> None:
        await self._until(lambda: self.queued)

    async def finished(self) -> None:
        await self._until(lambda: self.complete)

    async def deltas(self) -> AsyncIterator[list[tuple[int, Delta]]]:
        """Whatever has come since the last time, each with its prompt's position."""
        while self._unsent or not self.complete:
            await self._until(lambda: self._unsent)
            unsent, self._unsent = self._unsent, []
            yield unsent

    async def _until(self, ready: Callable[[], object]) -> None:
        while not ready():
            if self._error is not None:
                raise self._error
            self._changed.clear()
            await self._changed.wait()
