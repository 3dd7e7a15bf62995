"""`generate()`'s planner: a static batch, which has all its room from the start."""

from collections.abc import Sequence

from optimum_gen_hpu.cache.copies import Copy, StateCopy
from optimum_gen_hpu.cache.groups import Reach
from optimum_gen_hpu.execution.planner import Planner, SequenceState
from optimum_gen_hpu.execution.plans import Prefill, Shape, Step, StepRow, blocks_read
from optimum_gen_hpu.execution.runner import ModelRunner

from .layout import CallLayout
from .request import GenerateRequest
from .stats import GenerationStats


class StaticBatch(Planner[SequenceState]):
    """Row i of the call has slot i, and is row i of every step, also after it has ended."""

    def __init__(
        self, request: GenerateRequest, layout: CallLayout, runner: ModelRunner, stats: GenerationStats
    ) -> None:
        self._request = request
        self._layout = layout
        self._stats = stats
        self._size = runner.size
        self._reach = Reach(runner.backend.windows_read[0])
        self._is_recurrent = bool(runner.backend.state_shapes)
        self._copies: list[Copy] = []
        self._variant = request.variant()
        self._prefills = list(map(self._completed, layout.prefills))
        self._has_started = False
        self._rehearsed: set[Shape] = set()
        # Python processors and criteria must see each token before the next one is chosen, and code in the
        # model that keeps state must see no surplus step.
        runs_ahead = not (request.host_processors.names() or request.needs.exact_passes)
        self.running = {}
        for slot, row in enumerate(request.rows):
            media = request.media[slot] if request.media else None
            matcher = request.matchers[slot] if request.matchers else None
            sequence = self.running[slot] = SequenceState(row, media, matcher, runs_ahead)
            sequence.slot = slot
            sequence.block_ids, sequence.windows = layout.rows[slot]

    def next_prefills(self) -> list[Prefill]:
        """All of them at once, since no running row waits."""
        prefills = [] if self._has_started else self._prefills
        self._has_started = True
        return prefills

    def sampled_after(self, prefill: Prefill) -> list[SequenceState]:
        return list(self.running.values()) if prefill is self._prefills[-1] else []

    def note_launched(self, prefill: Prefill) -> None:
        """A prompt's copies get the recurrent states that follow the part which they share."""
        shared = self._layout.shared_tokens
        lines = self._size.state_lines
        for chunk in prefill.chunks if shared and self._is_recurrent else ():
            if chunk.end == shared[chunk.slot]:
                first, *others = (
                    lines.after(chunk.slot + copy, chunk.end) for copy in range(self._request.copies)
                )
                self._copies += (StateCopy(first, other) for other in others)

    def take_copies(self) -> list[Copy]:
        copies, self._copies = self._copies, []
        return copies

    def decoding(self) -> list[SequenceState]:
        has_steps_left = self._has_started and self._stats.decode_steps < self._request.max_new_tokens - 1
        return [each for each in self.running.values() if not each.ended] if has_steps_left else []

    def next_steps(self, drafts: int) -> list[Step]:
        if not self.decoding():
            return []
        step = self._beam_step() if self._variant.beams else self._step(drafts)
        self._stats.decode_steps += 1
        return [step]

    def steps_to_rehearse(self, step: Step, draft_counts: Sequence[int]) -> list[Step]:
        """The text decides how many drafts a step checks, and a call with other text must not capture."""
        if step.shape in self._rehearsed:
            return []
        self._rehearsed.add(step.shape)
        return [self._step(drafts) for drafts in sorted({0, *draft_counts} - {step.shape.width - 1})]

    def _completed(self, prefill: Prefill) -> Prefill:
        request = self._request
        chunks = [chunk._replace(**self._layout.rows[chunk.slot]._asdict()) for chunk in prefill.chunks]
        prefill = prefill._replace(chunks=chunks, batch_rows=self._layout.needed.slots)
        if request.scorer is not None:
            prefill = prefill._replace(chunks=list(map(request.scorer.scoring, prefill.chunks)))
        if request.prompts.embeds is not None:
            spans = [(chunk.slot, chunk.start, len(chunk.tokens)) for chunk in prefill.chunks]
            embeds = request.prompts.embeds.parts(spans, prefill.shape.rows, prefill.shape.width)
            prefill = prefill._replace(inputs={"inputs_embeds": embeds})
        return prefill

    def _step(self, drafts: int) -> Step:
        rows = [
            StepRow(slot, (), 0, 0) if sequence.ended else sequence.step_row(drafts, self._variant.drafts)
            for slot, sequence in self.running.items()
        ]
        return Step(rows, self._shape(rows, 1 + drafts))

    def _beam_step(self) -> Step:
        """A prompt's beams are the tokens that its row feeds, and each step stores a column for each."""
        beams = self._variant.beams
        columns = [row.positions + self._stats.decode_steps * beams for row in self._request.rows]
        rows = [StepRow(slot, [slot], column, column) for slot, column in enumerate(columns)]
        return Step(rows, self._shape(rows, beams)._replace(beam_length=self._variant.beam_length))

    def _shape(self, rows: Sequence[StepRow], width: int) -> Shape:
        layout = self._layout
        if self._size.blocks:
            return self._paged_shape(rows, width)
        # Drafts that have no place in the cache still count as columns for a model's own attention.
        columns = max(row.last for row in rows) + width
        length = min(layout.buckets.length(columns), layout.needed.capacity)
        return Shape(layout.needed.slots, width, layout.fixed_length or length, drafts=self._variant.drafts)

    def _paged_shape(self, rows: Sequence[StepRow], width: int) -> Shape:
        """It reads the pool up to the last page that is in use."""
        size = self._size
        spans = ((row, blocks_read(row, size.block_size, self._reach)) for row in rows if row.blocks)
        used = 1 + max(max(row.blocks[span.start : span.stop]) for row, span in spans)
        shared = self._layout.shared
        pages = min(
            self._layout.buckets.blocks(max(used, shared.pages if shared else 0), size.block_size),
            size.blocks,
        )
        tiers = (shared._replace(pages=min(shared.pages, pages)),) if shared else ()
        rows_read = self._layout.needed.slots
        return Shape(rows_read, width, blocks=pages, drafts=self._variant.drafts, in_place=True, tiers=tiers)
