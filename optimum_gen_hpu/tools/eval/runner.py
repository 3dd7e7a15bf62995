"""Runs a list of requests on a warmed-up engine that is long enough for them."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tqdm.auto import tqdm

import optimum_gen_hpu
from optimum_gen_hpu.errors import Notices
from optimum_gen_hpu.params import SamplingParams

from .model_args import ModelArgs

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from optimum_gen_hpu.engine.engine import Engine
    from optimum_gen_hpu.engine.outputs import RequestOutput

# Models allow far more positions than most tasks use, and warm-up and the cache grow with the length.
FIRST_LENGTH = 2048
# Requests in the engine for each of its slots, so that a freed slot finds one waiting.
_QUEUE_DEPTH = 2


class TokenRequest(NamedTuple):
    prompt: list[int]
    params: SamplingParams

    @property
    def positions(self) -> int:
        """Scoring never feeds the last token."""
        new_tokens = self.params.max_tokens
        return len(self.prompt) + new_tokens if new_tokens else len(self.prompt) - 1


class RequestRunner:
    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, args: ModelArgs, max_length: int
    ) -> None:
        from optimum_gen_hpu.models.families import static_limit

        self._model = model
        self._tokenizer = tokenizer
        self._args = args
        self._limit = min(max_length, static_limit(model.config) or max_length)
        self._length = args.max_length or min(self._limit, FIRST_LENGTH)
        self._engine: Engine | None = self._build()

    @property
    def engine(self) -> Engine:
        self._engine = self._engine or self._build()
        return self._engine

    def run(
        self,
        requests: Sequence[TokenRequest],
        on_output: Callable[[int, RequestOutput], None],
        title: str,
        disable_tqdm: bool,
    ) -> None:
        """`on_output` gets each request's index and result as soon as that is known."""
        self._make_room(max((request.positions for request in requests), default=0))
        engine = self.engine
        # Sorting lets prompts that share a prefix run one after the other, while it is still cached.
        queued = sorted(range(len(requests)), key=lambda index: requests[index].prompt, reverse=True)
        running: dict[str, int] = {}
        try:
            with tqdm(total=len(requests), desc=title, disable=disable_tqdm or None) as progress:
                while queued or running:
                    while queued and len(running) < _QUEUE_DEPTH * engine.max_batch_size:
                        index = queued.pop()
                        running[engine.add_request(*requests[index])] = index
                    for delta in engine.step():
                        if delta.output is None or delta.request_id not in running:
                            continue
                        index = running.pop(delta.request_id)
                        if delta.output.error:
                            raise RuntimeError(f"Request {index} failed: {delta.output.error}")
                        on_output(index, delta.output)
                        progress.update()
        finally:
            for request_id in running:
                engine.abort(request_id)

    def _make_room(self, positions: int) -> None:
        if positions <= self._length:
            return
        if positions > self._limit:
            raise ValueError(
                f"A request has {positions} tokens, and the engine can run {self._limit} with this model. "
                f"Pass `max_length={self._limit}` to cut longer ones."
            )
        self._length = min(self._limit, 1 << (positions - 1).bit_length())
        Notices().say(f"a request has {positions} tokens, so the engine is made anew for {self._length}.")
        self._engine = None  # free the old KV cache before the new one is allocated
        gc.collect()

    def _build(self) -> Engine:
        engine = optimum_gen_hpu.Engine(
            self._model,
            self._tokenizer,
            max_batch_size=self._args.slots,
            max_model_len=self._length,
            **self._args.engine_arguments,
        )
        if self._args.warmup:
            engine.warmup()
        return engine
