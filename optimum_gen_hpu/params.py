"""One request's settings, and their limits."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from optimum_gen_hpu import checks
from optimum_gen_hpu.structured import CompiledGrammar, checked_constraint

# The engine's device tables have these fixed sizes, so that no request causes a capture.
MAX_STOP_IDS = 32
MAX_RULES = 1024  # bias entries, bad words and the bans of `min_tokens` together
MAX_BAD_WORD_TOKENS = 17
MAX_NGRAM_SIZE = 16

MAX_DRAFT_TOKENS = 32
DEFAULT_ASSISTANT_TOKENS = 4  # a good draft model has three in four accepted, so a fifth seldom counts
LONGEST_MATCH = 8  # of prompt lookup, unless `max_matching_ngram_size` says otherwise
MAX_LOGPROBS = 20
MAX_SAMPLES = 128
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024

QUANTIZATIONS = ("fp8",)
KV_CACHE_DTYPES = ("auto", "fp8")
PARALLEL_STRATEGIES = ("tp", "none")


class Range(NamedTuple):
    low: float
    high: float = math.inf
    whole: bool = False
    above_low: bool = False

    def check(self, name: str, value: object) -> None:
        if self.whole:
            checks.integer(name, value, int(self.low), self.high)
        else:
            checks.number(name, value, self.low, self.high, above=self.above_low)


# For `generate()`, the engine, the server and the flags alike.
RANGES = {
    "n": Range(1, MAX_SAMPLES, whole=True),
    "temperature": Range(0, 1e30),
    "top_k": Range(-1, whole=True),
    "top_p": Range(0, 1),
    "min_p": Range(0, 1),
    "repetition_penalty": Range(0, 1e30, above_low=True),
    "frequency_penalty": Range(-2, 2),
    "presence_penalty": Range(-2, 2),
    "no_repeat_ngram_size": Range(0, 1024, whole=True),
    "seed": Range(-(2**63), whole=True),
    "min_tokens": Range(0, whole=True),
    "max_tokens": Range(1, whole=True),
    "logprobs": Range(0, MAX_LOGPROBS, whole=True),
    "prompt_logprobs": Range(0, MAX_LOGPROBS, whole=True),
    "prompt_logprobs_start": Range(0, whole=True),
    "prompt_lookup_num_tokens": Range(0, MAX_DRAFT_TOKENS, whole=True),
    "num_assistant_tokens": Range(1, MAX_DRAFT_TOKENS, whole=True),
    "prefill_chunk_size": Range(1, whole=True),
    "bucket_size": Range(-1, whole=True),
    "max_batch_size": Range(1, whole=True),
    "max_model_len": Range(2, whole=True),
    "kv_cache_bytes": Range(1, whole=True),
    "block_size": Range(1, whole=True),
    "lora_capacity": Range(1, 2**20, whole=True),
}
# A request to the engine must also fit its device tables.
REQUEST_RANGES = RANGES | {"no_repeat_ngram_size": Range(0, MAX_NGRAM_SIZE, whole=True)}
# transformers' own loops have no upper limit on these, and `run` cannot tell from its flags which loop runs.
UNLIMITED_IN_STOCK = ("temperature", "repetition_penalty", "no_repeat_ngram_size")
RUN_RANGES = RANGES | {name: RANGES[name]._replace(high=math.inf) for name in UNLIMITED_IN_STOCK}


def check_range(name: str, value: object) -> None:
    RANGES[name].check(name, value)


def check_choice(name: str, value: object, choices: Sequence[str | None]) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(filter(None, choices))}, but is {value!r}.")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """vLLM's field names and defaults, and a few of our own. A bad value raises ValueError."""

    n: int = 1
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 and -1 are off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    logit_bias: Mapping[int, float] | None = None
    bad_words: Sequence[str] | None = None
    min_tokens: int = 0
    max_tokens: int | None = 16  # None: until the engine's `max_model_len`
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    logprobs: int | None = None
    skip_special_tokens: bool = True
    logits_processors: Sequence[Callable[..., Any]] | None = None
    enable_latency_breakdown: bool = False
    prompt_logprobs: int | None = None
    prompt_logprobs_start: int = 0  # the first token to score
    adapter: str | None = None  # a name given to `Engine.load_adapter`
    structured_outputs: Mapping[str, Any] | CompiledGrammar | None = None
    cache_salt: str | None = None  # only requests with the same one share prefixes

    def __post_init__(self) -> None:
        self._check_numbers()
        for name in (
            "include_stop_str_in_output",
            "ignore_eos",
            "skip_special_tokens",
            "enable_latency_breakdown",
        ):
            checks.flag(name, getattr(self, name))
        if self.adapter is not None and not (isinstance(self.adapter, str) and self.adapter):
            raise ValueError(f"`adapter` must be a loaded adapter's name, but is {repr(self.adapter)[:40]}.")
        self._check_salt()
        self._check_structure()
        # Copies, so that a caller who reuses a list cannot change a running request.
        for name, value in self._collections().items():
            object.__setattr__(self, name, value or None)

    def _check_salt(self) -> None:
        """The message leaves the value out, since a salt is a secret."""
        if self.cache_salt is None:
            return
        if not isinstance(self.cache_salt, str) or not self.cache_salt:
            raise ValueError("`cache_salt` must be a non-empty string.")
        checks.strings("cache_salt", self.cache_salt)

    def _check_structure(self) -> None:
        if self.structured_outputs is None:
            return
        if self.ignore_eos:
            raise ValueError("`ignore_eos` cannot go with structured output, whose text ends with EOS.")
        if not isinstance(self.structured_outputs, CompiledGrammar):
            object.__setattr__(self, "structured_outputs", checked_constraint(self.structured_outputs))

    def _check_numbers(self) -> None:
        for name in filter(REQUEST_RANGES.__contains__, vars(self)):
            value = getattr(self, name)
            allowed = REQUEST_RANGES[name]
            if name == "max_tokens" and self.prompt_logprobs is not None:
                allowed = allowed._replace(low=0)  # the request then only scores its prompt
            if value is not None or name not in ("seed", "logprobs", "prompt_logprobs", "max_tokens"):
                allowed.check(name, value)
        checks.integer(
            "min_tokens", self.min_tokens, 0, 2**30 if self.max_tokens is None else self.max_tokens
        )
        if self.prompt_logprobs_start and self.prompt_logprobs is None:
            raise ValueError("`prompt_logprobs_start` needs `prompt_logprobs`.")

    def _collections(self) -> dict[str, Any]:
        stop = checks.strings("stop", self.stop)
        processors = self.logits_processors or ()
        if len(stop) > MAX_STOP_STRINGS or any(len(text) > MAX_STOP_LENGTH for text in stop):
            raise ValueError(f"`stop` may hold {MAX_STOP_STRINGS} strings of {MAX_STOP_LENGTH} characters.")
        if not isinstance(processors, Sequence) or not all(map(callable, processors)):
            raise ValueError("`logits_processors` must be a list of callables.")
        return {
            "stop": stop,
            "bad_words": checks.strings("bad_words", self.bad_words),
            "stop_token_ids": checks.token_ids("stop_token_ids", self.stop_token_ids),
            "logit_bias": checks.logit_bias(self.logit_bias),
            "logits_processors": tuple(processors),
        }
