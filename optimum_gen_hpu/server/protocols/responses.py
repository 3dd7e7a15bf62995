"""OpenAI's `/v1/responses`. Nothing is stored, so each request brings its whole conversation."""

import itertools
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field, SkipValidation, field_validator, model_validator

from optimum_gen_hpu.engine.outputs import Completion, Delta
from optimum_gen_hpu.server.body import RequestObject
from optimum_gen_hpu.server.conversation import (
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
from optimum_gen_hpu.server.errors import ApiError, unsupported, unsupported_type
from optimum_gen_hpu.server.exchange import complete
from optimum_gen_hpu.server.limits import MAX_MESSAGES, MAX_TOOLS
from optimum_gen_hpu.server.replies import ChoiceReader, Reply, data_line, usage
from optimum_gen_hpu.text.formats.parts import Json, Kind, Piece

_NOTHING_IS_STORED = "This server stores no responses or conversations. Send the earlier items in `input`."
_NEED_STORAGE = ("previous_response_id", "conversation", "background", "store", "prompt")
_REQUIRED = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "reasoning": (),
}
_OUTPUT_ONLY = {"id", "status", "phase", "summary", "encrypted_content", "parsed_arguments"}
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "tools"}
_TEXT_KEYS = {"input_text": "text", "output_text": "text", "reasoning_text": "text", "refusal": "refusal"}

router = APIRouter()


@router.post("/v1/responses")
async def create_response(request: Request) -> Response:
    return await complete(request, ResponsesBody, ResponsesReply)


@router.api_route("/v1/responses/{rest:path}", methods=["GET", "POST", "DELETE"])
@router.api_route("/v1/conversations{rest:path}", methods=["GET", "POST", "DELETE"])
async def refuse_storage(request: Request) -> Response:
    raise ApiError(404, f"`{request.scope['path'][:200]}` is not supported. {_NOTHING_IS_STORED}")


class Item(RequestObject):
    # Clients send an earlier response's items back whole.
    ignored: ClassVar[set[str]] = _OUTPUT_ONLY

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: SkipValidation[Parts] = Field(default_factory=list)
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: SkipValidation[Parts] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _check_type(cls, fields: object) -> object:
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
        is_from_user = (self.type, self.role) == ("message", "user")
        text_only = self.output if is_from_user else self.content + self.output
        if any(isinstance(part, Image) for part in text_only):
            raise ValueError("only a user's message may have an image")
        return self


class FunctionTool(ToolType, Function):
    """Unlike a tool in a chat, this has its function's fields beside its type."""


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
    format: TextFormat = TextFormat.model_validate({})


class Reasoning(RequestObject):
    ignored: ClassVar[set[str]] = {"summary", "generate_summary"}  # the reasoning itself comes back

    effort: Effort | None = None


class ResponsesBody(Conversation):
    prompt_field: ClassVar[str] = "input"
    # `max_tool_calls` counts only the calls of built-in tools.
    ignored: ClassVar[set[str]] = Conversation.ignored | {*_NEED_STORAGE, "max_tool_calls"}
    refused: ClassVar[dict[str, list[object]]] = Conversation.refused | {
        "context_management": [[]],
        "include": [[], ["reasoning.encrypted_content"]],  # reasoning comes back unencrypted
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
        """The reasoning, text and calls of one reply come as several items, and make one turn."""
        turns = [turn("system", [self.instructions])] if self.instructions else []
        for item in self.input:
            last = turns[-1] if turns and turns[-1]["role"] == "assistant" else None
            if item.type == "function_call_output":
                turns.append(turn("tool", item.output) | {"tool_call_id": item.call_id})
            elif item.type == "reasoning":
                reasoning = turn("assistant", item.content)["content"]
                turns.append(turn("assistant", []) | {"reasoning_content": reasoning})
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
    return ApiError(400, f"`{name}` is not supported. {_NOTHING_IS_STORED}", param, "unsupported_parameter")


def _read_part(part: Any) -> str | Image:
    kind = part.get("type") if isinstance(part, dict) else None
    if not isinstance(kind, str):
        raise ValueError("each part must be an object with a `type`")
    if kind != "input_image" and kind not in _TEXT_KEYS:
        known = "`input_text`, `output_text` and `input_image`"
        raise unsupported_type("input", "a content part", kind, known)
    key = _TEXT_KEYS.get(kind, "image_url")
    if not isinstance(part.get(key), str):
        raise ValueError(f"a part of type `{kind}` needs a string as `{key}`")
    return Image(part[key]) if kind == "input_image" else part[key]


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

    def end(self, status: str) -> list[Json]:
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


@dataclass
class ResponsesReply(Reply):
    """The output is a list of items, which begin, grow and end one after another."""

    body: ResponsesBody

    def __post_init__(self) -> None:
        prompt = self.submission.prompts[0]
        self._id = f"resp_{uuid.uuid4().hex}"
        self._created = int(time.time())
        self._items: list[_OutputItem] = []
        self._choice = ChoiceReader(prompt, self.body.include_reasoning)
        self._status = "in_progress"
        self._numbers = itertools.count()
        self._settings = self.body.model_dump(include=_ECHOED) | {
            "temperature": prompt.params.temperature,
            "top_p": prompt.params.top_p,
            "text": self.body.text.model_dump(by_alias=True, exclude_none=True),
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

    def chunks(self, position: int, delta: Delta) -> Iterator[Json]:
        return iter(self._take(delta))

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
        return b"".join(
            b"event: %s\n" % chunk["type"].encode()
            + data_line(chunk | {"sequence_number": next(self._numbers)})
            for chunk in chunks
        )

    def _take(self, part: Completion | Delta) -> list[Json]:
        events = []
        for piece in self._choice.pieces(part):
            events += self._add(piece)
        if part.finish_reason is not None:
            self._status = "incomplete" if part.finish_reason == "length" else "completed"
            events += [] if self._items else self._next_item(Kind.CONTENT)
            events += self._items[-1].end(self._status)
        return events

    def _add(self, piece: Piece) -> list[Json]:
        if piece.kind is Kind.CALL:
            return self._next_item(
                Kind.ARGUMENTS, {"call_id": self._choice.new_call_id(), "name": piece.text}
            )
        is_open = self._items and self._items[-1].kind is piece.kind
        events = [] if is_open else self._next_item(piece.kind)
        return events + self._items[-1].grow(piece.text)

    def _next_item(self, kind: Kind, call: Json | None = None) -> list[Json]:
        events = self._items[-1].end("completed") if self._items else []
        self._items.append(_OutputItem(kind, len(self._items), call))
        return events + self._items[-1].begin()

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
