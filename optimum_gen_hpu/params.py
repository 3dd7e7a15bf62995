"""One request's settings, and the limits on settings. Each range is declared once, here."""

import functools
import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from optimum_gen_hpu import checks

# The engine's device tables have these fixed sizes, so that no request causes a capture.
MAX_STOP_IDS = 32
MAX_RULES = 1024  # bias entries, bad words and the bans of `min_tokens` together
MAX_BAD_WORD_TOKENS = 17
MAX_NGRAM_SIZE = 16

MAX_DRAFT_TOKENS = 32
DEFAULT_IMAGE_TOKENS = 16384  # the most that Qwen's processors make of an image, however large it is
DEFAULT_ASSISTANT_TOKENS = 4  # a good draft model has three in four accepted, so a fifth seldom counts
LONGEST_MATCH = 8  # of prompt lookup, unless `max_matching_ngram_size` says otherwise
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024

MAX_GRAMMAR_CHARACTERS = 2**19  # OpenAI allows the names and values of a schema 120,000
# A programming language has a few hundred rules. The time to compile a chain grows with its square.
MAX_GRAMMAR_RULES = 512
MAX_GBNF_CHARACTERS = 2**16  # GBNF is converted in Python, which shares the GIL with the steps
MAX_SCHEMA_NESTING = 100
# An object's time to compile grows with the square of its properties. OpenAI allows 5,000, none optional.
MAX_PROPERTIES = 5000
MAX_OPTIONAL_PROPERTIES = 1000
MAX_PATTERN_OPERATORS = 10_000  # a run of so many optional parts takes 200 MB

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


# These hold for `generate()`, the engine, the server and the flags alike.
RANGES = {
    "n": Range(1, 128, whole=True),
    "temperature": Range(0, checks.LARGEST),
    "top_k": Range(-1, whole=True),
    "top_p": Range(0, 1),
    "min_p": Range(0, 1),
    "repetition_penalty": Range(0, checks.LARGEST, above_low=True),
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
    "kv_offload_bytes": Range(0, whole=True),
    "block_size": Range(1, whole=True),
    "max_image_tokens": Range(0, whole=True),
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


class CompiledGrammar:
    """`structured_outputs` may be one of these, so that a server can compile on a thread of its own."""


class TokenSet(frozenset[int]):
    """Checked `allowed_token_ids`. Requests can share one, and with it the work on a long list."""

    @classmethod
    def of(cls, ids: object) -> "TokenSet":
        checked = ids if isinstance(ids, cls) else cls(checks.token_ids("allowed_token_ids", ids))
        if not checked:
            raise ValueError("`allowed_token_ids` must have at least one id.")
        return checked

    @functools.cached_property
    def largest(self) -> int:
        return max(self)

    @functools.cached_property
    def mask(self) -> np.ndarray:
        """int32, with a bit set for each id. It ends with the word of the largest."""
        bits = np.zeros((self.largest // 32 + 1) * 32, bool)
        bits[list(self)] = True
        return np.packbits(bits, bitorder="little").view("<i4")


_FLAGS = ("include_stop_str_in_output", "ignore_eos", "skip_special_tokens", "enable_latency_breakdown")
_MAY_BE_NONE = ("seed", "logprobs", "prompt_logprobs", "max_tokens")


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
    allowed_token_ids: Collection[int] | None = None
    priority: int = 0  # the lower goes first

    def __post_init__(self) -> None:
        self._check_numbers()
        for name in _FLAGS:
            checks.flag(name, getattr(self, name))
        if self.adapter is not None and not (isinstance(self.adapter, str) and self.adapter):
            raise ValueError(f"`adapter` must be a loaded adapter's name, but is {repr(self.adapter)[:40]}.")
        self._check_salt()
        self._check_structure()
        if self.allowed_token_ids is not None:
            object.__setattr__(self, "allowed_token_ids", TokenSet.of(self.allowed_token_ids))
        # Keep copies, so that a caller who reuses a list cannot change a running request.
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
        if self.allowed_token_ids is not None:
            raise ValueError("`allowed_token_ids` cannot go with structured output or enforced tool calls.")
        if not isinstance(self.structured_outputs, CompiledGrammar):
            object.__setattr__(self, "structured_outputs", checked_constraint(self.structured_outputs))

    def _check_numbers(self) -> None:
        for name in filter(REQUEST_RANGES.__contains__, vars(self)):
            value = getattr(self, name)
            allowed = REQUEST_RANGES[name]
            if name == "max_tokens" and self.prompt_logprobs is not None:
                allowed = allowed._replace(low=0)  # the request then only scores its prompt
            if value is not None or name not in _MAY_BE_NONE:
                allowed.check(name, value)
        most = 2**30 if self.max_tokens is None else self.max_tokens
        checks.integer("min_tokens", self.min_tokens, 0, most)
        checks.integer("priority", self.priority, -(2**63), 2**63 - 1)
        if self.prompt_logprobs_start and self.prompt_logprobs is None:
            raise ValueError("`prompt_logprobs_start` needs `prompt_logprobs`.")

    def _collections(self) -> dict[str, object]:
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


_KINDS = ("json", "regex", "choice", "grammar", "json_object")
_JSON_OPTIONS = ("whitespace_pattern", "disable_any_whitespace")
_NAME = "structured_outputs"


def checked_constraint(given: object) -> dict[str, Any]:
    """Checks `structured_outputs`, and returns a copy in plain JSON values with any schema parsed."""
    if not isinstance(given, Mapping):
        raise ValueError(
            f"`{_NAME}` must be a mapping such as {{'json': schema}}, not {type(given).__name__}."
        )
    # vLLM's clients send every key, and null or false for those that they do not mean.
    fields = {key: value for key, value in given.items() if value is not None and value is not False}
    for key in fields:
        if key not in (*_KINDS, *_JSON_OPTIONS):
            raise ValueError(f"`{_NAME}` does not support the key {str(key)[:40]!r}.")
    kinds = [kind for kind in _KINDS if kind in fields]
    if len(kinds) != 1:
        raise ValueError(f"`{_NAME}` needs exactly one of {', '.join(_KINDS)}, but has {len(kinds)}.")
    if "json" in fields:
        fields["json"] = _schema(fields["json"])
    text = _as_json(fields)
    check_grammar_size(_NAME, text)
    fields = json.loads(text)
    if checks.is_nested_beyond(fields, MAX_SCHEMA_NESTING):
        raise ValueError(f"`{_NAME}` is nested more than {MAX_SCHEMA_NESTING} levels deep.")
    _check_values(fields, kinds[0])
    return fields


def check_grammar_size(name: str, text: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(
            f"`{name}` has {len(text)} characters as JSON; the limit is {MAX_GRAMMAR_CHARACTERS}."
        )


def _schema(schema: object) -> dict[str, object]:
    if isinstance(schema, str):
        try:
            schema = json.loads(schema)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"`{_NAME}` has a schema that is not valid JSON: {error}.") from None
    if not isinstance(schema, Mapping):
        raise ValueError(
            f"`{_NAME}` needs a JSON schema under 'json', as a mapping or a string. For a pydantic model, "
            "pass its model_json_schema()."
        )
    return dict(schema)


def _as_json(fields: Mapping[str, object]) -> str:
    try:
        text = json.dumps(fields, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"`{_NAME}` must hold JSON values only: {error}.") from None
    return checks.strings(_NAME, text)[0]


def _check_values(fields: Mapping[str, object], kind: str) -> None:
    for key in ("regex", "grammar", "whitespace_pattern"):
        if key in fields and not (isinstance(fields[key], str) and fields[key]):
            raise ValueError(f"`{_NAME}` needs a non-empty string under {key!r}.")
    for key in ("json_object", "disable_any_whitespace"):
        if fields.get(key, True) is not True:
            raise ValueError(f"`{_NAME}` needs true or false under {key!r}.")
    choices = fields.get("choice", [""])
    if not (isinstance(choices, list) and choices and all(isinstance(text, str) for text in choices)):
        raise ValueError(f"`{_NAME}` needs a non-empty list of strings under 'choice'.")
    options = [key for key in _JSON_OPTIONS if key in fields]
    if len(options) > kind.startswith("json"):
        raise ValueError(f"`{_NAME}` takes one of {' and '.join(_JSON_OPTIONS)}, and only for JSON.")
