"""Runs one call through the host loop, from its first prefill until its last row has ended."""

import contextlib
from collections.abc import Callable, Sequence

import torch

from optimum_gen_hpu.execution.loop import HostLoop, Runner, SamplerSettings
from optimum_gen_hpu.execution.planner import SequenceState
from optimum_gen_hpu.execution.plans import Prefill
from optimum_gen_hpu.execution.results import Prefilled, Sampled
from optimum_gen_hpu.execution.runner import Launch, ModelRunner
from optimum_gen_hpu.models.backends.own_passes import OwnPassesBackend
from optimum_gen_hpu.models.lora.bank import LoraRows
from optimum_gen_hpu.runtime.graphs import CapturePolicy

from .beam_search import BeamCollector
from .collector import Collector, TokenCollector
from .inputs import is_audio
from .layout import CallLayout
from .planner import StaticBatch
from .request import GenerateRequest
from .stats import GenerationStats


class StaticCall:
    """The host loop's caller. `next_policy` is asked once for the prefill, and then once for each step."""

    def __init__(
        self,
        request: GenerateRequest,
        runner: ModelRunner,
        loras: LoraRows | None,
        next_policy: Callable[[], CapturePolicy],
        stats: GenerationStats,
        started: float,
    ) -> None:
        self._request = request
        self._runner = runner
        self._loras = loras
        self._next_policy = next_policy
        self._stats = stats
        self._variant = request.variant()
        self._collector = (BeamCollector if request.beams else TokenCollector)(
            request, runner.runtime, stats, started
        )

    def run(self, layout: CallLayout, plans_to: Runner) -> Collector:
        """`plans_to` is the runner itself, or something that passes its plans on."""
        request, runner, stats = self._request, self._runner, self._stats
        speculation = request.speculation(runner, layout.buckets, stats)
        batch = StaticBatch(request, layout, runner, stats)
        loop = HostLoop(plans_to, batch, stats, speculation, runner.backend.windows_read)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(loop.results.clear)  # nobody waits for the step that was launched ahead
            if request.options.profiler is not None:
                request.options.profiler.start()
                cleanup.callback(request.options.profiler.stop)
            if request.streamer is not None:
                request.streamer.put(request.prompts.ids.values)
                # After an error too, or its reader would wait for ever.
                cleanup.callback(request.streamer.end)
            if request.automaton is not None:
                runner.use_stop_strings(request.automaton)
            if request.prompts.source is not None:
                self._encode(layout.needed.slots)
            while not self._collector.done:
                loop.turn(self)
        self._collector.note_runner(runner, layout.rows)
        return self._collector

    def launch(self, is_prefill: bool) -> Launch:
        options = self._request.options
        return Launch(self._next_policy(), self._stats, options.model, options.sample_in_graph)

    def lora_rows(self, sequences: Sequence[SequenceState]) -> LoraRows | None:
        loras = self._loras
        if loras is None or loras.shared:
            return loras
        return loras._replace(lines=[loras.lines[sequence.slot] for sequence in sequences])

    def sampler_settings(self, sequences: Sequence[SequenceState]) -> SamplerSettings:
        request = self._request
        hooks = request.host_processors.hooks(timed=request.options.enable_latency_breakdown)
        return SamplerSettings(self._variant, request.options.logprobs is not None, request.kept, hooks)

    def take_prefill(self, plan: Prefill, sequences: Sequence[SequenceState], result: Prefilled) -> None:
        self._collector.take_prefill(plan, result)

    def take_tokens(self, sequences: Sequence[SequenceState], result: Sampled) -> None:
        collector = self._collector
        for slot in collector.take(result):
            self._runner.release(slot)
        for sequence in sequences:
            sequence.ended = collector.has_finished(sequence.slot)
        backend = self._runner.backend
        if isinstance(backend, OwnPassesBackend) and isinstance(collector, TokenCollector):
            backend.next_tokens = torch.from_numpy(collector.new_ids()[:, -1:].copy())

    def _encode(self, rows: int) -> None:
        prompts = self._request.prompts
        source = prompts.source
        assert source is not None
        length = self._runner.size.source_length
        audio = is_audio(self._runner.backend.model)
        lengths = [length] * len(source.lengths) if audio else source.lengths
        lengths += [1] * (rows - len(lengths))
        visible = torch.arange(length, device="cpu") < torch.tensor(lengths, device="cpu")[:, None]
        inputs = source.padded(rows, source.real.shape[1] if audio else length)
        self._runner.encode(inputs, visible, prompts.encoded, self._loras)
        if self._request.assistant is not None:
            assert self._runner.draft is not None
            self._runner.draft.encode(inputs, visible, encoded=False)
