"""Gathers the log-probabilities of a call's prompts, in the columns of its `input_ids`."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from optimum_gen_hpu.execution.plans import Chunk
from optimum_gen_hpu.execution.results import Scored

from .inputs import Ragged


class Scorer(Protocol):
    """Wants the prefill to score some tokens."""

    def scoring(self, chunk: Chunk) -> Chunk: ...

    def take(self, chunks: Sequence[Chunk], scores: Sequence[Scored]) -> None: ...


class PromptScores:
    """Padding and each row's first token have none, and keep 0 and the pad id."""

    def __init__(self, ids: Ragged, top: int, pad: int) -> None:
        self._real = ids.real
        self._prompts = ids.lists()
        self._top = top
        self._logprobs = np.zeros((*ids.real.shape, 1 + top), np.float32)
        self._top_ids = np.full((*ids.real.shape, top), pad, np.int64)

    def scoring(self, chunk: Chunk) -> Chunk:
        return chunk.scoring(self._prompts[chunk.slot], first=1)

    def take(self, chunks: Sequence[Chunk], scores: Sequence[Scored]) -> None:
        for chunk, scored in zip(chunks, scores, strict=True):
            columns = np.flatnonzero(self._real[chunk.slot])[chunk.first_scored + 1 :][: len(chunk.scored)]
            self._logprobs[chunk.slot, columns] = scored.logprobs[:, : 1 + self._top]
            self._top_ids[chunk.slot, columns] = scored.top_ids[:, : self._top]

    def arrays(self) -> dict[str, np.ndarray]:
        return {
            "prompt_token_logprobs": self._logprobs[..., 0],
            "prompt_top_logprobs": self._logprobs[..., 1:],
            "prompt_top_token_ids": self._top_ids,
        }
