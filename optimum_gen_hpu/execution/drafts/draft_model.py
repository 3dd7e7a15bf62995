"""Drafts from a smaller model, whose cache has the same blocks as the model's.

It runs only while its drafts pay, so its cache falls behind. Before it drafts again, it catches up by a
prefill of the tokens that it missed, its prompts among them. A shared block serves all its owners here too.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from optimum_gen_hpu.cache.copies import Copy, PageCopy, PageMoves, Reload
from optimum_gen_hpu.cache.groups import MAIN
from optimum_gen_hpu.execution.plans import Chunk, Prefill, Sampling, Shape, Step, StepRow
from optimum_gen_hpu.execution.prefill_shapes import PrefillShapes
from optimum_gen_hpu.execution.runner import Launch, ModelRunner
from optimum_gen_hpu.execution.step_shapes import StepShapes
from optimum_gen_hpu.models.backends.base import ModelBackend, ModelOptions
from optimum_gen_hpu.runtime import PassCounters
from optimum_gen_hpu.sampling.finish import SamplerKind
from optimum_gen_hpu.sampling.hooks import Hooks
from optimum_gen_hpu.sampling.sampler import Branches, Sampler, SamplerInputs
from optimum_gen_hpu.sampling.state import State

from .backoff import draft_counts
from .speculation import Proposal, Proposer

# The first pass feeds the two newest tokens: after a step that accepted every draft, both are new to it.
_FIRST_WIDTH = 2


class DraftShapes(NamedTuple):
    """The shapes of a draft model's passes."""

    prefills: PrefillShapes
    steps: StepShapes | None  # None for a dense cache, whose steps cover every row
    catch_up_tokens: int | None = None  # the most for one step, if running rows must not wait long


class DraftModel(Proposer):
    def __init__(self, target: ModelRunner, backend: ModelBackend, drafts: int, shapes: DraftShapes) -> None:
        size = target.size
        self.counts = draft_counts(drafts)
        self.draft_cost = weight_bytes(backend) / weight_bytes(target.backend)
        backend.turned_off |= target.backend.turned_off
        self.runner = target.draft_runner(backend)
        self._target = target
        self._shapes = shapes._replace(prefills=dataclasses.replace(shapes.prefills, fills_room=False))
        self._block_size = size.block_size or size.capacity
        self._stored = target.drafted
        self._unmarked: dict[int, int] = {}  # by slot: where its last step drafted from, if it did
        self._scanned: dict[int, int] = {}  # by slot: the tokens that any recurrent states have seen

    def propose(self, proposal: Proposal, launch: Launch) -> list[bool]:
        rows = [row for row in proposal.step.rows if row.blocks]
        for row in rows:
            self._mark_drafted(row)
            self._forget(row.blocks, row.first, row.last + 1)
        count = proposal.step.shape.width - 1
        if not count:
            return [False] * len(proposal.step.rows)
        own = self._own_launch(launch)
        limit = self.runner.backend.max_length or np.inf
        within = [row for row in rows if row.last < limit]
        if self._shapes.steps is None and len(within) < len(rows):
            within = []
        ready = self._catch_up(within, proposal, own)
        for step in self._steps(ready, proposal.step.shape) if ready else ():
            self._draft(step, proposal.sampling, count, own)
        launch.counters.other_captures += own.counters.graph_captures + own.counters.other_captures
        self._unmarked |= {row.slot: row.first - 1 for row in ready}
        # A row past its last position keeps its old drafts. They count as wrong, so that drafting stops.
        behind = {row.slot for row in within} - {row.slot for row in ready}
        return [row.slot not in behind for row in proposal.step.rows]

    def note_prefill(self, plan: Prefill) -> None:
        for chunk in plan.chunks:
            self._unmarked.pop(chunk.slot, None)
            self._scanned.pop(chunk.slot, None)
            self._forget(chunk.blocks, chunk.start, chunk.end)

    def copy_blocks(self, copy: Copy, launch: Launch) -> None:
        """What the host has kept is the model's alone, so the draft model computes that again."""
        if isinstance(copy, PageMoves):
            self.runner.copy_blocks(copy, launch)
            self._stored[copy.targets] = self._stored[copy.sources]
        elif isinstance(copy, PageCopy) and copy.group == MAIN:
            self.runner.copy_blocks(copy, launch)
            if copy.target < len(self._stored):  # or else it is the spare page
                self._stored[copy.target] = min(self._stored[copy.source], copy.tokens)
        elif isinstance(copy, Reload) and not copy.is_state and copy.place < len(self._stored):
            self._stored[copy.place] = 0

    def warmup_passes(self, samplings: Sequence[Sampling], launch: Launch) -> Iterator[Callable[[], object]]:
        assert self._shapes.steps is not None
        own = self._own_launch(launch)
        for shape in self._shapes.steps.all_shapes(_FIRST_WIDTH):
            for width in (_FIRST_WIDTH, 1):
                yield functools.partial(self.runner.step, Step([], shape._replace(width=width), draft=0), own)
        for shape in self._shapes.prefills.all_shapes():
            yield functools.partial(self.runner.prefill, Prefill([], shape, is_last=False), own.uncaptured())
        for sampling in samplings:
            yield functools.partial(pick_draft, self._target, self.runner, sampling, 0, own)

    # What its cache holds

    def _filled(self, row: StepRow) -> int:
        """The row's leading tokens that are stored. Recurrent states are a slot's own, and in no block."""
        if self.runner.backend.state_shapes:
            return self._scanned.get(row.slot, 0)
        stored = self._stored[row.blocks[: row.first // self._block_size + 1]]
        partial = int((stored < self._block_size).argmax())
        return partial * self._block_size + int(stored[partial])

    def _spans(self, blocks: Sequence[int], start: int, end: int) -> Iterator[tuple[int, int, int]]:
        """Each block that these positions touch, with their first and end offsets in it."""
        size = self._block_size
        for index in range(start // size, -(-end // size)):
            yield blocks[index], max(start - index * size, 0), min(end - index * size, size)

    def _forget(self, blocks: Sequence[int], start: int, end: int) -> None:
        for block, first, _ in self._spans(blocks, start, end):
            self._stored[block] = min(self._stored[block], first)

    def _mark(self, blocks: Sequence[int], start: int, end: int) -> None:
        for block, first, last in self._spans(blocks, start, end):
            # The pool may have swapped a block for another with the same tokens, which never got these.
            if self._stored[block] >= first:
                self._stored[block] = max(self._stored[block], last)

    def _mark_drafted(self, row: StepRow) -> None:
        """The drafts of a step that were accepted are stored, but for the last."""
        start = self._unmarked.pop(row.slot, None)
        if start is not None:
            self._mark(row.blocks, start, row.first - 1)
            self._scanned[row.slot] = row.first - 1

    # Passes

    def _catch_up(self, rows: Sequence[StepRow], proposal: Proposal, launch: Launch) -> list[StepRow]:
        """Returns the rows that now lack only their two newest tokens."""
        shapes = self._shapes.prefills
        room = self._shapes.catch_up_tokens or np.inf
        while chunks := self._next_chunks(rows, proposal, room):
            room -= sum(shapes.width(len(chunk.tokens)) for chunk in chunks)
            for prefill in self._group(chunks, proposal):
                self.runner.prefill(prefill, launch.uncaptured())
            for chunk in chunks:
                self._mark(chunk.blocks, chunk.start, chunk.end)
                self._scanned[chunk.slot] = chunk.end
        return [row for row in rows if self._filled(row) >= row.first - 1]

    def _next_chunks(self, rows: Sequence[StepRow], proposal: Proposal, room: float) -> list[Chunk]:
        shapes = self._shapes.prefills
        largest_id = self.runner.backend.text_config.vocab_size - 1
        chunks = []
        for row in rows:
            start = self._filled(row)
            end = shapes.chunk_end(start, row.first - 1, room=room) if start < row.first - 1 else start
            if start < end:
                room -= shapes.width(end - start)
                tokens = np.minimum(proposal.known_tokens[row.slot][start:end], largest_id).tolist()
                chunks.append(Chunk(row.slot, row.blocks, tokens, start, is_last=False))
        return chunks

    def _group(self, chunks: Sequence[Chunk], proposal: Proposal) -> list[Prefill]:
        shapes = self._shapes.prefills
        if not self.runner.size.source_length:
            return shapes.group(chunks)
        # Row i attends to row i of the encoder's output, so the rows without a chunk keep their places.
        by_slot = {chunk.slot: chunk for chunk in chunks}
        rows = [by_slot.get(row.slot, Chunk(row.slot, [row.slot], [])) for row in proposal.step.rows]
        return [Prefill(rows, shapes.shape(rows), is_last=False)]

    def _steps(self, rows: Sequence[StepRow], checking: Shape) -> list[Step]:
        fed = [row._replace(first=row.first - 1) for row in rows]
        if self._shapes.steps is not None:
            return self._shapes.steps.split(fed, _FIRST_WIDTH)
        length = min(checking.length, self.runner.backend.max_length or checking.length)
        return [Step(fed, checking._replace(width=_FIRST_WIDTH, length=length))]

    def _draft(self, step: Step, sampling: Sampling, count: int, launch: Launch) -> None:
        if self._shapes.steps is not None:
            draws = {draw.slot: draw for draw in sampling.draws}
            sampling = sampling._replace(draws=[draws[row.slot] for row in step.rows], rows=step.shape.rows)
        for draft in range(count):
            shape = step.shape._replace(width=1 if draft else _FIRST_WIDTH)
            self.runner.step(Step(step.rows, shape, draft), launch)
            pick_draft(self._target, self.runner, sampling, draft, launch)

    @staticmethod
    def _own_launch(launch: Launch) -> Launch:
        """The model's attention options and counts of passes are not the draft model's."""
        options = launch.model_options
        fused = ModelOptions(
            use_fused_rope=options.use_fused_rope, use_fused_rms_norm=options.use_fused_rms_norm
        )
        return Launch(launch.policy, PassCounters(), fused, launch.sample_in_graph)


def pick_draft(target: ModelRunner, own: ModelRunner, sampling: Sampling, draft: int, launch: Launch) -> None:
    """From the logits in the proposer's `own` runner, into the table of drafts of the `target`."""
    kind = target.sampler_kind(sampling._replace(width=1))
    with target.runtime.launch():
        logits = own.logits_buffer(sampling.rows)
        arrays = [np.array([draft], np.int64), *target.pack_draws(sampling, 2 * sampling.variant.drafts + 1)]
        body = functools.partial(_pick_draft, target.state, kind, logits, target.backend.logits_size)
        own.run_sampler(("draft", kind), body, arrays, launch)


def _pick_draft(
    state: State,
    kind: SamplerKind,
    logits: Tensor,
    logits_size: int,
    draft: Tensor,
    packed: Tensor,
    uniforms: Tensor | None = None,
) -> dict[str, Tensor]:
    """It chooses as the model's sampler will, with the same random numbers, so equal scores agree."""
    slots = packed[:, 0].contiguous()
    drafts = state.drafts(slots, kind.variant.drafts)
    # Models of one family may pad their vocabularies differently.
    logits = torch.nn.functional.pad(logits, (0, logits_size - logits.shape[1]), value=-torch.inf)
    branches = Branches(drafts[:, None], draft.expand(len(slots), 1))
    inputs = SamplerInputs(logits, slots, branches, kind.history_width, uniforms, packed[:, 1:])
    token = Sampler(state, inputs, kind.variant, timer=None).choose(Hooks()).token
    drafts = torch.where(torch.arange(drafts.shape[1], device=drafts.device) == draft, token, drafts)
    state.write("drafts", slots, drafts, kind.variant)
    return {"drafts": drafts}


def weight_bytes(backend: ModelBackend) -> int:
    """Of what a step reads, which leaves out an encoder."""
    model = backend.model
    encoder = set(model.get_encoder().parameters()) if model.config.is_encoder_decoder else set()
    return sum(weight.nbytes for weight in model.parameters() if weight not in encoder)
