"""Where and why each row of a delegated call ended. The tokens alone do not tell: a pad id can be real."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from transformers import GenerationConfig
from transformers.generation import GenerationMode

from optimum_gen_hpu.checks import id_list
from optimum_gen_hpu.runtime.device import Runtime

from .call import ONE_TOKEN_A_STEP
from .stats import GenerationStats

Verdict = Tensor | bool  # a stopping criterion's answer, for each row or for all
Criterion = Callable[..., Verdict]

# In the other modes, criteria judge candidates, of which only some become rows of the output.
_JUDGES_ROWS = (*ONE_TOKEN_A_STEP, GenerationMode.CONTRASTIVE_SEARCH)


class WrappedCriterion:
    """Calls `judge` in a criterion's place. The loops still find its attributes, such as `eos_token_id`."""

    def __init__(self, criterion: Criterion, judge: Criterion) -> None:
        self.criterion = criterion
        self._judge = judge

    def __call__(self, input_ids: Tensor, scores: object, **kwargs: object) -> Verdict:
        return self._judge(input_ids, scores, **kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "criterion"), name)


def is_a(item: object, *class_names: str) -> bool:
    """Compares classes by name, since transformers' criteria exist twice under optimum-habana."""
    while isinstance(item, WrappedCriterion):
        item = item.criterion
    return any(cls.__name__ in class_names for cls in type(item).__mro__)


class _Ruling(NamedTuple):
    length: int  # of the judged sequences
    verdict: Verdict
    last_tokens: Tensor | None  # [candidates]


class Endings:
    """Keeps the criteria's verdicts on the device, so that only a reader of the statistics waits."""

    def __init__(self, config: GenerationConfig, mode: GenerationMode, ignore_eos: bool, start: int) -> None:
        self.start = start  # the first column of new tokens
        self._eos = [] if ignore_eos else id_list(config.eos_token_id)
        self._fillers = {*id_list(config.pad_token_id), *id_list(config.eos_token_id), -1}
        self._judges_rows = mode in _JUDGES_ROWS
        self._stops: list[_Ruling] = []
        self._clock: _Ruling | None = None

    def watch(self, criterion: Criterion) -> Criterion:
        if is_a(criterion, "MaxLengthCriteria") or (is_a(criterion, "EosTokenCriteria") and self._eos):
            return criterion  # the output itself shows where these have stopped a row

        def judge(input_ids: Tensor, scores: object, **kwargs: Any) -> Verdict:
            verdict = criterion(input_ids, scores, **kwargs)
            length = kwargs.get("token_idx") or input_ids.shape[1]
            if is_a(criterion, "MaxTimeCriteria"):
                self._clock = _Ruling(length, verdict, None)
            else:
                last_tokens = None if self._judges_rows else input_ids[:, -1].clone()
                self._stops.append(_Ruling(length, verdict, last_tokens))
            return verdict

        return WrappedCriterion(criterion, judge)

    def fill(self, stats: GenerationStats, sequences: Tensor, runtime: Runtime) -> None:
        """Reads the verdicts, and adds each row's length and finish reason to `stats`."""

        def read(value: Verdict) -> np.ndarray:
            return np.asarray(
                runtime.read([value], stats)[0].tolist() if isinstance(value, Tensor) else value
            )

        rows = read(sequences).tolist()
        stops: list[list[int]] = [self._after_eos(row) for row in rows]
        for ruling in self._stops:
            last_tokens = None if ruling.last_tokens is None else read(ruling.last_tokens)
            for index in self._stopped(rows, ruling.length, read(ruling.verdict) != 0, last_tokens):
                stops[index].append(ruling.length)
        timed_out = self._clock is not None and read(self._clock.verdict).any()
        for row, lengths in zip(rows, stops, strict=True):
            stats.new_tokens.append(min(lengths, default=len(row)) - self.start)
            stats.finish_reasons.append("stop" if lengths else "time" if timed_out else "length")

    def _after_eos(self, row: Sequence[int]) -> list[int]:
        return [column + 1 for column in range(self.start, len(row)) if row[column] in self._eos][:1]

    def _stopped(
        self, rows: list[list[int]], length: int, verdict: np.ndarray, last_tokens: np.ndarray | None
    ) -> Iterable[int]:
        if last_tokens is None:
            return np.flatnonzero(np.broadcast_to(verdict, len(rows))).tolist()
        stopping = set(last_tokens[np.broadcast_to(verdict, len(last_tokens))].tolist())
        return [
            index
            for index, row in enumerate(rows)
            if stopping.intersection(row[length - 1 : length]) and self._fillers.issuperset(row[length:])
        ]
