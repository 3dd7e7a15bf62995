"""The host's side of a call: prefill, then launch each step before reading the one before it."""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from ..decoding.decoder import Decoder, Draw, Launch, Sampling
from ..decoding.plans import Prefill, Step, StepRow
from ..decoding.queue import ResultQueue, Sampled
from .collector import Collector
from .layout import CallLayout, is_audio
from .recorder import Recorder
from .request import GenerateRequest
from .stats import GenerationStats

R = TypeVar("R", bound=Recorder)


class Loop(abc.ABC, Generic[R]):
    """Row i of the call has slot i, and is row i of every step."""

    _collector_class: type[R]

    def __init__(
        self,
        request: GenerateRequest,
        layout: CallLayout,
        decoder: Decoder,
        stats: GenerationStats,
        started: float,
        wrapper_kwargs: Callable[[], dict[str, Any]],
    ) -> None:
        self._request = request
        self._layout = layout
        self._decoder = decoder
        self._collector = self._collector_class(request, decoder.runtime, stats, started)
        self._stats = stats
        self._wrapper_kwargs = wrapper_kwargs
        self._rows = layout.needed.slots
        self._variant = request.variant()
        self._results = ResultQueue(stats)

    def run(self) -> R:
        request = self._request
        with contextlib.ExitStack() as cleanup:
            if request.options.profiler is not None:
                request.options.profiler.start()
                cleanup.callback(request.options.profiler.stop)
            if request.streamer is not None:
                request.streamer.put(request.prompts.ids.values)
                # After an error too, or its reader would wait for ever.
                cleanup.callback(request.streamer.end)
            self._prefill()
            self._results.read()  # the first token does not wait for a second step
            self._decode()
        return self._collector

    def _prefill(self) -> None:
        request = self._request
        idle = range(len(request.rows), self._rows)
        self._decoder.insert(dict(enumerate(request.rows)), self._variant, idle)
        if request.automaton is not None:
            self._decoder.use_stop_strings(request.automaton)
        if request.prompts.source is not None:
            self._encode()
        # The policy is asked once, since its first answer is the one for prefill.
        launch = self._launch()
        for prefill in self._layout.prefills:
            if request.scorer is not None:
                prefill = prefill._replace(chunks=list(map(request.scorer.with_targets, prefill.chunks)))
            rows = [chunk.slot for chunk in prefill.chunks]
            media = [request.media[row] for row in rows] if request.media else []
            own = dataclasses.replace(launch, lora=launch.lora and launch.lora.select(rows))
            check = self._decoder.prefill(prefill, own, rows, self._rows, self._embeds(prefill), media)
            self._results.push(check, functools.partial(self._collector.take_prefill, prefill))
        self._sample(launch, width=1)

    def _decode(self) -> None:
        # Python processors and criteria must see each token before the next one is chosen.
        runs_ahead = not self._request.outside.names()
        while not self._collector.done:
            more = self._stats.decode_steps < self._request.max_new_tokens - 1
            if more:
                self._step()
            self._results.read(leave=1 if more and runs_ahead else 0)

    @abc.abstractmethod
    def _step(self) -> None: ...

    @abc.abstractmethod
    def _sample(self, launch: Launch, width: int) -> None: ...

    def _launch(self) -> Launch:
        options = self._request.options
        lora = self._request.lora_rows
        return Launch(self._wrapper_kwargs(), self._stats, options.model, options.sample_in_graph, lora)

    def _embeds(self, prefill: Prefill) -> torch.Tensor | None:
        embeds = self._request.prompts.embeds
        if embeds is None:
            return None
        spans = [(chunk.slot, chunk.start, len(chunk.tokens)) for chunk in prefill.chunks]
        return embeds.parts(spans, prefill.shape.rows, prefill.shape.width)

    def _encode(self) -> None:
        source = self._request.prompts.source
        assert source is not None
        length = self._decoder.size.source_length
        audio = is_audio(self._decoder.adapter)
        lengths = [length] * len(source.lengths) if audio else source.lengths
        lengths += [1] * (self._rows - len(lengths))
        visible = torch.arange(length, device="cpu") < torch.tensor(lengths, device="cpu")[:, None]
        inputs = source.padded(self._rows, source.real.shape[1] if audio else length)
        self._decoder.encode(inputs, visible, self._request.prompts.encoded, self._request.lora_rows)


class TokenLoop(Loop[Collector]):
    """Greedy search and sampling."""

    _collector_class = Collector

    def _step(self) -> None:
        self._stats.decode_steps += 1
        in_flight = len(self._results)
        width = 1 + self._variant.drafts
        rows = [self._step_row(slot, in_flight) for slot in range(len(self._request.rows))]
        launch = self._launch()
        self._decoder.step(Step(rows, self._layout.step_shape(rows, width)), launch)
        self._sample(launch, width)

    def _step_row(self, slot: int, in_flight: int) -> StepRow:
        if self._collector.has_finished(slot):
            return StepRow(slot, (), 0, 0)
        prompt = self._request.rows[slot].positions
        first = prompt + self._collector.generated(slot) + in_flight - 1
        last = first + (in_flight + 1) * self._variant.drafts
        end = prompt + self._request.max_new_tokens - 2
        return StepRow(slot, self._layout.blocks[slot], min(first, end), min(last, end))

    def _sample(self, launch: Launch, width: int) -> None:
        request = self._request
        in_flight = len(self._results) if self._stats.decode_steps else 0
        draws = [Draw(slot, self._collector.generated(slot) + in_flight) for slot in range(len(request.rows))]
        longest = request.longest_prompt + self._collector.most_tokens + (in_flight + 1) * width + 1
        logprobs = request.options.logprobs is not None
        plan = Sampling(draws, self._rows, width, self._variant, longest, logprobs, request.kept)
        hooks = request.outside.hooks(timed=request.options.enable_latency_breakdown)
        self._results.push(self._decoder.sample(plan, launch, hooks), self._take)

    def _take(self, result: Sampled) -> None:
        for slot in self._collector.take(result):
            self._decoder.release(slot)
