"""Launch now, read later: the host reads a pass's result while the device runs the next one."""

import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from optimum_gen_hpu.runtime import PassCounters
from optimum_gen_hpu.runtime.device import Readback, Runtime
from optimum_gen_hpu.sampling.finish import Finish

from .plans import Kept

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Token(NamedTuple):
    """What one row got from one position."""

    id: int
    finish: Finish
    logprob: float | None = None
    top_logprobs: dict[int, float] | None = None
    was_drafted: bool = False  # the proposer had guessed it


class Candidates(NamedTuple):
    """One step of beam search, for B prompts with M candidates each."""

    tokens: np.ndarray  # [B, M]
    parents: np.ndarray  # [B, M] the beams that they continue
    sums: np.ndarray  # [B, M] of the scores of all their new tokens
    stopped: np.ndarray  # [B, M] by an EOS or a stop string
    running: np.ndarray  # [B, beams] the candidates that are the next step's beams
    invalid: np.ndarray  # [B]


class Sampled(NamedTuple):
    # By row: none for an idle row, several where drafts were accepted. In beam search, the best candidate.
    tokens: list[list[Token]]
    kept: dict[str, Tensor]  # as `Kept` names them
    stage_seconds: dict[str, float]  # empty unless the hooks asked for them
    candidates: Candidates | None = None


class Scored(NamedTuple):
    """Of a chunk's N scored tokens."""

    logprobs: np.ndarray  # [N, 1 + top]: the token's own, then those of the best tokens
    top_ids: np.ndarray  # [N, top]


class Prefilled(NamedTuple):
    finite: list[bool]  # by row: whether all that it stored is
    scores: list[Scored]  # by chunk, or empty if none is scored


class Pending(Protocol[T_co]):
    """A result on its way to the host."""

    def wait(self) -> T_co: ...


@dataclass
class PendingPrefill:
    readback: Readback
    tiles: Sequence[Readback] = ()  # of the scores
    counts: Sequence[int] = ()  # of each chunk's scored tokens

    def wait(self) -> Prefilled:
        finite = self.readback.wait()[0].tolist()
        if not self.tiles:
            return Prefilled(finite, [])
        logprobs, ids = map(np.concatenate, zip(*(tile.wait() for tile in self.tiles), strict=True))
        spans = itertools.pairwise(itertools.accumulate(self.counts, initial=0))
        return Prefilled(finite, [Scored(logprobs[start:end], ids[start:end]) for start, end in spans])


class PendingTokens:
    """A sampler's outputs on their way to the host."""

    def __init__(
        self, runtime: Runtime, outputs: Mapping[str, Tensor], kept: Kept, stage_seconds: dict[str, float]
    ) -> None:
        self._stage_seconds = stage_seconds
        self._kept_on_host = kept.names if kept.on_host else ()
        self._kept_on_device = {} if kept.on_host else {name: outputs[name].clone() for name in kept.names}
        self._names = [*(name for name in outputs if name not in ("scores", "logits")), *self._kept_on_host]
        self._readback = runtime.start_read([outputs[name] for name in self._names])

    def wait(self) -> Sampled:
        arrays = dict(zip(self._names, self._readback.wait(), strict=True))
        kept = self._kept_on_device | {
            name: torch.from_numpy(arrays.pop(name)) for name in self._kept_on_host
        }
        if "record" not in arrays:
            candidates = Candidates(**arrays)
            best = [[Token(id_, Finish.RUNNING)] for id_ in candidates.tokens[:, 0].tolist()]
            return Sampled(best, kept, {}, candidates)
        lists = {name: array.tolist() for name, array in arrays.items()}
        record = lists["record"]

        def token(row: int, column: int) -> Token:
            id_, finish = record[row][column]
            compared = lists["was_drafted"][row] if "was_drafted" in lists else []
            found = Token(id_, Finish(finish), was_drafted=column < len(compared) and compared[column])
            if "logprobs" not in lists:
                return found
            position = row * len(record[row]) + column
            chosen, *values = lists["logprobs"][position]
            top = dict(zip(lists["top_ids"][position], values, strict=True))
            return found._replace(logprob=chosen, top_logprobs=top)

        tokens = [
            [token(row, column) for column, (id_, _) in enumerate(line) if id_ >= 0]
            for row, line in enumerate(record)
        ]
        return Sampled(tokens, kept, self._stage_seconds)


class ResultQueue:
    """Results in order of launch. Each travels with its reader, which knows whose rows it had then."""

    def __init__(self, counters: PassCounters) -> None:
        self._counters = counters
        self._reads: deque[Callable[[], None]] = deque()

    def __len__(self) -> int:
        return len(self._reads)

    def push(self, pending: Pending[T], reader: Callable[[T], None]) -> None:
        self._reads.append(lambda: reader(pending.wait()))

    def read(self, leave: int = 0, is_busy: bool = False) -> None:
        """Read all but the newest `leave` results.

        The device goes idle only if none is left, unless it `is_busy` with a pass launched after them.
        """
        while len(self._reads) > leave:
            read = self._reads.popleft()
            if not self._reads and not is_busy:
                self._counters.blocking_syncs += 1
            read()

    def clear(self) -> None:
        self._reads.clear()
