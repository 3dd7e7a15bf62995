"""One sample of one request, on the host: its tokens, its text and its times."""

import time
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from optimum_gen_hpu.execution.results import Scored, Token
from optimum_gen_hpu.models.media import Media
from optimum_gen_hpu.params import SamplingParams
from optimum_gen_hpu.sampling.finish import Finish
from optimum_gen_hpu.sampling.hooks import Breakdown
from optimum_gen_hpu.sampling.rows import Row
from optimum_gen_hpu.text.chat import ChatIds
from optimum_gen_hpu.text.grammars.compiler import Grammar
from optimum_gen_hpu.text.grammars.matcher import GrammarError
from optimum_gen_hpu.text.reader import TextReader, TextStream

from .controls import variant_rank
from .lora import Lora
from .outputs import Completion, Delta, Logprob, RequestOutput
from .sequence import Task

INVALID_SCORES = "The scores hold NaN, or every token is banned."


@dataclass
class Request:
    id: str
    prompt: list[int]
    params: SamplingParams
    media: Media | None = None
    keys: list[int] | None = None  # as in `Task`
    arrived: float = field(default_factory=time.perf_counter)
    samples: list["Sample"] = field(default_factory=list)
    completions: dict[int, Completion] = field(default_factory=dict)
    prompt_logprobs: list[Logprob | None] | None = None
    lora: Lora | None = None
    grammar: Grammar | None = None
    group: Hashable = None  # as in `Task`
    is_streamed: bool = True  # its caller gets each delta, and may touch the model in between


class Sample(Task):
    def __init__(self, request: Request, index: int, row: Row, reader: TextReader) -> None:
        super().__init__(
            request.prompt, row.max_new_tokens, request.keys, request.media.groups if request.media else ()
        )
        self.request = request
        self.index = index
        self.rank = variant_rank(row, request.grammar is not None)
        self.token_ids: list[int] = []  # those delivered; `tokens` may run past a stop string
        self.error: str | None = None
        self.started: float | None = None  # when its first chunk was launched
        params = request.params
        self._params = params
        self._row = row
        self._reader = reader
        if params.prompt_logprobs is not None and index == 0:  # it scores the prompt for all samples
            self.unscored = min(max(params.prompt_logprobs_start, 1), len(self.prompt))
            request.prompt_logprobs = [None] * self.unscored
        self._text = TextStream(
            reader,
            request.prompt,
            stops=params.stop or (),
            include_stop=params.include_stop_str_in_output,
            skip_special_tokens=params.skip_special_tokens,
        )
        self._pieces: list[str] = []
        self._logprobs: list[Logprob] | None = None if params.logprobs is None else []
        self._first = 0.0
        self._latest = 0.0
        grammar = request.grammar
        self.matcher = grammar.matcher(row.stop_ids, isinstance(request.prompt, ChatIds)) if grammar else None
        self._breakdown: Breakdown | None = None
        if params.enable_latency_breakdown:
            self._breakdown = Breakdown([row], bool(params.logits_processors), grammar is not None)

    def anew(self) -> "Sample":
        """The same one, before its first pass."""
        return Sample(self.request, self.index, self._row, self._reader)

    def current_row(self) -> Row:
        """After a preemption, the new tokens so far are part of the history."""
        return replace(self._row, history=self.tokens, positions=len(self.tokens), generated=self.generated)

    def take_scores(self, scored: Scored) -> None:
        """Of the prompt's next tokens."""
        known = self.request.prompt_logprobs
        assert known is not None and self._params.prompt_logprobs is not None
        top = self._params.prompt_logprobs
        lines = zip(scored.logprobs[:, : 1 + top].tolist(), scored.top_ids[:, :top].tolist(), strict=True)
        for (own, *best), ids in lines:
            known.append(Logprob(self.prompt[len(known)], own, dict(zip(ids, best, strict=True))))

    def push(self, token: Token, stage_seconds: dict[str, float]) -> Delta:
        if self.error is not None or token.finish == Finish.INVALID:
            return self.close("error", error=self.error or INVALID_SCORES)
        if self.matcher is not None:
            try:
                self.matcher.advance(token.id)
            except GrammarError as error:
                return self.close("error", str(error))
        self._latest = time.perf_counter()
        self._first = self._first or self._latest
        self.token_ids.append(token.id)
        if self._breakdown is not None:
            self._breakdown.add(stage_seconds)
        is_stop_token = token.finish == Finish.STOP
        text = ""
        if not is_stop_token or self._params.include_stop_str_in_output:
            text = self._text.push(token.id, self._may_stop)
        if token.finish:
            text += self._text.close(self._may_stop)
        delta = self._delta(text, [token.id], self._note_logprob(token))
        if self._text.stop_found is not None or is_stop_token:
            stop, reason = self._text.stop_found, "stop"
            if self.matcher is not None:
                reason = self.matcher.finish_reason(stop, self._params.include_stop_str_in_output)
            return self._finish(delta, reason, stop or token.id)
        return self._finish(delta, "length") if token.finish else delta

    def close(self, reason: str, error: str | None = None) -> Delta:
        """End without another token."""
        self.error = error
        text = self._text.close(self._may_stop)
        return self._finish(self._delta(text, [], None if self._logprobs is None else []), reason)

    @property
    def _may_stop(self) -> bool:
        return len(self.token_ids) > self._params.min_tokens

    def _note_logprob(self, token: Token) -> list[Logprob] | None:
        if self._logprobs is None:
            return None
        assert token.logprob is not None and token.top_logprobs is not None
        top = dict(list(token.top_logprobs.items())[: self._params.logprobs])
        self._logprobs.append(Logprob(token.id, token.logprob, top))
        return self._logprobs[-1:]

    def _delta(self, text: str, ids: list[int], logprobs: list[Logprob] | None) -> Delta:
        delta = Delta(self.request.id, self.index, text, ids, logprobs)
        if self.index == 0 and not self._pieces:
            delta.prompt_logprobs = self.request.prompt_logprobs
        self._pieces.append(text)
        return delta

    def _finish(self, delta: Delta, reason: str, stop_reason: str | int | None = None) -> Delta:
        request = self.request
        delta.finish_reason = reason
        request.completions[self.index] = self._completion("".join(self._pieces), reason, stop_reason)
        # It refers back to the request, and holds a copy of the prompt.
        request.samples = [sample for sample in request.samples if sample is not self]
        if len(request.completions) == self._params.n:
            outputs = [request.completions[index] for index in range(self._params.n)]
            delta.output = RequestOutput(request.id, list(request.prompt), outputs, request.prompt_logprobs)
        return delta

    def _completion(self, text: str, reason: str, stop_reason: str | int | None) -> Completion:
        count = len(self.token_ids)
        arrived = self.request.arrived
        return Completion(
            self.index,
            text,
            self.token_ids,
            reason,
            stop_reason,
            self.error,
            self._logprobs,
            prompt_tokens=len(self.prompt),
            cached_tokens=self.cached,
            completion_tokens=count,
            queue_time_s=None if self.started is None else self.started - arrived,
            time_to_first_token_s=self._first - arrived if count else None,
            time_per_output_token_s=(self._latest - self._first) / (count - 1) if count > 1 else None,
            latency_breakdown=self._breakdown.stages if self._breakdown else None,
        )
