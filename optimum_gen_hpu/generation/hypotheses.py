"""The best finished candidates of one prompt's beam search, by transformers' rules. No tensors."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from optimum_gen_hpu.sampling.rows import UNLIKELY


@dataclass(frozen=True)
class BeamSettings:
    beams: int
    eos_count: int
    length_penalty: float
    early_stopping: bool | str  # or "never"

    @property
    def candidates(self) -> int:
        """So many that each beam can go on, even if each EOS is a candidate of every beam."""
        return max(2, 1 + self.eos_count) * self.beams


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
