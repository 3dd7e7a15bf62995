"""What the host launches and waits for, in order. It holds no times, so it can be played at any prices."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from optimum_gen_hpu.emulator.weightless.fusion import Recipe

from .cards import HOST_OP_SECONDS, HOST_REPLAY_SECONDS, HOST_TOKEN_SECONDS
from .prices import Cost, Prices

PREFILL = "prefill"
STEP = "step"
SAMPLER = "sampler"
CACHE = "cache upkeep"
WAITING = Cost("idle", "the host")


@dataclass(eq=False)
class Work:
    """The recipes of one launch."""

    stage: str
    recipes: Sequence[Recipe]
    is_captured: bool


class _Wait(NamedTuple):
    launch: int  # its moment
    tokens: int  # that the host then handles


class Played(NamedTuple):
    clock: list[float]  # the host's, at each moment
    finished: list[float]  # by moment: when the card is done with all that was launched before it
    seconds: Mapping[str, Mapping[Cost, float]]  # the card's, by stage

    @property
    def total(self) -> float:
        return self.clock[-1]


class Timeline:
    def __init__(self) -> None:
        self._events: list[Work | _Wait] = []

    @property
    def now(self) -> int:
        """The moment after all that has happened so far."""
        return len(self._events)

    @property
    def launches(self) -> list[Work]:
        return [event for event in self._events if isinstance(event, Work)]

    def launch(self, work: Work) -> int:
        self._events.append(work)
        return self.now

    def wait(self, launch: int, tokens: int = 0) -> None:
        self._events.append(_Wait(launch, tokens))

    def play(self, prices: Prices) -> Played:
        seconds: defaultdict[str, defaultdict[Cost, float]] = defaultdict(lambda: defaultdict(float))
        durations = {}
        for work, count in Counter(self.launches).items():
            costs = prices.seconds(work.recipes)
            for cost, amount in costs.items():
                seconds[work.stage][cost] += count * amount
            issuing = sum(recipe.ops for recipe in work.recipes) * HOST_OP_SECONDS
            durations[work] = HOST_REPLAY_SECONDS if work.is_captured else issuing, sum(costs.values())

        clock = [0.0]
        finished = [0.0]
        for event in self._events:
            if isinstance(event, _Wait):
                clock.append(max(clock[-1], finished[event.launch]) + event.tokens * HOST_TOKEN_SECONDS)
                finished.append(finished[-1])
                continue
            on_host, on_card = durations[event]
            # The card starts on the first recipe while the host issues the others.
            first_issued = clock[-1] + on_host / (1 if event.is_captured else max(len(event.recipes), 1))
            clock.append(clock[-1] + on_host)
            end = max(max(finished[-1], first_issued) + on_card, clock[-1])
            seconds[event.stage][WAITING] += end - finished[-1] - on_card
            finished.append(end)
        return Played(clock, finished, dict(seconds))
