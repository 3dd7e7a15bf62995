"""Makes a decoder's layers regions of their own, so that compiling takes no longer for a deeper model."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from torch import Tensor, nn

from optimum_gen_hpu.cache.groups import Reach
from optimum_gen_hpu.models.code import hooks, is_library_code, plain_settings
from optimum_gen_hpu.runtime.device import Pacer
from optimum_gen_hpu.runtime.tracing import Args, Kwargs, end_region

from .overrides import Arguments, Overrides

# A model's first layer may get another dtype or layout than the second does.
_REHEARSED_PER_KIND = 2


def separate_layers(layers: Sequence[nn.Module], overrides: Overrides) -> None:
    for layer in layers:
        overrides.arguments(layer, _begin_layer)
    overrides.after(layers[-1], lambda _: end_region())


def pace_layers(layers: Sequence[nn.Module], overrides: Overrides) -> None:
    """A launched layer holds its temporaries until it has run, and the host launches faster than that.

    So after each layer the host waits for the one before it, which leaves the card busy.
    """
    pacer = Pacer()
    for layer in layers:
        overrides.after(layer, lambda _: pacer.mark())


def _begin_layer(args: Args, kwargs: Kwargs) -> Arguments:
    """Start a region, with copies of any slices among the arguments.

    Gemma 4 hands each layer its own slice of a tensor, and a slice's bounds are constants in a recipe.
    """

    def is_slice(value: object) -> bool:
        return isinstance(value, Tensor) and value.is_floating_point() and value.storage_offset() > 0

    end_region()
    if any(map(is_slice, (*args, *kwargs.values()))):
        args = tuple(value.clone() if is_slice(value) else value for value in args)
        kwargs = {name: value.clone() if is_slice(value) else value for name, value in kwargs.items()}
        end_region()
    return args, kwargs


def repeated_layers(layers: Sequence[nn.Module], reaches: Sequence[Reach]) -> dict[nn.Module, nn.Module]:
    """Maps each layer that runs the same ops as an earlier one to that one. Warm-up may skip the former.

    A mistake here changes no token.
    """
    rehearsed: defaultdict[Hashable, list[nn.Module]] = defaultdict(list)
    repeated = {}
    for layer, reach in zip(layers, reaches, strict=True):
        alike = rehearsed[reach, tuple(map(_traits, layer.modules()))]
        if len(alike) < _REHEARSED_PER_KIND:
            alike.append(layer)
        else:
            repeated[layer] = alike[-1]
    return repeated


def skip_layers(layers: Sequence[nn.Module], skipped: Iterable[nn.Module], overrides: Overrides) -> None:
    """A skipped layer returns what the layer before it did."""
    latest: dict[str, object] = {}
    for layer in layers:
        overrides.after(layer, lambda output: latest.update(output=output))
    for layer in skipped:
        overrides.function(layer, "forward", lambda *_, **__: latest["output"])


def _traits(module: nn.Module) -> Hashable:
    weights = [(weight.shape, weight.dtype) for weight in module.parameters(recurse=False)]
    return (
        type(module),
        *plain_settings(module),
        *weights,
        # A user's hook may do something else on each layer.
        *(id(hook) if is_library_code(hook) else key for key, hook in hooks(module).items()),
        id(vars(module).get("forward")),
    )
