"""OpenAI's request bodies. Each field is honoured, has no bearing on the answer, or is refused by name."""

import re
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from ..params import MAX_RULES, SamplingParams
from .errors import ApiError, invalid, unsupported
from .limits import MAX_MESSAGES, MAX_PROMPTS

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
# Clients often send these with a value that asks for nothing. Those values are listed, and pass.
_UNSUPPORTED: dict[str, list[Any]] = {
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
# SamplingParams has these under the same names, and checks their ranges.
_SAME_NAME = {
    *("n", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "min_tokens", "ignore_eos"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "no_repeat_ngram_size"),
}


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    ignored: ClassVar[set[str]] = _NO_BEARING

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_fields(cls, fields: Any) -> Any:
        """Null means the default, everywhere."""
        if not isinstance(fields, dict):
            return fields
        for name, idle in _UNSUPPORTED.items():
            if fields.get(name) not in (None, *idle):
                raise unsupported(name)
        dropped = cls.ignored | _UNSUPPORTED.keys()
        return {name: value for name, value in fields.items() if value is not None and name not in dropped}


class Message(_Object):
    # Clients send an earlier answer back whole.
    ignored: ClassVar[set[str]] = {"annotations", "refusal"}

    role: Literal["system", "developer", "user", "assistant"]
    content: str
    name: str | None = Field(None, pattern=r"^[\w .@'-]{0,64}$")

    @model_validator(mode="before")
    @classmethod
    def _allow_a_turn_without_text(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("role") == "assistant" and fields.get("content") is None:
            return {**fields, "content": ""}
        return fields

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        return "".join(map(_part_text, content)) if isinstance(content, list) else content

    def for_template(self) -> dict[str, str]:
        """Open models' templates know OpenAI's developer role by its older name."""
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role}


class StreamOptions(_Object):
    include_usage: bool = False


class WebLlmOptions(_Object):
    enable_latency_breakdown: bool = False


class Body(_Object):
    """What both endpoints take. The types are checked here, and the ranges by `SamplingParams`."""

    prompt_field: ClassVar[str]
    default_max_tokens: ClassVar[int | None]
    alternatives_field: ClassVar[str]

    model: str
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
    enable_latency_breakdown: bool = False
    extra_body: WebLlmOptions = WebLlmOptions()  # where WebLLM's clients put that switch

    @property
    def include_usage(self) -> bool:
        return self.stream_options is not None and self.stream_options.include_usage

    @property
    def wants_breakdown(self) -> bool:
        return self.enable_latency_breakdown or self.extra_body.enable_latency_breakdown

    def prompts(self) -> list[Any]:
        raise NotImplementedError

    def alternatives(self) -> int | None:
        """How many to list beside each token's log-probability. None if that is not wanted."""
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        """The SamplingParams fields that the client set."""
        given = self._given()
        if self.top_p == 0:  # it leaves the likeliest token only, which the greedy sampler finds for less
            given |= {"top_p": 1.0, "temperature": 0.0}
        return given

    def check_ranges(self) -> None:
        """Before the request takes places in the queue, or the tokenizer's time."""
        settings: dict[str, Any] = {"max_tokens": None, **self._given()}
        try:
            SamplingParams(**settings)
        except ValueError as error:
            raise invalid(
                error, {"max_tokens": self._length_field, "logprobs": self.alternatives_field}
            ) from None

    @property
    def _length_field(self) -> str:
        return "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"

    def _given(self) -> dict[str, Any]:
        given = self.model_dump(include=_SAME_NAME, exclude_none=True) | {
            "max_tokens": getattr(self, self._length_field),
            "logit_bias": self.logit_bias,
            "logprobs": self.alternatives(),
            "enable_latency_breakdown": self.wants_breakdown or None,
        }
        return {name: value for name, value in given.items() if value is not None}

    @field_validator("stop", mode="before")
    @classmethod
    def _list_stops(cls, stop: Any) -> Any:
        """Forms send an empty string for a box left blank."""
        stops = [stop] if isinstance(stop, str) else stop
        return [text for text in stops if text != ""] if isinstance(stops, list) else stops

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _read_biases(cls, biases: Any) -> dict[int, float]:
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
            raise _needs("stream_options", "`stream` to be true")
        if self.wants_breakdown and self.stream and not self.include_usage:
            raise _needs("enable_latency_breakdown", "`stream_options.include_usage` in a stream")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise _needs("max_tokens", "to equal `max_completion_tokens`, or to be left out")
        return self


class ChatBody(Body):
    prompt_field: ClassVar[str] = "messages"
    default_max_tokens: ClassVar[int | None] = None
    alternatives_field: ClassVar[str] = "top_logprobs"

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: int = 0

    def prompts(self) -> list[Any]:
        return [[message.for_template() for message in self.messages]]

    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @model_validator(mode="after")
    def _check_logprobs(self) -> "ChatBody":
        if self.top_logprobs and not self.logprobs:
            raise _needs("top_logprobs", "`logprobs` to be true")
        return self


class TextBody(Body):
    prompt_field: ClassVar[str] = "prompt"
    default_max_tokens: ClassVar[int | None] = 16
    alternatives_field: ClassVar[str] = "logprobs"

    prompt: list[Any]
    logprobs: int | None = None

    def prompts(self) -> list[Any]:
        return self.prompt

    def alternatives(self) -> int | None:
        return self.logprobs

    @field_validator("prompt", mode="before")
    @classmethod
    def _list_prompts(cls, prompt: Any) -> list[Any]:
        prompts = [prompt] if _is_prompt(prompt) else prompt
        if not isinstance(prompts, list) or len(prompts) > MAX_PROMPTS or not all(map(_is_prompt, prompts)):
            raise ValueError(
                f"it must be text, a list of token ids, or a list of up to {MAX_PROMPTS} of those"
            )
        return prompts


B = TypeVar("B", bound=Body)


def parse(kind: type[B], fields: dict[str, Any]) -> B:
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


def _part_text(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if isinstance(kind, str) and kind != "text":
        message = f"Content parts of type `{kind[:64]}` are not supported, only `text`."
        raise ApiError(400, message, "messages", "unsupported_value")
    if kind != "text" or not isinstance(part.get("text"), str):
        raise ValueError('each part must be {"type": "text", "text": "..."}')
    return part["text"]


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(item) is int for item in value))


def _needs(param: str, what: str) -> ApiError:
    return ApiError(400, f"`{param}` needs {what}.", param, "invalid_value")
