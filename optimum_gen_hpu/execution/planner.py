"""What the host loop asks of a planner, and what both know of a sequence. No tensors.

There are two planners: `generate()`'s static batch, and the engine's scheduler.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

from optimum_gen_hpu.cache.copies import Copy
from optimum_gen_hpu.cache.groups import Window

from .plans import Prefill, Step, StepRow

if TYPE_CHECKING:  # these need torch, and planning does not
    from optimum_gen_hpu.models.media import Media
    from optimum_gen_hpu.params import TokenSet
    from optimum_gen_hpu.sampling.rows import Row
    from optimum_gen_hpu.text.grammars.matcher import Matcher


class SequenceState:
    """A sequence as the host knows it. The device is ahead of that by the draws in flight."""

    def __init__(
        self, row: Row, media: Media | None = None, matcher: Matcher | None = None, runs_ahead: bool = True
    ) -> None:
        self.row = row
        self.media = media
        self.matcher = matcher  # of its grammar
        self.allowed: TokenSet | None = None  # the only tokens that it may draw
        # False if Python code must see each token before the next step, as a logits processor must.
        self.runs_ahead = runs_ahead
        self.prompt = row.history
        self.max_tokens = row.max_new_tokens
        self.slot = -1  # while it runs
        self.block_ids: Sequence[int] = ()  # and `windows`, as in `Chunk`
        self.windows: Sequence[Window] = ()
        self.generated = 0  # the new tokens that the host has read
        self.draws_in_flight = 0  # each gives at least one token, unless the sequence has finished
        self.ended = False

    @functools.cached_property
    def tokens(self) -> list[int]:
        """Those to feed, then the new ones that the host has read. A waiting sequence holds no copy."""
        # Only a new token needs the prompt's last one to be fed.
        return list(self.prompt if self.max_tokens else self.prompt[:-1] or self.prompt)

    def extend(self, tokens: Sequence[int]) -> None:
        self.tokens.extend(tokens)
        self.generated += len(tokens)

    @property
    def positions(self) -> int:
        """The most that it can fill. The last new token is never fed."""
        return self.row.positions + self.max_tokens - 1

    def current_row(self) -> Row:
        """After a preemption, the new tokens so far are part of the history."""
        if not self.generated:
            return self.row
        tokens = self.tokens
        return dataclasses.replace(self.row, history=tokens, positions=len(tokens), generated=self.generated)

    def step_row(self, drafts: int, most_drafts: int) -> StepRow:
        """For a step that checks so many `drafts`. Each draw in flight may have accepted `most_drafts`."""
        first = self.row.positions + self.generated + self.draws_in_flight - 1
        last = first + self.draws_in_flight * most_drafts + drafts
        end = self.positions - 1
        return StepRow(self.slot, self.block_ids, min(first, end), min(last, end), self.windows)

    def history_bound(self, drafts: int, most_drafts: int) -> int:
        """The columns of the history that the sampler may touch after such a step.

        They are the fed tokens, the one that is drawn, and one more, where a finished row writes.
        """
        fed = self.step_row(drafts, most_drafts).last + 1
        return fed + 2


S = TypeVar("S", bound=SequenceState)


class Planner(abc.ABC, Generic[S]):
    """Decides which passes run next. The loop launches all that it returns, in that order.

    The methods with a default matter only where sequences come and go.
    """

    running: dict[int, S]  # by slot

    @abc.abstractmethod
    def next_prefills(self) -> list[Prefill]: ...

    @abc.abstractmethod
    def sampled_after(self, prefill: Prefill) -> list[S]:
        """The sequences that draw their first token after this pass, in the order of the logits' rows."""

    @abc.abstractmethod
    def decoding(self) -> list[S]:
        """The sequences whose prompts have been launched, and that have not ended."""

    @abc.abstractmethod
    def next_steps(self, drafts: int) -> list[Step]:
        """One more token for each decoding sequence that lacks one, and so many drafts."""

    def steps_to_rehearse(self, step: Step, draft_counts: Sequence[int]) -> Iterable[Step]:
        """Without a warm-up: the steps with other numbers of drafts, to be captured along with this one."""
        return ()

    def make_room(self, wait: Callable[[], None]) -> None:
        """For the next step's tokens. `wait` reads every result in flight."""

    def note_launched(self, prefill: Prefill) -> None:
        """Copies that are planned now come after this pass."""

    def take_copies(self) -> Sequence[Copy]:
        """Those that must come before the next pass."""
        return ()

    def answer_chunk(self, sequence: S, end: int, is_finite: bool) -> None:
        """The keys and values of its prompt are stored up to `end`."""

    def answer_draw(self, sequence: S, tokens: Sequence[int], is_valid: bool) -> None:
        """There are no tokens if the device had already stopped the row."""
        sequence.extend(tokens)

    def retire(self) -> None:
        """Free what ended sequences hold, if their last result has been read."""
