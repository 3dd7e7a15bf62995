"""What the answers of all endpoints share, whole and as a stream."""

import itertools
import json
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pydantic_core

from optimum_gen_hpu.engine.outputs import Completion, Delta, Logprob
from optimum_gen_hpu.text.formats.parts import Json, Kind, Piece
from optimum_gen_hpu.text.reader import TextReader, TokenLabels

from .body import Body
from .engine_loop import EncodedPrompt, Submission
from .errors import ApiError

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Reply:
    """The answer to one request."""

    def __init__(self, body: Body, reader: TextReader, identity: Mapping[str, str]) -> None:
        self._body = body
        self._reader = reader
        self._identity = identity

    def whole(self, submission: Submission) -> Json:
        raise NotImplementedError

    def opening(self, submission: Submission) -> Iterator[Json]:
        return iter(())

    def chunks(self, submission: Submission, position: int, delta: Delta) -> Iterator[Json]:
        raise NotImplementedError

    def closing(self, submission: Submission) -> Iterator[Json]:
        raise NotImplementedError

    def failure(self, error: ApiError) -> Iterator[Json]:
        yield error.body()

    def events(self, chunks: Iterable[Json], is_last: bool = False) -> bytes:
        return b"".join(map(data_line, chunks)) + b"data: [DONE]\n\n" * is_last


class ChoicesReply(Reply):
    """The choices of the second prompt follow those of the first."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: Body, reader: TextReader, identity: Mapping[str, str]) -> None:
        super().__init__(body, reader, identity)
        self._labels: dict[int, TokenLabels] = {}  # by choice
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), **identity}

    def whole(self, submission: Submission) -> Json:
        choices = [
            self._whole_choice(submission, position, sample)
            for position, output in sorted(submission.outputs.items())
            for sample in output.outputs
        ]
        return {
            **self._head,
            "object": self.whole_object,
            "choices": choices,
            "usage": self._usage(submission),
        }

    def closing(self, submission: Submission) -> Iterator[Json]:
        if self._body.include_usage:
            yield self._chunk() | {"usage": self._usage(submission)}

    def _usage(self, submission: Submission) -> Json:
        return usage(submission)

    def _whole_choice(self, submission: Submission, position: int, sample: Completion) -> Json:
        raise NotImplementedError

    def _chunk(self, *choices: Json) -> Json:
        chunk = {**self._head, "object": self.chunk_object, "choices": choices}
        return chunk | {"usage": None} if self._body.include_usage else chunk

    def _labels_of(self, submission: Submission, position: int, index: int) -> TokenLabels:
        choice = position * self._body.n + index
        if choice not in self._labels:
            prompt = submission.prompts[position].token_ids
            self._labels[choice] = TokenLabels(self._reader, prompt, self._body.skip_special_tokens)
        return self._labels[choice]

    def _prompt_logprobs(self, entries: Sequence[Logprob | None] | None) -> Json:
        """vLLM's field, if it was asked for."""
        count = self._body.prompt_logprobs
        if count is None or entries is None:
            return {}
        return {"prompt_logprobs": [entry and self._ranked(entry, count) for entry in entries]}

    def _ranked(self, entry: Logprob, count: int) -> Json:
        """The prompt's own token comes first. Its rank is known only if it is among the best."""
        ranks = {token: rank for rank, token in enumerate(entry.top, 1)}
        listed = {entry.token_id: entry.logprob} | dict(list(entry.top.items())[:count])
        text_of = self._reader.token_bytes.text_of
        return {
            str(token): {
                "logprob": finite(logprob),
                "rank": ranks.get(token),
                "decoded_token": text_of(token),
            }
            for token, logprob in listed.items()
        }


def data_line(chunk: Json) -> bytes:
    # In ASCII, because some clients also end a line at U+2028 or U+0085.
    return b"data: %s\n\n" % json.dumps(chunk, separators=(",", ":")).encode()


def finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE


class SampleReading:
    def __init__(self, prompt: EncodedPrompt, includes_reasoning: bool) -> None:
        self._parser = prompt.make_parser() if prompt.make_parser else None
        self._includes_reasoning = includes_reasoning
        self._has_stops = bool(prompt.params.stop)
        self._arguments: str | None = None  # of the latest call

    @property
    def has_called(self) -> bool:
        """Not if a stop string has ended the reply inside its last call."""
        if self._arguments is None or not self._has_stops:
            return self._arguments is not None
        try:
            pydantic_core.from_json(self._arguments)
        except ValueError:
            return False
        return True

    @property
    def reasoning_tokens(self) -> int:
        return self._parser.reasoning_tokens if self._parser else 0

    def new_call_id(self) -> str:
        assert self._parser is not None
        return self._parser.new_call_id()

    def pieces(self, part: Completion | Delta) -> list[Piece]:
        if self._parser is None:
            return [Piece(Kind.CONTENT, part.text)] if part.text else []
        found = self._parser.push(part.text, part.token_ids, part.finish_reason)
        pieces = []
        for kind, text in found:
            if kind is Kind.CALL:
                self._arguments = ""
            elif kind is Kind.ARGUMENTS and self._arguments is not None:
                self._arguments += text
        for kind, run in itertools.groupby(found, key=lambda piece: piece.kind):
            if kind is Kind.CALL:
                pieces += list(run)
            elif kind is not Kind.REASONING or self._includes_reasoning:
                pieces.append(Piece(kind, "".join(piece.text for piece in run)))
        return pieces


def usage(submission: Submission) -> dict[str, Any]:
    outputs = [submission.outputs[position].outputs for position in range(len(submission.prompts))]
    firsts = [group[0] for group in outputs]
    samples = [sample for group in outputs for sample in group]
    prompt = sum(sample.prompt_tokens for sample in firsts)
    completion = sum(sample.completion_tokens for sample in samples)
    per_token = _time_per_token(samples)
    extra: dict[str, Any] = {
        "e2e_latency_s": submission.ended - submission.arrived,
        # The engine's clock starts once the prompt is tokenized and queued.
        "time_to_first_token_s": submission.queued
        - submission.arrived
        + (firsts[0].time_to_first_token_s or 0),
        "time_per_output_token_s": per_token,
        "prefill_tokens_per_s": _prefill_rate(firsts),
        "decode_tokens_per_s": 1 / per_token if per_token else None,
    }
    if submission.prompts[0].params.enable_latency_breakdown:
        extra["latencyBreakdown"] = _breakdown(samples)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(sample.cached_tokens for sample in firsts)},
        "extra": extra,
    }


def _time_per_token(samples: list[Completion]) -> float | None:
    gaps = sum(max(sample.completion_tokens - 1, 0) for sample in samples)
    seconds = sum(
        (sample.time_per_output_token_s or 0) * (sample.completion_tokens - 1) for sample in samples
    )
    return seconds / gaps if gaps else None


def _prefill_rate(samples: list[Completion]) -> float | None:
    """Neither reused tokens nor time in the queue count."""
    tokens = sum(sample.prompt_tokens - sample.cached_tokens for sample in samples)
    seconds = sum((sample.time_to_first_token_s or 0) - (sample.queue_time_s or 0) for sample in samples)
    return tokens / seconds if seconds > 0 else None


def _breakdown(samples: list[Completion]) -> dict[str, list[float]]:
    joined: dict[str, list[float]] = {}
    for sample in samples:
        for stage, seconds in (sample.latency_breakdown or {}).items():
            joined.setdefault(stage, []).extend(seconds)
    return joined
