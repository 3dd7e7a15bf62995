"""What the host asks of the device. A plan holds all that its pass needs, in plain values.

So it can be sent to other ranks, or priced without being run.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from optimum_gen_hpu.cache.groups import Reach, StateLines, Window

if TYPE_CHECKING:  # these need torch, and planning does not
    from torch import Tensor

    from optimum_gen_hpu.models.lora.bank import LoraRows
    from optimum_gen_hpu.params import TokenSet
    from optimum_gen_hpu.sampling.rows import Variant


class Tier(NamedTuple):
    """A run of the pool's pages, each of which so many rows of a step may share."""

    pages: int
    readers: int


class Shape(NamedTuple):
    """The bucketed sizes of a pass. A prefill with no `length` starts at position 0 and reads no cache."""

    rows: int
    width: int = 1  # tokens fed per row
    length: int = 0  # columns read for every row
    blocks: int = 0  # or else, in a step, blocks read in all
    beam_length: int = 0  # in beam search, whose `width` is the number of beams: the bucket of new tokens
    drafts: int = 0  # the most that any step of these rows checks, and so the size of their table
    in_place: bool = False  # the `blocks` are the pool's first pages
    tiers: tuple[Tier, ...] = ()  # the first of those, most readers first. Each of the others has one.
    tile: int = 0  # in a prefill that attends in tiles: the keys of the largest
    common: int = 0  # and the leading columns that all of its queries see

    @property
    def compiled(self) -> Shape:
        """The shape that stands for all with the same recipes. Tiles make those independent of the length."""
        return self._replace(length=self.tile, common=0) if self.tile else self

    @property
    def tokens(self) -> int:
        """Those that it feeds, padding included."""
        return self.rows * self.width

    @property
    def readers(self) -> int:
        """The pairs of a block and a row that a step has room for."""
        return self.blocks + sum(tier.pages * (tier.readers - 1) for tier in self.tiers)

    @property
    def positions_fed(self) -> int:
        return positions_fed(self.drafts)


def positions_fed(drafts: int) -> int:
    """Those that the host must allow for in a step's row.

    The step in flight and this one may each add drafts, and a draft model feeds one token again.
    """
    return 2 * drafts + 2 if drafts else 1


class Chunk(NamedTuple):
    """Part of a prompt."""

    slot: int
    blocks: Sequence[int]  # the sequence's pages in the main group, from its first
    tokens: Sequence[int]
    start: int = 0
    is_last: bool = True  # a new token is drawn after it
    first_scored: int = 0  # the position whose logits score the first of `scored`
    scored: Sequence[int] = ()  # the tokens whose log-probabilities are wanted
    windows: Sequence[Window] = ()

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def scoring(self, prompt: Sequence[int], first: int) -> Chunk:
        """The same chunk, which also scores the tokens of the prompt that it predicts, from `first` on."""
        position = max(self.start, first - 1)
        return self._replace(first_scored=position, scored=prompt[position + 1 : self.end + 1])


class Prefill(NamedTuple):
    """One without chunks changes nothing, and only compiles its recipes."""

    chunks: Sequence[Chunk]
    shape: Shape
    is_last: bool  # every chunk ends its prompt, so the LM head runs
    # Of a static batch, which is sampled as a whole: each chunk's logits go to the row of its slot.
    batch_rows: int = 0
    loras: LoraRows | None = None
    inputs: Mapping[str, Tensor] = {}  # on the host: `inputs_embeds`, and what `pack_media` makes
    shifts: Sequence[int] = ()  # by chunk: how far images have moved the rotary positions of later text
    rehearses_scoring: bool = False  # for a plan without chunks
    following: Sequence[int] = ()  # by chunk, for a prediction head: the next token, or 0 until it is drawn

    @property
    def sampled_rows(self) -> int:
        return self.batch_rows or self.shape.rows

    @property
    def scores(self) -> bool:
        return self.rehearses_scoring or any(chunk.scored for chunk in self.chunks)


class StepRow(NamedTuple):
    """One sequence in a step. With drafts in flight, only the device knows just where it has got to."""

    slot: int
    blocks: Sequence[int]  # as in `Chunk`; empty if it is known to have finished
    first: int  # the lowest position that the step may feed
    last: int  # and the highest
    windows: Sequence[Window] = ()


class Step(NamedTuple):
    rows: Sequence[StepRow]
    shape: Shape
    draft: int | None = None  # for a draft model: the one that it is to choose next, counted from 0
    loras: LoraRows | None = None
    head: Literal["store", "predict"] | None = None  # what the prediction head does, in place of the model


class Draw(NamedTuple):
    """One row of the logits to sample from."""

    slot: int
    generated: int  # the fewest new tokens that the sequence has by now


class Kept(NamedTuple):
    """Which of "scores" and "logits" a call returns, for each step."""

    names: tuple[str, ...] = ()
    on_host: bool = False  # they then travel with the tokens


class Sampling(NamedTuple):
    """A plan for the sampler. It follows the forward pass that filled the same `rows` and `width`."""

    draws: Sequence[Draw]
    rows: int
    width: int
    variant: Variant
    longest: int  # the most columns that it may touch, among the histories that it needs
    logprobs: bool = False
    kept: Kept = Kept()
    allowed: Sequence[tuple[int, TokenSet]] = ()  # the rows that may draw only some tokens, each with those


class CacheSize(NamedTuple):
    slots: int  # sequences with a state
    capacity: int  # positions of the longest sequence
    blocks: int = 0  # 0 for a dense cache, which has `capacity` columns for each slot
    block_size: int = 0
    source_length: int = 0  # of an encoder's output
    # If layers with a window store only that: the most tokens beyond it that they need. 0 if they store all.
    window_margin: int = 0
    drafts: int = 0  # that recurrent layers can take back
    snapshots: int = 0
    ranks: int = 1  # over which each block's tokens are spread

    @property
    def state_lines(self) -> StateLines:
        return StateLines(self.slots, self.drafts, self.snapshots)

    @property
    def tokens(self) -> int:
        """Of the layers that store every position."""
        own = self.blocks * self.block_size or self.slots * self.capacity
        return own + self.slots * self.source_length

    def for_draft_model(self) -> CacheSize:
        """It stores every position in the main group's pages, and takes no snapshots."""
        return self._replace(window_margin=0, snapshots=0, ranks=1)

    def holds(self, needed: CacheSize) -> bool:
        # A paged window's ring is sized by the call that lays it out, so the margins must be equal.
        kinds = {
            (
                size.block_size,
                size.source_length,
                size.window_margin if size.blocks else not size.window_margin,
            )
            for size in (self, needed)
        }
        return len(kinds) == 1 and all(have >= need for have, need in zip(self, needed, strict=True))


def blocks_read(row: StepRow, block_size: int, reach: Reach) -> range:
    """Which of the row's blocks a layer with this reach may look into."""
    if not row.blocks:
        return range(0)
    return range(reach.oldest(row.first) // block_size, row.last // block_size + 1)
