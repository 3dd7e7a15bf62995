"""Launch now, read later: the host reads a pass's result while the device runs the next one."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from torch import Tensor

from ..runtime import PassCounters
from ..runtime.device import Readback
from .finish import Finish

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Token(NamedTuple):
    """What one row got from one position."""

    id: int
    finish: Finish
    logprob: float | None = None
    top_logprobs: dict[int, float] | None = None


class Sampled(NamedTuple):
    tokens: list[list[Token]]  # by row: none for an idle row, several where drafts were accepted
    kept: dict[str, Tensor]  # "scores" and "logits", which stay on the device
    stage_seconds: dict[str, float]  # empty unless the hooks asked for them


class Scored(NamedTuple):
    """Of a chunk's N targets."""

    logprobs: np.ndarray  # [N, 1 + top]: the target's, then those of the best tokens
    top_ids: np.ndarray  # [N, top]


class Prefilled(NamedTuple):
    finite: list[bool]  # by row: whether all that it stored is
    scores: list[Scored]  # by chunk, or empty if none has targets


class Pending(Protocol[T_co]):
    """A result on its way to the host."""

    def wait(self) -> T_co: ...


@dataclass
class PendingCheck:
    readback: Readback
    tiles: Sequence[Readback] = ()  # of the scores
    targets: Sequence[int] = ()  # how many each chunk has

    def wait(self) -> Prefilled:
        finite = self.readback.wait()[0].tolist()
        if not self.tiles:
            return Prefilled(finite, [])
        logprobs, ids = map(np.concatenate, zip(*(tile.wait() for tile in self.tiles), strict=True))
        spans = itertools.pairwise(itertools.accumulate(self.targets, initial=0))
        return Prefilled(finite, [Scored(logprobs[start:end], ids[start:end]) for start, end in spans])


@dataclass
class PendingTokens:
    readback: Readback  # the record, and perhaps log-probabilities and their ids
    kept: dict[str, Tensor]
    stage_seconds: dict[str, float]

    def wait(self) -> Sampled:
        record, *extras = (array.tolist() for array in self.readback.wait())

        def token(position: int, id_: int, finish: int) -> Token:
            if not extras:
                return Token(id_, Finish(finish))
            chosen, *values = extras[0][position]
            return Token(id_, Finish(finish), chosen, dict(zip(extras[1][position], values, strict=True)))

        tokens = [
            [token(row * len(line) + i, *pair) for i, pair in enumerate(line) if pair[0] >= 0]
            for row, line in enumerate(record)
        ]
        return Sampled(tokens, self.kept, self.stage_seconds)


class ResultQueue:
    """Results in order of launch. Each travels with its reader, which knows whose rows it had then."""

    def __init__(self, counters: PassCounters) -> None:
        self._counters = counters
        self._reads: deque[Callable[[], None]] = deque()

    def __len__(self) -> int:
        return len(self._reads)

    def push(self, pending: Pending[T], reader: Callable[[T], None]) -> None:
        self._reads.append(lambda: reader(pending.wait()))

    def read(self, leave: int = 0) -> None:
        """Read all but the newest `leave` results. The device goes idle only if none is left."""
        while len(self._reads) > leave:
            read = self._reads.popleft()
            if not self._reads:
                self._counters.blocking_syncs += 1
            read()

    def clear(self) -> None:
        self._reads.clear()
