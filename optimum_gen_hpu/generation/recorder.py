"""What a call notes on the host, however it searches: times, scores, and what its prefill found."""

import abc
import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers.utils import ModelOutput

from optimum_gen_hpu.execution.plans import Prefill
from optimum_gen_hpu.execution.results import Prefilled, Sampled
from optimum_gen_hpu.execution.runner import ModelRunner
from optimum_gen_hpu.runtime.device import Runtime

from .inputs import pad_id
from .request import GenerateRequest
from .stats import GenerationStats


class InvalidScores(RuntimeError):
    pass


class Recorder(abc.ABC):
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

    def note_runner(self, runner: ModelRunner, blocks: Sequence[Sequence[int]]) -> None:  # noqa: B027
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
