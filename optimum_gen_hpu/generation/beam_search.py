"""The host's side of beam search: rank the candidates that finish, and build transformers' output."""

from typing import NamedTuple

import numpy as np
from torch import Tensor
from transformers.generation import GenerateBeamDecoderOnlyOutput, GenerateBeamEncoderDecoderOutput
from transformers.utils import ModelOutput

from optimum_gen_hpu.checks import id_list
from optimum_gen_hpu.compat import versions
from optimum_gen_hpu.execution.results import Sampled
from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.sampling.rows import UNLIKELY

from .collector import Collector
from .request import BeamSettings, GenerateRequest
from .stats import GenerationStats


class Path(NamedTuple):
    """A candidate, linked to the beam that it continues."""

    token: int
    beam: int  # the index of that beam in its step
    before: "Path | None"

    def steps(self) -> list["Path"]:
        """From the first new token to this one."""
        found = [self]
        while found[-1].before is not None:
            found.append(found[-1].before)
        return found[::-1]


class Hypothesis(NamedTuple):
    score: float
    path: Path
    stopped: bool  # or else it reached the length limit


class Hypotheses:
    """The best finished candidates of one prompt, by transformers' rules."""

    def __init__(self, settings: BeamSettings, max_new_tokens: int) -> None:
        self.best: list[Hypothesis] = []  # best first
        self.is_settled = False  # no later candidate may join them
        self._settings = settings
        self._max_new_tokens = max_new_tokens
        self._running: list[Path | None] = [None] * settings.beams
        self._length = 0

    def take(
        self,
        tokens: list[int],
        parents: list[int],
        sums: list[float],
        stopped: list[bool],
        running: list[int],
    ) -> None:
        """One step's candidates, and which of them go on."""
        if self.is_settled:
            return
        beams = self._settings.beams
        self._length += 1
        paths = [Path(token, beam, self._running[beam]) for token, beam in zip(tokens, parents, strict=True)]
        self._running = [paths[index] for index in running]
        is_last = self._length == self._max_new_tokens
        for index in range(beams):
            if stopped[index] or is_last:
                score = self._score(sums[index], self._length)
                self.best.append(Hypothesis(score, paths[index], stopped[index]))
        self.best = sorted(self.best, key=lambda hypothesis: -hypothesis.score)[:beams]
        self.is_settled = is_last or not self._may_improve(sums[running[0]] + stopped[running[0]] * UNLIKELY)

    def _may_improve(self, best_running: float) -> bool:
        settings = self._settings
        # Beams that only fill places, as after a forced token, are no results.
        if len(self.best) < settings.beams or self.best[-1].score <= UNLIKELY:
            return True
        if settings.early_stopping is True:
            return False
        rewards_length = settings.early_stopping == "never" and settings.length_penalty > 0
        length = self._max_new_tokens if rewards_length else self._length
        return self._score(best_running, length) > self.best[-1].score

    def _score(self, total: float, length: int) -> float:
        """In float32, so that near ties fall as they do in transformers."""
        with np.errstate(all="ignore"):
            return float(np.float32(total) / np.float32(np.float64(length) ** self._settings.length_penalty))


class BeamCollector(Collector):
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

    def take(self, result: Sampled) -> list[int]:
        found = result.candidates
        assert found is not None
        fields = found.tokens, found.parents, found.sums, found.stopped, found.running
        for row, prompt in enumerate(self._prompts):
            if found.invalid[row]:
                raise self._invalid(row, len(self._times))
            prompt.take(*(field[row].tolist() for field in fields))
        self._keep(result.kept, len(self._prompts) * self._beams)
        self._tick()
        return []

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
        fields: dict[str, object] = {
            "beam_indices": self._hand_over(beam_indices, is_detail=True),
            **self._kept_steps(),
        }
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
