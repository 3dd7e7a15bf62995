"""An engine's fixed sizes, and the shapes of the passes that follow from them. No tensors."""

import dataclasses
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from optimum_gen_hpu.cache.groups import CacheGroup, Reach, blocks_for, most_pages
from optimum_gen_hpu.cache.pool import PoolSizes
from optimum_gen_hpu.cache.prefixes import TOKEN_BYTES
from optimum_gen_hpu.errors import Notices
from optimum_gen_hpu.execution.buckets import Buckets, round_up
from optimum_gen_hpu.execution.drafts.backoff import draft_counts
from optimum_gen_hpu.execution.plans import CacheSize, positions_fed
from optimum_gen_hpu.execution.prefill_shapes import PrefillShapes
from optimum_gen_hpu.execution.step_shapes import SHORT_ROW, InPlaceShapes, StepShapes

if TYPE_CHECKING:  # it needs torch, and the scheduler does not
    from optimum_gen_hpu.models.backends.base import ModelBackend

# Tokens that one step gathers, over all its rows. For an 8B model that is four times its weights.
_STEP_TOKENS = 2**19
_SPARSE_STEP_TOKENS = 2**21  # of which it gathers only an indexer's keys, which are far smaller
# A step that gathers reads a shared block once for each owner, and so may read more than the pool has.
_MOST_SHARING = 3
# The scores of one layer against shared blocks. In float32 they fill a quarter of attention's workspace.
_MOST_SHARED_SCORES = 2**27
_LARGE_BATCH = 128  # it gets twice as many, since its sampler needs that much room anyway


@dataclass(frozen=True)
class EngineSizes:
    slots: int
    max_length: int  # of a sequence
    blocks: int  # the pool's pages
    block_size: int
    chunk_size: int
    drafts: int = 0
    by_blocks: bool = True  # False if the model has its own attention
    window: int | None = None  # the widest of any layer
    reuses_prefixes: bool = True
    has_draft_model: bool = False
    has_head: bool = False  # a prediction head, whose column at a position depends on the next token too
    lines_up: bool = True  # whether the pool lines a step's blocks up, so that it can read them in place
    short_row: int = SHORT_ROW  # as in `InPlaceShapes`
    exact_prompts: bool = False  # as in `CodeNeeds`. No token may then be computed twice.
    most_columns: int | None = None  # that the model's own attention takes
    query_heads: int = 0  # as in `PrefillShapes`
    groups: tuple[CacheGroup, ...] = (CacheGroup(),)
    page_bytes: int = 0  # without a draft model's
    state_bytes: int = 0  # of one sequence's recurrent states
    snapshots: int = 0  # of those
    host_bytes: int = 0
    image_tokens: int = 0  # of the largest image that it takes
    latent_size: int = 0
    is_sparse: bool = False
    ranks: int = 1  # as in `CacheSize`
    has_hpu_graphs: bool = True  # which keep memory, unlike eager mode's compiled regions
    captured_tokens: int = 0  # of the largest prefill that gets an HPU graph

    @classmethod
    def wanted(cls, slots: int, max_length: int, block_size: int, chunk_size: int) -> "EngineSizes":
        """With the blocks for a full batch at its full length."""
        block_size = min(block_size, max_length)
        return cls(slots, max_length, slots * blocks_for(max_length, block_size), block_size, chunk_size)

    def resized(self, slots: int, max_length: int) -> "EngineSizes":
        """Of sizes that are only wanted so far."""
        sizes = dataclasses.replace(
            self, slots=slots, max_length=max_length, image_tokens=min(self.image_tokens, max_length)
        )
        return sizes._with_block_size(min(self.block_size, max_length))

    @property
    def pool_bytes(self) -> int:
        return self.blocks * self.page_bytes + self.snapshots * self.state_bytes

    @property
    def cache_size(self) -> CacheSize:
        size = CacheSize(self.slots, self.max_length, self.blocks, self.block_size, ranks=self.ranks)
        margin = self.most_fed if len(self.groups) > 1 else 0
        return size._replace(window_margin=margin, drafts=self.drafts, snapshots=self.snapshots)

    @property
    def pool_sizes(self) -> PoolSizes:
        lines = self.cache_size.state_lines.of_snapshots if self.state_bytes else None
        page_bytes = self.page_bytes or self.block_size * TOKEN_BYTES  # the tree holds its tokens at least
        return PoolSizes(
            self.blocks, self.block_size, self.groups, lines, self.host_bytes, page_bytes, self.state_bytes
        )

    @property
    def most_fed(self) -> int:
        """The tokens of a sequence that can be on their way, and whose windows it must all hold."""
        return max(self.chunk_size + self.has_head, positions_fed(self.drafts) + 1)

    def pages_for(self, tokens: int, is_prefilling: bool = True) -> int:
        """The most that a sequence of so many tokens holds."""
        fed = self.most_fed if is_prefilling else positions_fed(self.drafts) + 1
        return most_pages(self.groups, tokens, fed, self.block_size)

    @property
    def step_widths(self) -> list[int]:
        """Widest first. Drafts pause while they are rejected, so a step of one token is always among them."""
        counts = draft_counts(self.drafts) if self.has_draft_model else [self.drafts]
        return sorted({1, *(1 + count for count in counts)}, reverse=True)

    @property
    def prefill_shapes(self) -> PrefillShapes:
        widest = min(self.chunk_size, self.max_length)
        return PrefillShapes(
            self._buckets(padding=widest),
            widest,
            self.chunk_size,
            is_exact=self.exact_prompts,
            query_heads=self.query_heads,
        )

    @property
    def step_shapes(self) -> StepShapes | InPlaceShapes:
        buckets = self._buckets(padding=self.drafts)
        assert buckets.max_length is not None
        if self.lines_up and self.by_blocks:
            row_blocks = Reach(self.window).most_blocks(
                buckets.max_length, positions_fed(self.drafts), self.block_size
            )
            # Those of a reader. Against a latent, its queries are larger still, and count too.
            scores = (
                max(self.query_heads, 1)
                * (1 + self.drafts)
                * (self.block_size + self.latent_size * self.ranks)
            )
            readers = max(_MOST_SHARED_SCORES * (1 + (self.slots >= _LARGE_BATCH)) // scores, 2 * self.blocks)
            # Ranks share a cache because they are short of memory, and each HPU graph takes some.
            is_frugal = self.ranks > 1 and self.has_hpu_graphs
            return InPlaceShapes(
                buckets,
                self.block_size,
                self.blocks,
                row_blocks,
                readers,
                self.drafts,
                self.short_row,
                is_frugal,
            )
        tokens = (_SPARSE_STEP_TOKENS if self.is_sparse else _STEP_TOKENS) * self.ranks
        most = min(blocks_for(tokens, self.block_size), _MOST_SHARING * self.blocks)
        most = max(most, blocks_for(buckets.max_length, self.block_size), self.slots)
        return StepShapes(
            buckets,
            self.block_size,
            self.by_blocks,
            self.window,
            most,
            self.drafts,
            pass_columns=_STEP_TOKENS * self.ranks,
            is_sparse=self.is_sparse,
        )

    def for_model(self, backend: "ModelBackend", notices: Notices) -> "EngineSizes":
        """What the user asked for, as far as this model can do it."""
        takes_images = backend.language_model is not None and not backend.needs.exact_passes
        sizes = dataclasses.replace(
            self,
            by_blocks=backend.attends_by_blocks or not backend.cache_shapes,
            window=backend.windows_read[0],
            most_columns=backend.max_length,
            query_heads=backend.query_heads if backend.uses_our_attention else 0,
            state_bytes=backend.state_bytes,
            latent_size=max((shape.key_size * shape.is_latent for shape in backend.cache_shapes), default=0),
            is_sparse=backend.is_sparse,
            image_tokens=self.image_tokens if takes_images else 0,
            # FP8 attention rounds by blocks, so a request's tokens would depend on whether it runs alone.
            short_row=0 if any(shape.in_fp8 for shape in backend.cache_shapes) else SHORT_ROW,
        )
        stride = math.lcm(*(shape.stride for shape in backend.cache_shapes))
        if self.block_size % stride:
            sizes = sizes._with_block_size(round_up(self.block_size, stride))
            if self.block_size < self.max_length:
                notices.say(
                    f"`block_size` is {sizes.block_size}, since the model compresses {stride} tokens at once."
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
            proposer = "`use_mtp`" if sizes.has_head else proposer
            notices.say(f"{proposer} is off, since {backend.why_no_drafts}.")
            sizes = dataclasses.replace(sizes, drafts=0, has_draft_model=False, has_head=False)
        return sizes._with_groups(backend)

    def shared_by(self, ranks: int) -> "EngineSizes":
        """A page keeps its size, and its block gets that many times the tokens, so products stay as large."""
        return dataclasses.replace(self._with_block_size(self.block_size * ranks), ranks=ranks)

    def _with_block_size(self, size: int) -> "EngineSizes":
        return dataclasses.replace(
            self, block_size=size, blocks=self.slots * blocks_for(self.max_length, size)
        )

    def _with_groups(self, backend: "ModelBackend") -> "EngineSizes":
        """Layers with windows get groups of their own if a sequence of the full length then takes less."""
        from optimum_gen_hpu.cache.layout import Layout  # it needs torch

        shapes = backend.cache_shapes
        plain = dataclasses.replace(
            self, page_bytes=Layout.plain(shapes, self.block_size).block_bytes(shapes)
        )
        if self.exact_prompts or not any(shape.window for shape in shapes):
            return plain
        layout = Layout.with_groups(shapes, self.block_size)
        main, *others = layout.groups
        # A draft model's keys and values lie in the main group's pages, and it may see further back.
        groups = CacheGroup() if self.has_draft_model else main, *others
        grouped = dataclasses.replace(self, groups=groups, page_bytes=layout.block_bytes(shapes))
        each = grouped.pages_for(self.max_length, is_prefilling=False)
        if each * grouped.page_bytes >= plain.pages_for(self.max_length) * plain.page_bytes:
            return plain
        # What the windows free is wanted too: it keeps the conversations that wait for their next turn.
        return dataclasses.replace(grouped, blocks=self.blocks * sum(group.pages for group in groups))

    def for_draft_model(self, draft: "ModelBackend") -> "EngineSizes":
        """The same pool, as the draft model reads it."""
        return dataclasses.replace(
            self,
            max_length=min(self.max_length, draft.max_length or self.max_length),
            by_blocks=draft.attends_by_blocks,
            window=draft.windows_read[0],
            lines_up=False,
            is_sparse=draft.is_sparse,
            ranks=1,
            captured_tokens=0,
            most_columns=draft.max_length,
            query_heads=draft.query_heads if draft.uses_our_attention else 0,
        )

    def _buckets(self, padding: int) -> Buckets:
        """A model's own attention may need a column for each fed token, also past the sequence's end."""
        longest = self.max_length if self.by_blocks else self.max_length + padding
        longest = min(longest, self.most_columns or longest)
        return Buckets(max_length=longest, max_rows=self.slots, coarse=True)
