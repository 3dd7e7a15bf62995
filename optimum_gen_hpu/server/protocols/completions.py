"""OpenAI's `/v1/completions`."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from fastapi import APIRouter, Request, Response

from optimum_gen_hpu.engine.outputs import Completion, Delta, Logprob
from optimum_gen_hpu.server.body import TextBody
from optimum_gen_hpu.server.exchange import complete
from optimum_gen_hpu.server.replies import ChoicesReply, finite
from optimum_gen_hpu.text.chat import ChatIds
from optimum_gen_hpu.text.formats.parts import Json
from optimum_gen_hpu.text.reader import TextStream, TokenLabels

_LISTS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")

router = APIRouter()


@router.post("/v1/completions")
async def create_completion(request: Request) -> Response:
    return await complete(request, CompletionBody, CompletionReply)


class CompletionBody(TextBody):
    top_logprobs_field: ClassVar[str] = "logprobs"
    default_max_tokens: ClassVar[int | None] = 16

    logprobs: int | None = None
    echo: bool = False

    @property
    def wants_offsets(self) -> bool:
        return self.echo and self.logprobs is not None and not self.truncate_prompt_tokens

    def top_logprobs_count(self) -> int | None:
        return self.logprobs

    def _given(self) -> dict[str, Any]:
        given = super()._given()
        if self.echo and self.logprobs is not None and given.get("prompt_logprobs", 0) >= 0:
            given["prompt_logprobs"] = max(self.logprobs, given.get("prompt_logprobs", 0))
        if given.get("max_tokens") == 0 and "prompt_logprobs" not in given:
            # The engine takes a request for no tokens only if it scores its prompt, so score an empty range.
            given |= {"prompt_logprobs": 0, "prompt_logprobs_start": sys.maxsize}
        return given


class _Echo(NamedTuple):
    text: str
    logprobs: Json | None


@dataclass
class CompletionReply(ChoicesReply):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    body: CompletionBody

    def __post_init__(self) -> None:
        super().__post_init__()
        self._echoes: dict[int, _Echo] = {}  # by prompt
        self._begun: set[int] = set()  # the choices that have had their first part
        self._early: defaultdict[int, list[Delta]] = defaultdict(list)  # by prompt, until it is scored

    def chunks(self, position: int, delta: Delta) -> Iterator[Json]:
        if self.body.echo and position not in self._echoes:
            # The first choice brings the prompt's scores for all, and another's token may come before them.
            if delta.index:
                self._early[position].append(delta)
                return
            self._echoes[position] = self._echo(position, delta.prompt_logprobs)
        for part in (*self._early.pop(position, ()), delta):
            choice = self._choice(position, part)
            if choice["text"] or self._shows_without_text(part):
                yield self._chunk_of(position, choice, len(part.token_ids))

    def _whole_choice(self, position: int, completion: Completion) -> Json:
        scores = self.submission.outputs[position].prompt_logprobs
        if self.body.echo and position not in self._echoes:
            self._echoes[position] = self._echo(position, scores)
        return self._choice(position, completion) | self._prompt_logprobs(scores)

    def _choice(self, position: int, part: Completion | Delta) -> Json:
        index = position * self.body.n + part.index
        echo = self._echoes.get(position)
        text = part.text
        logprobs = None
        if part.logprobs is not None:
            prompt = self.body.prompt[position]
            start = len(echo.text) if echo else len(prompt) if isinstance(prompt, str) else 0
            labels = self._labels_of(position, part.index)
            ids = [entry.token_id for entry in part.logprobs]
            logprobs = self._logprobs(labels, ids, part.logprobs, start)
        is_first = index not in self._begun
        self._begun.add(index)
        if echo and is_first:
            text = echo.text + text
            if echo.logprobs and logprobs:
                logprobs = {name: echo.logprobs[name] + logprobs[name] for name in _LISTS}
        choice = {"index": index, "text": text, "logprobs": logprobs, "finish_reason": part.finish_reason}
        return choice | self._token_ids(part) | (self._prompt_ids(position) if is_first else {})

    def _echo(self, position: int, scores: Sequence[Logprob | None] | None) -> _Echo:
        prompt = self.submission.prompts[position]
        skips = self.body.skip_special_tokens
        text = self.body.prompt[position]
        if not isinstance(text, str) or self.body.truncate_prompt_tokens:
            stream = TextStream(self.reader, ChatIds(), skip_special_tokens=skips)
            text = "".join(map(stream.push, prompt.token_ids)) + stream.close()
        if self.body.logprobs is None or scores is None:
            return _Echo(text, None)
        logprobs = self._logprobs(TokenLabels(self.reader, ChatIds(), skips), prompt.token_ids, scores, 0)
        # A text is shown as it came, which may differ from what its tokens decode to.
        return _Echo(text, logprobs | {"text_offset": prompt.offsets or logprobs["text_offset"]})

    def _logprobs(
        self, labels: TokenLabels, ids: Sequence[int], entries: Sequence[Logprob | None], start: int
    ) -> Json:
        fields: Json = {name: [] for name in _LISTS}
        for token, entry in zip(ids, entries, strict=True):
            fields["tokens"].append(labels.label(token).text)
            fields["token_logprobs"].append(entry and finite(entry.logprob))
            fields["top_logprobs"].append(entry and _top_logprobs(labels, entry, self.body.logprobs))
            fields["text_offset"].append(start + labels.advance(token))
        return fields


def _top_logprobs(labels: TokenLabels, entry: Logprob, count: int | None) -> dict[str, float]:
    """Of tokens that read alike, only the likeliest is listed. The chosen token is always listed."""
    top: dict[str, float] = {}
    for token, logprob in list(entry.top.items())[:count]:
        top.setdefault(labels.label(token).text, finite(logprob))
    top[labels.label(entry.token_id).text] = finite(entry.logprob)
    return top
