"""What request bodies share. Each field is honoured, has no bearing on the answer, or is named to the client.

A field that we do not know is named as ignored. One that would change the answer is named in a refusal.
"""

import functools
import re
import urllib.parse
from collections.abc import Iterator
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PrivateAttr,
    SkipValidation,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from optimum_gen_hpu.params import MAX_RULES, MAX_STOP_IDS, SamplingParams, TokenSet, checked_constraint
from optimum_gen_hpu.text.formats.parts import Json

from .errors import ApiError, invalid, needs, unsupported
from .fields import CHANGES_THE_ANSWER, LONGEST_NAME, NO_BEARING, KnownNames, Refused
from .limits import MAX_BAD_WORD_LENGTH, MAX_IGNORED_NAMED, MAX_PROMPTS

REQUEST_ID = "[!-~]{1,256}"  # ASCII without blanks
_MOST_COMPARED = 1024  # unknown names of one request, since looking for near misses takes time


class RequestObject(BaseModel):
    """A JSON object in a request."""

    model_config = ConfigDict(strict=True, extra="allow")
    # Fields that it does not declare: those that cannot matter, and those that must not be ignored.
    harmless: ClassVar[set[str]] = set()
    refused: ClassVar[Refused] = {}
    withdrawn: ClassVar[Refused] = {}  # inherited fields that it has no place for

    @model_validator(mode="before")
    @classmethod
    def _screen_fields(cls, fields: object, info: ValidationInfo) -> object:
        """A field that is null takes its default. The context is the set of the unknown names so far."""
        if not isinstance(fields, dict):
            return fields
        declared, known = _names_of(cls)
        kept = {}
        for name, value in fields.items():
            if value is None:
                continue
            if name in declared:
                kept[name] = value
            elif name in cls.refused or name in cls.withdrawn:
                if value not in cls.withdrawn.get(name, cls.refused.get(name, [])):
                    raise unsupported(name, known.meant_by(name) if name in cls.withdrawn else None)
            elif name not in cls.harmless:
                unknown: set[tuple[type, str]] = info.context if info.context is not None else set()
                if (cls, name) not in unknown and len(unknown) < _MOST_COMPARED:
                    unknown.add((cls, name))
                    if meant := known.meant_by(name):
                        raise PydanticCustomError("near_miss", "", {"name": name, "meant": meant})
                kept[name] = value
        return kept

    def take_unknown_fields(self, path: str = "") -> Iterator[str]:
        """Removes them at every depth, and yields their paths."""
        if extra := self.model_extra:
            yield from (path + name for name in extra)
            extra.clear()
        for name, value in vars(self).items():
            if isinstance(value, RequestObject):
                yield from value.take_unknown_fields(f"{path}{name}.")
            elif isinstance(value, list) and value and isinstance(value[0], RequestObject):
                for item in value:
                    yield from item.take_unknown_fields(f"{path}{name}[].")


@functools.cache
def _names_of(kind: type[RequestObject]) -> tuple[set[str], KnownNames]:
    declared = {field.alias or name for name, field in kind.model_fields.items()} - kind.withdrawn.keys()
    return declared, KnownNames(declared)


class RequestBody(RequestObject):
    """The whole of a request's JSON."""

    harmless: ClassVar[set[str]] = NO_BEARING

    model: str = ""  # empty means the served model
    _ignored_fields: list[str] = PrivateAttr(default_factory=list)

    @property
    def ignored_fields(self) -> list[str]:
        """Safe for a header and a log. If there are too many to name, the last is "..."."""
        return self._ignored_fields

    def ignore(self, field: str) -> None:
        """Tells the client that this field has no effect."""
        named = self._ignored_fields
        shown = urllib.parse.quote(field[:LONGEST_NAME], safe="[]")[:LONGEST_NAME]
        if shown not in named and len(named) <= MAX_IGNORED_NAMED:
            named.append(shown if len(named) < MAX_IGNORED_NAMED else "...")

    def check_ranges(self) -> None:
        """Runs after validation, when every field has the right type."""


T = TypeVar("T", bound=RequestBody)


def parse(kind: type[T], fields: Json) -> T:
    """Raises ApiError."""
    unknown: set[tuple[type, str]] = set()
    try:
        body = kind.model_validate(fields, context=unknown)
    except ValidationError as error:
        raise _refusal(error) from None
    if unknown:
        for path in list(dict.fromkeys(body.take_unknown_fields()))[: MAX_IGNORED_NAMED + 1]:
            body.ignore(path)
    body.check_ranges()
    return body


def _refusal(error: ValidationError) -> ApiError:
    first = error.errors(include_input=False, include_url=False)[0]
    steps = (*first["loc"], first["ctx"]["name"]) if first["type"] == "near_miss" else first["loc"]
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:LONGEST_NAME]}" for step in steps)[1:]
    if first["type"] == "missing":
        return ApiError(400, f"`{path}` is required.", path, "missing_required_parameter")
    if first["type"] == "near_miss":
        message = f"`{path}` is not a field that this server knows. Did you mean `{first['ctx']['meant']}`?"
        return ApiError(400, message, path, "unknown_parameter")
    reason = "it must be an object" if first["type"] == "model_type" else first["msg"]
    return ApiError(
        400, f"`{path}` is invalid: {reason.removeprefix('Value error, ')}.", path, "invalid_value"
    )


# SamplingParams has these under the same names, and checks their ranges.
_SAME_NAME = {
    *("n", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "min_tokens", "ignore_eos"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "no_repeat_ngram_size"),
    *("stop_token_ids", "skip_special_tokens", "include_stop_str_in_output", "bad_words"),
    *("cache_salt", "prompt_logprobs", "priority"),
}
_GUIDED_KINDS = ("json", "regex", "choice", "grammar")


class JsonSchema(RequestObject):
    harmless: ClassVar[set[str]] = {"strict"}  # a schema is always enforced

    name: str | None = None
    description: str | None = None
    definition: Json = Field(alias="schema")


class ResponseFormat(RequestObject):
    refused: ClassVar[Refused] = {"schema": []}  # where some servers take it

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
    harmless: ClassVar[set[str]] = {"include_obfuscation"}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class WebLlmOptions(RequestObject):
    enable_latency_breakdown: bool = False


class Body(RequestBody):
    """A request for new text. Its types are checked here, and its ranges by `SamplingParams`."""

    refused: ClassVar[Refused] = CHANGES_THE_ANSWER
    # The protocol's names for the prompt and for the count of top log-probabilities, which errors cite.
    prompt_field: ClassVar[str]
    top_logprobs_field: ClassVar[str] = "top_logprobs"
    default_max_tokens: ClassVar[int | None] = None  # None fills the context
    shortens_to_fit: ClassVar[bool] = False  # the client's `max_tokens` may exceed the room that is left

    request_id: str | None = Field(None, pattern=f"^{REQUEST_ID}$")
    priority: int = 0
    return_token_ids: bool = False
    truncate_prompt_tokens: int | None = None  # -1 keeps as many as fit
    allowed_token_ids: list[int] | None = Field(None, fail_fast=True)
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
    def continuous_usage(self) -> bool:
        return self.stream_options is not None and self.stream_options.continuous_usage_stats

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

    @functools.cached_property
    def _allowed(self) -> TokenSet | None:
        """The request's prompts all share it, since it may be as large as the vocabulary."""
        return None if self.allowed_token_ids is None else TokenSet.of(self.allowed_token_ids)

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
        try:
            settings: dict[str, Any] = {"max_tokens": None, **self._given()}
            SamplingParams(**settings)
        except ValueError as error:
            names = {name: field.alias or name for name, field in type(self).model_fields.items()}
            names |= {"max_tokens": self._length_field, "logprobs": self.top_logprobs_field}
            raise invalid(error, names) from None

    @property
    def _length_field(self) -> str:
        return "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"

    def _given(self) -> dict[str, Any]:
        given = self.model_dump(include=_SAME_NAME, exclude_none=True) | {
            "max_tokens": getattr(self, self._length_field),
            "logit_bias": self.logit_bias,
            "allowed_token_ids": self._allowed,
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

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _check_kept(cls, kept: int) -> int:
        if kept < 1 and kept != -1:
            raise ValueError("it must be at least 1, or -1 for as many as fit")
        return kept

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
        if misplaced := sorted(type(self).model_fields.keys() & (self.extra_body.model_extra or {})):
            raise needs(f"extra_body.{misplaced[0]}", "to be at the top of the body")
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
