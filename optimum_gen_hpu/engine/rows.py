"""Turns a request into the rows that the step runs, and picks the step's variant."""

import dataclasses
from collections.abc import Iterator, Sequence

from .. import checks
from .. import params as limits
from ..decoding.row import Row, Variant
from ..params import SamplingParams
from ..sampling.draw import fresh_seed
from ..sampling.rules import BAN, BIAS, Rule, sequence_rule
from ..text.prompts import PromptEncoder

# Every mix of requests runs one of three steps, so that warm-up can capture them all.
GREEDY = Variant(stop_ids=limits.MAX_STOP_IDS)
SAMPLING = dataclasses.replace(GREEDY, sample=True)
FULL = dataclasses.replace(
    SAMPLING,
    penalties=True,
    ngram_size=limits.MAX_NGRAM_SIZE,
    rule_count=limits.MAX_RULES,
    rule_width=limits.MAX_BAD_WORD_TOKENS - 1,
    logprobs=True,
)
VARIANTS = (GREEDY, SAMPLING, FULL)


def variant_rank(row: Row) -> int:
    """The first of `VARIANTS` that can run this row. The later ones can too."""
    if row.penalized or row.ngram_size or row.rules or row.logprobs:
        return 2
    return int(row.temperature > 0)


class RowBuilder:
    def __init__(
        self, encoder: PromptEncoder, eos_ids: Sequence[int], vocab_size: int, max_length: int
    ) -> None:
        self._encoder, self._eos_ids = encoder, eos_ids
        self._vocab_size, self._max_length = vocab_size, max_length

    def build(self, prompt: list[int], params: SamplingParams) -> list[Row]:
        """A row per sample. Raises ValueError for what does not fit the model or the engine."""
        stop_ids = self._stop_ids(params)
        rules = list(self._rules(params, stop_ids, len(prompt)))
        if len(rules) > limits.MAX_RULES:
            raise ValueError(f"`logit_bias` and `bad_words` make {len(rules)} rules; {limits.MAX_RULES} fit.")
        row = Row(
            prompt,
            len(prompt),
            self._max_tokens(params, len(prompt)),
            temperature=params.temperature,
            top_k=min(max(params.top_k, 0), self._vocab_size),
            top_p=params.top_p,
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            ngram_size=params.no_repeat_ngram_size,
            rules=rules,
            stop_ids=stop_ids,
            logprobs=params.logprobs is not None,
        )
        seed = (
            (fresh_seed() if params.temperature else 0) if params.seed is None else int(params.seed) % 2**64
        )
        return [dataclasses.replace(row, seed=(seed, index)) for index in range(params.n)]

    def _max_tokens(self, params: SamplingParams, prompt: int) -> int:
        wanted = params.max_tokens or max(self._max_length - prompt, params.min_tokens, 1)
        if prompt + wanted > self._max_length:
            raise ValueError(
                f"The prompt's {prompt} tokens plus {wanted} new tokens exceed "
                f"`max_model_len={self._max_length}`."
            )
        return wanted

    def _stop_ids(self, params: SamplingParams) -> list[int]:
        given = checks.token_ids("stop_token_ids", params.stop_token_ids, self._vocab_size)
        ids = sorted({*given, *(() if params.ignore_eos else self._eos_ids)})
        if len(ids) > limits.MAX_STOP_IDS:
            raise ValueError(f"`stop_token_ids` and the model's EOS ids may be {limits.MAX_STOP_IDS} in all.")
        return ids

    def _rules(self, params: SamplingParams, stop_ids: list[int], prompt: int) -> Iterator[Rule]:
        for token, bias in checks.logit_bias(params.logit_bias, self._vocab_size).items():
            yield Rule(token, BIAS, bias)
        if params.min_tokens:
            yield from (Rule(token, end=prompt + params.min_tokens) for token in stop_ids)
        for word in params.bad_words or ():
            # Inside a sentence a word has other tokens than at the start of a line.
            for ids in {tuple(self._encoder.tokenize(space + word.lstrip(" "))) for space in ("", " ")} - {
                ()
            }:
                if len(ids) > limits.MAX_BAD_WORD_TOKENS:
                    raise ValueError(f"Each of `bad_words` may have {limits.MAX_BAD_WORD_TOKENS} tokens.")
                yield sequence_rule(checks.token_ids("bad_words", ids, self._vocab_size), BAN)
