"""The host's side of beam search: launch the steps, rank what finishes, and build transformers' output."""

import numpy as np
from torch import Tensor
from transformers.generation import GenerateBeamDecoderOnlyOutput, GenerateBeamEncoderDecoderOutput
from transformers.utils import ModelOutput

from optimum_gen_hpu.checks import id_list
from optimum_gen_hpu.compat import versions
from optimum_gen_hpu.execution.plans import Step, StepRow
from optimum_gen_hpu.execution.results import Candidates
from optimum_gen_hpu.execution.runner import Draw, Launch, Sampling
from optimum_gen_hpu.runtime.device import Runtime

from .hypotheses import Hypotheses
from .recorder import Recorder
from .request import GenerateRequest
from .static_call import Loop
from .stats import GenerationStats


class BeamCollector(Recorder):
    def __init__(
        self, request: GenerateRequest, runtime: Runtime, stats: GenerationStats, started: float
    ) -> None:
        super().__init__(request, runtime, stats, started)
        assert request.beams is not None
        self._beams = request.beams.beams
        self._prompts = [Hypotheses(request.beams, request.max_new_tokens) for _ in request.rows]

    @property
    def done(self) -> bool:
        return all(prompt.is_settled for prompt in self._prompts)

    def take(self, result: Candidates) -> None:
        fields = result.tokens, result.parents, result.sums, result.stopped, result.running
        for row, prompt in enumerate(self._prompts):
            if result.invalid[row]:
                raise self._invalid(row, len(self._times))
            prompt.take(*(field[row].tolist() for field in fields))
        self._keep(result.kept, len(self._prompts) * self._beams)
        self._tick()

    def output(self) -> Tensor | ModelOutput:
        request = self._request
        copies = request.config.num_return_sequences
        returned = [hypothesis for prompt in self._prompts for hypothesis in prompt.best[:copies]]
        paths = [hypothesis.path.steps() for hypothesis in returned]
        reasons = ["stop" if hypothesis.stopped else "length" for hypothesis in returned]
        self._fill_stats(list(map(len, paths)), reasons)

        tokens = np.full((len(paths), max(map(len, paths))), self._filler(), np.int64)
        beam_indices = np.full(tokens.shape, -1, np.int32)
        for row, path in enumerate(paths):
            tokens[row, : len(path)] = [step.token for step in path]
            beam_indices[row, : len(path)] = [row // copies * self._beams + step.beam for step in path]
        prompts = request.prompts.ids.values.numpy().repeat(copies, axis=0)
        sequences = self._hand_over(np.concatenate([prompts, tokens], axis=1))
        if not request.config.return_dict_in_generate:
            return sequences
        fields = {"beam_indices": self._hand_over(beam_indices, is_detail=True), **self._kept_steps()}
        if "scores" in request.kept.names:
            scores = np.array([hypothesis.score for hypothesis in returned], np.float32)
            fields["sequences_scores"] = self._hand_over(scores, is_detail=True)
        if request.turn is not None:
            fields[versions.CACHE_NAME] = request.turn.finish_beams(tokens)
        seq2seq = request.prompts.source is not None
        kind = GenerateBeamEncoderDecoderOutput if seq2seq else GenerateBeamDecoderOnlyOutput
        return kind(sequences=sequences, **fields)

    def _filler(self) -> int:
        """transformers' beam search takes a pad id of 0 for none."""
        config = self._request.config
        eos = id_list(config.eos_token_id)
        return (self._pad or eos[0]) if eos else -1


class BeamLoop(Loop[BeamCollector]):
    """A prompt's beams are the tokens that its row feeds."""

    _collector_class = BeamCollector

    def _step(self) -> None:
        variant = self._variant
        stored = self._stats.decode_steps * variant.beams
        self._stats.decode_steps += 1
        columns = [row.positions + stored for row in self._request.rows]
        rows = [StepRow(slot, [slot], column, column) for slot, column in enumerate(columns)]
        shape = self._layout.step_shape(rows, variant.beams)._replace(beam_length=variant.beam_length)
        launch = self._launch()
        self._runner.step(Step(rows, shape), launch)
        self._sample(launch, variant.beams)

    def _sample_first(self, launch: Launch) -> None:
        self._sample(launch, width=1)

    def _sample(self, launch: Launch, width: int) -> None:
        request = self._request
        steps = self._stats.decode_steps
        draws = [Draw(slot, steps) for slot in range(len(request.rows))]
        longest = request.longest_prompt + steps + 2
        plan = Sampling(draws, self._rows, width, self._variant, longest, kept=request.kept)
        self._results.push(self._runner.advance_beams(plan, launch), self._collector.take)
