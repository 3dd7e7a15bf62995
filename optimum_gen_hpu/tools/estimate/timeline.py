"""What the host launches and waits for, in order, and what that takes on a card.

A timeline holds no times, so it can be played at any prices.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from optimum_gen_hpu.emulator.weightless.fusion import Fusion, Kernel, Recipe, Role

from . import cards
from .cards import CardSpec


class Cost(NamedTuple):
    """What seconds are spent on, and which limit they are spent at."""

    use: str
    bound: str


@dataclass(frozen=True)
class Prices:
    """Kernels run one after another, each bound by its bytes, its FLOPs or its vector work."""

    spec: CardSpec
    fusion: Fusion = Fusion.ELEMENTWISE
    cards: int = 1
    mode: str = "lazy"

    def memory_seconds(self, size: float, piece_bytes: int = 0) -> float:
        """`piece_bytes` is for a gather or a scatter."""
        efficiency = self.spec.memory_efficiency
        if piece_bytes:
            is_small = piece_bytes < cards.SMALL_PIECE
            efficiency = cards.SMALL_GATHER_EFFICIENCY if is_small else cards.GATHER_EFFICIENCY
        return size / (self.spec.bandwidth * efficiency)

    def matrix_seconds(self, flops: float, is_fp8: bool) -> float:
        rate = self.spec.fp8_rate if is_fp8 else self.spec.matrix_rate
        return flops / (rate * self.spec.matrix_efficiency)

    def seconds(self, recipes: Iterable[Recipe], is_captured: bool = True) -> dict[Cost, float]:
        """The card's. Eager mode fuses nothing that is not compiled."""
        fusion = self.fusion if is_captured or self.mode == "lazy" else Fusion.NONE
        seconds: defaultdict[Cost, float] = defaultdict(float)
        for recipe, launches in Counter(recipes).items():
            for kernel, count in recipe.kernels[fusion].items():
                for bound, amount in self._kernel_seconds(kernel).items():
                    seconds[Cost(_use_of(kernel), bound)] += launches * count * amount
        return seconds

    def host_seconds(self, recipes: Sequence[Recipe], is_captured: bool) -> tuple[float, int]:
        """The host's, and the launches among which they are spread."""
        ops = sum(recipe.ops for recipe in recipes)
        if self.mode == "eager" and not is_captured:
            return ops * cards.HOST_EAGER_OP_SECONDS, ops
        launches = sum(recipe.launches for recipe in recipes)
        seconds = cards.HOST_PLAN_SECONDS if is_captured else ops * cards.HOST_LAZY_OP_SECONDS
        if self.mode == "eager":
            seconds += len(recipes) * cards.HOST_REGION_SECONDS
        return seconds + launches * self.spec.launch_seconds, launches

    def _kernel_seconds(self, kernel: Kernel) -> dict[str, float]:
        if kernel.role is Role.COLLECTIVE:
            return {"the network": cards.COLLECTIVE_SECONDS + self._link_seconds(kernel.collective_bytes)}
        limits = {
            "memory bandwidth": self.memory_seconds(kernel.bytes, kernel.piece_bytes),
            "matrix rate": self.matrix_seconds(kernel.flops, kernel.is_fp8),
            "vector rate": kernel.vector_adds / self.spec.vector_rate,
        }
        bound = max(limits, key=limits.__getitem__)
        given, reached = kernel.expert_matrices  # each that is reached is a product of its own
        seconds = {bound: limits[bound], "kernel starts": max(reached, 1) * self.spec.kernel_seconds}
        return seconds | (
            {"the expert op's fixed cost": given * cards.EXPERT_MATRIX_SECONDS} if given else {}
        )

    def _link_seconds(self, size: int) -> float:
        """A sum sends each card's part of the whole to its owner, and then the owner's total to all."""
        links = max(min(self.cards, cards.CARDS_IN_A_SERVER) - 1, 1)
        return 2 * size * (self.cards - 1) / self.cards / (links * self.spec.link_bandwidth)


def _use_of(kernel: Kernel) -> str:
    if kernel.role is Role.PRODUCT:
        return "weight products" if kernel.weight_bytes else "other products"
    return {Role.COPY: "gathers and copies", Role.COLLECTIVE: "collectives"}.get(kernel.role, "vector ops")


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
    host_bytes: int = 0  # of blocks that travel to or from the host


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
            costs = prices.seconds(work.recipes, work.is_captured)
            costs[Cost("offload", "the link to the host")] = work.host_bytes / prices.spec.host_bandwidth
            for cost, amount in costs.items():
                seconds[work.stage][cost] += count * amount
            durations[work] = *prices.host_seconds(work.recipes, work.is_captured), sum(costs.values())

        clock = [0.0]
        finished = [0.0]
        for event in self._events:
            if isinstance(event, _Wait):
                clock.append(max(clock[-1], finished[event.launch]) + event.tokens * cards.HOST_TOKEN_SECONDS)
                finished.append(finished[-1])
                continue
            on_host, launches, on_card = durations[event]
            # The card starts on the first recipe while the host issues the others.
            first_issued = clock[-1] + on_host / max(launches, 1)
            clock.append(clock[-1] + on_host)
            end = max(max(finished[-1], first_issued) + on_card, clock[-1])
            seconds[event.stage][WAITING] += end - finished[-1] - on_card
            finished.append(end)
        return Played(clock, finished, dict(seconds))
