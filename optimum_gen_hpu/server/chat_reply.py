"""The answer of `/v1/chat/completions`."""

from collections.abc import Iterator, Mapping

from optimum_gen_hpu.engine.outputs import Completion, Delta, Logprob
from optimum_gen_hpu.text.formats.parts import Json, Kind
from optimum_gen_hpu.text.reader import TextReader, TokenLabels

from .chat_protocol import ChatBody
from .replies import ChoicesReply, finite
from .sample_reading import SampleReading
from .submission import Submission


class ChatReply(ChoicesReply):
    """A whole message is what a stream would send if all came in one chunk."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _body: ChatBody

    def __init__(self, body: ChatBody, reader: TextReader, identity: Mapping[str, str]) -> None:
        super().__init__(body, reader, identity)
        self._readings: dict[int, SampleReading] = {}
        self._calls = [0] * body.n  # that each choice has begun
        self._no_content = None if body.offered() else ""

    def whole(self, submission: Submission) -> Json:
        return super().whole(submission) | self._prompt_logprobs(submission.outputs[0].prompt_logprobs)

    def opening(self, submission: Submission) -> Iterator[Json]:
        delta = {"role": "assistant", "content": self._no_content}
        for index in range(self._body.n):
            yield self._chunk({"index": index, "delta": delta, "logprobs": None, "finish_reason": None})

    def chunks(self, submission: Submission, position: int, delta: Delta) -> Iterator[Json]:
        gained = self._gained(submission, delta)
        if gained or delta.logprobs or delta.finish_reason:
            yield self._chunk(self._choice(submission, delta, delta=gained))

    def _usage(self, submission: Submission) -> Json:
        reasoning = sum(reading.reasoning_tokens for reading in self._readings.values())
        return super()._usage(submission) | {"completion_tokens_details": {"reasoning_tokens": reasoning}}

    def _whole_choice(self, submission: Submission, position: int, sample: Completion) -> Json:
        gained = self._gained(submission, sample)
        for call in gained.get("tool_calls", ()):
            del call["index"]
        message = {"role": "assistant", "content": self._no_content, "refusal": None} | gained
        return self._choice(submission, sample, message=message)

    def _gained(self, submission: Submission, part: Completion | Delta) -> Json:
        if part.index not in self._readings:
            self._readings[part.index] = SampleReading(submission.prompts[0], self._body.include_reasoning)
        reading = self._readings[part.index]
        gained: Json = {}
        for kind, text in reading.pieces(part):
            if kind is Kind.CONTENT:
                gained["content"] = gained.get("content", "") + text
            elif kind is Kind.REASONING:
                # Clients know it by one name or the other.
                gained["reasoning"] = gained["reasoning_content"] = gained.get("reasoning", "") + text
            elif kind is Kind.CALL:
                call = {"index": self._calls[part.index], "id": reading.new_call_id(), "type": "function"}
                gained.setdefault("tool_calls", []).append(
                    call | {"function": {"name": text, "arguments": ""}}
                )
                self._calls[part.index] += 1
            else:
                latest = {"index": self._calls[part.index] - 1, "function": {"arguments": ""}}
                gained.setdefault("tool_calls", [latest])[-1]["function"]["arguments"] += text
        return gained

    def _choice(self, submission: Submission, part: Completion | Delta, **body: Json) -> Json:
        logprobs = None
        if part.logprobs is not None:
            logprobs = self._logprobs(self._labels_of(submission, 0, part.index), part.logprobs)
        has_called = part.finish_reason == "stop" and self._readings[part.index].has_called
        reason = "tool_calls" if has_called else part.finish_reason
        return {"index": part.index, **body, "logprobs": logprobs, "finish_reason": reason}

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
