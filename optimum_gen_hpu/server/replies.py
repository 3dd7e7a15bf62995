"""OpenAI's response bodies and stream chunks."""

import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from ..engine.outputs import Completion, Delta, Logprob
from ..text.token_bytes import TokenBytes
from .protocol import Body
from .submission import Submission
from .usage import usage

Json = dict[str, Any]
_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Reply:
    """The answer to one request. The choices of the second prompt follow those of the first."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: Body, token_bytes: TokenBytes, identity: Mapping[str, str]) -> None:
        self._body = body
        self._token_bytes = token_bytes
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), **identity}

    def whole(self, submission: Submission) -> Json:
        choices = [
            self._choice(position, sample, self._whole_text(sample.text))
            for position, output in sorted(submission.outputs.items())
            for sample in output.outputs
        ]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": usage(submission)}

    def opening(self) -> Iterator[Json]:
        return iter(())

    def chunks(self, position: int, delta: Delta) -> Iterator[Json]:
        if delta.text or delta.logprobs or delta.finish_reason:
            yield self._chunk(self._choice(position, delta, self._chunk_text(delta.text)))

    def closing(self, submission: Submission) -> Iterator[Json]:
        if self._body.include_usage:
            yield self._chunk() | {"usage": usage(submission)}

    def _chunk(self, *choices: Json) -> Json:
        chunk = {**self._head, "object": self.chunk_object, "choices": choices}
        return chunk | {"usage": None} if self._body.include_usage else chunk

    def _choice(self, position: int, part: Completion | Delta, text: Json) -> Json:
        index = position * self._body.n + part.index
        logprobs = None if part.logprobs is None else self._logprobs(index, part.logprobs)
        return {"index": index, **text, "logprobs": logprobs, "finish_reason": part.finish_reason}

    def _whole_text(self, text: str) -> Json:
        return {"text": text}

    def _chunk_text(self, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, index: int, entries: list[Logprob]) -> Json:
        raise NotImplementedError


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening(self) -> Iterator[Json]:
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return (self._chunk({"index": index, **role}) for index in range(self._body.n))

    def _whole_text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _chunk_text(self, text: str) -> Json:
        return {"delta": {"content": text} if text else {}}

    def _logprobs(self, index: int, entries: list[Logprob]) -> Json:
        content = [
            self._token(entry.token_id, entry.logprob)
            | {"top_logprobs": [self._token(*pair) for pair in entry.top.items()]}
            for entry in entries
        ]
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> Json:
        text = self._token_bytes.text_of(token)
        raw = self._token_bytes.bytes_of(token)
        return {"token": text, "logprob": _finite(logprob), "bytes": list(raw)}


class TextReply(Reply):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, body: Body, token_bytes: TokenBytes, identity: Mapping[str, str]) -> None:
        super().__init__(body, token_bytes, identity)
        self._offsets: dict[int, int] = {}

    def _logprobs(self, index: int, entries: list[Logprob]) -> Json:
        return {
            "tokens": [self._token_bytes.text_of(entry.token_id) for entry in entries],
            "token_logprobs": [_finite(entry.logprob) for entry in entries],
            "top_logprobs": [self._top(entry) for entry in entries],
            "text_offset": [self._advance(index, entry.token_id) for entry in entries],
        }

    def _top(self, entry: Logprob) -> dict[str, float]:
        """This endpoint always lists the chosen token too."""
        top = {**entry.top, entry.token_id: entry.logprob}
        return {self._token_bytes.text_of(token): _finite(value) for token, value in top.items()}

    def _advance(self, index: int, token: int) -> int:
        """Where the token starts, in characters from the start of the prompt's text."""
        prompt = self._body.prompts()[index // self._body.n]
        offset = self._offsets.get(index, len(prompt) if isinstance(prompt, str) else 0)
        shown = b"" if token in self._token_bytes.special else self._token_bytes.bytes_of(token)
        first_bytes = sum(byte & 0xC0 != 0x80 for byte in shown)
        self._offsets[index] = offset + first_bytes
        return offset


def _finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE
