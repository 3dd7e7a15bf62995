"""OpenAI's `/v1/chat/completions`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal, get_args

from fastapi import APIRouter, Request, Response
from pydantic import Field, field_validator, model_validator

from optimum_gen_hpu.engine.outputs import Completion, Delta, Logprob
from optimum_gen_hpu.server.body import RequestObject
from optimum_gen_hpu.server.conversation import (
    Conversation,
    Effort,
    Function,
    Image,
    Kinds,
    Role,
    Typed,
    call_for_template,
    listed_parts,
    turn,
)
from optimum_gen_hpu.server.errors import needs
from optimum_gen_hpu.server.exchange import complete
from optimum_gen_hpu.server.fields import Refused
from optimum_gen_hpu.server.limits import MAX_MESSAGES, MAX_TOOLS
from optimum_gen_hpu.server.replies import ChoiceReader, ChoicesReply, finite
from optimum_gen_hpu.text.formats.parts import Json, Kind
from optimum_gen_hpu.text.reader import TokenLabels

_OTHER_SWITCHES: list[tuple[str, object, str]] = [
    *(("reasoning", {"effort": effort}, effort) for effort in get_args(Effort)),
    *(("reasoning", {"enabled": is_on}, effort) for is_on, effort in ((True, "medium"), (False, "none"))),
    *(("enable_thinking", is_on, effort) for is_on, effort in ((True, "medium"), (False, "none"))),
    ("thinking", {"type": "enabled"}, "medium"),
    ("thinking", {"type": "disabled"}, "none"),
]

router = APIRouter()


@router.post("/v1/chat/completions")
async def create_chat_completion(request: Request) -> Response:
    return await complete(request, ChatBody, ChatReply)


class CalledFunction(RequestObject):
    harmless: ClassVar[set[str]] = {"parsed_arguments"}

    name: str
    arguments: str = ""


class ToolCall(RequestObject):
    harmless: ClassVar[set[str]] = {"index"}

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class ImageUrl(RequestObject):
    harmless: ClassVar[set[str]] = {"detail"}  # the model's processor sets the size

    url: str


class Part(Typed):
    kinds: ClassVar[Kinds] = {"text": ("text",), "image_url": ("image_url",)}
    place = ("messages", "a content part")

    text: str = ""
    image_url: ImageUrl | None = None

    @field_validator("image_url", mode="before")
    @classmethod
    def _allow_a_bare_url(cls, image: object) -> object:
        return {"url": image} if isinstance(image, str) else image

    def for_template(self) -> str | Image:
        return Image(self.image_url.url) if self.image_url and self.type == "image_url" else self.text


class Message(RequestObject):
    # Clients send an earlier answer back whole.
    harmless: ClassVar[set[str]] = {"annotations", "refusal", "parsed", "provider_specific_fields", "context"}
    refused: ClassVar[Refused] = {
        "audio": [],
        "function_call": [],
        "images": [[]],
        "tools": [[]],
        "prefix": [False],
    }

    role: Role
    content: list[Part] = Field(fail_fast=True)
    name: str | None = Field(None, pattern=r"^[\w .:/@'-]{0,128}$")
    tool_calls: list[ToolCall] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _allow_a_turn_without_text(cls, fields: object) -> object:
        if not isinstance(fields, dict) or fields.get("content") is not None:
            return fields
        return fields | {"content": ""} if fields.get("role") in ("assistant", "tool") else fields

    _list_parts = field_validator("content", mode="before")(listed_parts)

    @model_validator(mode="after")
    def _check_role(self) -> "Message":
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant's message may have `tool_calls`")
        if self.role not in ("user", "tool") and any(part.type == "image_url" for part in self.content):
            raise ValueError("only a user's message or a tool's result may have an image")
        return self

    def for_template(self) -> Json:
        calls = [call_for_template(c.id, c.function.name, c.function.arguments) for c in self.tool_calls]
        optional = {
            "name": self.name,
            "tool_calls": calls or None,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning or self.reasoning_content or None,
        }
        given = {key: value for key, value in optional.items() if value is not None}
        return turn(self.role, [part.for_template() for part in self.content]) | given


class Tool(Typed):
    kinds: ClassVar[Kinds] = {"function": ()}
    place = ("tools", "a tool")
    refused: ClassVar[Refused] = {"strict": [False], "parameters": []}  # these belong in `function`

    type: str = "function"
    function: Function


class ChatBody(Conversation):
    prompt_field: ClassVar[str] = "messages"
    image_part: ClassVar[str] = "image_url"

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

    def top_logprobs_count(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @model_validator(mode="before")
    @classmethod
    def _read_other_servers_switches(cls, fields: Json) -> Json:
        """A form that says more than an effort can is left, to be refused."""
        for name, value, effort in _OTHER_SWITCHES:
            own = fields.get("reasoning_effort") or effort
            if fields.get(name) == value and (own == "none") == (effort == "none"):
                return fields | {name: None, "reasoning_effort": own}
        return fields

    @model_validator(mode="after")
    def _check_logprobs(self) -> "ChatBody":
        if self.top_logprobs and not self.logprobs:
            raise needs("top_logprobs", "`logprobs` to be true")
        return self


@dataclass
class ChatReply(ChoicesReply):
    """A whole message is what a stream would send if all came in one chunk."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    body: ChatBody

    def __post_init__(self) -> None:
        super().__post_init__()
        self._readers: dict[int, ChoiceReader] = {}
        self._calls = [0] * self.body.n  # how many calls each choice has begun
        self._no_content = None if self.body.offered() else ""

    def whole(self) -> Json:
        scores = self._prompt_logprobs(self.submission.outputs[0].prompt_logprobs)
        return super().whole() | scores | self._prompt_ids(0)

    def opening(self) -> Iterator[Json]:
        delta = {"role": "assistant", "content": self._no_content}
        for index in range(self.body.n):
            choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
            yield self._chunk_of(0, choice, new_tokens=0) | ({} if index else self._prompt_ids(0))

    def chunks(self, position: int, delta: Delta) -> Iterator[Json]:
        gained = self._gained(delta)
        if gained or self._shows_without_text(delta):
            yield self._chunk_of(0, self._choice(delta, delta=gained), len(delta.token_ids))

    def _usage(self) -> Json:
        reasoning = sum(reader.reasoning_tokens for reader in self._readers.values())
        return super()._usage() | {"completion_tokens_details": {"reasoning_tokens": reasoning}}

    def _whole_choice(self, position: int, completion: Completion) -> Json:
        gained = self._gained(completion)
        for call in gained.get("tool_calls", ()):
            del call["index"]
        message = {"role": "assistant", "content": self._no_content, "refusal": None} | gained
        return self._choice(completion, message=message)

    def _gained(self, part: Completion | Delta) -> Json:
        """The fields that this part adds to its choice's message."""
        if part.index not in self._readers:
            self._readers[part.index] = ChoiceReader(self.submission.prompts[0], self.body.include_reasoning)
        reader = self._readers[part.index]
        gained: Json = {}
        for kind, text in reader.pieces(part):
            if kind is Kind.CONTENT:
                gained["content"] = gained.get("content", "") + text
            elif kind is Kind.REASONING:
                # Some clients look for one of these names, and some for the other.
                gained["reasoning"] = gained["reasoning_content"] = gained.get("reasoning", "") + text
            elif kind is Kind.CALL:
                call = {"index": self._calls[part.index], "id": reader.new_call_id(), "type": "function"}
                call["function"] = {"name": text, "arguments": ""}
                gained.setdefault("tool_calls", []).append(call)
                self._calls[part.index] += 1
            else:
                latest = {"index": self._calls[part.index] - 1, "function": {"arguments": ""}}
                gained.setdefault("tool_calls", [latest])[-1]["function"]["arguments"] += text
        return gained

    def _choice(self, part: Completion | Delta, **fields: Json) -> Json:
        logprobs = None
        if part.logprobs is not None:
            logprobs = self._logprobs(self._labels_of(0, part.index), part.logprobs)
        has_called = part.finish_reason == "stop" and self._readers[part.index].has_called
        reason = "tool_calls" if has_called else part.finish_reason
        choice = {"index": part.index, **fields, "logprobs": logprobs, "finish_reason": reason}
        return choice | self._token_ids(part)

    def _logprobs(self, labels: TokenLabels, entries: list[Logprob]) -> Json:
        content = []
        for entry in entries:
            top = [_token(labels, *pair) for pair in entry.top.items()]
            content.append(_token(labels, entry.token_id, entry.logprob) | {"top_logprobs": top})
            labels.advance(entry.token_id)
        return {"content": content, "refusal": None}


def _token(labels: TokenLabels, token: int, logprob: float) -> Json:
    label = labels.label(token)
    return {"token": label.text, "logprob": finite(logprob), "bytes": list(label.raw)}
