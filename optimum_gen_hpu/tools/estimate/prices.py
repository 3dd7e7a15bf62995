"""What kernels take on a card. They run one after another, each bound by its bytes or its FLOPs."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from optimum_gen_hpu.emulator.weightless.fusion import Fusion, Kernel, Recipe, Role

from .cards import CARDS_IN_A_SERVER, COLLECTIVE_SECONDS, CardSpec


class Cost(NamedTuple):
    """What seconds are spent on, and which limit they are spent at."""

    use: str
    bound: str


@dataclass(frozen=True)
class Prices:
    spec: CardSpec
    fusion: Fusion = Fusion.ELEMENTWISE
    cards: int = 1

    def memory_seconds(self, size: float) -> float:
        return size / (self.spec.bandwidth * self.spec.memory_efficiency)

    def matrix_seconds(self, flops: float, is_fp8: bool) -> float:
        rate = self.spec.fp8_rate if is_fp8 else self.spec.matrix_rate
        return flops / (rate * self.spec.matrix_efficiency)

    def seconds(self, recipes: Iterable[Recipe]) -> dict[Cost, float]:
        seconds: defaultdict[Cost, float] = defaultdict(float)
        for recipe, launches in Counter(recipes).items():
            for kernel, count in recipe.kernels[self.fusion].items():
                for bound, amount in self._kernel_seconds(kernel).items():
                    seconds[Cost(_use_of(kernel), bound)] += launches * count * amount
        return seconds

    def _kernel_seconds(self, kernel: Kernel) -> dict[str, float]:
        if kernel.role is Role.COLLECTIVE:
            return {"the network": COLLECTIVE_SECONDS + self._link_seconds(kernel.collective_bytes)}
        memory = self.memory_seconds(kernel.bytes)
        matrix = self.matrix_seconds(kernel.flops, kernel.is_fp8)
        work = {"memory bandwidth": memory} if memory >= matrix else {"matrix rate": matrix}
        return work | {"kernel starts": self.spec.kernel_seconds}

    def _link_seconds(self, size: int) -> float:
        """A sum sends each card's part of the whole to its owner, and then the owner's total to all."""
        links = max(min(self.cards, CARDS_IN_A_SERVER) - 1, 1)
        return 2 * size * (self.cards - 1) / self.cards / (links * self.spec.link_bandwidth)


def _use_of(kernel: Kernel) -> str:
    if kernel.role is Role.PRODUCT:
        return "weight products" if kernel.weight_bytes else "other products"
    return {Role.COPY: "gathers and copies", Role.COLLECTIVE: "collectives"}.get(kernel.role, "vector ops")
