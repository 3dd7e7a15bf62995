"""Runs a load through the engine's own pool sizing, scheduler and passes."""

import statistics
from dataclasses import dataclass

from transformers import PreTrainedModel

from ..cache.blocks import blocks_for
from ..decoding.decoder import Decoder, Launch
from ..decoding.plans import CacheSize
from ..engine.building import Builder
from ..engine.core import Core
from ..engine.lora import Loras
from ..engine.media import MediaReader
from ..engine.memory import blocks_that_fit, pass_bytes
from ..engine.requests import RequestMaker
from ..engine.runner import Runner
from ..engine.sizes import EngineSizes
from ..models.adapter import Adapter
from ..models.families import is_sharded
from ..notices import Notices
from ..runtime import PassCounters
from ..runtime.device import Runtime
from .decoder import WeightlessDecoder
from .run import Run, Warmup
from .timeline import PREFILL, STEP


@dataclass
class _WeightlessBuilder(Builder):
    run: Run

    def _new_decoder(self, adapter: Adapter, size: CacheSize) -> Decoder:
        return WeightlessDecoder(self.runtime, adapter, size, self.run, is_sharded(self.model))

    def _report(self, runner: Runner) -> None:
        """The estimate says what the cache takes."""


def run_engine(
    model: PreTrainedModel, runtime: Runtime, wanted: EngineSizes, kv_cache_dtype: str, run: Run
) -> Core | None:
    """Returns the idle engine, unless the load could not run."""
    launch = Launch({"bypass_hpu_graphs": False}, PassCounters())
    loras = Loras(runtime, None)
    builder = _WeightlessBuilder(
        runtime, model, None, wanted, None, kv_cache_dtype, launch, loras, Notices(), None, run
    )
    try:
        core = builder.build()
    except MemoryError:
        run.shortage = "the weights leave too little for the passes and a KV cache"
        return None
    _note_capacity(core, run)
    sizes = core.runner.sizes
    longest = max(map(sum, run.load.lengths))
    if longest > sizes.max_length:
        run.shortage = f"the KV cache holds {sizes.max_length:,} tokens, and one request has {longest:,}"
        return None
    adapter = core.runner.decoder.adapter
    media = MediaReader(adapter, sizes, runtime, launch.counters, builder.own_changes)
    _serve(core, RequestMaker(adapter, None, media, loras, wanted.max_length, sizes.max_length), run)
    return core


def count_warmup(core: Core) -> Warmup:
    decoder = core.runner.decoder
    assert isinstance(decoder, WeightlessDecoder)
    run = decoder.run
    decoder.run = Run(run.card, run.load, run.memory)
    for launch in core.runner.warmup_passes():
        launch()
    works = set(decoder.run.timeline.launches)
    graphs = [work.stage for work in works if work.is_captured]
    prefills = {need.shape for need in decoder.run.needs if need.work.stage == PREFILL}
    recipes = {recipe.signature: recipe.ops for work in works for recipe in work.recipes}
    steps = graphs.count(STEP)
    return Warmup(steps, len(graphs) - steps, len(prefills), len(recipes), sum(recipes.values()))


def _note_capacity(core: Core, run: Run) -> None:
    load = run.load
    sizes = core.runner.sizes
    decoder = core.runner.decoder
    run.adapter = decoder.adapter
    run.memory.kv_cache = decoder.bytes
    run.memory.passes = pass_bytes(decoder.adapter, sizes)
    if not decoder.adapter.cache_shapes:
        run.sequences = sizes.slots
        return
    shared = load.shared_tokens // sizes.block_size if sizes.reuses_prefixes else 0
    # The last new token is never fed, so it takes no room.
    own = statistics.mean(blocks_for(sum(each) - 1, sizes.block_size) - shared for each in load.lengths)
    free = run.memory.total - run.memory.weights
    # A pool that is as large as the batch needs may leave room for more.
    is_full_size = sizes.blocks >= sizes.slots * blocks_for(load.context, sizes.block_size)
    most = blocks_that_fit(decoder.adapter, sizes, free) if is_full_size else sizes.blocks
    run.cache_tokens = most * sizes.block_size
    run.sequences = int((most - shared) / own)
    at_once = min(load.batch_size, len(load.lengths))
    if run.sequences < at_once:
        run.shortage = (
            f"the KV cache holds {run.sequences:,} of the {at_once:,} sequences, so the others wait"
        )


def _serve(core: Core, maker: RequestMaker, run: Run) -> None:
    load = run.load
    scheduler = core.scheduler
    vocab_size = core.runner.decoder.adapter.text_config.vocab_size
    run.request_in = lambda slot: int(scheduler.running[slot].request.id)
    unsent = iter(range(len(load.lengths)))

    def send_next() -> None:
        if (number := next(unsent, None)) is None:
            return
        prompt = load.prompt(number, vocab_size)
        params = load.params(max_tokens=scheduler.sizes.max_length - len(prompt))
        scheduler.add(maker.make(str(number), prompt, params, None).samples[0])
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
