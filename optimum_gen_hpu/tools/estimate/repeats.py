"""Spares a deep model's passes most of their layers: a layer that repeats another is given its recipes."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from optimum_gen_hpu.emulator.weightless.card import Card
from optimum_gen_hpu.emulator.weightless.fusion import Recipe
from optimum_gen_hpu.models.patches.overrides import Overrides


def repeat_layers(card: Card, repeated: Mapping[nn.Module, nn.Module], overrides: Overrides) -> None:
    """`repeated` is as `repeated_layers` gives it."""
    results: dict[nn.Module, tuple[Any, list[Recipe]]] = {}

    def run(layer: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        card.end_recipe()
        start = len(card.recipes)
        output = forward(*args, **kwargs)
        card.end_recipe()
        results[layer] = output, card.recipes[start:]
        return output

    def repeat(original: nn.Module, *_: Any, **__: Any) -> Any:
        output, recipes = results[original]
        card.end_recipe()
        card.recipes += recipes
        return output

    for original in set(repeated.values()):
        overrides.around(original, "forward", functools.partial(run, original))
    for layer, original in repeated.items():
        overrides.function(layer, "forward", functools.partial(repeat, original))
