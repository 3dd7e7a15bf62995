"""What the protocols' answers share: the writing of a whole answer or a stream, and the usage."""

import itertools
import json
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, Protocol, TypeVar

import pydantic_core

from optimum_gen_hpu.engine.outputs import Completion, Delta, Logprob
from optimum_gen_hpu.text.formats.parts import Json, Kind, Piece
from optimum_gen_hpu.text.reader import TextReader, TokenLabels

from .body import Body
from .conversation import Conversation
from .engine_loop import EncodedPrompt, Submission
from .errors import ApiError

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


@dataclass
class Reply:
    """Writes the answer to a request that the engine has accepted.

    Without a stream, only `whole` is called. A stream is `opening`, then `chunks` for each delta, and then
    `closing` or `failure`. What those yield goes through `events`.
    """

    body: Body
    submission: Submission
    reader: TextReader
    model: str
    fingerprint: str

    def whole(self) -> Json:
        raise NotImplementedError

    def opening(self) -> Iterator[Json]:
        return iter(())

    def chunks(self, position: int, delta: Delta) -> Iterator[Json]:
        """`position` is that of the delta's prompt among the request's prompts."""
        raise NotImplementedError

    def closing(self) -> Iterator[Json]:
        raise NotImplementedError

    def failure(self, error: ApiError) -> Iterator[Json]:
        yield error.body()

    def events(self, chunks: Iterable[Json], is_last: bool = False) -> bytes:
        """Frames the chunks as server-sent events."""
        return b"".join(map(data_line, chunks)) + b"data: [DONE]\n\n" * is_last


@dataclass
class ChoicesReply(Reply):
    """OpenAI's answers with a list of `choices`. Those of the second prompt follow those of the first."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __post_init__(self) -> None:
        self._labels: dict[int, TokenLabels] = {}  # by choice
        self._streamed_tokens: Counter[int] = Counter()  # by choice
        self._head = {
            "id": f"{self.id_prefix}-{self.body.request_id or uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": self.model,
            "system_fingerprint": self.fingerprint,
        }

    def whole(self) -> Json:
        choices = [
            self._whole_choice(position, completion)
            for position, output in sorted(self.submission.outputs.items())
            for completion in output.outputs
        ]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    def closing(self) -> Iterator[Json]:
        if self.body.include_usage:
            yield self._chunk() | {"usage": self._usage()}

    def _usage(self) -> Json:
        return usage(self.submission)

    def _whole_choice(self, position: int, completion: Completion) -> Json:
        raise NotImplementedError

    def _chunk(self, *choices: Json) -> Json:
        chunk = {**self._head, "object": self.chunk_object, "choices": choices}
        return chunk | {"usage": None} if self.body.include_usage else chunk

    def _chunk_of(self, position: int, choice: Json, new_tokens: int) -> Json:
        """As in vLLM, a running usage counts only the chunk's own choice."""
        if not self.body.continuous_usage:
            return self._chunk(choice)
        self._streamed_tokens[choice["index"]] += new_tokens
        prompt, new = len(self.submission.prompts[position].token_ids), self._streamed_tokens[choice["index"]]
        so_far = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        return self._chunk(choice) | {"usage": so_far}

    def _shows_without_text(self, delta: Delta) -> bool:
        shows_tokens = self.body.return_token_ids or self.body.continuous_usage
        return bool(shows_tokens or delta.logprobs or delta.finish_reason)

    def _token_ids(self, part: Completion | Delta) -> Json:
        return {"token_ids": part.token_ids} if self.body.return_token_ids else {}

    def _prompt_ids(self, position: int) -> Json:
        ids = self.submission.prompts[position].token_ids
        return {"prompt_token_ids": ids} if self.body.return_token_ids else {}

    def _labels_of(self, position: int, index: int) -> TokenLabels:
        choice = position * self.body.n + index
        if choice not in self._labels:
            prompt = self.submission.prompts[position].token_ids
            self._labels[choice] = TokenLabels(self.reader, prompt, self.body.skip_special_tokens)
        return self._labels[choice]

    def _prompt_logprobs(self, entries: Sequence[Logprob | None] | None) -> Json:
        """vLLM's field `prompt_logprobs`, or nothing if it was not asked for."""
        count = self.body.prompt_logprobs
        if count is None or entries is None:
            return {}
        return {"prompt_logprobs": [entry and self._ranked(entry, count) for entry in entries]}

    def _ranked(self, entry: Logprob, count: int) -> Json:
        """The prompt's own token comes first. Its `rank` is known only if it is among the best."""
        places = {token: place for place, token in enumerate(entry.top, 1)}
        listed = {entry.token_id: entry.logprob} | dict(list(entry.top.items())[:count])
        text_of = self.reader.token_bytes.text_of
        return {
            str(token): {
                "logprob": finite(logprob),
                "rank": places.get(token),
                "decoded_token": text_of(token),
            }
            for token, logprob in listed.items()
        }


def data_line(chunk: Json) -> bytes:
    # In ASCII, because some clients also end a line at U+2028 or U+0085.
    return b"data: %s\n\n" % json.dumps(chunk, separators=(",", ":")).encode()


def named_event(chunk: Json) -> bytes:
    return b"event: %s\n" % chunk["type"].encode() + data_line(chunk)


def finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE


class ChoiceReader:
    """Splits one choice of a conversation into reasoning, content and calls."""

    def __init__(self, prompt: EncodedPrompt, includes_reasoning: bool) -> None:
        self._parser = prompt.make_parser() if prompt.make_parser else None
        self._includes_reasoning = includes_reasoning
        self._has_stops = bool(prompt.params.stop)
        self._arguments: str | None = None  # of the latest call

    @property
    def has_called(self) -> bool:
        """Whether the choice has called a tool. It has not if a stop string has cut its last call short."""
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
        """What this part of the choice adds. Neighbouring pieces of one kind are joined."""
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


class StreamedItem(Protocol):
    """A thought, a text or a call in a reply. Each method returns the events for a stream."""

    kind: Kind

    def begin(self) -> list[Json]: ...

    def grow(self, text: str) -> list[Json]: ...

    def end(self) -> list[Json]: ...


ItemType = TypeVar("ItemType", bound=StreamedItem)


@dataclass
class ItemsReply(Reply, Generic[ItemType]):
    """An answer of one choice, as a list of items that begin, grow and end one after another."""

    body: Conversation

    def __post_init__(self) -> None:
        self._choice = ChoiceReader(self.submission.prompts[0], self.body.include_reasoning)
        self._items: list[ItemType] = []

    def chunks(self, position: int, delta: Delta) -> Iterator[Json]:
        return iter(self._take(delta))

    def _new_text(self, kind: Kind) -> ItemType:
        raise NotImplementedError

    def _new_call(self, name: str) -> ItemType:
        raise NotImplementedError

    def _end_last(self, finish_reason: str) -> list[Json]:
        raise NotImplementedError

    def _take(self, part: Completion | Delta) -> list[Json]:
        events = []
        for kind, text in self._choice.pieces(part):
            if kind is Kind.CALL:
                events += self._begin(self._new_call(text))
                continue
            if not self._items or self._items[-1].kind is not kind:
                events += self._begin(self._new_text(kind))
            events += self._items[-1].grow(text)
        if part.finish_reason is not None:
            events += [] if self._items else self._begin(self._new_text(Kind.CONTENT))
            events += self._end_last(part.finish_reason)
        return events

    def _begin(self, item: ItemType) -> list[Json]:
        events = self._items[-1].end() if self._items else []
        self._items.append(item)
        return events + item.begin()


def usage(submission: Submission) -> Json:
    """A finished submission's token counts and times. The times have WebLLM's names."""
    by_prompt = [submission.outputs[position].outputs for position in range(len(submission.prompts))]
    firsts = [of_prompt[0] for of_prompt in by_prompt]
    choices = [choice for of_prompt in by_prompt for choice in of_prompt]
    prompt_tokens = sum(first.prompt_tokens for first in firsts)
    completion_tokens = sum(choice.completion_tokens for choice in choices)
    per_token = _time_per_token(choices)
    intake_s = submission.queued - submission.arrived  # the engine's clock starts only after the intake
    extra: Json = {
        "e2e_latency_s": submission.ended - submission.arrived,
        "time_to_first_token_s": intake_s + (firsts[0].time_to_first_token_s or 0),
        "time_per_output_token_s": per_token,
        "prefill_tokens_per_s": _prefill_rate(firsts),
        "decode_tokens_per_s": 1 / per_token if per_token else None,
    }
    if submission.prompts[0].params.enable_latency_breakdown:
        extra["latencyBreakdown"] = _breakdown(choices)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(first.cached_tokens for first in firsts)},
        "extra": extra,
    }


def _time_per_token(choices: list[Completion]) -> float | None:
    gaps = sum(max(choice.completion_tokens - 1, 0) for choice in choices)
    seconds = sum(
        (choice.time_per_output_token_s or 0) * (choice.completion_tokens - 1) for choice in choices
    )
    return seconds / gaps if gaps else None


def _prefill_rate(choices: list[Completion]) -> float | None:
    """Neither reused tokens nor time in the queue count."""
    tokens = sum(choice.prompt_tokens - choice.cached_tokens for choice in choices)
    seconds = sum((choice.time_to_first_token_s or 0) - (choice.queue_time_s or 0) for choice in choices)
    return tokens / seconds if seconds > 0 else None


def _breakdown(choices: list[Completion]) -> dict[str, list[float]]:
    joined: dict[str, list[float]] = {}
    for choice in choices:
        for stage, seconds in (choice.latency_breakdown or {}).items():
            joined.setdefault(stage, []).extend(seconds)
    return joined
