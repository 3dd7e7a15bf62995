"""Times conversations. Each turn's prompt is the whole history, with the contender's own replies."""

import time
from collections.abc import Callable
from typing import TypedDict

import torch
from transformers import DynamicCache

from optimum_gen_hpu.compat.versions import CACHE_NAME
from optimum_gen_hpu.tools.bench.spec import Measurement

from . import engine_timing, generate_timing
from .contender import SLOTS, WARMUP_TOKENS, Contender, Ids, Measure, check_lengths

Reply = Callable[[Ids, list[int]], Ids]  # from the histories, and the lengths that their replies must have


class Turn(TypedDict):
    """Each list has an item for each conversation."""

    messages: Ids
    lengths: list[int]


def converse(turns: list[Turn], reply: Reply) -> Measurement:
    histories: Ids = [[] for _ in turns[0]["messages"]]
    made: Ids = []
    started = time.perf_counter()
    for turn in turns:
        prompts = [history + message for history, message in zip(histories, turn["messages"], strict=True)]
        replies = reply(prompts, turn["lengths"])
        check_lengths(replies, turn["lengths"])
        histories = [prompt + tokens for prompt, tokens in zip(prompts, replies, strict=True)]
        made += replies
    total = time.perf_counter() - started
    count = sum(map(len, made))
    return {"tokens": made, "new tokens": count, "ms": 1000 * total, "tokens/s": count / total}


def in_engine(contender: Contender, turns: list[Turn]) -> Measure:
    """Our engine, with the default `max_model_len` and so the default pool."""
    built = engine_timing.make_engine(contender, SLOTS, None)
    cached: list[int] = []

    def reply(prompts: Ids, lengths: list[int]) -> Ids:
        outputs = built.generate(prompts, [engine_timing.greedy(length) for length in lengths])
        cached.extend(output.outputs[0].cached_tokens for output in outputs)
        return [list(output.outputs[0].token_ids) for output in outputs]

    def run() -> Measurement:
        built.reset_prefix_cache()  # or a round would reuse the last one's conversations
        cached.clear()
        measurement = converse(turns, reply)
        return {**measurement, "cached tokens": sum(cached)}

    return run


def in_manager(contender: Contender, turns: list[Turn]) -> Measure:
    """transformers' continuous batching, with room to keep every conversation's blocks."""
    longest = sum(max(map(len, turn["messages"])) + max(turn["lengths"]) for turn in turns)
    manager = engine_timing.Manager(contender, len(turns[0]["messages"]), longest, shares_blocks=True)

    def run() -> Measurement:
        manager.forget_prefixes()
        return converse(turns, lambda prompts, lengths: manager.serve(prompts, lengths)["tokens"])

    manager.warm_up(turns[0]["messages"], turns[0]["lengths"])
    return run


def from_scratch(contender: Contender, turns: list[Turn]) -> Measure:
    """For optimum-habana, whose static cache cannot be continued by a prompt."""
    caller = generate_timing.Caller(contender, generate_timing.options(contender), several_shapes=True)
    return lambda: converse(turns, lambda prompts, lengths: caller.serve(prompts, lengths)[0])


def with_caches(contender: Contender, turns: list[Turn]) -> Measure:
    """Stock `generate()`. The same conversations share a batch in every turn, and keep its cache."""
    messages = turns[0]["messages"]
    starts = range(0, len(messages), SLOTS)

    def run() -> Measurement:
        batches = [_CachedBatch(contender, slice(start, start + SLOTS)) for start in starts]

        def reply(prompts: Ids, lengths: list[int]) -> Ids:
            return [row for batch in batches for row in batch.reply(prompts, lengths)]

        return converse(turns, reply)

    _CachedBatch(contender, slice(SLOTS)).reply(messages, [WARMUP_TOKENS] * len(messages))
    return run


class _CachedBatch:
    """Columns are only added. The mask hides a turn's padding, and the tokens made after a reply's end."""

    def __init__(self, contender: Contender, rows: slice) -> None:
        self._contender = contender
        self._rows = rows
        self._settings = {**generate_timing.options(contender), CACHE_NAME: DynamicCache()}
        self._earlier: dict[str, torch.Tensor] = {}
        self._known = [0] * SLOTS  # of each history, the tokens that are in those columns

    def reply(self, prompts: Ids, lengths: list[int]) -> Ids:
        prompts = prompts[self._rows]
        lengths = lengths[self._rows]
        fresh = [prompt[known:] for prompt, known in zip(prompts, self._known, strict=False)]
        tensors = generate_timing.inputs(self._contender, fresh)
        for name, earlier in self._earlier.items():
            tensors[name] = torch.cat([earlier, tensors[name]], dim=1)
        steps = max(lengths)
        output = self._contender.model.generate(**tensors, **self._settings, max_new_tokens=steps)
        mask = tensors["attention_mask"]
        kept = mask.new_tensor([[step < length for step in range(steps)] for length in lengths])
        self._earlier = {"input_ids": output, "attention_mask": torch.cat([mask, kept], dim=1)}
        self._known = [len(prompt) + length for prompt, length in zip(prompts, lengths, strict=True)]
        return [row[:length] for row, length in zip(output[:, -steps:].tolist(), lengths, strict=True)]
