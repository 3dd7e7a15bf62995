"""Keeps the engine supplied, with a bounded number of requests in flight."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from . import records
from .lines import BadLine, ValidLine

if TYPE_CHECKING:
    from optimum_gen_hpu.engine.engine import Engine


def feed(engine: "Engine", lines: Iterable[ValidLine | BadLine]) -> Iterator[dict[str, Any]]:
    """A record per input line, as each finishes."""
    # A batch in waiting refills every slot at once, and lets the engine prefill prompts together.
    limit = 2 * engine.max_batch_size
    in_flight: dict[str, ValidLine] = {}
    for line in lines:
        if isinstance(line, BadLine):
            yield records.failure(line, line.error)
            continue
        try:
            in_flight[engine.add_request(line.prompt, line.params, group="batch")] = line
        except (ValueError, TypeError) as error:
            # A chat template raises TypeError at a key of the wrong type.
            yield records.failure(line, str(error))
        while len(in_flight) >= limit:
            yield from _step(engine, in_flight)
    while in_flight:
        yield from _step(engine, in_flight)


def _step(engine: "Engine", in_flight: dict[str, ValidLine]) -> Iterator[dict[str, Any]]:
    for delta in engine.step():
        if delta.output is not None:
            yield records.result(in_flight.pop(delta.request_id), delta.output)
