"""Keeps the engine supplied with lines, and gives each line's outcome as it finishes."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from optimum_gen_hpu.server.errors import ApiError

from .lines import ApiLine, BadLine, Line, ValidLine
from .records import Outcome

if TYPE_CHECKING:
    from optimum_gen_hpu.engine.engine import Engine
    from optimum_gen_hpu.engine.outputs import RequestOutput
    from optimum_gen_hpu.server.engine_loop import Submission
    from optimum_gen_hpu.server.offline import Offline

_ENGINE_SIZE = re.compile(r"`(max_model_len|kv_cache_bytes|max_image_tokens)(=\d+)?`")


@dataclass
class _Running:
    line: ValidLine | ApiLine
    submission: Submission | None = None
    outputs: dict[str, RequestOutput | None] = field(
        default_factory=dict
    )  # by request, in the prompts' order


class Feeder:
    def __init__(self, engine: Engine, offline: Offline | None) -> None:
        """Only an `ApiLine` needs `offline`."""
        self._engine = engine
        self._offline = offline
        self._in_flight: dict[str, _Running] = {}

    def run(self, lines: Iterable[Line]) -> Iterator[Outcome]:
        # A batch in waiting refills every slot at once, and lets the engine prefill prompts together.
        limit = 2 * self._engine.max_batch_size
        for line in lines:
            if isinstance(line, BadLine):
                yield Outcome(line, error=line.error)
                continue
            try:
                self._add(line)
            except ApiError as error:
                yield Outcome(line, error=error)
            while len(self._in_flight) >= limit:
                yield from self._step()
        while self._in_flight:
            yield from self._step()

    def _add(self, line: ValidLine | ApiLine) -> None:
        running = _Running(line)
        if isinstance(line, ValidLine):
            prompts = [(line.prompt, line.params)]
        else:
            assert self._offline is not None and line.request is not None
            running.submission = self._offline.submit(line.request)
            prompts = [
                (prompt.for_engine, replace(prompt.params, **line.overrides))
                for prompt in running.submission.prompts
            ]
            running.submission.accept(time.perf_counter())
        try:
            for prompt, params in prompts:
                running.outputs[self._engine.add_request(prompt, params, group="batch")] = None
        except (
            ValueError,
            TypeError,
        ) as error:  # a chat template raises TypeError at a key of the wrong type
            for request_id in running.outputs:
                self._engine.abort(request_id)
            raise ApiError(400, _ENGINE_SIZE.sub(r"--\1\2", str(error))) from None
        self._in_flight |= dict.fromkeys(running.outputs, running)

    def _step(self) -> Iterator[Outcome]:
        for delta in self._engine.step():
            if delta.output is not None and (running := self._in_flight.pop(delta.request_id, None)):
                running.outputs[delta.request_id] = delta.output
                if all(running.outputs.values()):
                    yield self._outcome(running)

    def _outcome(self, running: _Running) -> Outcome:
        line, outputs = running.line, list(filter(None, running.outputs.values()))
        if isinstance(line, ValidLine):
            errors = (ApiError(500, each.error) for each in outputs[0].outputs if each.error is not None)
            return Outcome(line, outputs, error=next(errors, None))
        assert self._offline is not None and line.request is not None and running.submission is not None
        try:
            return Outcome(line, outputs, self._offline.answer(line.request, running.submission, outputs))
        except ApiError as error:
            return Outcome(line, error=error)
