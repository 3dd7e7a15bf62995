"""The host's side of a call: prefill, then launch each step before reading the one before it."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from ..decoding.buckets import Buckets
from ..decoding.decoder import Decoder, Plan, Result
from ..decoding.shapes import Chunk, Shape, step_shape
from ..models.adapter import Adapter
from ..runtime.device import Runtime
from .collector import Collector
from .request import GenerateRequest
from .session import Session
from .stats import GenerationStats


class Loop:
    def __init__(
        self,
        request: GenerateRequest,
        adapter: Adapter,
        session: Session,
        runtime: Runtime,
        stats: GenerationStats,
        wrapper_kwargs: Callable[[], dict[str, Any]],
    ) -> None:
        self._request, self._adapter, self._stats, self._wrapper_kwargs = (
            request,
            adapter,
            stats,
            wrapper_kwargs,
        )
        self._buckets = Buckets(request.options.bucket_size, adapter.max_length)
        self._rows = self._buckets.rows(len(request.rows))
        fed = request.longest_prompt + request.max_new_tokens - 1  # the last token needs no column
        self._columns = self._buckets.length(fed + request.drafts)
        hooks = request.outside.hooks(timed=request.options.enable_latency_breakdown)
        self._plan = Plan(
            request.variant(), request.options.model, request.options.sample_in_graph, hooks, stats
        )
        self._decoder: Decoder = session.decoder(runtime, adapter, self._rows, self._columns, self._source())

    def run(self, collector: Collector) -> None:
        request = self._request
        with contextlib.ExitStack() as cleanup:
            if request.options.profiler is not None:
                request.options.profiler.start()
                cleanup.callback(request.options.profiler.stop)
            if request.streamer is not None:
                request.streamer.put(request.prompts.ids.values)
                cleanup.callback(
                    request.streamer.end
                )  # after an error too, or its reader would wait for ever
            self._take(collector, self._prefill())  # the first token does not wait for a second step
            self._decode(collector)

    def _decode(self, collector: Collector) -> None:
        # Python processors and criteria must see each token before the next one is chosen.
        lagging, drafts = not self._request.outside.names(), self._request.drafts
        pending: Result | None = None
        while not collector.done:
            more = self._stats.decode_steps < self._request.max_new_tokens - 1
            launched = (
                self._step(collector.most_tokens + (pending is not None) * (1 + drafts)) if more else None
            )
            due, pending = (pending, launched) if lagging else (launched, None)
            if due is not None:
                self._take(collector, due)

    def _take(self, collector: Collector, result: Result) -> None:
        for row in collector.take(result):
            self._decoder.release(row)

    def _prefill(self) -> Result:
        request, decoder = self._request, self._decoder
        idle = [None] * (self._rows - len(request.rows))
        decoder.insert(range(self._rows), [*request.rows, *idle], self._plan.variant)
        if request.automaton is not None:
            decoder.use_stop_strings(request.automaton)
        if request.prompts.source is not None:
            self._encode()
        width = self._buckets.prompt(request.longest_prompt)
        embeds = request.prompts.embeds.padded(self._rows, width) if request.prompts.embeds else None
        chunks = [Chunk(i, row.history or [0] * row.prompt_positions) for i, row in enumerate(request.rows)]
        shape = Shape(self._rows, length=width, width=width)
        return decoder.prefill(chunks, shape, self._plan, self._wrapper_kwargs(), embeds)

    def _step(self, generated: int) -> Result:
        """No row has more than `generated` new tokens, the step in flight included."""
        request = self._request
        self._stats.decode_steps += 1
        longest = request.longest_prompt + min(generated, request.max_new_tokens - 1)
        shape = step_shape(self._buckets, self._rows, longest, request.drafts)
        shape = shape if request.options.bucket_internal else shape._replace(length=self._columns)
        return self._decoder.step(shape, self._plan, self._wrapper_kwargs())

    def _source(self) -> int:
        """The bucketed length of the encoder's output; 0 without an encoder."""
        source = self._request.prompts.source
        if source is None:
            return 0
        if self._request.prompts.encoded and self._is_audio():
            return source.real.shape[1]
        audio_length = self._is_audio() and self._adapter.model.config.max_source_positions
        return audio_length or self._buckets.prompt(max(source.lengths))

    def _is_audio(self) -> bool:
        return self._adapter.model.main_input_name == "input_features"

    def _encode(self) -> None:
        source, length = self._request.prompts.source, self._decoder.source_length
        assert source is not None
        lengths = [length] * len(source.lengths) if self._is_audio() else source.lengths
        lengths += [1] * (self._rows - len(lengths))
        visible = torch.arange(length, device="cpu") < torch.tensor(lengths, device="cpu")[:, None]
        inputs = source.padded(self._rows, source.real.shape[1] if self._is_audio() else length)
        self._decoder.encode(inputs, visible, self._request.prompts.encoded)
