"""Chooses how many drafts the next step checks, from how many were accepted lately. No tensors."""

from collections.abc import Sequence

from optimum_gen_hpu.execution.buckets import PASS_OVERHEAD

# Each draft that is judged leaves the earlier ones this share of their weight.
_MEMORY = 0.8
# Of a step, the least that one more position is taken to cost. Reading the weights hides its FLOPs on a card,
# but not its attention or its sampling.
_CHEAPEST_POSITION = 1 / 8
_WORTH_DRAFTING = 1.05
# Drafts this good are checked even if the proposer is too dear to gain by them, since the user asked for it.
_ALWAYS_DRAFT = 0.9
# A trial that fails takes a prefill and two drafts, and may add this share to the steps around it.
_TRIAL_PASSES = 3
_TRIAL_SHARE = 0.05
# Plain steps between two trials: enough for that, even with a draft model of the model's own size.
_FIRST_PAUSE = 64
_LONGEST_PAUSE = 256


def draft_counts(most: int) -> list[int]:
    """A draft model's. A single draft is the cheapest trial, and the best bet at middling acceptance."""
    return sorted({1, most})


class Backoff:
    """`counts` are the numbers of drafts to choose from, ascending. One draft costs `draft_cost` steps.

    A proposer that costs nothing guesses at every step, so its drafts are judged without being fed. Any other
    is given a trial now and then while it is backed off.
    """

    def __init__(self, counts: Sequence[int], draft_cost: float) -> None:
        self._counts = counts
        self._draft_cost = draft_cost
        self._accepted = 0.0
        self._judged = 0.0 if draft_cost else 1 - _MEMORY  # where it is free, one lucky guess proves little
        self._pause = _FIRST_PAUSE
        self._steps_to_trial = 0

    def start_call(self, prompt_tokens: int, steps: int) -> None:
        """New text gets a trial at once if its steps can bear one. Otherwise the pause goes on."""
        passes = _TRIAL_PASSES + prompt_tokens / PASS_OVERHEAD
        if passes * self._draft_cost <= _TRIAL_SHARE * steps:
            self._accepted = self._judged = 0.0
            self._pause = _FIRST_PAUSE
            self._steps_to_trial = 0

    def next_count(self, rows: int) -> int:
        count = self._best_count(self._acceptance, rows)
        if count or not self._draft_cost:
            return count
        self._steps_to_trial -= 1
        # A trial goes on until one of its results says no. A gap would cost the proposer a prefill.
        return 0 if self._steps_to_trial > 0 else self._counts[0]

    def take(self, accepted: int, judged: int, rows: int) -> None:
        """One step's drafts. A row's are judged up to its first wrong one."""
        kept = _MEMORY ** (judged / rows)
        self._accepted = kept * self._accepted + (1 - kept) * accepted / judged
        self._judged = kept * self._judged + (1 - kept)
        if self._best_count(self._acceptance, rows):
            self._pause = _FIRST_PAUSE
        elif self._steps_to_trial <= 0 and not self._best_count(accepted / judged, rows):
            self._steps_to_trial = self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    @property
    def _acceptance(self) -> float:
        return self._accepted / self._judged if self._judged else 0.0

    def _best_count(self, acceptance: float, rows: int) -> int:
        """The one with the most tokens for its cost, or 0 if none clearly beats a plain step."""
        if acceptance >= _ALWAYS_DRAFT:
            return self._counts[-1]
        position_cost = max(_CHEAPEST_POSITION, rows / (rows + PASS_OVERHEAD))

        def gain(count: int) -> float:
            tokens = sum(acceptance**drafts for drafts in range(count + 1))
            return tokens / (1 + count * (position_cost + self._draft_cost))

        best = max(self._counts, key=gain)
        return best if gain(best) >= _WORTH_DRAFTING else 0
