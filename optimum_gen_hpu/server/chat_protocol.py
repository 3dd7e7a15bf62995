"""The body of `/v1/chat/completions`."""

from typing import Any, ClassVar, Literal

from pydantic import Field, SkipValidation, field_validator, model_validator

from optimum_gen_hpu.text.formats.parts import Json

from .conversation import (
    Conversation,
    Effort,
    Function,
    Image,
    Parts,
    Role,
    ToolType,
    call_for_template,
    read_parts,
    turn,
)
from .fields import Object, needs, unsupported_type
from .limits import MAX_MESSAGES, MAX_TOOLS


class CalledFunction(Object):
    ignored: ClassVar[set[str]] = {"parsed_arguments"}

    name: str
    arguments: str = ""


class ToolCall(Object):
    ignored: ClassVar[set[str]] = {"index"}

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Object):
    # Clients send an earlier answer back whole.
    ignored: ClassVar[set[str]] = {"annotations", "refusal", "parsed", "provider_specific_fields"}

    role: Role
    content: SkipValidation[Parts]
    name: str | None = Field(None, pattern=r"^[\w .:/@'-]{0,128}$")
    tool_calls: list[ToolCall] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _allow_a_turn_without_text(cls, fields: Any) -> Any:
        if (
            isinstance(fields, dict)
            and fields.get("role") in ("assistant", "tool")
            and fields.get("content") is None
        ):
            return {**fields, "content": ""}
        return fields

    @field_validator("content", mode="before")
    @classmethod
    def _read_parts(cls, content: object) -> Parts:
        return read_parts(content, _read_part)

    @model_validator(mode="after")
    def _check_role(self) -> "Message":
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant's message may have `tool_calls`")
        if self.role != "user" and any(isinstance(part, Image) for part in self.content):
            raise ValueError("only a user's message may have an image")
        return self

    def for_template(self) -> Json:
        calls = [call_for_template(c.id, c.function.name, c.function.arguments) for c in self.tool_calls]
        optional = {
            "name": self.name,
            "tool_calls": calls or None,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning or self.reasoning_content or None,
        }
        return turn(self.role, self.content) | {
            key: value for key, value in optional.items() if value is not None
        }


class Tool(ToolType):
    function: Function


class ChatBody(Conversation):
    prompt_field: ClassVar[str] = "messages"
    alternatives_field: ClassVar[str] = "top_logprobs"

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    reasoning_effort: Effort | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    def turns(self) -> list[Json]:
        return [message.for_template() for message in self.messages]

    def functions(self) -> list[Function]:
        return [tool.function for tool in self.tools]

    def effort(self) -> tuple[str, Effort] | None:
        return ("reasoning_effort", self.reasoning_effort) if self.reasoning_effort else None

    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @model_validator(mode="after")
    def _check_logprobs(self) -> "ChatBody":
        if self.top_logprobs and not self.logprobs:
            raise needs("top_logprobs", "`logprobs` to be true")
        return self


def _read_part(part: Any) -> str | Image:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "image_url":
        image = part.get(kind)
        url = image.get("url") if isinstance(image, dict) else image
        if not isinstance(url, str):
            raise ValueError('an image must be {"type": "image_url", "image_url": {"url": "data:..."}}')
        return Image(url)
    if isinstance(kind, str) and kind != "text":
        raise unsupported_type("messages", "a content part", kind, "`text` and `image_url`")
    if kind != "text" or not isinstance(part.get("text"), str):
        raise ValueError('each part must be {"type": "text", "text": "..."}')
    return part["text"]
