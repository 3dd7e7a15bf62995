"""What request bodies share. Each field is honoured, has no bearing on the answer, or is refused by name."""

import functools
import re
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SkipValidation,
    ValidationError,
    field_validator,
    model_validator,
)

from optimum_gen_hpu.params import MAX_RULES, MAX_STOP_IDS, SamplingParams, checked_constraint
from optimum_gen_hpu.text.formats.parts import Json

from .errors import ApiError, invalid, needs, unsupported
from .limits import MAX_BAD_WORD_LENGTH, MAX_PROMPTS

_NO_BEARING = {
    "include_obfuscation",
    "metadata",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# These are refused unless an object declares them. Clients often send one with a value that asks for nothing,
# so the values listed here pass.
_UNSUPPORTED: dict[str, list[object]] = {
    "audio": [],
    "best_of": [1],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "modalities": [["text"]],
    "moderation": [],
    "reasoning_effort": ["none"],
    "response_format": [{"type": "text"}],
    "suffix": [""],
    "tool_calls": [[]],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "verbosity": ["medium"],
    "web_search_options": [],
    # Routers add these to each request that they pass on.
    "continue_final_message": [False],
    "include_reasoning": [True],
    "no_stop_trim": [False],
    "return_hidden_states": [False],
    "separate_reasoning": [True],
    "skip_special_tokens": [True],
    "stream_reasoning": [True],
}


class RequestObject(BaseModel):
    """A JSON object in a request. `ignored` and `refused` name the fields that it does not declare."""

    model_config = ConfigDict(strict=True, extra="forbid")
    ignored: ClassVar[set[str]] = _NO_BEARING
    refused: ClassVar[dict[str, list[object]]] = _UNSUPPORTED

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_fields(cls, fields: object) -> object:
        """A field that is null takes its default."""
        if not isinstance(fields, dict):
            return fields
        dropped = (cls.ignored | cls.refused.keys()) - cls.model_fields.keys()
        for name, idle in cls.refused.items():
            if name in dropped and fields.get(name) not in (None, *idle):
                raise unsupported(name)
        return {name: value for name, value in fields.items() if value is not None and name not in dropped}

    def check_ranges(self) -> None:
        """Runs after validation, when every field has the right type."""


T = TypeVar("T", bound=RequestObject)


def parse(kind: type[T], fields: Json) -> T:
    try:
        body = kind.model_validate(fields)
    except ValidationError as error:
        raise _refusal(error) from None
    body.check_ranges()
    return body


def _refusal(error: ValidationError) -> ApiError:
    first = error.errors(include_input=False, include_url=False)[0]
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in first["loc"])[1:]
    if first["type"] == "missing":
        return ApiError(400, f"`{path}` is required.", path, "missing_required_parameter")
    if first["type"] == "extra_forbidden":
        return ApiError(400, f"`{path}` is not a field that this server knows.", path, "unknown_parameter")
    reason = "it must be an object" if first["type"] == "model_type" else first["msg"]
    return ApiError(
        400, f"`{path}` is invalid: {reason.removeprefix('Value error, ')}.", path, "invalid_value"
    )


# SamplingParams has these under the same names, and checks their ranges.
_SAME_NAME = {
    *("n", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "min_tokens", "ignore_eos"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "no_repeat_ngram_size"),
    *("stop_token_ids", "skip_special_tokens", "include_stop_str_in_output", "bad_words"),
    *("cache_salt", "prompt_logprobs"),
}
_GUIDED_KINDS = ("json", "regex", "choice", "grammar")


class JsonSchema(RequestObject):
    ignored: ClassVar[set[str]] = {"strict"}  # a schema is always enforced

    name: str | None = None
    description: str | None = None
    definition: Json = Field(alias="schema")


class ResponseFormat(RequestObject):
    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: JsonSchema | None = None
    value: object = None  # huggingface_hub's client puts a schema or a pattern here

    @model_validator(mode="after")
    def _check_schema(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('`json_schema` goes with the type "json_schema", which needs it')
        if self.type != "json_object" and (self.type in ("json", "regex")) != (self.value is not None):
            raise ValueError('`value` goes with the types "json" and "regex", which need it')
        return self

    def constraint(self) -> Json | None:
        if self.json_schema is not None:
            return {"json": self.json_schema.definition}
        if self.value is not None:
            return {"regex" if self.type == "regex" else "json": self.value}
        return {"json_object": True} if self.type == "json_object" else None


class StreamOptions(RequestObject):
    include_usage: bool = False


class WebLlmOptions(RequestObject):
    enable_latency_breakdown: bool = False


class Body(RequestObject):
    """A request for new text. Its types are checked here, and its ranges by `SamplingParams`."""

    # The protocol's names for the prompt and for the count of top log-probabilities, which errors cite.
    prompt_field: ClassVar[str]
    top_logprobs_field: ClassVar[str] = "top_logprobs"
    default_max_tokens: ClassVar[int | None] = None  # None fills the context

    model: str = ""  # empty means the served model
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: int = 1
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = Field(None, le=2)  # OpenAI's own limit, which the library does not have
    top_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    stop: list[str] | None = Field(None, fail_fast=True)
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = None
    min_tokens: int | None = None
    ignore_eos: bool = False
    stop_token_ids: list[int] | None = Field(None, max_length=MAX_STOP_IDS, fail_fast=True)
    bad_words: list[str] | None = Field(None, max_length=MAX_RULES, fail_fast=True)
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    cache_salt: str | None = None
    prompt_logprobs: int | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: Json | None = None
    # vLLM's older names for the keys of `structured_outputs`.
    guided_json: object = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = Field(None, fail_fast=True)
    guided_grammar: str | None = None
    enable_latency_breakdown: bool = False
    extra_body: WebLlmOptions = WebLlmOptions()  # where WebLLM's clients put that switch

    @property
    def include_usage(self) -> bool:
        return self.stream_options is not None and self.stream_options.include_usage

    @property
    def wants_breakdown(self) -> bool:
        return self.enable_latency_breakdown or self.extra_body.enable_latency_breakdown

    @property
    def prompt_count(self) -> int:
        return 1

    @functools.cached_property
    def constraint(self) -> tuple[str, Json] | None:
        """The name of the field that asks for structured output, and the constraint that it gives."""
        given = {field: value for field, value in self._constraints().items() if value is not None}
        if len(given) > 1:
            first, second, *_ = given
            raise ApiError(400, f"Give either `{first}` or `{second}`, not both.", second, "invalid_value")
        for field, value in given.items():
            try:
                return field, checked_constraint(value)
            except ValueError as error:
                raise invalid(error, {"structured_outputs": field}) from None
        return None

    def _constraints(self) -> dict[str, Json | None]:
        guided = {kind: getattr(self, f"guided_{kind}") for kind in _GUIDED_KINDS}
        return {
            "response_format": self.response_format.constraint() if self.response_format else None,
            "structured_outputs": self.structured_outputs,
            **{f"guided_{kind}": {kind: value} for kind, value in guided.items() if value is not None},
        }

    def top_logprobs_count(self) -> int | None:
        """How many alternatives to list beside each token. None turns log-probabilities off."""
        return None

    def settings(self) -> dict[str, Any]:
        """The SamplingParams fields that the client set."""
        given = self._given()
        if self.top_p == 0:  # only the likeliest token is left, and greedy decoding is cheaper
            given |= {"top_p": 1.0, "temperature": 0.0}
        return given

    def check_ranges(self) -> None:
        """Refuses bad settings before the request takes places in the queue or the tokenizer's time."""
        settings: dict[str, Any] = {"max_tokens": None, **self._given()}
        try:
            SamplingParams(**settings)
        except ValueError as error:
            names = {"max_tokens": self._length_field, "logprobs": self.top_logprobs_field}
            raise invalid(error, names) from None

    @property
    def _length_field(self) -> str:
        return "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"

    def _given(self) -> dict[str, Any]:
        given = self.model_dump(include=_SAME_NAME, exclude_none=True) | {
            "max_tokens": getattr(self, self._length_field),
            "logit_bias": self.logit_bias,
            "logprobs": self.top_logprobs_count(),
            "enable_latency_breakdown": self.wants_breakdown or None,
        }
        return {name: value for name, value in given.items() if value is not None}

    @field_validator("stop", mode="before")
    @classmethod
    def _list_stops(cls, stop: object) -> object:
        """Forms send an empty string for a box left blank."""
        stops = [stop] if isinstance(stop, str) else stop
        return [text for text in stops if text != ""] if isinstance(stops, list) else stops

    @field_validator("bad_words")
    @classmethod
    def _check_words(cls, words: list[str]) -> list[str]:
        if any(len(word) > MAX_BAD_WORD_LENGTH for word in words):
            raise ValueError(f"each may have {MAX_BAD_WORD_LENGTH} characters")
        return words

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _read_biases(cls, biases: object) -> dict[int, float]:
        if not isinstance(biases, dict) or len(biases) > MAX_RULES:
            raise ValueError(f"it must be an object of at most {MAX_RULES} entries")
        if not all(re.fullmatch("[0-9]{1,10}", key) for key in biases):
            raise ValueError("its keys must be token ids")
        if not all(type(bias) in (int, float) and abs(bias) <= 100 for bias in biases.values()):
            raise ValueError("its values must be numbers from -100 to 100")
        return {int(key): bias for key, bias in biases.items()}

    @model_validator(mode="after")
    def _check_together(self) -> "Body":
        if self.stream_options is not None and not self.stream:
            raise needs("stream_options", "`stream` to be true")
        if self.wants_breakdown and self.stream and not self.include_usage:
            raise needs("enable_latency_breakdown", "`stream_options.include_usage` in a stream")
        if self.prompt_logprobs is not None and self.stream:
            raise needs("prompt_logprobs", "`stream` to be false")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise needs("max_tokens", "to equal `max_completion_tokens`, or to be left out")
        return self


class TextBody(Body):
    """A request that continues prompts as they are. `Conversation` is the other kind of body."""

    prompt_field: ClassVar[str] = "prompt"

    prompt: SkipValidation[list[str | list[int]]]
    add_special_tokens: bool = True

    @property
    def prompt_count(self) -> int:
        return len(self.prompt)

    @property
    def wants_offsets(self) -> bool:
        """Whether the reply shows where each token of a prompt begins."""
        return False

    @field_validator("prompt", mode="before")
    @classmethod
    def _list_prompts(cls, prompt: object) -> object:
        prompts = [prompt] if _is_prompt(prompt) else prompt
        if not isinstance(prompts, list) or len(prompts) > MAX_PROMPTS or not all(map(_is_prompt, prompts)):
            raise ValueError(
                f"it must be text, a list of token ids, or a list of up to {MAX_PROMPTS} of those"
            )
        return prompts


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(item) is int for item in value))
