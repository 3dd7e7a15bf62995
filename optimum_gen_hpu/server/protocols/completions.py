"""The answer of `/v1/completions`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from optimum_gen_hpu.engine.outputs import Completion, Delta, Logprob
from optimum_gen_hpu.server.body import TextBody
from optimum_gen_hpu.server.engine_loop import Submission
from optimum_gen_hpu.server.replies import ChoicesReply, finite
from optimum_gen_hpu.text.chat import ChatIds
from optimum_gen_hpu.text.formats.parts import Json
from optimum_gen_hpu.text.reader import TextReader, TextStream, TokenLabels

_LISTS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class _Echo(NamedTuple):
    text: str
    logprobs: Json | None


class TextReply(ChoicesReply):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"
    _body: TextBody

    def __init__(self, body: TextBody, reader: TextReader, identity: Mapping[str, str]) -> None:
        super().__init__(body, reader, identity)
        self._echoes: dict[int, _Echo] = {}  # by prompt
        self._echoed: set[int] = set()  # choices
        self._early: defaultdict[int, list[Delta]] = defaultdict(list)  # by prompt, until it is scored

    def chunks(self, submission: Submission, position: int, delta: Delta) -> Iterator[Json]:
        if self._body.echo and position not in self._echoes:
            # The first sample scores the prompt for all, and another may have a token before it.
            if delta.index:
                self._early[position].append(delta)
                return
            self._echoes[position] = self._echo(submission, position, delta.prompt_logprobs)
        for part in (*self._early.pop(position, ()), delta):
            choice = self._choice(submission, position, part)
            if choice["text"] or part.logprobs or part.finish_reason:
                yield self._chunk(choice)

    def _whole_choice(self, submission: Submission, position: int, sample: Completion) -> Json:
        scores = submission.outputs[position].prompt_logprobs
        if self._body.echo and position not in self._echoes:
            self._echoes[position] = self._echo(submission, position, scores)
        return self._choice(submission, position, sample) | self._prompt_logprobs(scores)

    def _choice(self, submission: Submission, position: int, part: Completion | Delta) -> Json:
        index = position * self._body.n + part.index
        echo = self._echoes.get(position)
        text = part.text
        logprobs = None
        if part.logprobs is not None:
            prompt = self._body.prompt[position]
            start = len(echo.text) if echo else len(prompt) if isinstance(prompt, str) else 0
            labels = self._labels_of(submission, position, part.index)
            logprobs = self._logprobs(
                labels, [entry.token_id for entry in part.logprobs], part.logprobs, start
            )
        if echo and index not in self._echoed:
            self._echoed.add(index)
            text = echo.text + text
            if echo.logprobs and logprobs:
                logprobs = {name: echo.logprobs[name] + logprobs[name] for name in _LISTS}
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": part.finish_reason}

    def _echo(self, submission: Submission, position: int, scores: Sequence[Logprob | None] | None) -> _Echo:
        prompt = submission.prompts[position]
        skips = self._body.skip_special_tokens
        text = self._body.prompt[position]
        if not isinstance(text, str):
            stream = TextStream(self._reader, ChatIds(), skip_special_tokens=skips)
            text = "".join(map(stream.push, prompt.token_ids)) + stream.close()
        if self._body.logprobs is None or scores is None:
            return _Echo(text, None)
        logprobs = self._logprobs(TokenLabels(self._reader, ChatIds(), skips), prompt.token_ids, scores, 0)
        # A text is shown as it came, which may differ from what its tokens decode to.
        return _Echo(text, logprobs | {"text_offset": prompt.offsets or logprobs["text_offset"]})

    def _logprobs(
        self, labels: TokenLabels, ids: Sequence[int], entries: Sequence[Logprob | None], start: int
    ) -> Json:
        fields: Json = {name: [] for name in _LISTS}
        for token, entry in zip(ids, entries, strict=True):
            fields["tokens"].append(labels.label(token).text)
            fields["token_logprobs"].append(entry and finite(entry.logprob))
            fields["top_logprobs"].append(entry and self._top(labels, entry))
            fields["text_offset"].append(start + labels.advance(token))
        return fields

    def _top(self, labels: TokenLabels, entry: Logprob) -> dict[str, float]:
        """Of tokens that read alike, the likeliest is listed. The chosen token always is."""
        top: dict[str, float] = {}
        for token, logprob in list(entry.top.items())[: self._body.logprobs]:
            top.setdefault(labels.label(token).text, finite(logprob))
        top[labels.label(entry.token_id).text] = finite(entry.logprob)
        return top
