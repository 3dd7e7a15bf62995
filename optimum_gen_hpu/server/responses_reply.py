"""The answer of `/v1/responses`: items that begin, grow and end one after another."""

import itertools
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping

from optimum_gen_hpu.engine.outputs import Completion, Delta
from optimum_gen_hpu.text.formats.parts import Json, Kind, Piece
from optimum_gen_hpu.text.reader import TextReader

from .errors import ApiError
from .replies import Reply, data_line
from .responses_protocol import ResponsesBody
from .sample_reading import SampleReading
from .submission import Submission
from .usage import usage


class _Item:
    """One item of the output. Each method returns the events that tell of it."""

    def __init__(self, kind: Kind, index: int, call: Json | None = None) -> None:
        self.kind = kind
        self._call = call
        self._text = ""
        self._status = "in_progress"
        prefix = {Kind.CONTENT: "msg", Kind.REASONING: "rs", Kind.ARGUMENTS: "fc"}[kind]
        self._id = f"{prefix}_{uuid.uuid4().hex}"
        self._index = index
        self._place: Json = {"item_id": self._id, "output_index": index} | (
            {} if call else {"content_index": 0}
        )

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
        return (
            []
            if self._call
            else [{"type": f"response.content_part.{stage}", **self._place, "part": self._part()}]
        )

    def _text_event(self, stage: str, **fields: str) -> Json:
        name = "function_call_arguments" if self._call else self._part()["type"]
        event = {"type": f"response.{name}.{stage}", **self._place, **fields}
        return event | {"logprobs": []} if self.kind is Kind.CONTENT else event


class ResponsesReply(Reply):
    _body: ResponsesBody

    def __init__(self, body: ResponsesBody, reader: TextReader, identity: Mapping[str, str]) -> None:
        super().__init__(body, reader, identity)
        self._id = f"resp_{uuid.uuid4().hex}"
        self._created = int(time.time())
        self._items: list[_Item] = []
        self._reading: SampleReading | None = None
        self._status = "in_progress"
        self._settings: Json = {}
        self._numbers = itertools.count()

    def whole(self, submission: Submission) -> Json:
        self._begin(submission)
        self._take(submission.outputs[0].outputs[0])
        return self._final(submission)

    def opening(self, submission: Submission) -> Iterator[Json]:
        self._begin(submission)
        for name in ("created", "in_progress"):
            yield {"type": f"response.{name}", "response": self._response()}

    def chunks(self, submission: Submission, position: int, delta: Delta) -> Iterator[Json]:
        return iter(self._take(delta))

    def closing(self, submission: Submission) -> Iterator[Json]:
        yield {"type": f"response.{self._status}", "response": self._final(submission)}

    def failure(self, error: ApiError) -> Iterator[Json]:
        self._status = "failed"
        cause = {
            "code": "server_error" if error.status != 400 else "invalid_prompt",
            "message": error.message,
        }
        yield {"type": "response.failed", "response": self._response() | {"error": cause}}
        # The official client raises only at an event with an `error`.
        yield {"type": "error", **cause, "param": error.param, **error.body()}

    def events(self, chunks: Iterable[Json], is_last: bool = False) -> bytes:
        return b"".join(
            b"event: %s\n" % chunk["type"].encode()
            + data_line(chunk | {"sequence_number": next(self._numbers)})
            for chunk in chunks
        )

    def _begin(self, submission: Submission) -> None:
        prompt = submission.prompts[0]
        self._reading = SampleReading(prompt, self._body.include_reasoning)
        echoed = {
            "instructions",
            "max_output_tokens",
            "metadata",
            "parallel_tool_calls",
            "reasoning",
            "tools",
        }
        self._settings = self._body.model_dump(include=echoed) | {
            "temperature": prompt.params.temperature,
            "top_p": prompt.params.top_p,
            "text": self._body.text.model_dump(by_alias=True, exclude_none=True),
            "tool_choice": self._body.tool_choice,
            "store": False,
            "truncation": "disabled",
        }

    def _take(self, part: Completion | Delta) -> list[Json]:
        assert self._reading is not None
        events = []
        for piece in self._reading.pieces(part):
            events += self._add(piece, self._reading)
        if part.finish_reason is not None:
            self._status = "incomplete" if part.finish_reason == "length" else "completed"
            events += [] if self._items else self._next_item(Kind.CONTENT)
            events += self._items[-1].end(self._status)
        return events

    def _add(self, piece: Piece, reading: SampleReading) -> list[Json]:
        if piece.kind is Kind.CALL:
            return self._next_item(Kind.ARGUMENTS, {"call_id": reading.new_call_id(), "name": piece.text})
        is_open = self._items and self._items[-1].kind is piece.kind
        events = [] if is_open else self._next_item(piece.kind)
        return events + self._items[-1].grow(piece.text)

    def _next_item(self, kind: Kind, call: Json | None = None) -> list[Json]:
        events = self._items[-1].end("completed") if self._items else []
        self._items.append(_Item(kind, len(self._items), call))
        return events + self._items[-1].begin()

    def _response(self) -> Json:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._identity["model"],
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": [item.as_json() for item in self._items],
            "usage": None,
            **self._settings,
        }

    def _final(self, submission: Submission) -> Json:
        assert self._reading is not None
        counts = usage(submission)
        return self._response() | {
            "usage": {
                "input_tokens": counts["prompt_tokens"],
                "input_tokens_details": counts["prompt_tokens_details"] | {"cache_write_tokens": 0},
                "output_tokens": counts["completion_tokens"],
                "output_tokens_details": {"reasoning_tokens": self._reading.reasoning_tokens},
                "total_tokens": counts["total_tokens"],
                "extra": counts["extra"],
            }
        }
