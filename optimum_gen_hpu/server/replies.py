"""What the answers of all endpoints share, whole and as a stream."""

import json
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence

from optimum_gen_hpu.engine.outputs import Completion, Delta, Logprob
from optimum_gen_hpu.text.formats.parts import Json
from optimum_gen_hpu.text.reader import TextReader, TokenLabels

from .errors import ApiError
from .protocol import Body
from .submission import Submission
from .usage import usage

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
