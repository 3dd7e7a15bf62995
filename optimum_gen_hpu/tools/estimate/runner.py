"""Prices plans on a weightless card: it runs each kind of launch once, and from then on only notes it."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch import nn

from optimum_gen_hpu.cache.copies import Copy, Discard, Offload, PageCopy, Reload
from optimum_gen_hpu.emulator.weightless.card import Card
from optimum_gen_hpu.emulator.weightless.fusion import Recipe
from optimum_gen_hpu.execution.plans import Prefill, Sampling, Step
from optimum_gen_hpu.execution.results import Pending, Prefilled, Sampled, Token
from optimum_gen_hpu.execution.runner import Launch, ModelRunner
from optimum_gen_hpu.models.backends.base import DecoderOnlyBackend
from optimum_gen_hpu.models.patches.overrides import Overrides
from optimum_gen_hpu.sampling.finish import Finish
from optimum_gen_hpu.sampling.hooks import Hooks
from optimum_gen_hpu.sampling.rows import Row, Variant
from optimum_gen_hpu.text.grammars.matcher import MaskedRow

from .limit import Need
from .run import Run
from .timeline import CACHE, PREFILL, SAMPLER, STEP, Work

T = TypeVar("T")


@dataclass
class _Pending(Generic[T]):
    read: Callable[[], T]

    def wait(self) -> T:
        return self.read()


class WeightlessRunner:
    """Each sequence ends after the new tokens that the load gives it, as if it had reached its EOS."""

    def __init__(self, runner: ModelRunner, run: Run) -> None:
        self._runner = runner
        self.run = run
        self._works: dict[Hashable, Work] = {}
        self._windows = runner.backend.windows_read
        self._requests: dict[int, int] = {}  # by slot
        self._tokens_left: dict[int, int] = {}  # by slot

    def insert(
        self, rows: Mapping[int, Row], variant: Variant, idle: Sequence[int] = (), padding: int = 0
    ) -> None:
        for slot, row in rows.items():
            self._requests[slot] = self.run.request_in(slot)
            self._tokens_left[slot] = self.run.load.lengths[self._requests[slot]].output - row.generated
        count = len(rows) + len(idle) + padding
        self._launch(
            PREFILL, (count, variant), functools.partial(self._runner.insert, {}, variant, (), count)
        )

    def copy_blocks(self, copy: Copy, launch: Launch) -> None:
        if isinstance(copy, Discard):
            return
        kind: tuple[object, ...] = type(copy), copy.group if isinstance(copy, PageCopy) else None
        if isinstance(copy, Offload | Reload):  # the first copy of its kind stands for all
            kind, copy = (type(copy), copy.is_state), copy._replace(key=copy.is_state)
        work = self._launch(
            CACHE, kind, functools.partial(self._runner.copy_blocks, copy, launch.uncaptured()), launch
        )
        if isinstance(copy, Offload | Reload):
            work.host_bytes = sum(part.nbytes for part in self._runner.copier.on_host.get(copy.key))

    def prefill(self, plan: Prefill, launch: Launch) -> Pending[Prefilled]:
        captures = self._runner.captures(plan, launch)
        priced = plan._replace(is_last=plan.is_last or captures)
        body = functools.partial(self._runner.prefill, priced, launch.uncaptured())
        kind = plan.shape, priced.is_last, plan.sampled_rows, bool(plan.chunks), captures
        work = self._launch(PREFILL, kind, body, launch if captures else None)
        self.run.needs.append(Need.of(plan, work, self._windows, self._runner.size.block_size))
        launched = self.run.timeline.now

        def read() -> Prefilled:
            self.run.timeline.wait(launched)
            return Prefilled([True] * plan.shape.rows, [])

        return _Pending(read)

    def step(self, plan: Step, launch: Launch) -> None:
        work = self._launch(
            STEP, plan.shape, functools.partial(self._runner.step, plan, launch.uncaptured()), launch
        )
        self.run.needs.append(Need.of(plan, work, self._windows, self._runner.size.block_size))

    def sample(
        self, plan: Sampling, launch: Launch, hooks: Hooks | None = None, masked: Sequence[MaskedRow] = ()
    ) -> Pending[Sampled]:
        body = functools.partial(self._runner.sample, plan._replace(draws=[]), launch.uncaptured())
        stage = SAMPLER if launch.captures else PREFILL
        self._launch(stage, self._runner.sampler_kind(plan), body, launch)
        run = self.run
        launched = run.timeline.now
        tokens = [self._draw(draw.slot) for draw in plan.draws]
        answered = [self._requests[draw.slot] for draw, own in zip(plan.draws, tokens, strict=True) if own]

        def read() -> Sampled:
            run.timeline.wait(launched, len(answered))
            for request in answered:
                run.first_token.setdefault(request, run.timeline.now)
            run.last_token.update(dict.fromkeys(answered, run.timeline.now))
            return Sampled(tokens, {}, {})

        return _Pending(read)

    def _draw(self, slot: int) -> list[Token]:
        self._tokens_left[slot] -= 1
        left = self._tokens_left[slot]
        return [] if left < 0 else [Token(0, Finish.RUNNING if left else Finish.STOP)]

    def _launch(
        self, stage: str, kind: Hashable, body: Callable[[], object], launch: Launch | None = None
    ) -> Work:
        key = stage, kind
        if key not in self._works:
            card = self.run.card
            card.take_recipes()
            with Overrides() as overrides:
                if isinstance(self._runner.backend, DecoderOnlyBackend):
                    repeat_layers(card, self._runner.backend.repeated_layers, overrides)
                body()
            self._works[key] = Work(stage, card.take_recipes(), launch is not None and launch.captures)
        self.run.timeline.launch(self._works[key])
        return self._works[key]


def repeat_layers(card: Card, repeated: Mapping[nn.Module, nn.Module], overrides: Overrides) -> None:
    """Spares a deep model most of its layers: one that repeats another is given that layer's recipes."""
    results: dict[nn.Module, tuple[Any, list[Recipe]]] = {}

    def run(layer: nn.Module, forward: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        card.end_recipe()
        start = len(card.recipes)
        output = forward(*args, **kwargs)
        card.end_recipe()
        results[layer] = output, card.recipes[start:]
        return output

    def repeat(original: nn.Module, *_: object, **__: object) -> Any:
        output, recipes = results[original]
        card.end_recipe()
        card.recipes += recipes
        return output

    for original in set(repeated.values()):
        overrides.around(original, "forward", functools.partial(run, original))
    for layer, original in repeated.items():
        overrides.function(layer, "forward", functools.partial(repeat, original))
