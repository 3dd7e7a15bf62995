"""The host's side of a call: prefill, then launch each step before reading the one before it."""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from optimum_gen_hpu.execution.plans import Prefill
from optimum_gen_hpu.execution.results import ResultQueue
from optimum_gen_hpu.execution.runner import Launch, ModelRunner

from .inputs import is_audio
from .planner import CallLayout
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
        runner: ModelRunner,
        stats: GenerationStats,
        started: float,
        wrapper_kwargs: Callable[[], dict[str, Any]],
    ) -> None:
        self._request = request
        self._layout = layout
        self._runner = runner
        self._collector = self._collector_class(request, runner.runtime, stats, started)
        self._stats = stats
        self._wrapper_kwargs = wrapper_kwargs
        self._rows = layout.needed.slots
        self._variant = request.variant()
        self._results = ResultQueue(stats)
        self._speculation = request.speculation(runner, layout.buckets, stats)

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
        self._collector.note_runner(self._runner, self._layout.blocks)
        return self._collector

    def _prefill(self) -> None:
        request = self._request
        idle = range(len(request.rows), self._rows)
        self._runner.insert(dict(enumerate(request.rows)), self._variant, idle)
        if request.automaton is not None:
            self._runner.use_stop_strings(request.automaton)
        if request.prompts.source is not None:
            self._encode()
        # The policy is asked once, since its first answer is the one for prefill.
        launch = self._launch()
        for prefill in self._layout.prefills:
            if request.scorer is not None:
                prefill = prefill._replace(chunks=list(map(request.scorer.with_targets, prefill.chunks)))
            if self._speculation is not None:
                self._speculation.proposer.note_prefill(prefill)
            rows = [chunk.slot for chunk in prefill.chunks]
            media = [request.media[row] for row in rows] if request.media else []
            own = dataclasses.replace(launch, lora=launch.lora and launch.lora.select(rows))
            check = self._runner.prefill(prefill, own, rows, self._rows, self._embeds(prefill), media)
            self._results.push(check, functools.partial(self._collector.take_prefill, prefill))
        self._sample_first(launch)

    def _decode(self) -> None:
        # Python processors and criteria must see each token before the next one is chosen, and code in the
        # model that keeps state must see no surplus step.
        runs_ahead = not (self._request.outside.names() or self._request.needs.exact_passes)
        while not self._collector.done:
            more = self._stats.decode_steps < self._request.max_new_tokens - 1
            if more:
                self._step()
            self._results.read(leave=1 if more and runs_ahead else 0)

    @abc.abstractmethod
    def _step(self) -> None: ...

    @abc.abstractmethod
    def _sample_first(self, launch: Launch) -> None: ...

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
        length = self._runner.size.source_length
        audio = is_audio(self._runner.backend.model)
        lengths = [length] * len(source.lengths) if audio else source.lengths
        lengths += [1] * (self._rows - len(lengths))
        visible = torch.arange(length, device="cpu") < torch.tensor(lengths, device="cpu")[:, None]
        inputs = source.padded(self._rows, source.real.shape[1] if audio else length)
        self._runner.encode(inputs, visible, self._request.prompts.encoded, self._request.lora_rows)
        if self._request.assistant is not None:
            assert self._runner.draft is not None
            self._runner.draft.encode(inputs, visible, encoded=False)
