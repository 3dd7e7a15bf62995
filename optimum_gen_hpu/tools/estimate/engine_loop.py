"""Runs a load through the engine's own pool sizing, scheduler and passes."""

import contextlib
from dataclasses import dataclass

from transformers import PreTrainedModel

from optimum_gen_hpu.engine.building import Builder
from optimum_gen_hpu.engine.core import Core
from optimum_gen_hpu.engine.lora import Loras
from optimum_gen_hpu.engine.media import MediaReader
from optimum_gen_hpu.engine.requests import RequestMaker
from optimum_gen_hpu.engine.runner import Runner
from optimum_gen_hpu.engine.sizes import EngineSizes
from optimum_gen_hpu.errors import Notices, Refusal
from optimum_gen_hpu.execution.plans import CacheSize
from optimum_gen_hpu.execution.runner import Launch, ModelRunner
from optimum_gen_hpu.models.backends.base import ModelBackend
from optimum_gen_hpu.models.families import is_sharded
from optimum_gen_hpu.runtime import PassCounters
from optimum_gen_hpu.runtime.device import Runtime

from .capacity import note_capacity
from .model import not_modelled
from .run import Run, Warmup
from .runner import WeightlessRunner
from .timeline import PREFILL, STEP


@dataclass
class _WeightlessBuilder(Builder):
    run: Run

    def _new_runner(self, backend: ModelBackend, size: CacheSize) -> ModelRunner:
        return WeightlessRunner(self.runtime, backend, size, self.run, is_sharded(self.model))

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
        core = builder.build(watches_model=False)  # as in the server
    except ValueError as error:
        if isinstance(error.__cause__, Refusal):
            raise not_modelled(str(error.__cause__)) from error
        raise
    except MemoryError:
        run.shortage = "the weights leave too little for the passes and a KV cache"
        return None
    note_capacity(core.runner.decoder, wanted, run)
    sizes = core.runner.sizes
    longest = max(map(sum, run.load.lengths))
    if longest > sizes.max_length:
        run.shortage = f"the KV cache holds {sizes.max_length:,} tokens, and one request has {longest:,}"
        return None
    backend = core.runner.decoder.backend
    media = MediaReader(backend, sizes, runtime, launch.counters, contextlib.nullcontext)
    eos = model.generation_config.eos_token_id
    _serve(core, RequestMaker(backend, None, media, loras, wanted.max_length, sizes.max_length, eos), run)
    return core


def count_warmup(core: Core) -> Warmup:
    decoder = core.runner.decoder
    assert isinstance(decoder, WeightlessRunner)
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


def _serve(core: Core, maker: RequestMaker, run: Run) -> None:
    load = run.load
    scheduler = core.scheduler
    vocab_size = core.runner.decoder.backend.text_config.vocab_size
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
