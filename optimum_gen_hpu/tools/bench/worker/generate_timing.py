"""Times `generate()`: ours, transformers' and optimum-habana's, and the floor under all three."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any

import torch
from transformers import StoppingCriteria, StoppingCriteriaList
from transformers.pytorch_utils import Conv1D

from optimum_gen_hpu.execution.buckets import round_up
from optimum_gen_hpu.runtime.bridge import hpu
from optimum_gen_hpu.tools.bench.spec import HABANA, OURS, Measurement

from .contender import SLOTS, WARMUP_TOKENS, Contender, Ids, Measure, check_lengths, timed_measurement

_HABANA_FLAGS = ("lazy_mode", "hpu_graphs", "limit_hpu_graphs", "trim_logits", "reuse_cache")
# `bucket_internal` keeps the new tokens' columns out of its prefill. The one bucket is the whole cache.
_HABANA_SHAPES = {"reuse_cache": False, "bucket_internal": True, "bucket_size": 2**20}
_HABANA_WIDTH_STEP = 16  # so that batches of like length share a graph
_PAD = 0
# On a CPU, prefilling this many tokens costs about as much as the decode steps of one more call.
_MOST_PADDING = 1000
_FLOOR_STEPS = 8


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

    def __call__(self, *_: object, **__: object) -> bool:
        self._calls += 1
        if self._calls == 1:
            self._contender.runtime.synchronize()
            self.first = time.perf_counter()
        return self._calls >= self._steps


def options(
    contender: Contender, sampling: dict[str, float] | None = None, eos: bool = False
) -> dict[str, Any]:
    """The keywords of `generate()`, all spelt out so that no checkpoint's generation config adds work."""
    chosen: dict[str, Any] = {"do_sample": bool(sampling), "repetition_penalty": 1.0, "pad_token_id": _PAD}
    if sampling:
        chosen.update(temperature=1.0, top_k=0, **sampling)
    if contender.name not in (OURS, HABANA):
        if not eos:
            contender.model.generation_config.eos_token_id = None  # transformers has no `ignore_eos`
        return chosen
    chosen["ignore_eos"] = not eos
    if contender.use_flash_attention:
        chosen["use_flash_attention"] = True
    if contender.name == HABANA:
        chosen.update(dict.fromkeys(_HABANA_FLAGS, True))
        # It refuses `reuse_cache` for the families that cannot allocate one.
        chosen["reuse_cache"] = hasattr(contender.model, "allocate_kv_cache")
    return chosen


def inputs(contender: Contender, prompts: Ids, width: int = 0) -> dict[str, torch.Tensor]:
    width = width or max(map(len, prompts))
    ids = [[_PAD] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    device = contender.runtime.device
    return {"input_ids": torch.tensor(ids).to(device), "attention_mask": torch.tensor(mask).to(device)}


def by_length(prompts: Ids) -> list[list[int]]:
    """Share a load out into batches of like prompt length, as a caller without a scheduler would."""
    batches: list[list[int]] = []
    for index in sorted(range(len(prompts)), key=lambda index: -len(prompts[index])):
        if batches and _fits([prompts[member] for member in (*batches[-1], index)]):
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches[::-1]  # the shortest first, as a warm-up takes the first batch


def _fits(batch: Ids) -> bool:
    lengths = list(map(len, batch))
    padding = len(lengths) * max(lengths) - sum(lengths)
    return len(lengths) <= SLOTS and padding <= _MOST_PADDING


@contextlib.contextmanager
def _without_tensor_cache() -> Iterator[None]:
    """As optimum-habana's script does with `bucket_internal`, or a graph misses the next call's cache."""
    name = "PT_HPUGRAPH_DISABLE_TENSOR_CACHE"
    before = os.environ.get(name)
    os.environ[name] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


class Caller:
    """Serves a load through `generate()`, in batches that each run until their longest request ends."""

    def __init__(self, contender: Contender, settings: dict[str, Any], several_shapes: bool) -> None:
        self._contender = contender
        self._settings = settings
        self._width_step = 1
        if contender.name == HABANA and several_shapes:
            # A reused cache has one shape, and would pad every batch to the load's longest prompt.
            self._settings = {**settings, **_HABANA_SHAPES}
            self._width_step = _HABANA_WIDTH_STEP
            contender.cleanup.enter_context(_without_tensor_cache())

    def serve(self, prompts: Ids, lengths: list[int]) -> tuple[Ids, float]:
        """Return each prompt's new tokens, and the time at which the last batch had its first."""
        tokens: Ids = [[] for _ in prompts]
        first = 0.0
        for batch in by_length(prompts):
            made, first = self.call([prompts[i] for i in batch], max(lengths[i] for i in batch))
            for index, row in zip(batch, made, strict=True):
                tokens[index] = row[: lengths[index]]
        return tokens, first

    def call(self, batch: Ids, length: int, steps: int = 0) -> tuple[Ids, float]:
        """Make one call for `length` tokens. A warm-up gives `steps`, to end it after that many."""
        contender = self._contender
        steps = steps or length
        width = round_up(max(map(len, batch)), self._width_step)
        watch: FirstTokenStreamer | _StepLimit
        if contender.name == OURS:
            watch = FirstTokenStreamer()
            observer = {"streamer": watch}
        else:
            watch = _StepLimit(contender, steps)
            observer = {"stopping_criteria": StoppingCriteriaList([watch])}
        # The limit is part of optimum-habana's shapes.
        limit = round_up(length, self._width_step) if contender.name == HABANA else steps
        tensors = inputs(contender, batch, width)
        output = contender.model.generate(**tensors, **self._settings, **observer, max_new_tokens=limit)
        return [row[width:] for row in output.tolist()], watch.first


def generate(
    contender: Contender, prompts: Ids, lengths: list[int], sampling: dict[str, float] | None = None
) -> Measure:
    settings = options(contender, sampling)
    batches = by_length(prompts)
    caller = Caller(contender, settings, several_shapes=len(batches) > 1)

    def run() -> Measurement:
        started = time.perf_counter()
        tokens, first = caller.serve(prompts, lengths)
        total = time.perf_counter() - started
        check_lengths(tokens, lengths)
        measurement = timed_measurement(tokens, first - started, total)
        if contender.name == OURS:
            measurement["decode steps"] = _own_decode_steps(contender)
        return measurement

    length = max(lengths[index] for index in batches[0])
    caller.call([prompts[index] for index in batches[0]], length, min(WARMUP_TOKENS, length))
    return run


def beam_search(contender: Contender, prompt: list[int], length: int, beams: int) -> Measure:
    """EOS is banned and not ignored, since optimum-habana's search always takes it for a beam's end."""
    if not contender.model.config.is_encoder_decoder:
        raise RuntimeError("--beam_model must be an encoder-decoder model")
    settings = options(contender, eos=True)
    settings.update(num_beams=beams, min_new_tokens=length, max_new_tokens=length)

    def run() -> Measurement:
        started = time.perf_counter()
        output = contender.model.generate(**inputs(contender, [prompt]), **settings).tolist()
        total = time.perf_counter() - started
        tokens = [row[1:] for row in output]  # after the decoder's start token
        check_lengths(tokens, [length])
        measurement = {"ms": 1000 * total, "tokens": tokens}
        if contender.name == OURS:
            measurement["decode steps"] = _own_decode_steps(contender)
        return measurement

    run()
    return run


def _own_decode_steps(contender: Contender) -> int:
    stats = contender.model.generation_stats
    if stats.delegated:
        raise RuntimeError(f"a parent's loop ran the call: {stats.delegated}")
    return int(stats.decode_steps)


def floor(contender: Contender, rows: int, replayed: bool) -> Measure:
    """Time one decode step's products with the weights, and nothing else.

    When they are `replayed` from a graph, they get the kernels that a captured step gets.
    """
    modules = [m for m in contender.model.modules() if isinstance(m, torch.nn.Linear | Conv1D)]
    weights = [m.weight.detach() if isinstance(m, Conv1D) else m.weight.detach().t() for m in modules]
    operands = [torch.randn(rows, w.shape[0], dtype=w.dtype).to(w.device) for w in weights]

    def products() -> list[torch.Tensor]:
        return [operand @ weight for operand, weight in zip(operands, weights, strict=True)]

    step = hpu.wrap_in_hpu_graph_func(products) if replayed else products

    def run(steps: int = _FLOOR_STEPS) -> Measurement:
        started = time.perf_counter()
        for _ in range(steps):
            with contender.runtime.launch():
                kept = step()  # lazy mode would skip products that nobody holds
        contender.runtime.synchronize()
        return {"ms/step": 1000 * (time.perf_counter() - started) / steps, "products": len(kept)}

    run(2)
    return run
