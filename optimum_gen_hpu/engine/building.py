"""Builds what an engine runs on: it verifies the model, sizes the pool, and sets up the other ranks."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from optimum_gen_hpu.errors import Notices
from optimum_gen_hpu.execution.drafts.draft_model import DraftModel, DraftShapes
from optimum_gen_hpu.execution.drafts.prediction_head import HeadDrafts
from optimum_gen_hpu.execution.drafts.speculation import PromptLookup, Speculation
from optimum_gen_hpu.execution.loop import Runner
from optimum_gen_hpu.execution.runner import Launch, ModelRunner
from optimum_gen_hpu.execution.self_check import without_failed_graphs
from optimum_gen_hpu.execution.step_shapes import StepShapes
from optimum_gen_hpu.models.backends.base import ModelBackend, Speedup
from optimum_gen_hpu.models.families import is_sharded
from optimum_gen_hpu.models.verified import VerifiedModel
from optimum_gen_hpu.params import LONGEST_MATCH
from optimum_gen_hpu.runtime import PassCounters
from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.runtime.ranks import Ranks
from optimum_gen_hpu.text.reader import TextReader

from .checked_model import draft_backend, verified_backend
from .core import Core
from .defaults import Sizing
from .lora import Loras
from .memory import USABLE_SHARE, fit_pool, graph_allowance, left_over, with_prefill_graphs
from .ranks import LeadingRunner, PoolSize, Setup, send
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
    ranks: Ranks | None = None
    tokenizer: PreTrainedTokenizerBase | None = None
    wrap_runner: Callable[[ModelRunner], Runner] | None = None  # an estimate prices the plans
    sizing: Sizing = field(default_factory=Sizing)

    def build(self, watches_model: bool = True) -> Core:
        runtime = self.runtime
        use_mtp = self.wanted.has_head
        models = [self.model] if self.draft_model is None else [self.model, self.draft_model]
        for model in models:
            runtime.check_holds(model)
        with runtime.launch(), self.ranks.in_step() if self.ranks else contextlib.nullcontext():
            verified_draft = None if self.draft_model is None else VerifiedModel(self.draft_model, runtime)
            verified = VerifiedModel(self.model, runtime, verified_draft)
            if self.ranks:
                self.ranks.is_leading = True
                send(
                    self.ranks,
                    Setup.of(self.step_launch, self.kv_cache_dtype, self.loras.capacity or None, use_mtp),
                )
            backend = verified_backend(verified, self.step_launch, self.kv_cache_dtype, self.notices, use_mtp)
            draft = draft_backend(verified_draft, backend)
            self.loras.attach(backend)  # before the cache takes the memory that is left
            sizes, runner, launch = self._make_runner(backend, draft)
            plans_to = self._wrapped(runner)
            speculation = (
                _speculation(runner, plans_to, sizes, draft, launch.counters) if sizes.drafts else None
            )
            if watches_model:
                verified.note_passes()
                verified.watch_weights(launch.captures)
        reader = TextReader(self.tokenizer)
        watched = verified if watches_model else None
        return Core(sizes, runner, plans_to, launch, speculation, reader, watched)

    def _make_runner(
        self, backend: ModelBackend, draft: ModelBackend | None
    ) -> tuple[EngineSizes, ModelRunner, Launch]:
        free = self.ranks.least(self.runtime.free_memory()) if self.ranks else self.runtime.free_memory()
        free = int(free * (self.sizing.memory_share / USABLE_SHARE))
        if self.kv_cache_bytes is not None and not (backend.cache_shapes or backend.state_shapes):
            self.notices.say("`kv_cache_bytes` has no effect, since this model has no keys and values.")
        launch = without_failed_graphs(self.step_launch, backend)
        has_hpu_graphs = launch.captures and self.runtime.mode == "lazy"
        unfitted = self.wanted.for_model(backend, self.notices)
        captures_prefills = (
            launch.captures
            and not unfitted.exact_prompts
            and Speedup.PREFILL_GRAPHS not in backend.turned_off
        )

        def fit(rows: int, context: int) -> EngineSizes:
            sizes = self.wanted.resized(rows, context).for_model(backend, self.notices)
            sizes = replace(sizes, has_hpu_graphs=has_hpu_graphs)
            if captures_prefills and has_hpu_graphs:
                sizes = with_prefill_graphs(backend, sizes, free)
            return fit_pool(backend, sizes, self.kv_cache_bytes, free, draft, self.sizing.row_tokens)

        sizes = self.sizing.choose(self.wanted, fit, lambda each: left_over(backend, each, free, draft) >= 0)
        prefill_tokens = (
            sizes.chunk_size if captures_prefills and not has_hpu_graphs else sizes.captured_tokens
        )
        if unfitted.reuses_prefixes and not sizes.reuses_prefixes:
            self.notices.say(
                f"no prefix is reused, since the KV cache has no room for a snapshot of the recurrent "
                f"states, which takes {sizes.state_bytes:,} bytes. A lower `max_model_len` leaves more."
            )
        if sizes.host_bytes and not sizes.reuses_prefixes:
            self.notices.say("`kv_offload_bytes` has no effect, since no prefix is reused.")
        elif 0 < sizes.host_bytes < max(sizes.page_bytes, sizes.state_bytes):
            raise ValueError(
                f"`kv_offload_bytes={sizes.host_bytes}` is less than one block or snapshot, which takes "
                f"{max(sizes.page_bytes, sizes.state_bytes)} bytes."
            )
        for_graphs = graph_allowance(backend, sizes, free, draft)
        if self.ranks:
            send(self.ranks, PoolSize(sizes.cache_size, sizes.drafts, for_graphs, prefill_tokens))
        runner = ModelRunner(self.runtime, backend, sizes.cache_size, one_rank_samples=is_sharded(self.model))
        runner.graphs.byte_limit = for_graphs
        runner.lora_bank = self.loras.bank
        return sizes, runner, replace(launch, prefill_tokens=prefill_tokens)

    def _wrapped(self, runner: ModelRunner) -> Runner:
        if self.ranks:
            return LeadingRunner(runner, self.ranks)
        return self.wrap_runner(runner) if self.wrap_runner else runner


def _speculation(
    runner: ModelRunner,
    plans_to: Runner,
    sizes: EngineSizes,
    draft: ModelBackend | None,
    counters: PassCounters,
) -> Speculation:
    if sizes.has_head:
        checking = list(sizes.step_shapes.all_shapes(1 + sizes.drafts))
        return Speculation(runner, HeadDrafts(runner, plans_to.step, checking), counters)
    if draft is None:
        return Speculation(runner, PromptLookup(runner, sizes.drafts, LONGEST_MATCH), counters)
    own = sizes.for_draft_model(draft)
    steps = own.step_shapes
    assert isinstance(steps, StepShapes)
    shapes = DraftShapes(own.prefill_shapes, steps, catch_up_tokens=sizes.chunk_size)
    return Speculation(runner, DraftModel(runner, draft, sizes.drafts, shapes), counters)
