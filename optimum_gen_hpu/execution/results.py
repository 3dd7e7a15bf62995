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

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Token(NamedTuple):
    """What one row got from one position."""

    id: int
    finish: Finish
    logprob: float | None = None
    top_logprobs: dict[int, float] | None = None
    was_drafted: bool = False  # the proposer had guessed it


class Sampled(NamedTuple):
    tokens: list[list[Token]]  # by row: none for an idle row, several where drafts were accepted
    kept: dict[str, Tensor]  # as `Kept` names them
    stage_seconds: dict[str, float]  # empty unless the hooks asked for them


class Candidates(NamedTuple):
    """One step of beam search, for B prompts with M candidates each."""

    tokens: np.ndarray  # [B, M]
    parents: np.ndarray  # [B, M] the beams that they continue
    sums: np.ndarray  # [B, M] of the scores of all their new tokens
    stopped: np.ndarray  # [B, M] by an EOS or a stop string
    running: np.ndarray  # [B, beams] the candidates that are the next step's beams
    invalid: np.ndarray  # [B]
    kept: dict[str, Tensor]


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


class Kept(NamedTuple):
    """Which of "scores" and "logits" a call returns, for each step."""

    names: tuple[str, ...] = ()
    on_host: bool = False  # they then travel with the tokens


class SamplerOutputs:
    """A sampler's results on their way to the host, by name."""

    def __init__(self, runtime: Runtime, outputs: Mapping[str, Tensor], kept: Kept) -> None:
        self._kept = kept
        self._on_device = {} if kept.on_host else {name: outputs[name].clone() for name in kept.names}
        self._names = [name for name in outputs if name not in ("scores", "logits")]
        self._names += kept.names if kept.on_host else ()
        self._readback = runtime.start_read([outputs[name] for name in self._names])

    def wait(self) -> tuple[dict[str, np.ndarray], dict[str, Tensor]]:
        """The plain results, and the kept ones."""
        arrays = dict(zip(self._names, self._readback.wait(), strict=True))
        if self._kept.on_host:
            return arrays, {name: torch.from_numpy(arrays.pop(name)) for name in self._kept.names}
        return arrays, self._on_device


@dataclass
class PendingCandidates:
    outputs: SamplerOutputs

    def wait(self) -> Candidates:
        arrays, kept = self.outputs.wait()
        return Candidates(**arrays, kept=kept)


@dataclass
class PendingTokens:
    outputs: SamplerOutputs
    stage_seconds: dict[str, float]

    def wait(self) -> Sampled:
        arrays, kept = self.outputs.wait()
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
        return Sampled(tokens, kept, self.stage_seconds)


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
