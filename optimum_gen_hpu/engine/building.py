"""Builds what an engine runs on: it verifies the model, sizes the pool, and sets up the other ranks."""

import contextlib
from dataclasses import dataclass

from transformers import PreTrainedModel

from optimum_gen_hpu.errors import Notices, logger
from optimum_gen_hpu.execution.plans import CacheSize
from optimum_gen_hpu.execution.runner import Launch, ModelRunner
from optimum_gen_hpu.execution.self_check import without_failed_graphs
from optimum_gen_hpu.models.backends.base import ModelBackend
from optimum_gen_hpu.models.verified import VerifiedModel
from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.runtime.ranks import Ranks

from .checked_model import draft_backend, verified_backend
from .core import Core
from .follower import LeadingRunner, PoolSize, Setup
from .lora import Loras
from .memory import fit_pool, graph_allowance
from .runner import Runner
from .sample import Sample
from .scheduler import Scheduler
from .sizes import EngineSizes


@dataclass
class Builder:
    """It builds again when the model has changed."""

    runtime: Runtime
    model: PreTrainedModel
    draft_model: PreTrainedModel | None
    wanted: EngineSizes
    kv_cache_bytes: int | None
    kv_cache_dtype: str
    step_launch: Launch
    loras: Loras
    notices: Notices
    ranks: Ranks | None

    def build(self, watches_model: bool = True) -> Core:
        models = [self.model] if self.draft_model is None else [self.model, self.draft_model]
        for model in models:
            self.runtime.check_holds(model)
        with self.runtime.launch(), self.ranks.in_step() if self.ranks else contextlib.nullcontext():
            draft = None if self.draft_model is None else VerifiedModel(self.draft_model, self.runtime)
            verified = VerifiedModel(self.model, self.runtime, draft)
            runner = self._make_runner(verified)
            if watches_model:
                verified.note_passes()
                verified.watch_weights(self._captures)
        changes = verified if watches_model else None
        self._report(runner)
        return Core(Scheduler[Sample](runner.sizes), runner, self.step_launch.counters, changes)

    @property
    def _captures(self) -> bool:
        return not self.step_launch.wrapper_kwargs["bypass_hpu_graphs"]

    def _make_runner(self, verified: VerifiedModel) -> Runner:
        launch = self.step_launch
        if self.ranks:
            self.ranks.is_leading = True
            self.ranks.send(
                Setup(
                    self._captures,
                    launch.sample_in_graph,
                    launch.model_options,
                    self.kv_cache_dtype,
                    self.loras.capacity or None,
                )
            )
        backend = verified_backend(verified, self.step_launch, self.kv_cache_dtype, self.notices)
        draft = draft_backend(verified.draft, backend)
        self.loras.attach(backend)  # before the cache takes the memory that is left
        free = self.ranks.least(self.runtime.free_memory()) if self.ranks else self.runtime.free_memory()
        sizes = self._fit(backend, draft, free)
        for_graphs = graph_allowance(backend, sizes, free, draft)
        if self.ranks:
            self.ranks.send(PoolSize(sizes.cache_size, sizes.drafts, for_graphs))
            decoder: ModelRunner = LeadingRunner(self.runtime, backend, sizes.cache_size, self.ranks)
        else:
            decoder = self._new_runner(backend, sizes.cache_size)
        decoder.graphs.byte_limit = for_graphs
        return Runner(decoder, sizes, without_failed_graphs(self.step_launch, backend), self.loras, draft)

    def _new_runner(self, backend: ModelBackend, size: CacheSize) -> ModelRunner:
        return ModelRunner(self.runtime, backend, size)

    def _fit(self, backend: ModelBackend, draft: ModelBackend | None, free: int) -> EngineSizes:
        sizes = self.wanted.for_model(backend, self.notices)
        if self.kv_cache_bytes is not None and not backend.cache_shapes:
            self.notices.say("`kv_cache_bytes` has no effect, since this model has no keys and values.")
        return fit_pool(backend, sizes, self.kv_cache_bytes, free, draft)

    def _report(self, runner: Runner) -> None:
        sizes = runner.sizes
        logger.warning(
            "optimum-gen-hpu: the KV cache of %s takes %.1f MiB%s.",
            f"{sizes.blocks} blocks x {sizes.block_size} tokens",
            runner.decoder.bytes_held / 2**20,
            f" on each of {self.ranks.count} ranks" if self.ranks else "",
        )
        if sizes.max_length < self.wanted.max_length:
            self.notices.say(
                f"the KV cache holds a sequence of {sizes.max_length} tokens at most, which is less than "
                f"`max_model_len={self.wanted.max_length}`."
            )
