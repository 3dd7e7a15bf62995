"""Keeps the engine supplied, with a bounded number of requests in flight."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from optimum_gen_hpu.batch import records
from optimum_gen_hpu.batch.jobs import BadLine, Job

if TYPE_CHECKING:
    from optimum_gen_hpu.engine.engine import Engine


def feed(engine: "Engine", jobs: Iterable[Job | BadLine]) -> Iterator[dict[str, Any]]:
    """A record per job, as each finishes."""
    # A batch in waiting refills every slot at once, and lets the engine prefill prompts together.
    limit = 2 * engine.max_batch_size
    in_flight: dict[str, Job] = {}
    for job in jobs:
        if isinstance(job, BadLine):
            yield records.failure(job, job.error)
            continue
        try:
            in_flight[engine.add_request(job.prompt, job.params)] = job
        except (
            ValueError,
            TypeError,
        ) as error:  # a chat template raises TypeError at a key of the wrong type
            yield records.failure(job, str(error))
        while len(in_flight) >= limit:
            yield from _step(engine, in_flight)
    while in_flight:
        yield from _step(engine, in_flight)


def _step(engine: "Engine", in_flight: dict[str, Job]) -> Iterator[dict[str, Any]]:
    for delta in engine.step():
        if delta.output is not None:
            yield records.result(in_flight.pop(delta.request_id), delta.output)
