"""What the engine returns."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from optimum_gen_hpu.runtime import PassCounters


class Logprob(NamedTuple):
    """One token's log-probability under the model, before any penalty or filter."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the most likely tokens, best first


@dataclass
class Completion:
    """One of a request's `n` sequences. A time is None if the sequence ended before it was known."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str  # "stop", "length", "abort" or "error"
    stop_reason: str | int | None  # the stop string or token id that ended it
    error: str | None
    logprobs: list[Logprob] | None
    prompt_tokens: int
    cached_tokens: int  # of the prompt, reused and not computed
    completion_tokens: int
    queue_time_s: float | None
    time_to_first_token_s: float | None  # from arrival, so it includes the queue
    time_per_output_token_s: float | None
    latency_breakdown: dict[str, list[float]] | None = None  # seconds per token and sampler stage


@dataclass
class RequestOutput:
    """A finished request. The first sequence's fields, such as `text`, can be read from it directly."""

    request_id: str
    prompt_token_ids: list[int]
    outputs: list[Completion]
    prompt_logprobs: list[Logprob | None] | None = None  # None for the first token, which nothing predicts

    def __getattr__(self, name: str) -> Any:
        if name not in Completion.__dataclass_fields__:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.outputs[0], name)


@dataclass
class Delta:
    """What one sequence gained. Its deltas add up to its `Completion`."""

    request_id: str
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[Logprob] | None
    finish_reason: str | None = None
    output: RequestOutput | None = None  # on the last delta of the whole request
    prompt_logprobs: list[Logprob | None] | None = None  # on the first delta of the first sequence


@dataclass
class EngineStats(PassCounters):
    """Counts since the engine was made, then its state now."""

    waiting: int = 0
    running: int = 0
    graphs_held: int = 0
    cache_bytes: int = 0
    other_graphs_held: int = 0  # all but the model's forward passes, which `graphs_held` counts
    preemptions: int = 0
    total_blocks: int = 0
    used_blocks: int = 0  # by running requests
    cached_blocks: int = 0  # that only hold a reusable prefix
    offloaded_bytes: int = 0  # of prefixes in the host's memory
