"""Gathers a call's tokens, times and scores on the host, and builds what transformers would return."""

import abc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput
from transformers.utils import ModelOutput

from optimum_gen_hpu.cache.groups import RowPages
from optimum_gen_hpu.compat import versions
from optimum_gen_hpu.execution.plans import Prefill
from optimum_gen_hpu.execution.results import Prefilled, Sampled, Token
from optimum_gen_hpu.execution.runner import ModelRunner
from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.sampling.finish import Finish
from optimum_gen_hpu.sampling.hooks import Breakdown

from .inputs import pad_id
from .prompt_scores import PromptScores
from .request import GenerateRequest
from .returned_cache import ReturnedCache
from .stats import GenerationStats


class InvalidScores(RuntimeError):
    pass


class Collector(abc.ABC):
    """What every kind of search notes: times, scores, and what its prefill found."""

    def __init__(
        self, request: GenerateRequest, runtime: Runtime, stats: GenerationStats, started: float
    ) -> None:
        self._request = request
        self._runtime = runtime
        self._stats = stats
        self._started = started
        self._pad = pad_id(request.config)
        self._times: list[float] = []  # of each column of new tokens
        self._kept: dict[str, list[Tensor]] = {name: [] for name in request.kept.names}

    @property
    @abc.abstractmethod
    def done(self) -> bool: ...

    @abc.abstractmethod
    def take(self, result: Sampled) -> list[int]:
        """One pass's tokens. Returns the rows that the host has stopped and the device has not."""

    def has_finished(self, row: int) -> bool:
        """Whether later steps may leave the row idle."""
        return False

    @abc.abstractmethod
    def output(self) -> Tensor | ModelOutput:
        """What transformers would return. It also completes the statistics."""

    def note_runner(self, runner: ModelRunner, rows: Sequence[RowPages]) -> None:  # noqa: B027
        """After the last step: where the rows' keys and values are."""

    def take_prefill(self, plan: Prefill, result: Prefilled) -> None:
        for chunk, is_finite in zip(plan.chunks, result.finite, strict=False):
            if not is_finite and not self._request.config.remove_invalid_values:
                raise self._invalid(chunk.slot, 0)
        if result.scores:
            assert self._request.scorer is not None
            self._request.scorer.take(plan.chunks, result.scores)

    def _invalid(self, row: int, generated: int) -> InvalidScores:
        return InvalidScores(
            f"Row {row} has no valid next token after {generated} new ones: its scores hold "
            "NaN or infinity, or every token is banned."
        )

    def _keep(self, kept: dict[str, Tensor], rows: int) -> None:
        for name, steps in self._kept.items():
            values = kept[name][:rows]
            steps.append(values if self._request.kept.on_host else values.to(self._request.prompts.device))

    def _kept_steps(self) -> dict[str, tuple[Tensor, ...]]:
        return {name: tuple(steps) for name, steps in self._kept.items()}

    def _tick(self) -> None:
        options = self._request.options
        now = time.perf_counter() - self._started
        if options.iteration_times is not None:
            options.iteration_times.append(now - (self._times[-1] if self._times else 0))
        if options.profiler is not None:
            options.profiler.step()
        self._times.append(now)

    def _hand_over(self, array: np.ndarray, is_detail: bool = False) -> Tensor:
        """A detail goes where the scores go."""
        if is_detail and self._request.kept.on_host:
            return torch.from_numpy(array)
        return self._runtime.upload(array, self._request.prompts.device)

    def _fill_stats(self, new_tokens: list[int], finish_reasons: list[str]) -> None:
        stats = self._stats
        times = self._times
        stats.new_tokens = new_tokens
        stats.finish_reasons = finish_reasons
        stats.cached_tokens = [0] * len(new_tokens) if self._request.beams else list(self._request.reused)
        stats.time_to_first_token_s = times[0]
        if len(times) > 1:
            stats.time_per_output_token_s = (times[-1] - times[0]) / (len(times) - 1)


@dataclass
class DecoderOnlyOutputWithLogprobs(GenerateDecoderOnlyOutput):
    """Log-probabilities are the model's own, before any processor. Past a row's end they are 0."""

    token_logprobs: Tensor | None = None  # [rows, new tokens]
    top_logprobs: Tensor | None = None  # [rows, new tokens, logprobs], best first
    top_token_ids: Tensor | None = None
    prompt_token_logprobs: Tensor | None = None  # [rows, the width of the prompts]
    prompt_top_logprobs: Tensor | None = None  # [rows, the width of the prompts, prompt_logprobs]
    prompt_top_token_ids: Tensor | None = None


@dataclass
class EncoderDecoderOutputWithLogprobs(GenerateEncoderDecoderOutput):
    """As `DecoderOnlyOutputWithLogprobs`."""

    token_logprobs: Tensor | None = None
    top_logprobs: Tensor | None = None
    top_token_ids: Tensor | None = None
    prompt_token_logprobs: Tensor | None = None
    prompt_top_logprobs: Tensor | None = None
    prompt_top_token_ids: Tensor | None = None


class TokenCollector(Collector):
    """For greedy search and sampling, with or without drafts."""

    def __init__(
        self, request: GenerateRequest, runtime: Runtime, stats: GenerationStats, started: float
    ) -> None:
        super().__init__(request, runtime, stats, started)
        self._tokens: list[list[Token]] = [[] for _ in request.rows]
        self._reasons: dict[int, str] = {}
        self._breakdown = Breakdown(
            request.rows, bool(request.host_processors.processors), bool(request.matchers)
        )
        self._cache: ReturnedCache | None = None

    @property
    def done(self) -> bool:
        return len(self._reasons) == len(self._tokens)

    def has_finished(self, row: int) -> bool:
        return row in self._reasons

    def take(self, result: Sampled) -> list[int]:
        for row, tokens in enumerate(result.tokens):
            for token in tokens:
                self._append(row, token)
        self._keep(result.kept, len(self._tokens))
        self._breakdown.add(result.stage_seconds)
        stopped = []
        running = [len(tokens) for row, tokens in enumerate(self._tokens) if row not in self._reasons]
        for step in range(len(self._times), min(running, default=max(map(len, self._tokens)))):
            stopped += self._publish(step)
        if self._request.config.max_time is not None and self._times[-1] > self._request.config.max_time:
            self._time_out()
        return stopped

    def _publish(self, step: int) -> list[int]:
        """One column of the output, once every running row has reached it."""
        column = np.array([row[step].id if step < len(row) else self._pad for row in self._tokens], np.int64)
        self._tick()
        if self._request.streamer is not None:
            self._request.streamer.put(torch.from_numpy(column))
        return self._ask_criteria(column) if self._request.host_processors.names() else []

    def _time_out(self) -> None:
        for row, tokens in enumerate(self._tokens):
            if row not in self._reasons or len(tokens) > len(self._times):
                del tokens[len(self._times) :]
                self._reasons[row] = "time"

    def note_runner(self, runner: ModelRunner, rows: Sequence[RowPages]) -> None:
        if self._request.turn is not None:
            counts = list(map(len, self._tokens))
            overrun = [row for row, reason in self._reasons.items() if reason == "time"]
            self._cache = self._request.turn.finish(
                runner, rows, self.new_ids(), counts, overrun, self._request.drafts
            )

    def new_ids(self) -> np.ndarray:
        return self._table(lambda token: token.id, self._pad, np.int64)

    def output(self) -> Tensor | ModelOutput:
        request = self._request
        reasons = [self._reasons[row] for row in range(len(self._tokens))]
        self._fill_stats(list(map(len, self._tokens)), reasons)
        if request.options.enable_latency_breakdown:
            self._stats.latency_breakdown = self._breakdown.stages
        new = self.new_ids()
        sequences = self._hand_over(np.concatenate([request.prompts.ids.values.numpy(), new], axis=1))
        if not request.config.return_dict_in_generate:
            return sequences
        fields: dict[str, Any] = {
            "sequences": sequences,
            versions.CACHE_NAME: self._cache,
            **self._kept_steps(),
        }
        seq2seq = request.prompts.source is not None
        arrays = {} if request.options.logprobs is None else self._logprobs(request.options.logprobs)
        if isinstance(request.scorer, PromptScores):
            arrays |= request.scorer.arrays()
        if not arrays:
            return (GenerateEncoderDecoderOutput if seq2seq else GenerateDecoderOnlyOutput)(**fields)
        kind = EncoderDecoderOutputWithLogprobs if seq2seq else DecoderOnlyOutputWithLogprobs
        return kind(**fields, **{name: self._hand_over(array) for name, array in arrays.items()})

    def _append(self, row: int, token: Token) -> None:
        if token.finish == Finish.INVALID:
            raise self._invalid(row, len(self._tokens[row]))
        if self._request.matchers:
            self._request.matchers[row].advance(token.id)
        self._tokens[row].append(token)
        if token.finish:
            self._reasons[row] = self._stop_reason(row) if token.finish == Finish.STOP else "length"

    def _stop_reason(self, row: int) -> str:
        return self._request.matchers[row].finish_reason() if self._request.matchers else "stop"

    def _ask_criteria(self, column: np.ndarray) -> list[int]:
        self._request.host_processors.append(column)
        scores = tuple(self._kept["scores"]) if "scores" in self._kept else None
        stopped = [
            r
            for r in self._request.host_processors.stopped_rows(scores, self._stats)
            if r not in self._reasons
        ]
        self._reasons.update({row: self._stop_reason(row) for row in stopped})
        return stopped

    def _table(self, value: Callable[[Token], object], filler: object, dtype: type) -> np.ndarray:
        """[rows, steps, ...] of `value(token)`."""
        steps = len(self._times)
        return np.array([[*map(value, row), *[filler] * (steps - len(row))] for row in self._tokens], dtype)

    def _logprobs(self, top: int) -> dict[str, np.ndarray]:
        width = len(self._tokens[0][0].top_logprobs or ())
        chosen = self._table(lambda token: token.logprob, 0.0, np.float32)
        values = self._table(
            lambda token: list((token.top_logprobs or {}).values()), [0.0] * width, np.float32
        )
        ids = self._table(lambda token: list(token.top_logprobs or ()), [self._pad] * width, np.int64)
        return {"token_logprobs": chosen, "top_logprobs": values[..., :top], "top_token_ids": ids[..., :top]}
