"""Runs a load through the engine's own pool sizing, scheduler and passes."""

import bisect
import contextlib
import dataclasses
import functools
import itertools
import math
import statistics
from collections import deque

from transformers import PreTrainedModel

from optimum_gen_hpu.cache.groups import MAIN
from optimum_gen_hpu.engine import warmup
from optimum_gen_hpu.engine.building import Builder
from optimum_gen_hpu.engine.core import Core
from optimum_gen_hpu.engine.lora import Loras
from optimum_gen_hpu.engine.media import MediaReader
from optimum_gen_hpu.engine.memory import (
    USABLE_SHARE,
    fit_pool,
    live_state_bytes,
    pass_bytes,
    with_prefill_graphs,
)
from optimum_gen_hpu.engine.requests import RequestMaker
from optimum_gen_hpu.engine.sizes import EngineSizes
from optimum_gen_hpu.errors import Notices, Refusal
from optimum_gen_hpu.execution.runner import Launch
from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.runtime.graphs import CapturePolicy

from .model import not_modelled
from .run import Run, Warmup
from .runner import WeightlessRunner
from .timeline import PREFILL, STEP

_MOST_SEQUENCES = 2**20


def build_engine(
    model: PreTrainedModel,
    runtime: Runtime,
    wanted: EngineSizes,
    kv_cache_bytes: int | None,
    kv_cache_dtype: str,
    run: Run,
    only_sizes: bool,
) -> Core | None:
    """None if the load cannot run at all."""
    wrap_runner = functools.partial(WeightlessRunner, run=run)
    builder = Builder(
        runtime,
        model,
        None,
        wanted,
        kv_cache_bytes,
        kv_cache_dtype,
        Launch(CapturePolicy(captures=True)),
        Loras(runtime, None),
        Notices(),
        wrap_runner=wrap_runner,
    )
    try:
        core = builder.build(watches_model=False)  # as in the server
    except ValueError as error:
        if isinstance(error.__cause__, Refusal):
            raise not_modelled(str(error.__cause__)) from error
        raise
    except MemoryError:
        pool = (
            "a KV cache" if kv_cache_bytes is None else f"`kv_cache_bytes` of {kv_cache_bytes / 1e9:.1f} GB"
        )
        run.shortage = f"the weights leave too little for the passes and {pool}"
        return None
    _note_capacity(core, wanted, kv_cache_bytes, run, only_sizes)
    sizes = core.sizes
    longest = max(map(sum, run.load.lengths))
    if longest > sizes.max_length:
        run.shortage = f"the KV cache holds {sizes.max_length:,} tokens, and one request has {longest:,}"
        return None
    return core


def count_warmup(core: Core) -> Warmup:
    runner = core.loop.runner
    assert isinstance(runner, WeightlessRunner)
    run = runner.run
    runner.run = Run(run.card, run.load, run.memory, run.mode)
    for launch in warmup.all_passes(core):
        launch()
    works = set(runner.run.timeline.launches)
    graphs = [work.stage for work in works if work.is_captured]
    prefills = {need.shape.compiled for need in runner.run.needs if need.work.stage == PREFILL}
    recipes = {recipe.signature: recipe.ops for work in works for recipe in work.recipes}
    steps, captured = graphs.count(STEP), graphs.count(PREFILL)
    return Warmup(
        steps, len(graphs) - steps - captured, captured, len(prefills), len(recipes), sum(recipes.values())
    )


def serve(core: Core, runtime: Runtime, max_length: int, run: Run) -> None:
    backend = core.runner.backend
    media = MediaReader(backend, core.sizes, runtime, core.step_launch.counters, contextlib.nullcontext)
    eos = backend.model.generation_config.eos_token_id
    maker = RequestMaker(backend, None, media, Loras(runtime, None), max_length, core.sizes.max_length, eos)
    load = run.load
    scheduler = core.scheduler
    vocab_size = backend.text_config.vocab_size
    run.request_in = lambda slot: int(scheduler.running[slot].request_id)
    unsent = deque(range(load.sessions))

    def send_next() -> None:
        if not unsent:
            return
        number = unsent.popleft()
        prompt = load.prompt(number, vocab_size)
        params = load.params(max_tokens=scheduler.sizes.max_length - len(prompt))
        core.add(maker.make(str(number), prompt, params, None))
        run.sent[number] = run.timeline.now

    for _ in range(load.batch_size):
        send_next()
    while core.busy:
        core.step()
        for delta in core.deltas:
            if delta.output is not None:
                number = int(delta.request_id)
                run.recomputed += max(load.history(number) - delta.output.cached_tokens, 0)
                if number + load.sessions < len(load.lengths):
                    unsent.append(number + load.sessions)
                send_next()
        core.deltas.clear()
    run.preemptions = scheduler.preemptions


def _note_capacity(
    core: Core, wanted: EngineSizes, kv_cache_bytes: int | None, run: Run, only_sizes: bool
) -> None:
    """A larger batch needs more for its passes too, so each size is tried as an engine of its own."""
    load = run.load
    backend = core.runner.backend
    free = run.memory.total - run.memory.weights
    # The last new token is never fed, so it takes no room.
    lengths = [sum(each) - 1 for each in load.lengths[-load.sessions :]]

    def pages_needed(sizes: EngineSizes) -> int:
        is_shared = sizes.reuses_prefixes and sizes.groups[MAIN].keeps.window is None
        shared = load.shared_tokens // sizes.block_size * is_shared
        decoding = statistics.mean(sizes.pages_for(length, is_prefilling=False) for length in lengths)
        # One at a time also holds the windows of a whole chunk.
        prefilling = statistics.mean(map(sizes.pages_for, lengths))
        return math.ceil(prefilling + (decoding - shared) * (sizes.slots - 1))

    def is_too_many(slots: int) -> bool:
        sizes = dataclasses.replace(wanted, slots=slots, blocks=wanted.blocks // wanted.slots * slots)
        sizes = sizes.for_model(backend, Notices())
        sizes = sizes.shared_by(backend.sharing_ranks) if backend.sharing_ranks > 1 else sizes
        sizes = dataclasses.replace(sizes, has_hpu_graphs=core.sizes.has_hpu_graphs)
        if core.sizes.captured_tokens:
            sizes = with_prefill_graphs(backend, sizes, free)
        if kv_cache_bytes is None and not sizes.state_bytes:  # this spares the search for the pool's size
            sizes = dataclasses.replace(sizes, blocks=pages_needed(sizes))
            return sizes.blocks * sizes.page_bytes + pass_bytes(backend, sizes) > USABLE_SHARE * free
        try:
            sizes = fit_pool(backend, sizes, kv_cache_bytes, free)
        except MemoryError:
            return True
        if not backend.cache_shapes:
            return pass_bytes(backend, sizes) > USABLE_SHARE * free
        return sizes.blocks < pages_needed(sizes)

    run.backend = backend
    run.memory.kv_cache = core.runner.bytes
    run.memory.passes = pass_bytes(backend, core.sizes) - live_state_bytes(backend, core.sizes)
    run.cache_tokens = core.runner.size.tokens if backend.cache_shapes else None
    run.snapshots = core.sizes.snapshots
    at_once = min(load.batch_size, load.sessions)
    if only_sizes:  # the search for the largest batch takes seconds
        run.shortage = "the batch is too large" if is_too_many(at_once) else None
        return
    most = next(
        2**power for power in itertools.count() if 2**power >= _MOST_SEQUENCES or is_too_many(2**power)
    )
    run.sequences = bisect.bisect_left(range(1, most), True, lo=most // 2, key=is_too_many) if most > 1 else 0
    if run.sequences < at_once:
        run.shortage = f"the largest batch that does is {run.sequences:,}, so some of the {at_once:,} wait"
