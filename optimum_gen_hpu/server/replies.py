"""OpenAI's response bodies and stream chunks."""

import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from ..engine.outputs import Completion, Delta, Logprob
from ..text.reader import TextReader, TokenLabels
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

    def __init__(self, body: Body, reader: TextReader, identity: Mapping[str, str]) -> None:
        self._body = body
        self._reader = reader
        self._labels: dict[int, TokenLabels] = {}  # by choice
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), **identity}

    def whole(self, submission: Submission) -> Json:
        choices = [
            self._choice(submission, position, sample, self._whole_text(sample.text))
            for position, output in sorted(submission.outputs.items())
            for sample in output.outputs
        ]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": usage(submission)}

    def opening(self) -> Iterator[Json]:
        return iter(())

    def chunks(self, submission: Submission, position: int, delta: Delta) -> Iterator[Json]:
        if delta.text or delta.logprobs or delta.finish_reason:
            yield self._chunk(self._choice(submission, position, delta, self._chunk_text(delta.text)))

    def closing(self, submission: Submission) -> Iterator[Json]:
        if self._body.include_usage:
            yield self._chunk() | {"usage": usage(submission)}

    def _chunk(self, *choices: Json) -> Json:
        chunk = {**self._head, "object": self.chunk_object, "choices": choices}
        return chunk | {"usage": None} if self._body.include_usage else chunk

    def _choice(self, submission: Submission, position: int, part: Completion | Delta, text: Json) -> Json:
        index = position * self._body.n + part.index
        logprobs = None
        if part.logprobs is not None:
            if index not in self._labels:
                self._labels[index] = TokenLabels(self._reader, submission.prompts[position].token_ids)
            logprobs = self._logprobs(position, self._labels[index], part.logprobs)
        return {"index": index, **text, "logprobs": logprobs, "finish_reason": part.finish_reason}

    def _whole_text(self, text: str) -> Json:
        return {"text": text}

    def _chunk_text(self, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, position: int, labels: TokenLabels, entries: list[Logprob]) -> Json:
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

    def _logprobs(self, position: int, labels: TokenLabels, entries: list[Logprob]) -> Json:
        content = []
        for entry in entries:
            top = [self._token(labels, *pair) for pair in entry.top.items()]
            content.append(self._token(labels, entry.token_id, entry.logprob) | {"top_logprobs": top})
            labels.advance(entry.token_id)
        return {"content": content, "refusal": None}

    def _token(self, labels: TokenLabels, token: int, logprob: float) -> Json:
        label = labels.label(token)
        return {"token": label.text, "logprob": _finite(logprob), "bytes": list(label.raw)}


class TextReply(Reply):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def _logprobs(self, position: int, labels: TokenLabels, entries: list[Logprob]) -> Json:
        prompt = self._body.prompts()[position]
        start = len(prompt) if isinstance(prompt, str) else 0
        fields: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for entry in entries:
            fields["tokens"].append(labels.label(entry.token_id).text)
            fields["token_logprobs"].append(_finite(entry.logprob))
            fields["top_logprobs"].append(self._top(labels, entry))
            fields["text_offset"].append(start + labels.advance(entry.token_id))
        return fields

    def _top(self, labels: TokenLabels, entry: Logprob) -> dict[str, float]:
        """Of tokens that read alike, the likeliest is listed. The chosen token always is."""
        top: dict[str, float] = {}
        for token, logprob in entry.top.items():
            top.setdefault(labels.label(token).text, _finite(logprob))
        top[labels.label(entry.token_id).text] = _finite(entry.logprob)
        return top


def _finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE
