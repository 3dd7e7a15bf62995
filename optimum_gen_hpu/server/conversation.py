"""The body of a request that goes through the chat template: messages, tools and the template's switches."""

import json
from typing import ClassVar, Literal, NamedTuple

import pydantic_core
from pydantic import Field, ModelWrapValidatorHandler, model_validator

from optimum_gen_hpu.text.formats.parts import TOOL_NAME, Json

from .body import Body, RequestObject
from .errors import ApiError, invalid, needs, unsupported_type
from .fields import Refused
from .limits import MAX_IGNORED_NAMED, MAX_MESSAGES

_NO_PARAMETERS: Json = {"type": "object", "properties": {}}
# Agents offer these by default, beside their own. Only a vendor's servers run them, and the work needs none.
_HOSTED_TOOLS = ("web_search", "web_fetch", "image_generation", "tool_search")
_CHOICE_KEYS = {"type", "name", "namespace", "function", "allowed_tools", "mode", "tools"}
# What a protocol withdraws if its answer is one message, with no list of choices.
ONLY_WITH_CHOICES: Refused = {"n": [1], "prompt_logprobs": [], "return_token_ids": [False]}

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Role = Literal["system", "developer", "user", "assistant", "tool"]


class Image(NamedTuple):
    url: str


Parts = list[str | Image]
Kinds = dict[str, tuple[str, ...]]  # each `type` of an object, with the fields that it needs


class Typed(RequestObject):
    """One of several kinds of object, which its `type` tells apart."""

    kinds: ClassVar[Kinds]
    place: ClassVar[tuple[str, str]]  # for errors: the body's field that it is in, and what it is called

    type: str

    @model_validator(mode="before")
    @classmethod
    def _check_kind(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        kind = fields.get("type") or cls.model_fields["type"].default
        if not isinstance(kind, str):
            raise ValueError("it needs a string as its `type`")
        if kind not in cls.kinds:
            raise unsupported_type(*cls.place, kind, ", ".join(f"`{known}`" for known in cls.kinds))
        for name in cls.kinds[kind]:
            if fields.get(name) is None:
                raise ValueError(f"{cls.place[1]} of type `{kind}` needs `{name}`")
        return fields


def listed_parts(content: object) -> object:
    """A validator for content, where a string stands for one part of text."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise ValueError("it must be a string or a list of objects")
    return content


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
    if kind in ("function", "custom"):
        return ToolChoice("required", [_chosen_name(choice)], is_single=True)
    if kind != "allowed_tools":
        raise unsupported_type("tool_choice", "a choice", kind, "`function`, `custom` and `allowed_tools`")
    allowed = choice.get(kind, choice)
    tools = allowed.get("tools") if isinstance(allowed, dict) else None
    if not isinstance(tools, list) or allowed.get("mode") not in ("auto", "required"):
        raise ValueError('`allowed_tools` needs a list of `tools`, and the `mode` "auto" or "required"')
    return ToolChoice(allowed["mode"], list(map(_chosen_name, tools)))


def _chosen_name(tool: object) -> str:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("it must give each function's `name`")
    return qualified_name(str(function.get("namespace") or ""), function["name"])


def qualified_name(namespace: str, name: str) -> str:
    """Templates know no namespaces. Dots would clash with some formats' own, as in `functions.name`."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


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

    image_part: ClassVar[str]  # the protocol's name for one, which errors cite

    documents: list[Json] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    tool_choice: object = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    include_reasoning: bool = True

    def turns(self) -> list[Json]:
        """The messages as a template takes them, except that content with an image is `Parts`.

        Only a user's message and a tool's result can have one.
        """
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
        return size + sum(map(_json_size, (tools, self.documents, self.chat_template_kwargs)))

    def check_ranges(self) -> None:
        super().check_ranges()
        self._check_tools()
        if not self.continue_final_message:
            return
        if self.add_generation_prompt:
            raise needs("continue_final_message", "`add_generation_prompt` to be false")
        if self.turns()[-1].get("tool_calls") or self.choice().mode == "required":
            raise needs("continue_final_message", "a last message without tool calls, and none to be forced")

    @model_validator(mode="wrap")
    @classmethod
    def _leave_out_hosted_tools(
        cls, fields: Json, validate: ModelWrapValidatorHandler["Conversation"]
    ) -> "Conversation":
        """A request that offers no other tool is about them, and is refused for their type."""
        tools = fields.get("tools")
        kinds = list(map(_hosted_kind, tools)) if isinstance(tools, list) else []
        if all(kinds):
            return validate(fields)
        others = [tool for tool, kind in zip(fields["tools"], kinds, strict=True) if not kind]
        body = validate(fields | {"tools": others})
        for kind in filter(None, dict.fromkeys(kinds)):
            body.ignore(f"tools[].{kind}")
        return body

    def _check_tools(self) -> None:
        choice = self.choice()
        if isinstance(self.tool_choice, dict):
            for key in sorted(self.tool_choice.keys() - _CHOICE_KEYS)[: MAX_IGNORED_NAMED + 1]:
                self.ignore(f"tool_choice.{key}")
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


def _hosted_kind(tool: object) -> str | None:
    """Their types end with a version, as in `web_search_20250305`."""
    kind = tool.get("type") if isinstance(tool, dict) else None
    return next(filter(kind.startswith, _HOSTED_TOOLS), None) if isinstance(kind, str) else None


def _json_size(value: object) -> int:
    return len(json.dumps(value, ensure_ascii=False)) if value else 0
