"""The body of a request that goes through the chat template: messages, tools and the template's switches."""

import json
from collections.abc import Callable
from typing import Literal, NamedTuple

import pydantic_core
from pydantic import Field, model_validator

from optimum_gen_hpu.text.formats.parts import TOOL_NAME, Json

from .body import Body, RequestObject
from .errors import ApiError, invalid, needs, unsupported_type

_NO_PARAMETERS: Json = {"type": "object", "properties": {}}

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Role = Literal["system", "developer", "user", "assistant", "tool"]


class Image(NamedTuple):
    url: str


Parts = list[str | Image]


def read_parts(content: object, read_part: Callable[[object], str | Image]) -> Parts:
    if not isinstance(content, str | list):
        raise ValueError("it must be a string or a list of parts")
    return [content] if isinstance(content, str) else list(map(read_part, content))


class Function(RequestObject):
    name: str = Field(pattern=f"^{TOOL_NAME}$")
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False

    def for_template(self) -> Json:
        described = self.model_dump(include={"name", "description"}, exclude_none=True)
        return {"type": "function", "function": described | {"parameters": self.parameters or _NO_PARAMETERS}}

    @model_validator(mode="after")
    def _check_parameters(self) -> "Function":
        if (self.parameters or {}).get("type", "object") != "object":
            raise ValueError('its `parameters` must be the schema of an object, with the type "object"')
        return self


class ToolType(RequestObject):
    type: Literal["function"] = "function"

    @model_validator(mode="before")
    @classmethod
    def _check_type(cls, fields: object) -> object:
        if isinstance(fields, dict) and fields.get("type") not in ("function", None):
            raise unsupported_type("tools", "a tool", fields["type"], "`function`")
        return fields


class ToolChoice(NamedTuple):
    mode: str  # "none", "auto" or "required"
    names: list[str] | None = None  # of the tools that may be called, if not all
    is_single: bool = False  # exactly one call is wanted


def read_tool_choice(choice: object) -> ToolChoice:
    """Reads the flat form of `/v1/responses`, and the form of a chat, which nests its details by type."""
    if choice in ("none", "auto", "required"):
        return ToolChoice(str(choice))
    kind = choice.get("type", "function") if isinstance(choice, dict) else None
    if not isinstance(choice, dict) or not isinstance(kind, str):
        raise ValueError('it must be "none", "auto", "required", or an object with a `type`')
    if kind == "function":
        return ToolChoice("required", [_chosen_name(choice)], is_single=True)
    if kind != "allowed_tools":
        raise unsupported_type("tool_choice", "a choice", kind, "`function` and `allowed_tools`")
    allowed = choice.get(kind, choice)
    tools = allowed.get("tools") if isinstance(allowed, dict) else None
    if not isinstance(tools, list) or allowed.get("mode") not in ("auto", "required"):
        raise ValueError('`allowed_tools` needs a list of `tools`, and the `mode` "auto" or "required"')
    return ToolChoice(allowed["mode"], list(map(_chosen_name, tools)))


def _chosen_name(tool: object) -> str:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("it must give each function's `name`")
    return function["name"]


def call_for_template(call_id: str, name: str, arguments: str) -> Json:
    """Templates take arguments as an object. Those of a call that was cut short stay a string."""
    try:
        parsed = pydantic_core.from_json(arguments.strip() or "{}", allow_inf_nan=False)
    except ValueError:
        parsed = arguments
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": parsed}}


def turn(role: Role, parts: Parts) -> Json:
    """Open models' templates know OpenAI's developer role by its older name."""
    texts = [part for part in parts if isinstance(part, str)]
    content = "".join(texts) if len(texts) == len(parts) else parts
    return {"role": "system" if role == "developer" else role, "content": content}


class Conversation(Body):
    """A protocol supplies `turns`, `functions` and `effort` from its own fields."""

    tool_choice: object = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    include_reasoning: bool = True

    def turns(self) -> list[Json]:
        """The messages as a template takes them, except that content with an image is `Parts`."""
        raise NotImplementedError

    def functions(self) -> list[Function]:
        raise NotImplementedError

    def effort(self) -> tuple[str, Effort] | None:
        """The name of the field that sets the reasoning effort, and its value."""
        raise NotImplementedError

    def choice(self) -> ToolChoice:
        try:
            return read_tool_choice(self.tool_choice)
        except ValueError as error:
            raise invalid(ValueError(f"`tool_choice` is invalid: {error}.")) from None

    def offered(self) -> list[Function]:
        """The functions that the prompt shows. A model that must not call is shown none."""
        return [] if self.choice().mode == "none" else self.functions()

    def size(self, turns: list[Json]) -> int:
        """The prompt's length in characters, without its images."""
        size = 0
        for message in turns:
            parts = [message["content"]] if isinstance(message["content"], str) else message["content"]
            size += sum(len(part) for part in parts if isinstance(part, str))
            size += len(message.get("reasoning_content", "")) + _json_size(message.get("tool_calls"))
        tools = [function.for_template() for function in self.offered()]
        return size + _json_size(tools) + _json_size(self.chat_template_kwargs)

    def check_ranges(self) -> None:
        super().check_ranges()
        self._check_tools()
        if not self.continue_final_message:
            return
        if self.add_generation_prompt:
            raise needs("continue_final_message", "`add_generation_prompt` to be false")
        if self.turns()[-1].get("tool_calls") or self.choice().mode == "required":
            raise needs("continue_final_message", "a last message without tool calls, and none to be forced")

    def _check_tools(self) -> None:
        choice = self.choice()
        names = set()
        for function in self.functions():
            if function.name in names:
                raise ApiError(400, f"`tools` has `{function.name}` twice.", "tools", "invalid_value")
            names.add(function.name)
        for name in choice.names or ():
            if name not in names:
                raise needs("tool_choice", f"`tools` to have a function named `{name[:128]}`")
        if choice.mode == "required" and (not names or choice.names == []):
            raise needs("tool_choice", "a tool to call in `tools`")


def _json_size(value: object) -> int:
    return len(json.dumps(value, ensure_ascii=False)) if value else 0
