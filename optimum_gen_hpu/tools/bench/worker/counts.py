"""Figures that do not depend on the machine's speed: syncs, ops, LM head positions and peak memory."""

import itertools
import math
from collections.abc import Callable
from typing import Any

from torch import profiler

from optimum_gen_hpu import emulator
from optimum_gen_hpu.emulator.machine.thread_state import EmulatorMode, thread
from optimum_gen_hpu.runtime.bridge import hpu
from optimum_gen_hpu.tools.bench.spec import OURS, Measurement

from .contender import Contender, Ids, Measure
from .generate_timing import FirstTokenStreamer, inputs, options


def syncs(contender: Contender, prompts: Ids, lengths: list[int]) -> Measure:
    settings = {**options(contender, eos=True), "stop_strings": ["THE END"], "tokenizer": contender.tokenizer}

    def call() -> Measurement:
        stream = FirstTokenStreamer()
        before = emulator.counters()
        with emulator.strict():
            contender.model.generate(
                **inputs(contender, prompts), **settings, streamer=stream, max_new_tokens=lengths[0]
            )
        used = emulator.counters() - before
        return {"count": used.blocking_syncs, "all syncs": used.syncs, "new tokens": stream.puts - 1}

    call()
    return call


class _Ops(EmulatorMode):
    """Counts the ops that Python issues, views included. The emulator observes none during a replay."""

    count = 0

    def __torch_dispatch__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        self.count += bool(thread.observed)
        return func(*args, **(kwargs or {}))


def ops(contender: Contender, prompt: list[int]) -> Measure:
    """The difference between a long call and a short one, which cancels prefill and set-up."""
    short, long = 4, 12

    def count(new_tokens: int) -> int:
        settings = {**inputs(contender, [prompt]), **options(contender), "max_new_tokens": new_tokens}
        with emulator.strict():
            contender.model.generate(**settings)
            with _Ops() as counted:
                contender.model.generate(**settings)
        return int(counted.count)

    return lambda: {"count": (count(long) - count(short)) / (long - short)}


def lm_head(contender: Contender, prompts: Ids, lengths: list[int]) -> Measure:
    settings = {**options(contender), "max_new_tokens": lengths[0]}

    def run() -> Measurement:
        positions: list[int] = []
        head = contender.model.get_output_embeddings()
        with head.register_forward_hook(lambda _, __, logits: positions.append(math.prod(logits.shape[:-1]))):
            for _ in range(2):  # a new hook makes our first call probe the model's cache shapes again
                positions.clear()
                contender.model.generate(**inputs(contender, prompts), **settings)
        if not positions:
            raise RuntimeError("the hook on the LM head never ran")
        return {"count": sum(positions) / len(prompts)}

    return run


def prefill_memory(contender: Contender, prompts: Ids, lengths: list[int]) -> Measure:
    """Each side allocates its KV cache during the call, and the size that the job needs is taken off."""
    model = contender.model
    ours = contender.name == OURS

    def run() -> Measurement:
        if ours:
            model.free_generation_cache()
        settings = {**inputs(contender, prompts), **options(contender), "max_new_tokens": lengths[0]}
        measure = _peak_on_cpu if contender.runtime.emulated else _peak_on_card
        peak = measure(lambda: model.generate(**settings).tolist())
        tokens = len(prompts) * (len(prompts[0]) + lengths[0])
        cache = tokens * _bytes_per_token(contender)
        return {"MiB": (peak - cache) / 2**20, "peak MiB": peak / 2**20, "cache MiB": cache / 2**20}

    return run


def _peak_on_cpu(call: Callable[[], object]) -> int:
    # The process's resident size would hide whatever the heap had kept from earlier calls.
    with profiler.profile(activities=[profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        call()
    assert profile.profiler is not None and profile.profiler.kineto_results is not None
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(max(itertools.accumulate(event.nbytes() for event in events)))


def _peak_on_card(call: Callable[[], object]) -> int:
    hpu.synchronize()
    hpu.reset_peak_memory_stats()
    before = hpu.memory_allocated()
    call()
    return int(hpu.max_memory_allocated() - before)


def _bytes_per_token(contender: Contender) -> int:
    config = contender.model.config
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return int(2 * config.num_hidden_layers * heads * size * contender.model.dtype.itemsize)
