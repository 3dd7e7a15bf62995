"""A run's work, priced for its card. `Estimate` is also the form of the command's JSON."""

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from optimum_gen_hpu.emulator.weightless.fusion import Fusion

from .cards import CARDS, CARDS_IN_A_SERVER
from .limit import limit_seconds
from .loads import HABANA
from .run import Memory, Run, Warmup
from .setup import Setup
from .timeline import PREFILL, Played, Prices


class Share(NamedTuple):
    """Of the modelled time."""

    stage: str
    use: str
    bound: str
    share: float


@dataclass
class Estimate:
    """Every time and rate is modelled. They are None if the load cannot run."""

    fits: bool
    shortage: str | None
    memory_bytes: Memory
    kv_cache_tokens: int | None
    sequences_that_fit: int | None
    preemptions: int
    warmup: Warmup | None
    caveats: list[str]
    modelled: bool = True
    fits_with: Mapping[str, object] | None = None  # the cheapest change of flags, if it does not fit
    tokens_per_s_in_fp8: float | None = None  # if that fits, and beats the MXFP4 of the checkpoint
    snapshots: int = 0
    history_recomputed: float | None = None  # a share, if the load has turns
    tokens_per_s: float | None = None
    first_token_s: float | None = None
    per_token_s: float | None = None
    # By the name of one of those three: its lowest and highest value, as the compiler fuses more or less.
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    bounds: dict[str, str] = field(default_factory=dict)  # by the same names: the limit that costs most
    limit_tokens_per_s: float | None = None
    profile: list[Share] = field(default_factory=list)  # largest first

    def as_json(self) -> dict[str, object]:
        return dataclasses.asdict(self) | {"profile": [share._asdict() for share in self.profile]}


def price(setup: Setup, run: Run) -> Estimate:
    estimate = Estimate(
        fits=run.shortage is None,
        shortage=run.shortage,
        memory_bytes=run.memory,
        kv_cache_tokens=run.cache_tokens,
        sequences_that_fit=run.sequences,
        preemptions=run.preemptions,
        warmup=run.warmup,
        snapshots=run.snapshots,
        caveats=list(_caveats(setup, run)),
    )
    if not run.is_complete:
        return estimate
    if history := sum(map(run.load.history, range(len(run.load.lengths)))):
        estimate.history_recomputed = run.recomputed / history
    prices = {fusion: Prices(CARDS[setup.card], fusion, setup.cards, run.mode) for fusion in Fusion}
    played = {fusion: run.timeline.play(each) for fusion, each in prices.items()}
    estimate.profile = _profile(played[Fusion.ELEMENTWISE])
    for name, measure, counts in _FIGURES:
        values = {fusion: value for fusion, each in played.items() if (value := measure(run, each))}
        if values:
            setattr(estimate, name, values[Fusion.ELEMENTWISE])
            estimate.ranges[name] = min(values.values()), max(values.values())
            estimate.bounds[name] = _bound([share for share in estimate.profile if counts(share.stage)])
    if run.backend is not None:
        seconds = limit_seconds(run.needs, run.backend, prices[Fusion.ELEMENTWISE])
        estimate.limit_tokens_per_s = run.load.new_tokens / seconds
    return estimate


def _tokens_per_s(run: Run, played: Played) -> float:
    return run.load.new_tokens / played.total


def _first_token_s(run: Run, played: Played) -> float:
    made = _token_clock(run, played)
    times = (made[run.first_token[request]] - played.clock[sent] for request, sent in run.sent.items())
    return statistics.median(times)


def _per_token_s(run: Run, played: Played) -> float | None:
    """A reply of one token has none."""
    clock = _token_clock(run, played)
    times = [
        (clock[run.last_token[request]] - clock[run.first_token[request]]) / (lengths.output - 1)
        for request, lengths in enumerate(run.load.lengths)
        if lengths.output > 1
    ]
    return statistics.median(times) if times else None


def _token_clock(run: Run, played: Played) -> list[float]:
    """optimum-habana's host reads no token until the end, so its tokens count when the card has them."""
    return played.finished if run.backend is None else played.clock


# Each with the stages whose time it follows.
_FIGURES: list[tuple[str, Callable[[Run, Played], float | None], Callable[[str], bool]]] = [
    ("tokens_per_s", _tokens_per_s, lambda stage: True),
    ("first_token_s", _first_token_s, lambda stage: stage == PREFILL),
    ("per_token_s", _per_token_s, lambda stage: stage != PREFILL),
]


def _profile(played: Played) -> list[Share]:
    shares = [
        Share(stage, *cost, seconds / played.total)
        for stage, costs in played.seconds.items()
        for cost, seconds in costs.items()
    ]
    return sorted((share for share in shares if share.share > 1e-9), key=lambda share: -share.share)


def _bound(shares: list[Share]) -> str:
    totals: defaultdict[str, float] = defaultdict(float)
    for share in shares:
        totals[share.bound] += share.share
    return max(totals, key=totals.__getitem__)


def _caveats(setup: Setup, run: Run) -> Iterator[str]:
    config = setup.config.get_text_config()
    if any("expert" in name and value for name, value in vars(config).items()):
        yield (
            "Intel's op for experts is closed, and reports of its fixed cost disagree. `doctor` times it "
            "on a card."
        )
    if setup.has_mxfp4 and not setup.quantization:
        yield "Unpacking MXFP4 takes six elementwise ops, so its rate depends on the compiler's fusion."
    if setup.cards > 1:
        yield "On several cards, the model was off by up to 40% from published rates."
    if setup.cards > CARDS_IN_A_SERVER:
        yield "The links between servers are taken to be as fast as those inside one."
    if setup.kv_offload_bytes:
        yield "The link to the host is taken to reach its published rate, and to overlap with nothing."
    if run.mode == "eager":
        yield "Eager mode rests on two reports of the host's costs, and was checked against no rate."
    if setup.loop == HABANA:
        yield "optimum-habana ignores EOS here, and is not charged for compiling each new shape."
