"""Measures each scenario in rounds, with the contenders in turn."""

import argparse
import contextlib
import statistics
import time
from collections.abc import Generator, Iterator

from .estimates import estimate_for
from .processes import Unavailable, WorkerPool
from .results import summarize
from .spec import PEERS, Comparison, Entry, EntryOutcome, Scenario

_SLOW = 1.15  # --slow_peer_repeats is for peers that cost more than this, relative to the fastest


def compare(
    args: argparse.Namespace, model: str, scenarios: dict[str, Scenario]
) -> Generator[Comparison, None, None]:
    """Yield the row of each of one model's scenarios as it ends. Closing the generator ends the workers."""
    with WorkerPool(args, model) as pool:
        pool.start(entry for scenario in scenarios.values() for entry in scenario.entries)
        for name, scenario in scenarios.items():
            started = time.perf_counter()
            outcomes = run_rounds(scenario, pool, args)
            wall_s = round(time.perf_counter() - started, 1)
            row = summarize(name, model, scenario, outcomes, wall_s)
            row["estimate"] = estimate_for(args, scenario, row)
            yield row


def run_rounds(scenario: Scenario, pool: WorkerPool, args: argparse.Namespace) -> dict[str, EntryOutcome]:
    outcomes = {entry.label: EntryOutcome() for entry in scenario.entries}
    for entries in _interleaved_groups(scenario, pool):
        for entry in entries:
            with _noting_failure(outcomes[entry.label]):
                worker = pool.get(entry)
                outcomes[entry.label].about = worker.about()
                worker.ask(do="prepare", label=entry.label, trial=entry.trial, arguments=entry.arguments)
        for number in range(args.repeats if scenario.timed else 1):
            # The order reverses each round, so that a drift in the machine's speed favours nobody.
            order = entries[::-1] if number % 2 else entries
            for entry in order:
                outcome = outcomes[entry.label]
                if outcome.error is None and _wants_more(entry, scenario, outcomes, args):
                    with _noting_failure(outcome):
                        outcome.rounds.append(pool.get(entry).ask(do="run", label=entry.label))
        pool.forget_trials(entries)
    return outcomes


def _wants_more(
    entry: Entry, scenario: Scenario, outcomes: dict[str, EntryOutcome], args: argparse.Namespace
) -> bool:
    taken = len(outcomes[entry.label].rounds)
    if entry.worker not in PEERS:
        return True
    if taken >= (args.peer_repeats or args.repeats):
        return False
    if taken < (args.slow_peer_repeats or args.repeats):
        return True
    costs = {
        label: _cost(scenario, outcome)
        for label, outcome in outcomes.items()
        if label in PEERS and outcome.rounds and outcome.error is None
    }
    return bool(costs[entry.label] <= _SLOW * min(costs.values()))


def _cost(scenario: Scenario, outcome: EntryOutcome) -> float:
    median = statistics.median(each[scenario.metric] for each in outcome.rounds)
    return 1 / median if scenario.more_is_better else median


def _interleaved_groups(scenario: Scenario, pool: WorkerPool) -> list[list[Entry]]:
    """On a card, only the entries of one worker process can take turns."""
    if not pool.one_at_a_time:
        return [scenario.entries]
    workers = dict.fromkeys(entry.worker for entry in scenario.entries)
    return [[entry for entry in scenario.entries if entry.worker == worker] for worker in workers]


@contextlib.contextmanager
def _noting_failure(outcome: EntryOutcome) -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        outcome.error = str(error)
