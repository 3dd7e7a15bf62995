"""Times `generate()`: ours, transformers' and optimum-habana's."""

import time
from typing import Any

import torch
from transformers import StoppingCriteria, StoppingCriteriaList

from optimum_gen_hpu.bench.spec import HABANA, OURS, Measurement
from optimum_gen_hpu.bench.worker.contender import Contender
from optimum_gen_hpu.bench.worker.measurement import (
    SLOTS,
    WARMUP_TOKENS,
    Ids,
    Measure,
    check_lengths,
    timed_measurement,
)

_HABANA_FLAGS = ("lazy_mode", "hpu_graphs", "limit_hpu_graphs", "trim_logits", "reuse_cache")
_PAD = 0


class FirstTokenStreamer:
    """Notes when our first token reaches the host. A stopping criterion would take us out of the graph."""

    def __init__(self) -> None:
        self.puts = 0
        self.first = 0.0

    def put(self, _: torch.Tensor) -> None:
        self.puts += 1
        if self.puts == 2:  # the prompt comes before it
            self.first = time.perf_counter()

    def end(self) -> None:
        pass


class _StepLimit(StoppingCriteria):
    """Notes a peer's first token and ends its call. A streamer would make it wait at every token."""

    def __init__(self, contender: Contender, steps: int) -> None:
        self._contender = contender
        self._steps = steps
        self._calls = 0
        self.first = 0.0

    def __call__(self, *_: Any, **__: Any) -> bool:
        self._calls += 1
        if self._calls == 1:
            self._contender.runtime.synchronize()
            self.first = time.perf_counter()
        return self._calls >= self._steps


def options(
    contender: Contender, sampling: dict[str, float] | None = None, eos: bool = False
) -> dict[str, Any]:
    """Everything is spelt out, so that no checkpoint's generation config adds work."""
    chosen: dict[str, Any] = {"do_sample": bool(sampling), "repetition_penalty": 1.0, "pad_token_id": _PAD}
    if sampling:
        chosen.update(temperature=1.0, top_k=0, **sampling)
    if contender.name not in (OURS, HABANA):
        contender.network.generation_config.eos_token_id = None  # transformers has no `ignore_eos`
        return chosen
    chosen["ignore_eos"] = not eos
    if contender.use_flash_attention:
        chosen["use_flash_attention"] = True
    if contender.name == HABANA:
        chosen.update(dict.fromkeys(_HABANA_FLAGS, True))
        # It refuses `reuse_cache` for the families that cannot allocate one.
        chosen["reuse_cache"] = hasattr(contender.network, "allocate_kv_cache")
    return chosen


def inputs(contender: Contender, prompts: Ids, width: int = 0) -> dict[str, torch.Tensor]:
    width = width or max(map(len, prompts))
    ids = [[_PAD] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    device = contender.runtime.device
    return {"input_ids": torch.tensor(ids).to(device), "attention_mask": torch.tensor(mask).to(device)}


def generate(
    contender: Contender,
    prompts: Ids,
    lengths: list[int],
    sampling: dict[str, float] | None = None,
    eos: bool = False,
    lookup: int = 0,
) -> Measure:
    """Batches of 8 in order of arrival. Each ends with its longest request."""
    settings = options(contender, sampling, eos) | ({"prompt_lookup_num_tokens": lookup} if lookup else {})
    # optimum-habana keeps its graph and its cache only while every call has one shape.
    static = contender.name == HABANA
    width = max(map(len, prompts)) if static else 0
    rows = min(len(prompts), SLOTS)

    def call(start: int, steps: int) -> tuple[Ids, float]:
        batch = prompts[start : start + SLOTS]
        filler = batch[:1] * (rows - len(batch)) if static else []
        tensors = inputs(contender, batch + filler, width)
        watch: FirstTokenStreamer | _StepLimit
        if contender.name == OURS:
            watch = FirstTokenStreamer()
            observer = {"streamer": watch}
        else:
            watch = _StepLimit(contender, steps)
            observer = {"stopping_criteria": StoppingCriteriaList([watch])}
        limit = max(lengths) if static else steps
        output = contender.network.generate(**tensors, **settings, **observer, max_new_tokens=limit).tolist()
        return [row[tensors["input_ids"].shape[1] :] for row in output[: len(batch)]], watch.first

    def run() -> Measurement:
        started = time.perf_counter()
        calls = [call(start, max(lengths[start : start + SLOTS])) for start in range(0, len(prompts), SLOTS)]
        total = time.perf_counter() - started
        made = [row for batch, _ in calls for row in batch]
        tokens = [row[:length] for row, length in zip(made, lengths, strict=True)]
        if not eos:
            check_lengths(tokens, lengths)
        sample = timed_measurement(prompts, tokens, calls[0][1] - started, total)
        if contender.name == OURS:
            sample["decode steps"] = _own_stats(contender).decode_steps
        return sample

    call(0, min(WARMUP_TOKENS, max(lengths)))
    return run


def capture(contender: Contender, prompt: list[int]) -> Measure:
    """What a call without graphs takes beyond the same call with them."""

    def call() -> float:
        started = time.perf_counter()
        contender.network.generate(
            **inputs(contender, [prompt]), **options(contender), max_new_tokens=WARMUP_TOKENS
        ).tolist()
        return time.perf_counter() - started

    def run() -> Measurement:
        contender.network.free_generation_cache()
        cold = call()
        captures = _own_stats(contender).graph_captures
        return {"s": (cold - call()) / captures, "captures": captures}

    return run


def _own_stats(contender: Contender) -> Any:
    stats = contender.network.generation_stats
    if stats.delegated:
        raise RuntimeError(f"a parent's loop ran the call: {stats.delegated}")
    return stats
