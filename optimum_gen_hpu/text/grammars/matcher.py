"""Follows sequences through their grammars, and writes the masks of the tokens that may come next."""

import bisect
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par, fill_next_token_bitmask_par_with_draft_tokens

from optimum_gen_hpu.runtime.process import cpu_share

WORD_BITS = 32
_MOST_THREADS = 16
_LONGEST_CAUSE = 300


class GrammarError(ValueError):
    """A sequence cannot go on within its grammar."""


FAILURE = "The grammar cannot be enforced"  # every GrammarError begins with this
DEAD_END = (
    f"{FAILURE}: other settings ban every token that it allows, such as `min_tokens`, `bad_words` or "
    "`stop_token_ids`."
)


class Matcher:
    """One sequence's place in its grammar."""

    def __init__(self, start: LLMatcher, vocabulary: LLTokenizer, stop_ids: Sequence[int]) -> None:
        self._start = start
        self._vocabulary = vocabulary
        self._tokens: list[int] = []
        self.end = vocabulary.eos_token  # the token that llguidance allows where the text is complete
        self.stop_ids = stop_ids

    @functools.cached_property
    def state(self) -> LLMatcher:
        """Copied on first use, so that a waiting sequence holds none."""
        return self._start.deep_copy()

    def advance(self, token: int) -> None:
        """Raises GrammarError, also at a stop id that llguidance allows only because it has failed."""
        state = self.state
        is_stop = token in self.stop_ids
        fits = state.is_accepting() if is_stop else bool(self.fitting([token]))
        if fits and not is_stop:
            state.consume_token(token)
            self._tokens.append(token)
        if state.is_error():
            raise GrammarError(f"{FAILURE}: {cause_of(state.get_error())}")
        if not fits:
            raise GrammarError(DEAD_END)

    def finish_reason(self, stop: str | None = None, keeps_stop: bool = False) -> str:
        """For a sequence that has been told to stop: "length" if that leaves its text incomplete.

        `stop` is the string at which the text is cut, and which ends in the last token.
        """
        if stop is None:
            return "stop" if self.state.is_accepting() else "length"
        pieces = [self._vocabulary.decode_bytes([token]) for token in self._tokens]
        ends = [0, *itertools.accumulate(map(len, pieces))]
        text, sought = b"".join(pieces), stop.encode()
        if pieces[-1:] == [sought] and self._vocabulary.is_special_token(self._tokens[-1]):
            return self.finish_reason()  # a marker, such as the one that closes a call, is not text
        found = text.find(sought, max(ends[len(pieces) - 1] - len(sought) + 1, 0))
        if found < 0:
            return "length"
        cut = found + len(sought) * keeps_stop
        whole = bisect.bisect_right(ends, cut) - 1
        rest = self._vocabulary.greedy_tokenize(text[ends[whole] : cut].decode(errors="replace"))
        state = self._start.deep_copy()
        is_complete = state.consume_tokens(self._tokens[:whole] + rest) and state.is_accepting()
        return "stop" if is_complete else "length"

    def fitting(self, drafts: Sequence[int]) -> list[int]:
        """The leading drafts that the grammar allows. No later one can be accepted."""
        known = list(itertools.takewhile(lambda t: 0 <= t < self.end and t not in self.stop_ids, drafts))
        return known[: self.state.validate_tokens(known)] if known else []


class MaskedRow(NamedTuple):
    row: int
    matcher: Matcher
    drafts: Sequence[int] = ()


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // WORD_BITS)


def fill_masks(masked: Sequence[MaskedRow], rows: int, width: int, vocab_size: int) -> np.ndarray:
    """[rows x width, words] int32, a bit for each allowed token. Other rows allow all.

    Position i of a row has the mask that follows its first i drafts.
    """
    masks = np.full((rows * width, mask_words(vocab_size)), -1, np.int32)
    if not masked:
        return masks
    drafts = [entry.matcher.fitting(entry.drafts) for entry in masked]
    computed = _compute(masked, drafts, width).view(np.uint32)
    shared = min(masks.shape[1], computed.shape[1])
    bits = masks.view(np.uint32)
    for number, (row, matcher, _) in enumerate(masked):
        end_word, end_bit = divmod(matcher.end, WORD_BITS)
        for position in range(1 + len(drafts[number])):
            own = computed[number * width + position]
            may_end = int(own[end_word]) >> end_bit & 1
            own[end_word] &= (1 << end_bit) - 1
            line = bits[row * width + position]
            line[:shared] = own[:shared]
            line[shared:] = 0
            # A stop id may be an ordinary token, which would end the text wherever the grammar allows it.
            for token in matcher.stop_ids:
                line[token // WORD_BITS] &= 0xFFFFFFFF ^ 1 << token % WORD_BITS
            # Where nothing else is left, a stop id is drawn, and `advance` names the cause.
            for token in matcher.stop_ids if may_end or not line.any() else ():
                line[token // WORD_BITS] |= 1 << token % WORD_BITS
    return masks


def cause_of(error: str) -> str:
    """llguidance's message, on one line. It may quote a long pattern before it comes to the point."""
    if error.startswith("NoExtensionBias"):
        return "no token of this model's vocabulary can continue the text."
    if "grammar.symbols.len()" in error:
        return "it is larger than the limit of 65,000 symbols, or about 10,000 optional properties in all."
    line = " ".join(error.partition("<backtrace>")[0].removesuffix("<non-verbose/>").split())
    if line.startswith(("Unimplemented keys", "Unknown format")):
        line += '. To leave it unchecked, put "x-guidance": {"lenient": true} at the root of the schema.'
    half = _LONGEST_CAUSE // 2
    return line if len(line) <= _LONGEST_CAUSE else f"{line[:half]} ... {line[-half:]}"


def _compute(masked: Sequence[MaskedRow], drafts: Sequence[list[int]], width: int) -> np.ndarray:
    computed = np.zeros((len(masked) * width, mask_words(masked[0].matcher.end + 1)), np.int32)
    jobs = [(entry.matcher.state, number * width, drafts[number]) for number, entry in enumerate(masked)]
    if plain := [(state, line) for state, line, tokens in jobs if not tokens]:
        fill_next_token_bitmask_par(_executor(), plain, computed)
    if drafted := [job for job in jobs if job[2]]:
        fill_next_token_bitmask_par_with_draft_tokens(_executor(), drafted, computed)
    return computed


@functools.cache
def _executor() -> LLExecutor:
    """A host has eight cards, and their processes share its cores."""
    return LLExecutor(min(cpu_share(), _MOST_THREADS))
