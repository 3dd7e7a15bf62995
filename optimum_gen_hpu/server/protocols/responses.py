"""OpenAI's `/v1/responses`. Nothing is stored, so each request brings its whole conversation."""

import functools
import itertools
import json
import re
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import pydantic_core
from fastapi import APIRouter, Request, Response
from pydantic import Field, field_validator, model_validator

from optimum_gen_hpu.server.body import RequestObject
from optimum_gen_hpu.server.conversation import (
    ONLY_WITH_CHOICES,
    Conversation,
    Effort,
    Function,
    Image,
    Kinds,
    Typed,
    call_for_template,
    listed_parts,
    qualified_name,
    turn,
)
from optimum_gen_hpu.server.errors import ApiError, needs
from optimum_gen_hpu.server.exchange import complete
from optimum_gen_hpu.server.fields import Refused
from optimum_gen_hpu.server.limits import MAX_MESSAGES, MAX_TOOLS
from optimum_gen_hpu.server.replies import ItemsReply, named_event, usage
from optimum_gen_hpu.text.formats.parts import TOOL_NAME, Json, Kind

_NOTHING_IS_STORED = "This server stores no responses or conversations. Send the earlier items in `input`."
# Reasoning comes back unencrypted, and no search is made.
_IDLE_INCLUDES = ("reasoning.encrypted_content", "web_search_call.action.sources")
_NEED_STORAGE = ("previous_response_id", "conversation", "background", "prompt")
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"}
# Models call only functions, so a custom tool is shown as a function of one string.
_CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}

router = APIRouter()


@router.post("/v1/responses")
async def create_response(request: Request) -> Response:
    return await complete(request, ResponsesBody, ResponsesReply)


@router.api_route("/v1/responses/{rest:path}", methods=["GET", "POST", "DELETE"])
@router.api_route("/v1/conversations{rest:path}", methods=["GET", "POST", "DELETE"])
async def refuse_storage(request: Request) -> Response:
    raise ApiError(404, f"`{request.scope['path'][:200]}` is not supported. {_NOTHING_IS_STORED}")


class Part(Typed):
    kinds: ClassVar[Kinds] = {
        **dict.fromkeys(("input_text", "output_text", "reasoning_text", "text"), ("text",)),
        "refusal": ("refusal",),
        "input_image": ("image_url",),
    }
    place = ("input", "a content part")
    harmless: ClassVar[set[str]] = {"annotations", "logprobs", "parsed", "detail"}

    text: str = ""
    refusal: str = ""
    image_url: str = ""

    def for_template(self) -> str | Image:
        return Image(self.image_url) if self.type == "input_image" else self.text or self.refusal


class Item(Typed):
    kinds: ClassVar[Kinds] = {
        "message": ("role", "content"),
        "function_call": ("call_id", "name", "arguments"),
        "function_call_output": ("call_id", "output"),
        "custom_tool_call": ("call_id", "name", "input"),
        "custom_tool_call_output": ("call_id", "output"),
        "reasoning": (),
    }
    place = ("input", "an item")
    # Clients send an earlier response's items back whole.
    harmless: ClassVar[set[str]] = {
        "id",
        "status",
        "phase",
        "summary",
        "encrypted_content",
        "parsed_arguments",
    }
    refused: ClassVar[Refused] = {"tool_calls": [[]]}

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: list[Part] = Field([], fail_fast=True)
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: str = ""
    input: str = ""
    output: list[Part] = Field([], fail_fast=True)

    def call(self) -> Json:
        arguments = self.arguments if self.type == "function_call" else json.dumps({"input": self.input})
        return call_for_template(self.call_id, qualified_name(self.namespace, self.name), arguments)

    @model_validator(mode="before")
    @classmethod
    def _refuse_references(cls, fields: object) -> object:
        if isinstance(fields, dict) and (fields.get("type") == "item_reference" or set(fields) == {"id"}):
            raise _not_stored("input", "item_reference")
        return fields

    _list_parts = field_validator("content", "output", mode="before")(listed_parts)

    @model_validator(mode="after")
    def _check_images(self) -> "Item":
        is_from_user = (self.type, self.role) == ("message", "user")
        if not is_from_user and any(part.type == "input_image" for part in self.content):
            raise ValueError("only a user's message or a tool's result may have an image")
        return self


class CustomFormat(RequestObject):
    type: Literal["text", "grammar"]
    syntax: str | None = None
    definition: str | None = None


class Tool(Typed, Function):
    """Unlike a tool in a chat, this has its function's fields beside its type."""

    kinds: ClassVar[Kinds] = {"function": (), "custom": (), "namespace": ("tools",)}
    place = ("tools", "a tool")

    type: str = "function"
    format: CustomFormat | None = None  # of a custom tool's input
    tools: "list[Tool] | None" = Field(None, max_length=MAX_TOOLS, fail_fast=True)  # of a namespace

    @model_validator(mode="after")
    def _check_members(self) -> "Tool":
        for member in self.tools or ():
            if member.type == "namespace":
                raise ValueError("a namespace cannot hold another")
            if not re.fullmatch(TOOL_NAME, qualified_name(self.name, member.name)):
                raise ValueError(f"its name is too long to be joined with `{member.name}`")
        return self


class Callee(NamedTuple):
    """A tool that can be called, and the namespace that it is in."""

    tool: Tool
    namespace: Tool | None = None

    def function(self, name: str, with_namespace: bool) -> Function:
        tool, grammar = self.tool, self.tool.format
        notes = [self.namespace.description if self.namespace and with_namespace else None, tool.description]
        if grammar and grammar.definition:
            notes.append(f"The input must follow this {grammar.syntax} grammar:\n{grammar.definition}")
        parameters = _CUSTOM_PARAMETERS if tool.type == "custom" else tool.parameters
        description = "\n\n".join(filter(None, notes)) or tool.description
        return Function(name=name, description=description, parameters=parameters, strict=tool.strict)


class TextFormat(RequestObject):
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


class Text(RequestObject):
    refused: ClassVar[Refused] = {"verbosity": ["medium"]}

    format: TextFormat = TextFormat.model_validate({})


class Reasoning(RequestObject):
    harmless: ClassVar[set[str]] = {"summary", "generate_summary"}  # the reasoning itself comes back

    effort: Effort | None = None


class ResponsesBody(Conversation):
    prompt_field: ClassVar[str] = "input"
    image_part: ClassVar[str] = "input_image"
    # `max_tool_calls` counts only the calls of built-in tools.
    harmless: ClassVar[set[str]] = Conversation.harmless | {*_NEED_STORAGE, "max_tool_calls"}
    withdrawn: ClassVar[Refused] = ONLY_WITH_CHOICES | {"max_tokens": [], "max_completion_tokens": []}
    refused: ClassVar[Refused] = Conversation.refused | {
        "context_management": [[]],
        "include": [
            list(each) for count in range(3) for each in itertools.permutations(_IDLE_INCLUDES, count)
        ],
        "truncation": ["disabled"],
    }

    input: list[Item] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    instructions: str | None = None
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    max_output_tokens: int | None = None
    store: bool = False
    metadata: dict[str, str] = Field(default_factory=dict)

    @property
    def include_usage(self) -> bool:
        return True

    def turns(self) -> list[Json]:
        """The reasoning, text and calls of one reply come as several items, and make one turn."""
        turns = [turn("system", [self.instructions])] if self.instructions else []
        for item in self.input:
            last = turns[-1] if turns and turns[-1]["role"] == "assistant" else None
            content = [part.for_template() for part in item.content]
            if item.type.endswith("_call_output"):
                output = [part.for_template() for part in item.output]
                turns.append(turn("tool", output) | {"tool_call_id": item.call_id})
            elif item.type == "reasoning":
                reasoning = turn("assistant", content)["content"]
                turns.append(turn("assistant", []) | {"reasoning_content": reasoning})
            elif item.type.endswith("_call"):
                if last is None:
                    turns.append(turn("assistant", []))
                turns[-1].setdefault("tool_calls", []).append(item.call())
            elif (
                item.role == "assistant"
                and last is not None
                and (not last["content"] or "tool_calls" in last)
            ):
                last["content"] += turn("assistant", content)["content"]
            else:
                turns.append(turn(item.role, content))
        return turns

    @functools.cached_property
    def callees(self) -> list[tuple[str, Callee]]:
        """Each after the name that the model knows it by."""
        listed = []
        for tool in self.tools:
            if tool.type == "namespace":
                listed += [
                    (qualified_name(tool.name, one.name), Callee(one, tool)) for one in tool.tools or ()
                ]
            else:
                listed.append((tool.name, Callee(tool)))
        return listed

    def functions(self) -> list[Function]:
        """Only the first function of a namespace has its description, which may be pages long."""
        namespaces = [None, *(callee.namespace for _, callee in self.callees)]
        return [
            callee.function(name, with_namespace=callee.namespace is not earlier)
            for (name, callee), earlier in zip(self.callees, namespaces, strict=False)
        ]

    def check_ranges(self) -> None:
        if len(self.callees) > MAX_TOOLS:
            raise needs("tools", f"at most {MAX_TOOLS} tools, with those of its namespaces")
        super().check_ranges()
        if any(callee.tool.format and callee.tool.format.definition for _, callee in self.callees):
            self.ignore("tools[].format")  # the model is shown the grammar, but is not held to it
        if self.store:  # routers add it, and the answer says that it was not stored
            self.ignore("store")
        if self.continuous_usage:
            self.ignore("stream_options.continuous_usage_stats")

    def effort(self) -> tuple[str, Effort] | None:
        return ("reasoning.effort", self.reasoning.effort) if self.reasoning.effort else None

    @property
    def _length_field(self) -> str:
        return "max_output_tokens"

    def _constraints(self) -> dict[str, Json | None]:
        return {"text.format": self.text.format.constraint(), **super()._constraints()}

    @model_validator(mode="before")
    @classmethod
    def _refuse_by_name(cls, fields: Json) -> Json:
        for name in filter(fields.get, _NEED_STORAGE):
            raise _not_stored(name, name)
        return fields

    @field_validator("input", mode="before")
    @classmethod
    def _list_items(cls, given: object) -> object:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given


def _not_stored(param: str, name: str) -> ApiError:
    return ApiError(400, f"`{name}` is not supported. {_NOTHING_IS_STORED}", param, "unsupported_parameter")


def _custom_input(arguments: str) -> str:
    """What the model wrote for a custom tool, as far as it came."""
    try:
        parsed = pydantic_core.from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        return arguments
    text = parsed.get("input") if isinstance(parsed, dict) else None
    return text if isinstance(text, str) else arguments


class _OutputItem:
    """One item of the output. `begin`, `grow` and `end` return the events for a stream."""

    def __init__(self, kind: Kind, index: int, call: Json | None = None) -> None:
        self.kind = kind
        self._call = call
        self._text = ""
        self._status = "in_progress"
        prefix = {Kind.CONTENT: "msg", Kind.REASONING: "rs", Kind.ARGUMENTS: "fc"}[kind]
        self._id = f"{prefix}_{uuid.uuid4().hex}"
        self._index = index
        self._place: Json = {"item_id": self._id, "output_index": index}
        if call is None:
            self._place["content_index"] = 0

    def as_json(self, has_part: bool = True) -> Json:
        head = {"id": self._id, "status": self._status}
        content = [self._part()] if has_part else []
        if self._call is not None:
            return head | {"type": "function_call", **self._call, "arguments": self._text}
        if self.kind is Kind.REASONING:
            return head | {"type": "reasoning", "summary": [], "content": content}
        return head | {"type": "message", "role": "assistant", "content": content}

    def begin(self) -> list[Json]:
        item = self.as_json(has_part=False)
        events = [{"type": "response.output_item.added", "output_index": self._index, "item": item}]
        return events + self._part_events("added")

    def grow(self, text: str) -> list[Json]:
        self._text += text
        return [self._text_event("delta", delta=text)]

    def end(self, status: str = "completed") -> list[Json]:
        self._status = status
        whole = {"name": self._call["name"], "arguments": self._text} if self._call else {"text": self._text}
        done = {"type": "response.output_item.done", "output_index": self._index, "item": self.as_json()}
        return [self._text_event("done", **whole), *self._part_events("done"), done]

    def _part(self) -> Json:
        if self.kind is Kind.REASONING:
            return {"type": "reasoning_text", "text": self._text}
        return {"type": "output_text", "text": self._text, "annotations": [], "logprobs": []}

    def _part_events(self, stage: str) -> list[Json]:
        if self._call:
            return []
        return [{"type": f"response.content_part.{stage}", **self._place, "part": self._part()}]

    def _text_event(self, stage: str, **fields: str) -> Json:
        name = "function_call_arguments" if self._call else self._part()["type"]
        event = {"type": f"response.{name}.{stage}", **self._place, **fields}
        return event | {"logprobs": []} if self.kind is Kind.CONTENT else event


class _CustomCall(_OutputItem):
    """Its input is sent when it ends, since only then is it known whether the arguments are JSON."""

    def as_json(self, has_part: bool = True) -> Json:
        item = super().as_json()
        return {"input": _custom_input(item.pop("arguments")), **item, "type": "custom_tool_call"}

    def grow(self, text: str) -> list[Json]:
        self._text += text
        return [self._text_event("delta", delta="")]  # so that the client does not take the stream for dead

    def end(self, status: str = "completed") -> list[Json]:
        done = super().end(status)[-1]
        text = done["item"]["input"]
        return [self._text_event("delta", delta=text), self._text_event("done", input=text), done]

    def _text_event(self, stage: str, **fields: str) -> Json:
        return {"type": f"response.custom_tool_call_input.{stage}", **self._place, **fields}


@dataclass
class ResponsesReply(ItemsReply[_OutputItem]):
    body: ResponsesBody

    def __post_init__(self) -> None:
        super().__post_init__()
        prompt = self.submission.prompts[0]
        self._id = f"resp_{self.body.request_id or uuid.uuid4().hex}"
        self._created = int(time.time())
        self._status = "in_progress"
        self._numbers = itertools.count()
        self._settings = self.body.model_dump(include=_ECHOED) | {
            "temperature": prompt.params.temperature,
            "top_p": prompt.params.top_p,
            "text": self.body.text.model_dump(by_alias=True, exclude_none=True),
            "tools": [tool.model_dump(exclude_none=True) for tool in self.body.tools],
            "tool_choice": self.body.tool_choice,
            "store": False,
            "truncation": "disabled",
        }

    def whole(self) -> Json:
        self._take(self.submission.outputs[0].outputs[0])
        return self._final()

    def opening(self) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield {"type": f"response.{name}", "response": self._response()}

    def closing(self) -> Iterator[Json]:
        yield {"type": f"response.{self._status}", "response": self._final()}

    def failure(self, error: ApiError) -> Iterator[Json]:
        self._status = "failed"
        code = "invalid_prompt" if error.status == 400 else "server_error"
        cause = {"code": code, "message": error.message}
        yield {"type": "response.failed", "response": self._response() | {"error": cause}}
        # The official client raises only at an event with an `error`.
        yield {"type": "error", **cause, "param": error.param, **error.body()}

    def events(self, chunks: Iterable[Json], is_last: bool = False) -> bytes:
        return b"".join(named_event(chunk | {"sequence_number": next(self._numbers)}) for chunk in chunks)

    def _new_text(self, kind: Kind) -> _OutputItem:
        return _OutputItem(kind, len(self._items))

    def _new_call(self, name: str) -> _OutputItem:
        call = {"call_id": self._choice.new_call_id(), "name": name}
        callee = dict(self.body.callees).get(name)
        if callee and callee.namespace:
            call |= {"name": callee.tool.name, "namespace": callee.namespace.name}
        item_type = _CustomCall if callee and callee.tool.type == "custom" else _OutputItem
        return item_type(Kind.ARGUMENTS, len(self._items), call)

    def _end_last(self, finish_reason: str) -> list[Json]:
        self._status = "incomplete" if finish_reason == "length" else "completed"
        return self._items[-1].end(self._status)

    def _response(self) -> Json:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self.model,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": [item.as_json() for item in self._items],
            "usage": None,
            **self._settings,
        }

    def _final(self) -> Json:
        counts = usage(self.submission)
        return self._response() | {
            "usage": {
                "input_tokens": counts["prompt_tokens"],
                "input_tokens_details": counts["prompt_tokens_details"] | {"cache_write_tokens": 0},
                "output_tokens": counts["completion_tokens"],
                "output_tokens_details": {"reasoning_tokens": self._choice.reasoning_tokens},
                "total_tokens": counts["total_tokens"],
                "extra": counts["extra"],
            }
        }
