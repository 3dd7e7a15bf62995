"""An engine's fixed sizes, and the shapes of the passes that follow from them. No tensors."""

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING

from optimum_gen_hpu.cache.blocks import blocks_for
from optimum_gen_hpu.errors import Notices
from optimum_gen_hpu.execution.buckets import Buckets
from optimum_gen_hpu.execution.drafts.backoff import draft_counts
from optimum_gen_hpu.execution.plans import CacheSize
from optimum_gen_hpu.execution.shapes import SHORT_ROW, PrefillShapes, StepShapes

if TYPE_CHECKING:  # it needs torch, and the scheduler does not
    from optimum_gen_hpu.models.backends.base import ModelBackend

# Tokens that one step gathers, over all its rows. For an 8B model that is four times its weights.
_STEP_TOKENS = 2**19
# A shared block is read once for each owner, so a step may read more blocks than the pool has.
_MOST_SHARING = 3


@dataclass(frozen=True)
class EngineSizes:
    slots: int
    max_length: int  # of a sequence
    blocks: int
    block_size: int
    chunk_size: int
    drafts: int = 0
    by_blocks: bool = True  # False if the model has its own attention
    window: int | None = None  # the widest of any layer
    reuses_prefixes: bool = True  # False with recurrent layers, whose state no block holds
    has_draft_model: bool = False
    lines_up: bool = True  # whether the pool lines a step's blocks up, so that it can read them in place
    short_row: int = SHORT_ROW  # as in `StepShapes`
    exact_prompts: bool = False  # as in `CodeNeeds`. No token may then be computed twice.
    most_columns: int | None = None  # that the model's own attention takes

    @classmethod
    def wanted(cls, slots: int, max_length: int, block_size: int, chunk_size: int) -> "EngineSizes":
        """With the blocks for a full batch at its full length."""
        block_size = min(block_size, max_length)
        return cls(slots, max_length, slots * blocks_for(max_length, block_size), block_size, chunk_size)

    @property
    def cache_size(self) -> CacheSize:
        return CacheSize(self.slots, self.max_length, self.blocks, self.block_size)

    @property
    def step_widths(self) -> list[int]:
        """Widest first. Drafts pause while they are rejected, so a step of one token is always among them."""
        counts = draft_counts(self.drafts) if self.has_draft_model else [self.drafts]
        return sorted({1, *(1 + count for count in counts)}, reverse=True)

    @property
    def prefill_shapes(self) -> PrefillShapes:
        widest = min(self.chunk_size, self.max_length)
        return PrefillShapes(
            self._buckets(padding=widest), widest, self.chunk_size, is_exact=self.exact_prompts
        )

    @property
    def step_shapes(self) -> StepShapes:
        buckets = self._buckets(padding=self.drafts)
        assert buckets.max_length is not None
        most = min(blocks_for(_STEP_TOKENS, self.block_size), _MOST_SHARING * self.blocks)
        most = max(most, blocks_for(buckets.max_length, self.block_size), self.slots)
        pool = self.blocks if self.lines_up and self.by_blocks else 0
        return StepShapes(
            buckets, self.block_size, self.by_blocks, self.window, most, self.drafts, pool, self.short_row
        )

    def for_model(self, backend: "ModelBackend", notices: Notices) -> "EngineSizes":
        """What the user asked for, as far as this model can do it."""
        sizes = dataclasses.replace(
            self,
            by_blocks=backend.attends_by_blocks or not backend.cache_shapes,
            window=backend.windows_read[0],
            most_columns=backend.max_length,
            reuses_prefixes=not backend.state_shapes,
            # FP8 attention rounds by blocks, so a request's tokens would depend on whether it runs alone.
            short_row=0 if any(shape.in_fp8 for shape in backend.cache_shapes) else SHORT_ROW,
        )
        if reason := backend.needs.exact_passes:
            notices.say(
                f"the engine runs transformers' own passes, one sequence at a time, because {reason}."
            )
            sizes = dataclasses.replace(sizes, slots=1, blocks=blocks_for(sizes.max_length, sizes.block_size))
        elif reason := backend.needs.exact_prompts:
            notices.say(f"each prompt is fed whole and unpadded, and no prefix is reused, because {reason}.")
        if reason:
            sizes = dataclasses.replace(
                sizes, exact_prompts=True, chunk_size=sizes.max_length, reuses_prefixes=False
            )
        if not backend.cache_shapes:
            # With one empty block for each sequence, steps differ in their rows alone.
            sizes = dataclasses.replace(
                sizes, blocks=sizes.slots, block_size=sizes.max_length, lines_up=False
            )
        if sizes.drafts and backend.why_no_drafts:
            proposer = "the draft model" if sizes.has_draft_model else "prompt lookup"
            notices.say(f"{proposer} is off, since {backend.why_no_drafts}.")
            sizes = dataclasses.replace(sizes, drafts=0, has_draft_model=False)
        return sizes

    def for_draft_model(self, draft: "ModelBackend") -> "EngineSizes":
        """The same pool, as the draft model reads it."""
        return dataclasses.replace(
            self,
            max_length=min(self.max_length, draft.max_length or self.max_length),
            by_blocks=draft.attends_by_blocks,
            window=draft.windows_read[0],
            lines_up=False,
            most_columns=draft.max_length,
        )

    def _buckets(self, padding: int) -> Buckets:
        """A model's own attention may need a column for each fed token, also past the sequence's end."""
        longest = self.max_length if self.by_blocks else self.max_length + padding
        longest = min(longest, self.most_columns or longest)
        return Buckets(max_length=longest, max_rows=self.slots, coarse=True)
