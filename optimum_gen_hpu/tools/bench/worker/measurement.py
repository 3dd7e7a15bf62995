"""The figures of one timed call, worked out in the same way for every contender."""

from collections.abc import Callable

from optimum_gen_hpu.tools.bench.spec import Measurement

Measure = Callable[[], Measurement]
Ids = list[list[int]]

SLOTS = 8
WARMUP_TOKENS = 4  # a prefill, a capture and two replays


def timed_measurement(prompts: Ids, tokens: Ids, first: float, total: float) -> Measurement:
    """`first` is the seconds until every row had a token. Time per step needs rows that began together."""
    made = sum(map(len, tokens))
    sample = {"tokens": tokens, "new tokens": made, "ms": 1000 * total, "tokens/s": made / total}
    sample["ms/prompt token"] = 1000 * total / sum(map(len, prompts))
    later_steps = max(map(len, tokens)) - 1
    if len(prompts) <= SLOTS and later_steps:
        sample["ms/step"] = 1000 * (total - first) / later_steps
        sample["ms/token"] = sample["ms/step"]
    return sample


def check_lengths(tokens: Ids, lengths: list[int]) -> None:
    if [len(row) for row in tokens] != lengths:
        raise RuntimeError("it did not produce the number of tokens that was asked for")
