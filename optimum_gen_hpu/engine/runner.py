"""Launches on the device what the scheduler has planned."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

from optimum_gen_hpu.cache.blocks import BlockCopy, BlockMoves
from optimum_gen_hpu.execution.buckets import all_buckets
from optimum_gen_hpu.execution.drafts.draft_model import DraftModel, DraftShapes
from optimum_gen_hpu.execution.drafts.speculation import PromptLookup, Proposal, Proposer, Speculation
from optimum_gen_hpu.execution.plans import Prefill, Step
from optimum_gen_hpu.execution.results import PendingCheck, PendingTokens, Sampled
from optimum_gen_hpu.execution.runner import Draw, Launch, ModelRunner, Sampling
from optimum_gen_hpu.models.backends.base import ModelBackend
from optimum_gen_hpu.models.lora.bank import LoraRows
from optimum_gen_hpu.params import LONGEST_MATCH
from optimum_gen_hpu.runtime.device import Readback
from optimum_gen_hpu.sampling.hooks import Hooks
from optimum_gen_hpu.sampling.masks import Constrained, masks_for
from optimum_gen_hpu.sampling.rows import Variant

from .controls import VARIANTS
from .lora import Loras
from .open_request import Sample
from .processors import hooks_for
from .sizes import EngineSizes


class Runner:
    def __init__(
        self,
        decoder: ModelRunner,
        sizes: EngineSizes,
        step_launch: Launch,
        loras: Loras,
        draft: ModelBackend | None = None,
    ) -> None:
        self._runtime = decoder.runtime
        self._loras = loras
        self.sizes = sizes
        self._step_launch = step_launch
        self._prefill_launch = dataclasses.replace(step_launch, wrapper_kwargs={"bypass_hpu_graphs": True})
        self._variants = [dataclasses.replace(variant, drafts=sizes.drafts) for variant in VARIANTS]
        self.decoder = decoder
        self.speculation = (
            Speculation(self._make_proposer(draft), step_launch.counters) if sizes.drafts else None
        )

    def copy_blocks(self, copies: Sequence[BlockCopy | BlockMoves]) -> None:
        for copy in copies:
            self.decoder.copy_blocks(copy, self._step_launch)
            if self.speculation is not None:
                self.speculation.proposer.copy_blocks(copy, self._step_launch)

    def prefill(self, plan: Prefill, samples: Sequence[Sample] = ()) -> PendingCheck:
        if self.speculation is not None:
            self.speculation.proposer.note_prefill(plan)
        media = [sample.request.media for sample in samples]
        targets = range(len(plan.chunks))
        launch = self._with_loras(self._prefill_launch, samples)
        return self.decoder.prefill(plan, launch, targets, plan.shape.rows, media=media)

    def first_tokens(self, plan: Prefill, samples: Sequence[Sample]) -> PendingTokens:
        """After the prefill of these samples' last chunks."""
        rows = {chunk.slot: sample.current_row() for chunk, sample in zip(plan.chunks, samples, strict=True)}
        self.decoder.insert(rows, self._variant_for(samples), padding=plan.shape.rows - len(rows))
        longest = max(len(sample.tokens) for sample in samples) + 2
        sampling = self._sampling(samples, plan.shape.rows, 1, longest)
        return self._sample(sampling, samples, self._prefill_launch)

    def propose(self, plan: Step, samples: Sequence[Sample]) -> Callable[[Sampled], None] | None:
        """Before the step. Returns the function that must be given its result, if there are drafts."""
        if self.speculation is None:
            return None
        tokens = {sample.slot: sample.tokens for sample in samples}
        # A draft model gathers its blocks, so it fills a shared one once, and not each of its mirrors.
        rows = [row._replace(blocks=sample.block_ids) for row, sample in zip(plan.rows, samples, strict=True)]
        proposal = Proposal(plan._replace(rows=rows), self._step_sampling(plan, samples), tokens.__getitem__)
        return self.speculation.propose(proposal, self._step_launch)

    def step(self, plan: Step, samples: Sequence[Sample], read_results: Callable[[], None]) -> PendingTokens:
        """With a grammar among the samples, `read_results` is called between the pass and its sampler."""
        has_grammar = any(sample.matcher for sample in samples)
        drafts = None
        if has_grammar and plan.shape.width > 1:
            drafts = self.decoder.start_reading_drafts(self.sizes.drafts)
        self.decoder.step(plan, self._with_loras(self._step_launch, samples))
        if has_grammar:
            read_results()
        return self._sample(self._step_sampling(plan, samples), samples, self._step_launch, drafts)

    def warmup_passes(self) -> Iterator[Callable[[], object]]:
        """Every shape that the scheduler can ask for, largest first. With no rows, they change nothing."""
        sizes = self.sizes
        planner = sizes.step_shapes
        batches = all_buckets(planner.buckets.rows, sizes.slots)[::-1]
        for rows in batches:
            for variant in self._variants:
                yield functools.partial(self.decoder.insert, {}, variant, padding=rows)
        for lora in (None, *self._loras.warmup_rows()):
            yield from self.warmup_forward_passes(lora)
        kinds = itertools.product(batches, self._variants)
        samplings = [sampling for rows, variant in kinds for sampling in self._idle_samplings(rows, variant)]
        for sampling in samplings:
            yield from self._warmup_samplers(sampling)
        if self.speculation is not None:
            yield functools.partial(self.decoder.start_reading_drafts, sizes.drafts)
            yield from self.speculation.proposer.warmup_passes(samplings, self._step_launch)
        spare = sizes.blocks
        yield functools.partial(self.copy_blocks, [BlockCopy(spare, spare, 0)])
        if planner.pool_blocks:
            yield functools.partial(self.copy_blocks, [BlockMoves([], [])])

    def warmup_forward_passes(self, lora: LoraRows | None) -> Iterator[Callable[[], object]]:
        sizes = self.sizes
        launch = dataclasses.replace(self._prefill_launch, lora=lora)
        for shape in sizes.prefill_shapes.all_shapes():
            plan = Prefill([], shape, is_last=True, rehearses_scoring=True)
            yield functools.partial(self.decoder.prefill, plan, launch, (), shape.rows)
        # Steps come last. A cache is reported to take its last writer's layout, for which they are compiled.
        launch = dataclasses.replace(self._step_launch, lora=lora)
        for width in () if self.decoder.backend.needs.exact_passes else sizes.step_widths:
            for shape in sizes.step_shapes.all_shapes(width):
                yield functools.partial(self.decoder.step, Step([], shape), launch)

    def _sample(
        self, plan: Sampling, samples: Sequence[Sample], launch: Launch, drafts: Readback | None = None
    ) -> PendingTokens:
        constrained = [
            Constrained(row, sample.slot, sample.matcher)
            for row, sample in enumerate(samples)
            if sample.matcher and sample.slot is not None and not sample.ended
        ]
        masks = masks_for(constrained, plan.rows, plan.width, self.decoder.backend.logits_size, drafts)
        return self.decoder.sample(plan, launch, hooks_for(samples, self._runtime), masks)

    def _with_loras(self, launch: Launch, samples: Sequence[Sample]) -> Launch:
        lora = self._loras.rows([sample.request.lora for sample in samples])
        return launch if lora is None else dataclasses.replace(launch, lora=lora)

    def _idle_samplings(self, rows: int, variant: Variant) -> Iterator[Sampling]:
        """One for each bucket of the history."""
        longest = self.sizes.max_length + 2 if variant.needs_history else 1
        for history in reversed(all_buckets(self.decoder.history_bucket, longest)):
            yield Sampling([], rows, 1, variant, history)

    def _warmup_samplers(self, single: Sampling) -> Iterator[Callable[[], object]]:
        for width in self.sizes.step_widths:
            for logprobs in (False, True):
                plan = single._replace(width=width, logprobs=logprobs)
                yield functools.partial(self.decoder.sample, plan, self._step_launch)
        # Uncaptured: after a prefill or around processors, and for the latency breakdown.
        yield functools.partial(self.decoder.sample, single, self._prefill_launch)
        yield functools.partial(self.decoder.sample, single, self._step_launch, Hooks(timed=True))

    def _make_proposer(self, draft: ModelBackend | None) -> Proposer:
        sizes = self.sizes
        if draft is None:
            return PromptLookup(self.decoder, sizes.drafts, LONGEST_MATCH)
        own = sizes.for_draft_model(draft)
        planners = DraftShapes(own.prefill_shapes, own.step_shapes, catch_up_tokens=sizes.chunk_size)
        return DraftModel(self.decoder, draft, sizes.drafts, planners)

    def _variant_for(self, samples: Sequence[Sample]) -> Variant:
        return self._variants[max(sample.rank for sample in samples)]

    def _step_sampling(self, plan: Step, samples: Sequence[Sample]) -> Sampling:
        longest = max(row.last for row in plan.rows) + 3
        return self._sampling(samples, plan.shape.rows, plan.shape.width, longest)

    def _sampling(self, samples: Sequence[Sample], rows: int, width: int, longest: int) -> Sampling:
        # The scheduler has already counted this draw among those in flight.
        draws = [Draw(s.slot, s.generated + s.draws_in_flight - 1) for s in samples if s.slot is not None]
        logprobs = any(sample.request.params.logprobs is not None for sample in samples)
        return Sampling(draws, rows, width, self._variant_for(samples), longest, logprobs)
