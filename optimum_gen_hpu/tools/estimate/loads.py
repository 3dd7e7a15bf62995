"""The requests that an estimate runs: all of one size, or drawn from a log-normal distribution."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from optimum_gen_hpu.params import SamplingParams

ENGINE = "engine"
GENERATE = "generate"
HABANA = "optimum-habana"
LOOPS = (ENGINE, GENERATE, HABANA)

# The options of `SamplingParams` and of `generate()` that select each of the samplers.
SAMPLERS: dict[str, dict[str, float]] = {
    "greedy": {},
    "temperature": {"temperature": 0.8},
    "top_p": {"temperature": 0.8, "top_p": 0.9},
    "penalties": {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1},
}


class Lengths(NamedTuple):
    prompt: int
    output: int


@dataclass(frozen=True)
class Load:
    """`batch_size` clients each send their next request as soon as their last one is answered.

    With several `turns`, the lengths list every session's first request, then every second, and so on. Each
    prompt begins with the session's last prompt and reply, and the sessions take turns.
    """

    lengths: Sequence[Lengths] = field(repr=False)
    batch_size: int
    context: int  # the most tokens that one sequence may have
    shared_tokens: int = 0  # that every prompt begins with
    sampler: str = "greedy"
    turns: int = 1

    @property
    def sessions(self) -> int:
        return len(self.lengths) // self.turns

    def history(self, request: int) -> int:
        """The tokens of its prompt that its session has computed before. A reply's last was never fed."""
        return sum(self.lengths[request - self.sessions]) - 1 if request >= self.sessions else 0

    @property
    def new_tokens(self) -> int:
        return sum(lengths.output for lengths in self.lengths)

    @property
    def batches(self) -> list[range]:
        """The requests in order, for a loop that runs one batch to its end before the next."""
        count = len(self.lengths)
        return [
            range(start, min(start + self.batch_size, count)) for start in range(0, count, self.batch_size)
        ]

    @property
    def widest_batch(self) -> int:
        """The tokens in a row of such a batch: its longest prompt's, and its longest reply's."""
        batches = (self.lengths[batch.start : batch.stop] for batch in self.batches)
        return max(
            max(each.prompt for each in batch) + max(each.output for each in batch) for batch in batches
        )

    @property
    def generate_options(self) -> dict[str, float]:
        options = SAMPLERS[self.sampler]
        return {"do_sample": True, "top_k": 0, **options} if options else {"do_sample": False}

    def params(self, max_tokens: int) -> SamplingParams:
        return SamplingParams(**{"temperature": 0, **SAMPLERS[self.sampler]}, max_tokens=max_tokens)  # type: ignore[arg-type]

    def prompt(self, request: int, vocab_size: int) -> list[int]:
        """Random ids, so that no two prompts share more than they are meant to. A reply's are all 0."""
        session = request % self.sessions
        ids = np.random.default_rng(session).integers(vocab_size, size=self.lengths[request].prompt)
        for earlier in self.lengths[session : request : self.sessions]:
            ids[earlier.prompt : sum(earlier)] = 0
        ids[: self.shared_tokens] = 0
        return ids.tolist()


def draw_lengths(
    median: Lengths, spread: float, requests: int, context: int, shared: int = 0
) -> list[Lengths]:
    """`spread` is the standard deviation of the lengths' logarithms. What exceeds the context is cut.

    The `shared` tokens are part of the median prompt, and the same in all.
    """
    factors = np.random.default_rng(0).lognormal(0, spread, (requests, 2))
    own_prompts, outputs = (factors * (median.prompt - shared, median.output)).round().clip(min=1).T
    prompts = np.minimum(shared + own_prompts, context - 1)
    outputs = np.minimum(outputs, context - prompts)
    return [Lengths(int(prompt), int(output)) for prompt, output in zip(prompts, outputs, strict=True)]


def with_later_turns(first: Sequence[Lengths], median: Lengths, spread: float, turns: int) -> list[Lengths]:
    """Each turn adds a message to its session's history. The `median` is of that message and its reply."""
    lengths = list(first)
    factors = np.random.default_rng(1).lognormal(0, spread, (len(first) * (turns - 1), 2))
    for message, output in (factors * median).round().clip(min=1).astype(int).tolist():
        lengths.append(Lengths(sum(lengths[-len(first)]) + message, output))
    return lengths
