"""The body of `/v1/responses`. Nothing is stored, so each request brings its whole conversation."""

from typing import Any, ClassVar, Literal

from pydantic import Field, SkipValidation, field_validator, model_validator

from optimum_gen_hpu.text.formats.parts import Json

from .conversation import (
    Conversation,
    Effort,
    Function,
    Image,
    Parts,
    ToolType,
    call_for_template,
    read_parts,
    turn,
)
from .errors import ApiError, unsupported
from .fields import Object, unsupported_type
from .limits import MAX_MESSAGES, MAX_TOOLS

NOTHING_IS_STORED = "This server stores no responses or conversations. Send the earlier items in `input`."
_NEED_STORAGE = ("previous_response_id", "conversation", "background", "store", "prompt")
_REQUIRED = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "reasoning": (),
}
_TEXT_KEYS = {"input_text": "text", "output_text": "text", "reasoning_text": "text", "refusal": "refusal"}


class Item(Object):
    # Clients send an earlier response's items back whole.
    ignored: ClassVar[set[str]] = {
        "id",
        "status",
        "phase",
        "summary",
        "encrypted_content",
        "parsed_arguments",
    }

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: SkipValidation[Parts] = Field(default_factory=list)
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: SkipValidation[Parts] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _check_type(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        kind = fields.get("type") or ("item_reference" if set(fields) <= {"id", "type"} else "message")
        if kind == "item_reference":
            raise _not_stored("input", "item_reference")
        if not isinstance(kind, str) or kind not in _REQUIRED:
            raise unsupported_type("input", "an item", kind, ", ".join(f"`{known}`" for known in _REQUIRED))
        for name in _REQUIRED[kind]:
            if fields.get(name) is None:
                raise ValueError(f"an item of type `{kind}` needs `{name}`")
        return fields

    @field_validator("content", "output", mode="before")
    @classmethod
    def _read_parts(cls, content: object) -> Parts:
        return read_parts(content, _read_part)

    @model_validator(mode="after")
    def _check_images(self) -> "Item":
        may_have_some = (self.type, self.role) == ("message", "user")
        if any(
            isinstance(part, Image) for part in (self.output if may_have_some else self.content + self.output)
        ):
            raise ValueError("only a user's message may have an image")
        return self


class FunctionTool(ToolType, Function):
    """Unlike a chat's, it has its function's fields beside its type."""


class TextFormat(Object):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is always enforced
    definition: Json | None = Field(None, alias="schema")

    @model_validator(mode="after")
    def _check_schema(self) -> "TextFormat":
        if (self.type == "json_schema") != (self.definition is not None and self.name is not None):
            raise ValueError('`name` and `schema` go with the type "json_schema", which needs both')
        return self

    def constraint(self) -> Json | None:
        if self.type == "json_schema":
            return {"json": self.definition}
        return {"json_object": True} if self.type == "json_object" else None


class Text(Object):
    format: TextFormat = TextFormat.model_validate({})


class Reasoning(Object):
    ignored: ClassVar[set[str]] = {"summary", "generate_summary"}  # the reasoning itself comes back

    effort: Effort | None = None


class ResponsesBody(Conversation):
    prompt_field: ClassVar[str] = "input"
    alternatives_field: ClassVar[str] = "top_logprobs"
    # `max_tool_calls` counts only the calls of built-in tools.
    ignored: ClassVar[set[str]] = Conversation.ignored | {*_NEED_STORAGE, "max_tool_calls"}
    refused: ClassVar[dict[str, list[Any]]] = Conversation.refused | {
        "context_management": [[]],
        "include": [[], ["reasoning.encrypted_content"]],  # it comes back in the clear
        "top_logprobs": [0],
        "truncation": ["disabled"],
    }

    input: list[Item] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    instructions: str | None = None
    tools: list[FunctionTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    max_output_tokens: int | None = None
    metadata: dict[str, str] = Field(default_factory=dict)

    @property
    def include_usage(self) -> bool:
        return True

    def turns(self) -> list[Json]:
        """What the model wrote in one go is several items, and one turn."""
        turns = [turn("system", [self.instructions])] if self.instructions else []
        for item in self.input:
            last = turns[-1] if turns and turns[-1]["role"] == "assistant" else None
            if item.type == "function_call_output":
                turns.append(turn("tool", item.output) | {"tool_call_id": item.call_id})
            elif item.type == "reasoning":
                turns.append(
                    turn("assistant", []) | {"reasoning_content": turn("assistant", item.content)["content"]}
                )
            elif item.type == "function_call":
                if last is None:
                    turns.append(turn("assistant", []))
                call = call_for_template(item.call_id, item.name, item.arguments)
                turns[-1].setdefault("tool_calls", []).append(call)
            elif item.role == "assistant" and last is not None and not last["content"]:
                last |= turn("assistant", item.content)
            else:
                turns.append(turn(item.role, item.content))
        return turns

    def functions(self) -> list[Function]:
        return list(self.tools)

    def effort(self) -> tuple[str, Effort] | None:
        return ("reasoning.effort", self.reasoning.effort) if self.reasoning.effort else None

    def alternatives(self) -> int | None:
        return None

    @property
    def _length_field(self) -> str:
        return "max_output_tokens"

    def _constraints(self) -> dict[str, Json | None]:
        return {"text.format": self.text.format.constraint(), **super()._constraints()}

    @model_validator(mode="before")
    @classmethod
    def _refuse_by_name(cls, fields: Any) -> Any:
        for name in filter(fields.get, _NEED_STORAGE):
            raise _not_stored(name, name)
        # A response has no place for what these would give, or has a name of its own for them.
        for name in ("n", "prompt_logprobs", "max_tokens", "max_completion_tokens"):
            if fields.get(name) is not None and (name, fields[name]) != ("n", 1):
                raise unsupported(name)
        return fields

    @field_validator("input", mode="before")
    @classmethod
    def _list_items(cls, given: object) -> object:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given


def _not_stored(param: str, name: str) -> ApiError:
    return ApiError(400, f"`{name}` is not supported. {NOTHING_IS_STORED}", param, "unsupported_parameter")


def _read_part(part: Any) -> str | Image:
    kind = part.get("type") if isinstance(part, dict) else None
    if not isinstance(kind, str):
        raise ValueError("each part must be an object with a `type`")
    if kind != "input_image" and kind not in _TEXT_KEYS:
        raise unsupported_type(
            "input", "a content part", kind, "`input_text`, `output_text` and `input_image`"
        )
    key = _TEXT_KEYS.get(kind, "image_url")
    if not isinstance(part.get(key), str):
        raise ValueError(f"a part of type `{kind}` needs a string as `{key}`")
    return Image(part[key]) if kind == "input_image" else part[key]
