"""Runs a load through the engine's own pool sizing, scheduler and passes."""

import bisect
import contextlib
import functools
import statistics

from transformers import PreTrainedModel

from optimum_gen_hpu.cache.blocks import blocks_for
from optimum_gen_hpu.engine import warmup
from optimum_gen_hpu.engine.building import Builder
from optimum_gen_hpu.engine.core import Core
from optimum_gen_hpu.engine.lora import Loras
from optimum_gen_hpu.engine.media import MediaReader
from optimum_gen_hpu.engine.memory import USABLE_SHARE, fit_pool, pass_bytes
from optimum_gen_hpu.engine.requests import RequestMaker
from optimum_gen_hpu.engine.sizes import EngineSizes
from optimum_gen_hpu.errors import Notices, Refusal
from optimum_gen_hpu.execution.runner import Launch, ModelRunner, state_bytes
from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.runtime.graphs import CapturePolicy

from .model import not_modelled
from .run import Run, Warmup
from .runner import WeightlessRunner
from .timeline import PREFILL, STEP

_MOST_SEQUENCES = 2**20


def run_engine(
    model: PreTrainedModel, runtime: Runtime, wanted: EngineSizes, kv_cache_dtype: str, run: Run
) -> Core | None:
    """Returns the idle engine, unless the load could not run."""
    launch = Launch(CapturePolicy(captures=True))
    loras = Loras(runtime, None)
    wrap_runner = functools.partial(WeightlessRunner, run=run)
    builder = Builder(
        runtime, model, None, wanted, None, kv_cache_dtype, launch, loras, Notices(), wrap_runner=wrap_runner
    )
    try:
        core = builder.build(watches_model=False)  # as in the server
    except ValueError as error:
        if isinstance(error.__cause__, Refusal):
            raise not_modelled(str(error.__cause__)) from error
        raise
    except MemoryError:
        run.shortage = "the weights leave too little for the passes and a KV cache"
        return None
    _note_capacity(core.runner, wanted, run)
    sizes = core.sizes
    longest = max(map(sum, run.load.lengths))
    if longest > sizes.max_length:
        run.shortage = f"the KV cache holds {sizes.max_length:,} tokens, and one request has {longest:,}"
        return None
    backend = core.runner.backend
    media = MediaReader(backend, sizes, runtime, launch.counters, contextlib.nullcontext)
    eos = model.generation_config.eos_token_id
    _serve(core, RequestMaker(backend, None, media, loras, wanted.max_length, sizes.max_length, eos), run)
    return core


def count_warmup(core: Core) -> Warmup:
    runner = core.loop.runner
    assert isinstance(runner, WeightlessRunner)
    run = runner.run
    runner.run = Run(run.card, run.load, run.memory)
    for launch in warmup.all_passes(core):
        launch()
    works = set(runner.run.timeline.launches)
    graphs = [work.stage for work in works if work.is_captured]
    prefills = {need.shape for need in runner.run.needs if need.work.stage == PREFILL}
    recipes = {recipe.signature: recipe.ops for work in works for recipe in work.recipes}
    steps = graphs.count(STEP)
    return Warmup(steps, len(graphs) - steps, len(prefills), len(recipes), sum(recipes.values()))


def _serve(core: Core, maker: RequestMaker, run: Run) -> None:
    load = run.load
    scheduler = core.scheduler
    vocab_size = core.runner.backend.text_config.vocab_size
    run.request_in = lambda slot: int(scheduler.running[slot].request_id)
    unsent = iter(range(len(load.lengths)))

    def send_next() -> None:
        if (number := next(unsent, None)) is None:
            return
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
                send_next()
        core.deltas.clear()
    run.preemptions = scheduler.preemptions


def _note_capacity(runner: ModelRunner, wanted: EngineSizes, run: Run) -> None:
    """A larger batch needs more for its passes too, so each size is tried as an engine of its own."""
    load = run.load
    backend = runner.backend
    free = run.memory.total - run.memory.weights
    block_size = wanted.block_size
    shared = 0 if backend.state_shapes else load.shared_tokens // block_size
    # The last new token is never fed, so it takes no room.
    own = statistics.mean(blocks_for(sum(each) - 1, block_size) - shared for each in load.lengths)

    def sized(slots: int) -> EngineSizes:
        sizes = EngineSizes.wanted(slots, wanted.max_length, block_size, wanted.chunk_size)
        return fit_pool(backend, sizes.for_model(backend, Notices()), None, free)

    def is_too_many(slots: int) -> bool:
        try:
            sizes = sized(slots)
        except MemoryError:
            return True
        if not backend.cache_shapes:
            return pass_bytes(backend, sizes) > USABLE_SHARE * free
        return sizes.blocks < shared + own * slots

    run.backend = backend
    run.memory.kv_cache = runner.bytes
    run.memory.passes = pass_bytes(backend, sized(wanted.slots)) - state_bytes(backend, wanted.slots)
    run.cache_tokens = runner.size.tokens if backend.cache_shapes else None
    run.sequences = bisect.bisect_left(range(1, _MOST_SEQUENCES), True, key=is_too_many)
    at_once = min(load.batch_size, len(load.lengths))
    if run.sequences < at_once:
        run.shortage = f"the largest batch that does is {run.sequences:,}, so some of the {at_once:,} wait"
