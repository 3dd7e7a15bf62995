"""Anthropic's `/v1/messages` and `/v1/messages/count_tokens`."""

import hashlib
import itertools
import json
import re
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

import pydantic_core
from fastapi import APIRouter, Request, Response
from pydantic import Field, field_validator, model_validator

from optimum_gen_hpu import checks
from optimum_gen_hpu.engine.outputs import Completion
from optimum_gen_hpu.server.body import RequestObject
from optimum_gen_hpu.server.conversation import (
    ONLY_WITH_CHOICES,
    Conversation,
    Effort,
    Function,
    Image,
    Kinds,
    Parts,
    ToolChoice,
    Typed,
    listed_parts,
    turn,
)
from optimum_gen_hpu.server.errors import ApiError, ContextOverflow
from optimum_gen_hpu.server.exchange import checked_body, complete, served_model
from optimum_gen_hpu.server.fields import Refused
from optimum_gen_hpu.server.limits import MAX_MESSAGES, MAX_NESTING, MAX_TOOLS, read_object
from optimum_gen_hpu.server.replies import ItemsReply, named_event
from optimum_gen_hpu.text.formats.parts import Json, Kind

PATH = "/v1/messages"
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_BLOCKS_OF = {
    "system": ("text",),
    "user": ("text", "image", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}
# Claude Code's first system block. It differs in each request, so no prefix could be reused after it.
_BILLING_HEADER = re.compile("x-anthropic-billing-header:.*\n?")
_MAX_INPUT_NESTING = MAX_NESTING - 5  # so that a call can be sent back, five levels down in a body

router = APIRouter()


@router.post(PATH)
async def create_message(request: Request) -> Response:
    return await complete(request, MessagesBody, MessagesReply)


@router.post(f"{PATH}/count_tokens")
async def count_tokens(request: Request) -> dict[str, int]:
    served = await served_model(request)
    body = await checked_body(request, served, MessagesBody, await read_object(request, served.takes_images))
    with served.admission.holding(1):
        return {"input_tokens": len(await served.intake.tokenize_chat(body))}


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    message = error.message
    if isinstance(error, ContextOverflow):  # these words make Anthropic's clients shorten the conversation
        message = f"prompt is too long: {error.needed} tokens > {error.limit} maximum. {message}"
    # A thread is a conversation that the server stores. At this code, a client sends the whole of it instead.
    details = {"details": {"error_code": "thread_unsupported_request"}} if error.param == "thread" else {}
    return {"type": "error", "error": {"type": kind, "message": message, **details}}


class Source(Typed):
    kinds: ClassVar[Kinds] = {"base64": ("data",), "url": ("url",)}
    place = ("messages", "an image's source")
    harmless: ClassVar[set[str]] = {"media_type"}  # the file itself says what it is

    data: str = ""
    url: str = ""


class Part(Typed):
    """A block that a tool's result can hold too."""

    kinds: ClassVar[Kinds] = {"text": ("text",), "image": ("source",)}
    place = ("messages", "a block")
    harmless: ClassVar[set[str]] = {"cache_control", "citations", "parsed_output", "signature", "caller"}

    text: str = ""
    source: Source | None = None

    def for_template(self) -> str | Image:
        if self.type != "image" or self.source is None:
            return self.text
        return Image(self.source.url or f"data:;base64,{self.source.data}")


class Block(Part):
    kinds: ClassVar[Kinds] = Part.kinds | {
        "tool_use": ("id", "name", "input"),
        "tool_result": ("tool_use_id",),
        "thinking": ("thinking",),
        "redacted_thinking": (),  # only its author can read its `data`, so that is named as ignored
    }

    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json | None = None
    tool_use_id: str = ""
    content: list[Part] | None = Field(None, fail_fast=True)
    is_error: bool = False

    _list_parts = field_validator("content", mode="before")(listed_parts)

    def as_call(self) -> Json:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.input}}

    def as_result(self) -> Json:
        """Templates have no flag for a tool that failed."""
        parts = ["Error: "] * self.is_error + _on_own_lines(self.content or ())
        return turn("tool", parts) | {"tool_call_id": self.tool_use_id}


class Message(RequestObject):
    refused: ClassVar[Refused] = {"tool_calls": [[]]}

    role: Literal["system", "user", "assistant"]
    content: list[Block] = Field(fail_fast=True)

    _list_parts = field_validator("content", mode="before")(listed_parts)

    @model_validator(mode="after")
    def _check_role(self) -> "Message":
        for block in self.content:
            if block.type not in _BLOCKS_OF[self.role]:
                raise ValueError(f"the role `{self.role}` cannot have a block of type `{block.type}`")
        return self


class SystemBlock(RequestObject):
    harmless: ClassVar[set[str]] = Part.harmless

    type: Literal["text"]
    text: str


class Tool(Typed, Function):
    kinds: ClassVar[Kinds] = {"custom": ()}
    place = ("tools", "a tool")
    harmless: ClassVar[set[str]] = {"cache_control"}

    type: str = "custom"
    parameters: Json | None = Field(None, alias="input_schema")


class Choice(Typed):
    kinds: ClassVar[Kinds] = {"auto": (), "any": (), "none": (), "tool": ("name",)}
    place = ("tool_choice", "a choice")

    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(RequestObject):
    type: Literal["disabled", "enabled", "adaptive", "between_tools"]


class OutputFormat(RequestObject):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(RequestObject):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesBody(Conversation):
    prompt_field: ClassVar[str] = "messages"
    image_part: ClassVar[str] = "image"
    shortens_to_fit: ClassVar[bool] = True
    harmless: ClassVar[set[str]] = Conversation.harmless | {"cache_control", "inference_geo"}
    refused: ClassVar[Refused] = Conversation.refused | {
        "compaction": [],
        "container": [],
        "mcp_servers": [[]],
        "thread": [],
    }
    withdrawn: ClassVar[Refused] = ONLY_WITH_CHOICES | {
        "stream_options": [],
        "enable_latency_breakdown": [False],
    }

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: list[SystemBlock] = Field([], fail_fast=True)
    stop: list[str] | None = Field(None, alias="stop_sequences", fail_fast=True)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Choice = Choice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the beta's name for `output_config.format`

    _list_parts = field_validator("system", mode="before")(listed_parts)

    def turns(self) -> list[Json]:
        """Neighbouring messages of one role make one turn."""
        system = "\n".join(block.text for block in self.system)
        turns = [turn("system", [system])] if system else []
        for role, messages in itertools.groupby(self.messages, key=lambda message: message.role):
            blocks = [block for message in messages for block in message.content]
            if role == "assistant":
                turns.append(_assistant_turn(blocks))
                continue
            results = [block.as_result() for block in blocks if block.type == "tool_result"]
            parts = _on_own_lines(block for block in blocks if block.type != "tool_result")
            turns += [*results, turn(role, parts)] if parts or not results else results
        is_empty_prefill = len(turns) > 1 and turns[-1] == turn("assistant", [])
        return turns[:-1] if is_empty_prefill else turns

    def functions(self) -> list[Function]:
        return list(self.tools)

    def choice(self) -> ToolChoice:
        kind = self.tool_choice.type
        if kind == "tool":
            return ToolChoice("required", [self.tool_choice.name], is_single=True)
        return ToolChoice("required" if kind == "any" else kind)

    def effort(self) -> tuple[str, Effort] | None:
        if self.thinking and self.thinking.type == "disabled":
            return "thinking", "none"
        if self.output_config.effort:
            return "output_config.effort", self.output_config.effort
        return ("thinking", "medium") if self.thinking else None

    def _constraints(self) -> dict[str, Json | None]:
        formats = {"output_config.format": self.output_config.format, "output_format": self.output_format}
        given = {field: {"json": each.definition} for field, each in formats.items() if each}
        return {**given, **super()._constraints()}

    @model_validator(mode="after")
    def _set_the_cores_switches(self) -> "MessagesBody":
        if self.system and _BILLING_HEADER.fullmatch(self.system[0].text):
            self.system = self.system[1:]
            self.ignore("system[0]")
        self.parallel_tool_calls &= not self.tool_choice.disable_parallel_tool_use
        self.include_reasoning &= not (self.thinking and self.thinking.type == "disabled")
        last = self.turns()[-1]
        if last["role"] == "assistant" and last["content"].strip() and "tool_calls" not in last:
            self.continue_final_message = True
        return self


def _on_own_lines(blocks: Iterable[Part]) -> Parts:
    """Each block of text is a text of its own, such as a reminder beside the user's words."""
    parts: Parts = []
    for part in map(Part.for_template, blocks):
        follows_text = parts and isinstance(parts[-1], str)
        parts.append(f"\n{part}" if follows_text and isinstance(part, str) else part)
    return parts


def _assistant_turn(blocks: list[Block]) -> Json:
    optional = {
        "reasoning_content": "".join(block.thinking for block in blocks),
        "tool_calls": [block.as_call() for block in blocks if block.type == "tool_use"],
    }
    given = {key: value for key, value in optional.items() if value}
    return turn("assistant", [block.text for block in blocks]) | given


def _tool_input(arguments: str, is_cut: bool) -> Json:
    """It must be an object. That of a call that was cut short has the arguments that are complete."""
    try:
        parsed = pydantic_core.from_json(arguments.strip() or "{}", allow_inf_nan=False, allow_partial=is_cut)
        json.dumps(parsed, allow_nan=False)  # 1e999 parses as infinity
    except ValueError:
        parsed = None
    is_usable = isinstance(parsed, dict) and not checks.is_nested_beyond(parsed, _MAX_INPUT_NESTING)
    return parsed if is_usable else {"INVALID_JSON": arguments}


class _ContentBlock:
    """One block of the reply. `begin`, `grow` and `end` return the events for a stream."""

    def __init__(self, kind: Kind, index: int, fields: Json) -> None:
        self.kind = kind
        self.fields = fields
        self._index = index
        self._arguments = ""

    def begin(self) -> list[Json]:
        return [{"type": "content_block_start", "index": self._index, "content_block": dict(self.fields)}]

    def grow(self, text: str) -> list[Json]:
        if self.kind is Kind.ARGUMENTS:
            # Clients raise at arguments that are not JSON, which is known only at their end. Until then,
            # empty deltas show that the stream is alive.
            self._arguments += text
            return [self._delta("input_json", partial_json="")]
        name = self.fields["type"]
        self.fields[name] += text
        return [self._delta(name, **{name: text})]

    def end(self, is_cut: bool = False) -> list[Json]:
        events = []
        if self.kind is Kind.ARGUMENTS:
            self.fields["input"] = _tool_input(self._arguments, is_cut)
            events.append(self._delta("input_json", partial_json=json.dumps(self.fields["input"])))
        elif self.kind is Kind.REASONING:
            # Clients do not send back a block that has no signature. This server never checks one.
            self.fields["signature"] = hashlib.sha256(self.fields["thinking"].encode()).hexdigest()
            events.append(self._delta("signature", signature=self.fields["signature"]))
        return [*events, {"type": "content_block_stop", "index": self._index}]

    def _delta(self, kind: str, **fields: str) -> Json:
        return {
            "type": "content_block_delta",
            "index": self._index,
            "delta": {"type": f"{kind}_delta", **fields},
        }


@dataclass
class MessagesReply(ItemsReply[_ContentBlock]):
    body: MessagesBody

    def __post_init__(self) -> None:
        super().__post_init__()
        self._prompt = self.submission.prompts[0]
        # Clients join messages that have one id, so this is not the request's, which may be used again.
        self._head = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
        }

    def whole(self) -> Json:
        self._take(self._completion)
        content = [block.fields for block in self._items]
        return {**self._head, "content": content, **self._ending(), "usage": self._usage()}

    def opening(self) -> Iterator[Json]:
        usage = {"input_tokens": len(self._prompt.token_ids), "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": self._head | empty}

    def closing(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def failure(self, error: ApiError) -> Iterator[Json]:
        yield error_body(error)

    def events(self, chunks: Iterable[Json], is_last: bool = False) -> bytes:
        return b"".join(map(named_event, chunks))

    @property
    def _completion(self) -> Completion:
        return self.submission.outputs[0].outputs[0]

    def _new_text(self, kind: Kind) -> _ContentBlock:
        thinking = {"type": "thinking", "thinking": "", "signature": ""}
        fields = thinking if kind is Kind.REASONING else {"type": "text", "text": ""}
        return _ContentBlock(kind, len(self._items), fields)

    def _new_call(self, name: str) -> _ContentBlock:
        call = {"type": "tool_use", "id": self._choice.new_call_id(), "name": name, "input": {}}
        return _ContentBlock(Kind.ARGUMENTS, len(self._items), call)

    def _end_last(self, finish_reason: str) -> list[Json]:
        return self._items[-1].end(is_cut=finish_reason == "length" or not self._choice.has_called)

    def _ending(self) -> Json:
        completion = self._completion
        if completion.finish_reason == "length":
            was_shortened = (
                self._prompt.params.max_tokens == completion.completion_tokens < (self.body.max_tokens or 0)
            )
            reason = "model_context_window_exceeded" if was_shortened else "max_tokens"
        elif self._choice.has_called:
            reason = "tool_use"
        else:
            reason = "stop_sequence" if completion.stop_reason in (self.body.stop or ()) else "end_turn"
        stop = completion.stop_reason if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        """Unlike OpenAI's count, `input_tokens` leaves out the tokens that were reused."""
        completion = self._completion
        return {
            "input_tokens": completion.prompt_tokens - completion.cached_tokens,
            "cache_read_input_tokens": completion.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": completion.completion_tokens,
        }
