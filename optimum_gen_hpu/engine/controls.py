"""Translates a request's `SamplingParams` into rows, and picks the sampler variant for a set of them."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from optimum_gen_hpu import checks
from optimum_gen_hpu.params import (
    MAX_BAD_WORD_TOKENS,
    MAX_NGRAM_SIZE,
    MAX_RULES,
    MAX_STOP_IDS,
    SamplingParams,
    TokenSet,
)
from optimum_gen_hpu.sampling.draw import fresh_seed
from optimum_gen_hpu.sampling.rows import Controls, Row, RowBuilder, Variant
from optimum_gen_hpu.text.prompts import PromptEncoder

# Every mix of requests runs one of four samplers, so that warm-up can capture them all. A mask is
# little work beside a draw, so all that draw have one, and grammars need no graphs of their own.
GREEDY = Variant(stop_ids=MAX_STOP_IDS)
SAMPLING = dataclasses.replace(GREEDY, sample=True, masked=True)
TRUNCATING = dataclasses.replace(SAMPLING, truncate=True)
FULL = dataclasses.replace(
    TRUNCATING,
    penalties=True,
    ngram_size=MAX_NGRAM_SIZE,
    rule_count=MAX_RULES,
    rule_width=MAX_BAD_WORD_TOKENS - 1,
)
VARIANTS = (GREEDY, SAMPLING, TRUNCATING, FULL)


def sampler_level(row: Row, is_masked: bool) -> int:
    """The first of `VARIANTS` that can run this row. The later ones can too."""
    if row.needs_history:
        return VARIANTS.index(FULL)
    if row.truncated:
        return VARIANTS.index(TRUNCATING)
    return VARIANTS.index(SAMPLING if row.temperature or is_masked else GREEDY)


@dataclasses.dataclass(frozen=True)
class ParamsReader:
    encoder: PromptEncoder
    eos_ids: Sequence[int]  # the generation config's, or else the tokenizer's
    tokenizer_eos_ids: Sequence[int]
    vocab_size: int
    max_model_len: int
    max_sequence_len: int  # less than `max_model_len` if the pool is

    def rows(self, prompt: list[int], params: SamplingParams) -> list[Row]:
        """A row for each sequence. Raises ValueError for what does not fit the model or the engine."""
        if params.allowed_token_ids is not None:
            checks.token_ids(
                "allowed_token_ids", TokenSet.of(params.allowed_token_ids).largest, self.vocab_size
            )
        # A chat model's turn ends with the tokenizer's EOS, which its generation config may leave out.
        # It gives way to a request that fills the tables of stop ids or of rules without it.
        if not set(self.tokenizer_eos_ids) <= set(self.eos_ids):
            with contextlib.suppress(ValueError):
                return self._rows(prompt, params, [*self.eos_ids, *self.tokenizer_eos_ids])
        return self._rows(prompt, params, self.eos_ids)

    def _rows(self, prompt: list[int], params: SamplingParams, eos_ids: Sequence[int]) -> list[Row]:
        stop_ids = self._stop_ids(params, eos_ids)
        controls = Controls(
            temperature=params.temperature,
            top_k=params.top_k,
            top_p=params.top_p,
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            no_repeat_ngram_size=params.no_repeat_ngram_size,
            logit_bias=params.logit_bias,
            bad_words=list(self._bad_words(params)),
            stop_ids=stop_ids,
            banned_early=stop_ids,
        )
        builder = RowBuilder(controls, self.vocab_size)
        most = self._max_tokens(params, len(prompt))
        seed = params.seed
        if seed is None:
            seed = fresh_seed() if params.temperature else 0
        rows = [
            builder.build(prompt, len(prompt), fewest=params.min_tokens, most=most, seed=seed, index=index)
            for index in range(params.n)
        ]
        if len(rows[0].rules) > MAX_RULES:
            raise ValueError(
                f"`logit_bias` and `bad_words` make {len(rows[0].rules)} rules; {MAX_RULES} fit."
            )
        return rows

    def _max_tokens(self, params: SamplingParams, prompt: int) -> int:
        wanted = params.max_tokens
        if wanted is None:
            wanted = max(self.max_sequence_len - prompt, params.min_tokens, 1)
        too_many = f"The prompt's {prompt} tokens plus {wanted} new tokens exceed"
        # A prompt that is only scored never has its last token fed, so that one needs no position.
        if (prompt + wanted if wanted else prompt - 1) > self.max_model_len:
            raise ValueError(f"{too_many} `max_model_len={self.max_model_len}`.")
        if self.max_sequence_len < min(prompt + wanted, self.max_model_len):
            raise ValueError(
                f"{too_many} the {self.max_sequence_len} that the whole KV cache holds (`kv_cache_bytes`)."
            )
        return int(wanted)  # a NumPy integer would spread into plans, which travel as JSON

    def _stop_ids(self, params: SamplingParams, eos_ids: Sequence[int]) -> list[int]:
        ids = set(checks.token_ids("stop_token_ids", params.stop_token_ids, self.vocab_size))
        if not params.ignore_eos:
            ids.update(eos_ids)
        if len(ids) > MAX_STOP_IDS:
            raise ValueError(f"`stop_token_ids` and the model's EOS ids may be {MAX_STOP_IDS} in all.")
        return sorted(ids)

    def _bad_words(self, params: SamplingParams) -> Iterator[tuple[int, ...]]:
        for word in params.bad_words or ():
            for ids in self.encoder.spellings(word):
                if len(ids) > MAX_BAD_WORD_TOKENS:
                    raise ValueError(f"`bad_words` may have {MAX_BAD_WORD_TOKENS} tokens each.")
                yield checks.token_ids("bad_words", ids, self.vocab_size)
