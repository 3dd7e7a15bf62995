"""A request that is being answered: its sequences, and their tokens, text and times as they grow."""

import functools
import inspect
import time
from collections.abc import Callable, Hashable

import numpy as np
from torch import Tensor
from transformers import LogitsProcessor

from optimum_gen_hpu.execution.results import Scored, Token
from optimum_gen_hpu.params import TokenSet
from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.sampling.finish import Finish
from optimum_gen_hpu.sampling.hooks import Breakdown, Processor, ProcessorGroup, name_of
from optimum_gen_hpu.text.chat import ChatIds
from optimum_gen_hpu.text.grammars.matcher import GrammarError
from optimum_gen_hpu.text.reader import TextReader, TextStream

from .controls import sampler_level
from .outputs import Completion, Delta, Logprob, RequestOutput
from .requests import Request
from .sequence import Sequence

INVALID_SCORES = "The scores hold NaN, or every token is banned."
NO_ALLOWED_TOKEN = "Other settings ban all of `allowed_token_ids`, such as `min_tokens` or `bad_words`."


class OpenRequest:
    def __init__(self, request: Request, group: Hashable, reader: TextReader, runs_ahead: bool) -> None:
        params, grammar = request.params, request.grammar
        self.request = request
        self.group = group
        allowed = None if params.allowed_token_ids is None else TokenSet.of(params.allowed_token_ids)
        self.sampler_level = sampler_level(request.rows[0], is_masked=bool(grammar or allowed))
        self.unfinished: dict[Sequence, CompletionBuilder] = {}
        self._completions: dict[int, Completion] = {}
        self._prompt_logprobs: list[Logprob | None] | None = None
        runs_ahead = runs_ahead and not (params.logits_processors or params.enable_latency_breakdown)
        for index, row in enumerate(request.rows):
            matcher = grammar.matcher(row.stop_ids, isinstance(request.prompt, ChatIds)) if grammar else None
            sequence = Sequence(
                row,
                request.media,
                matcher,
                runs_ahead,
                request_id=request.id,
                keys=request.keys,
                lora=request.lora,
                allowed=allowed,
                priority=params.priority,
            )
            if params.prompt_logprobs is not None and index == 0:  # it scores the prompt for all of them
                sequence.unscored = min(max(int(params.prompt_logprobs_start), 1), len(request.prompt))
                self._prompt_logprobs = [None] * sequence.unscored
            self.unfinished[sequence] = CompletionBuilder(request, index, sequence, reader)

    @property
    def has_begun(self) -> bool:
        """Whether anything in its answer has come from the model's present weights."""
        has_tokens = any(builder.token_ids for builder in self.unfinished.values())
        return bool(self._completions or self.request.media or has_tokens)

    def take_scores(self, scored: Scored) -> None:
        """Of the prompt's next tokens."""
        known = self._prompt_logprobs
        top = self.request.params.prompt_logprobs
        assert known is not None and top is not None
        lines = zip(scored.logprobs[:, : 1 + top].tolist(), scored.top_ids[:, :top].tolist(), strict=True)
        for (own, *best), ids in lines:
            known.append(Logprob(self.request.prompt[len(known)], own, dict(zip(ids, best, strict=True))))

    def push(self, sequence: Sequence, token: Token, stage_seconds: dict[str, float]) -> Delta:
        return self._complete(sequence, self.unfinished[sequence].push(token, stage_seconds))

    def close(self, sequence: Sequence, reason: str, error: str | None = None) -> Delta:
        """End a sequence without another token."""
        return self._complete(sequence, self.unfinished[sequence].close(reason, error))

    def _complete(self, sequence: Sequence, delta: Delta) -> Delta:
        """Adds what belongs to the whole request."""
        builder = self.unfinished[sequence]
        if delta.index == 0 and len(builder.pieces) == 1:
            delta.prompt_logprobs = self._prompt_logprobs
        if builder.completion is not None:
            self._completions[delta.index] = builder.completion
            del self.unfinished[sequence]
        if not self.unfinished:
            outputs = [self._completions[index] for index in sorted(self._completions)]
            request = self.request
            delta.output = RequestOutput(request.id, list(request.prompt), outputs, self._prompt_logprobs)
        return delta


class CompletionBuilder:
    """Turns one sequence's tokens into deltas, and at its end into a `Completion`."""

    def __init__(self, request: Request, index: int, sequence: Sequence, reader: TextReader) -> None:
        params = request.params
        self.token_ids: list[int] = []  # those delivered; the sequence's own may run past a stop string
        self.pieces: list[str] = []  # of the text, one for each delta
        self.error: str | None = None
        self.completion: Completion | None = None
        self._request = request
        self._params = params
        self._index = index
        self._sequence = sequence
        self._text = TextStream(
            reader,
            request.prompt,
            stops=params.stop or (),
            include_stop=params.include_stop_str_in_output,
            skip_special_tokens=params.skip_special_tokens,
        )
        self._logprobs: list[Logprob] | None = None if params.logprobs is None else []
        self._first_token_time = 0.0
        self._last_token_time = 0.0
        self._breakdown: Breakdown | None = None
        if params.enable_latency_breakdown:
            self._breakdown = Breakdown([sequence.row], bool(params.logits_processors), bool(request.grammar))

    def push(self, token: Token, stage_seconds: dict[str, float]) -> Delta:
        matcher = self._sequence.matcher
        allowed = self._sequence.allowed
        if self.error is not None or token.finish == Finish.INVALID:
            may_be_banned = allowed and self._sequence.row.needs_history
            return self.close("error", self.error or (NO_ALLOWED_TOKEN if may_be_banned else INVALID_SCORES))
        if allowed and token.id not in allowed:  # a greedy row takes token 0 when all are banned
            return self.close("error", NO_ALLOWED_TOKEN)
        if matcher is not None:
            try:
                matcher.advance(token.id)
            except GrammarError as error:
                return self.close("error", str(error))
        self._last_token_time = time.perf_counter()
        self._first_token_time = self._first_token_time or self._last_token_time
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
            if matcher is not None:
                reason = matcher.finish_reason(stop, self._params.include_stop_str_in_output)
            return self._finish(delta, reason, stop or token.id)
        return self._finish(delta, "length") if token.finish else delta

    def close(self, reason: str, error: str | None) -> Delta:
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
        self.pieces.append(text)
        return Delta(self._request.id, self._index, text, ids, logprobs)

    def _finish(self, delta: Delta, reason: str, stop_reason: str | int | None = None) -> Delta:
        sequence = self._sequence
        count = len(self.token_ids)
        arrived = self._request.arrived
        decoding_time = self._last_token_time - self._first_token_time
        delta.finish_reason = reason
        self.completion = Completion(
            self._index,
            "".join(self.pieces),
            self.token_ids,
            reason,
            stop_reason,
            self.error,
            self._logprobs,
            prompt_tokens=len(sequence.prompt),
            cached_tokens=sequence.cached,
            completion_tokens=count,
            queue_time_s=None if sequence.started is None else sequence.started - arrived,
            time_to_first_token_s=self._first_token_time - arrived if count else None,
            time_per_output_token_s=decoding_time / (count - 1) if count > 1 else None,
            latency_breakdown=self._breakdown.stages if self._breakdown else None,
        )
        return delta


def processor_group(
    row: int, request: Request, builder: CompletionBuilder, runtime: Runtime
) -> ProcessorGroup:
    """For one row of a pass. An error in a processor ends that row's sequence alone."""

    def fail(error: Exception) -> None:
        builder.error = f"A logits processor failed: {type(error).__name__}: {error}"

    processors = [
        Processor(name_of(each), functools.partial(_call, each, request.prompt, builder.token_ids, runtime))
        for each in request.params.logits_processors or ()
    ]
    return ProcessorGroup([row], processors, fail)


def _call(
    processor: Callable[..., object], prompt: list[int], output: list[int], runtime: Runtime, scores: Tensor
) -> object:
    """transformers' classes get a batch of one. Other callables get vLLM's two or three arguments."""
    if isinstance(processor, LogitsProcessor):
        return processor(runtime.upload(np.array([prompt + output], np.int64)), scores)
    parameters = inspect.signature(processor).parameters.values()
    required = [
        p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    ids = (list(prompt), list(output)) if len(required) == 3 else (list(output),)
    result = processor(*ids, scores[0])
    return result[None] if isinstance(result, Tensor) else result
