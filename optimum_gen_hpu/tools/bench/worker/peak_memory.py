"""Prefill's peak memory, from the allocator's own records."""

import itertools
from collections.abc import Callable

from torch import profiler

from optimum_gen_hpu.runtime.bridge import hpu
from optimum_gen_hpu.tools.bench.spec import OURS, Measurement

from .contender import Contender
from .generate_timing import inputs, options
from .measurement import Ids, Measure


def prefill_memory(contender: Contender, prompts: Ids, lengths: list[int]) -> Measure:
    """Each side allocates its KV cache during the call, and the size that the job needs is taken off."""
    network = contender.network
    ours = contender.name == OURS

    def run() -> Measurement:
        if ours:
            network.free_generation_cache()
        settings = {**inputs(contender, prompts), **options(contender), "max_new_tokens": lengths[0]}
        measure = _peak_on_cpu if contender.runtime.emulated else _peak_on_card
        peak = measure(lambda: network.generate(**settings).tolist())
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
    config = contender.network.config
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return int(2 * config.num_hidden_layers * heads * size * contender.network.dtype.itemsize)
