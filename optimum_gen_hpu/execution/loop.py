"""The one host loop, for `generate()` and the engine: launch new passes, then read those before them.

The host reads a step's result only after it has launched the next, so the device never waits for it. A row
that has finished is frozen on the device, so the step that was launched ahead changes nothing for it.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from optimum_gen_hpu.cache.copies import Copy
from optimum_gen_hpu.models.lora.bank import LoraRows
from optimum_gen_hpu.models.media import pack_media
from optimum_gen_hpu.runtime import PassCounters
from optimum_gen_hpu.runtime.device import Readback
from optimum_gen_hpu.sampling.finish import Finish
from optimum_gen_hpu.sampling.hooks import Hooks
from optimum_gen_hpu.sampling.rows import Row, Variant
from optimum_gen_hpu.text.grammars.matcher import MaskedRow

from .drafts.speculation import Proposal, Speculation
from .planner import Planner, S, SequenceState
from .plans import Draw, Kept, Prefill, Sampling, Step
from .results import Pending, Prefilled, ResultQueue, Sampled
from .runner import Launch

S_contra = TypeVar("S_contra", bound=SequenceState, contravariant=True)


class Runner(Protocol):
    """Where plans go. `ModelRunner` runs them. Others also send them to more ranks, or price them."""

    def insert(
        self, rows: Mapping[int, Row], variant: Variant, idle: Sequence[int] = (), padding: int = 0
    ) -> None: ...

    def copy_blocks(self, copy: Copy, launch: Launch) -> None: ...

    def prefill(self, plan: Prefill, launch: Launch) -> Pending[Prefilled]: ...

    def step(self, plan: Step, launch: Launch) -> None: ...

    def sample(
        self, plan: Sampling, launch: Launch, hooks: Hooks | None = None, masked: Sequence[MaskedRow] = ()
    ) -> Pending[Sampled]: ...


class SamplerSettings(NamedTuple):
    variant: Variant
    logprobs: bool = False
    kept: Kept = Kept()
    hooks: Hooks | None = None


class Caller(Protocol[S_contra]):
    """Whom the tokens are for. It knows the sequences' settings, and takes their results.

    `sequences` are always those of one pass, in the order of its rows. Some may have ended.
    """

    def launch(self, is_prefill: bool) -> Launch:
        """Asked once for all of a turn's prefills, and once for each step."""

    def lora_rows(self, sequences: Sequence[S_contra]) -> LoraRows | None: ...

    def sampler_settings(self, sequences: Sequence[S_contra]) -> SamplerSettings: ...

    def take_prefill(self, plan: Prefill, sequences: Sequence[S_contra], result: Prefilled) -> None: ...

    def take_tokens(self, sequences: Sequence[S_contra], result: Sampled) -> None: ...


class HostLoop(Generic[S]):
    """Only the `results` in flight refer to the caller. Clear them to free its cache without a collection."""

    def __init__(
        self,
        runner: Runner,
        planner: Planner[S],
        counters: PassCounters,
        speculation: Speculation | None = None,
        windows: Sequence[int | None] = (),
    ) -> None:
        """`windows` are those of the model's layers, for prompts with images."""
        self.runner = runner
        self.speculation = speculation
        self.results = ResultQueue(counters)
        self._planner = planner
        self._windows = windows

    def turn(self, caller: Caller[S]) -> None:
        """Launch some prefill and one step, and read what was launched before."""
        planner = self._planner
        planner.make_room(self.read)
        was_decoding = bool(planner.decoding())
        prefills = planner.next_prefills()
        self.run_copies(caller)
        if prefills:
            launch = caller.launch(is_prefill=True)
            for prefill in prefills:
                self._prefill(prefill, launch, caller)
                planner.note_launched(prefill)
                self.run_copies(caller)
        # If nothing was decoding, the first tokens are read at once, and the first step is the next turn's.
        steps = self._decode(caller) if was_decoding else 0
        if steps:
            self.read(leave=steps)
        elif prefills and not any(prefill.is_last for prefill in prefills):
            self.read(leave=1)  # the device runs this chunk while the host plans the next
        else:
            self.read()

    def read(self, leave: int = 0) -> None:
        """Hand over all but the newest `leave` results."""
        self.results.read(leave)
        self._planner.retire()

    def copy_blocks(self, copy: Copy, launch: Launch) -> None:
        self.runner.copy_blocks(copy, launch)
        if self.speculation is not None:
            self.speculation.proposer.copy_blocks(copy, launch)

    def run_copies(self, caller: Caller[S]) -> None:
        """Those that the planner has asked for."""
        for copy in self._planner.take_copies():
            self.copy_blocks(copy, caller.launch(is_prefill=False))

    def _prefill(self, plan: Prefill, launch: Launch, caller: Caller[S]) -> None:
        sequences = [self._planner.running[chunk.slot] for chunk in plan.chunks]
        drawing = self._planner.sampled_after(plan)
        plan = self._with_media(plan, sequences)._replace(loras=caller.lora_rows(sequences))
        if self.speculation is not None:
            following = (
                each.tokens[chunk.end : chunk.end + 1]
                for each, chunk in zip(sequences, plan.chunks, strict=True)
            )
            plan = plan._replace(following=[tokens[0] if tokens else 0 for tokens in following])
            self.speculation.proposer.note_prefill(plan)
        pending = self.runner.prefill(plan, launch)
        self.results.push(
            pending, functools.partial(self._take_prefill, caller, plan._replace(inputs={}), sequences)
        )
        if not drawing:
            return
        settings = caller.sampler_settings(drawing)
        # A static batch's steps cover all its slots, so those without a sequence must be emptied.
        idle = range(len(drawing), plan.batch_rows)
        rows = {sequence.slot: sequence.current_row() for sequence in drawing}
        self.runner.insert(rows, settings.variant, idle, padding=plan.sampled_rows - len(rows) - len(idle))
        sampling = _sampling(drawing, settings, plan.sampled_rows, width=1)
        self._sample(sampling, drawing, launch, settings.hooks, caller)

    def _with_media(self, plan: Prefill, sequences: Sequence[S]) -> Prefill:
        media = [sequence.media for sequence in sequences]
        if not any(media):
            return plan
        parts = [(own, chunk.start, len(chunk.tokens)) for own, chunk in zip(media, plan.chunks, strict=True)]
        inputs = pack_media(parts, plan.shape.rows, plan.shape.width, self._windows)
        return plan._replace(
            inputs={**inputs, **plan.inputs}, shifts=[own.shift if own else 0 for own in media]
        )

    def _decode(self, caller: Caller[S]) -> int:
        """Returns how many steps it launched."""
        decoding = self._planner.decoding()
        drafts = 0
        if not all(sequence.runs_ahead for sequence in decoding):
            self.read()
        elif self.speculation is not None:
            drafts = self.speculation.next_count(len(decoding))
        steps = self._planner.next_steps(drafts)
        self.run_copies(caller)
        for step in steps:
            self._step(step, caller)
        return len(steps)

    def _step(self, plan: Step, caller: Caller[S]) -> None:
        sequences = [self._planner.running[row.slot] for row in plan.rows]
        launch = caller.launch(is_prefill=False)
        settings = caller.sampler_settings(sequences)
        plan = plan._replace(loras=caller.lora_rows(sequences))
        sampling = _sampling(sequences, settings, plan.shape.rows, plan.shape.width)
        has_grammar = any(sequence.matcher for sequence in sequences)
        judge = drafts = None
        if (speculation := self.speculation) is not None:
            for other in self._planner.steps_to_rehearse(plan, speculation.proposer.counts):
                other_sampling = _sampling(sequences, settings, other.shape.rows, other.shape.width)
                speculation.runner.rehearse(other._replace(loras=plan.loras), other_sampling, launch)
            known_tokens = {sequence.slot: sequence.tokens for sequence in sequences}
            judge = speculation.propose(Proposal(plan, sampling, known_tokens), launch)
            if has_grammar and plan.shape.width > 1:
                drafts = speculation.runner.start_reading_drafts(settings.variant.drafts)
        self.runner.step(plan, launch)
        if has_grammar:
            # A mask depends on its row's newest token, and the forward pass does not depend on the mask.
            # So the host reads that token now, and has the whole of the pass to fill the mask in.
            self.results.read(is_busy=True)
        self._sample(sampling, sequences, launch, settings.hooks, caller, judge, drafts)

    def _sample(
        self,
        plan: Sampling,
        sequences: Sequence[S],
        launch: Launch,
        hooks: Hooks | None,
        caller: Caller[S],
        judge: Callable[[Sampled], None] | None = None,
        drafts: Readback | None = None,
    ) -> None:
        pending = self.runner.sample(plan, launch, hooks, _masked_rows(sequences, plan.width, drafts))
        if self.speculation is not None:
            rows = (each.step_row(plan.width - 1, plan.variant.drafts) for each in sequences)
            self.speculation.proposer.note_draws(rows, plan, launch)
        for sequence in sequences:
            sequence.draws_in_flight += 1
        self.results.push(pending, functools.partial(self._take_tokens, caller, sequences, judge))

    def _take_prefill(
        self, caller: Caller[S], plan: Prefill, sequences: Sequence[S], result: Prefilled
    ) -> None:
        for chunk, sequence, is_finite in zip(plan.chunks, sequences, result.finite, strict=False):
            self._planner.answer_chunk(sequence, chunk.end, is_finite)
        caller.take_prefill(plan, sequences, result)

    def _take_tokens(
        self,
        caller: Caller[S],
        sequences: Sequence[S],
        judge: Callable[[Sampled], None] | None,
        result: Sampled,
    ) -> None:
        if judge is not None:
            judge(result)
        for sequence, tokens in zip(sequences, result.tokens, strict=False):
            sequence.draws_in_flight -= 1
            is_valid = all(token.finish != Finish.INVALID for token in tokens)
            self._planner.answer_draw(sequence, [token.id for token in tokens], is_valid)
        caller.take_tokens(sequences, result)


def _sampling(
    sequences: Sequence[SequenceState], settings: SamplerSettings, rows: int, width: int
) -> Sampling:
    variant = settings.variant
    drafts = 0 if variant.beams else width - 1
    draws = [Draw(each.slot, each.generated + each.draws_in_flight) for each in sequences]
    readers = (each for each in sequences if variant.drafts or each.row.needs_history)
    longest = max((each.history_bound(drafts, variant.drafts) for each in readers), default=0)
    allowed = [(row, each.allowed) for row, each in enumerate(sequences) if each.allowed]
    return Sampling(draws, rows, width, variant, longest, settings.logprobs, settings.kept, allowed)


def _masked_rows(sequences: Sequence[SequenceState], width: int, drafts: Readback | None) -> list[MaskedRow]:
    """The running rows that have a grammar, each with the drafts that its masks must follow."""
    constrained = [
        (row, each.slot, each.matcher)
        for row, each in enumerate(sequences)
        if each.matcher and not each.ended
    ]
    by_slot = drafts.wait()[0] if drafts is not None and constrained else None
    return [
        MaskedRow(row, matcher, () if by_slot is None else by_slot[slot, : width - 1].tolist())
        for row, slot, matcher in constrained
    ]
