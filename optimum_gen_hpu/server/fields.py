"""A request's objects. Each field is honoured, has no bearing on the answer, or is refused by name."""

from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from .errors import ApiError, unsupported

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
# For an object that does not have them itself. Clients often send them with a value that asks for nothing.
# Those values are listed, and pass.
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


class Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    ignored: ClassVar[set[str]] = _NO_BEARING
    refused: ClassVar[dict[str, list[Any]]] = _UNSUPPORTED

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_fields(cls, fields: Any) -> Any:
        """Null means the default, everywhere."""
        if not isinstance(fields, dict):
            return fields
        dropped = (cls.ignored | cls.refused.keys()) - cls.model_fields.keys()
        for name, idle in cls.refused.items():
            if name in dropped and fields.get(name) not in (None, *idle):
                raise unsupported(name)
        return {name: value for name, value in fields.items() if value is not None and name not in dropped}

    def check_ranges(self) -> None:
        """What is checked once all types are right."""


T = TypeVar("T", bound=Object)


def parse(kind: type[T], fields: dict[str, Any]) -> T:
    try:
        body = kind.model_validate(fields)
    except ValidationError as error:
        raise _refusal(error) from None
    body.check_ranges()
    return body


def needs(param: str, what: str) -> ApiError:
    return ApiError(400, f"`{param}` needs {what}.", param, "invalid_value")


def unsupported_type(param: str, what: str, kind: object, known: str) -> ApiError:
    message = f"`{param}` has {what} of type `{str(kind)[:64]}`, and this server takes only {known}."
    return ApiError(400, message, param, "unsupported_value")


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
