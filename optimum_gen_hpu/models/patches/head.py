"""Runs a prefill's LM head again on other positions, with whatever the model's code does after it."""

import functools
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor, nn
from transformers import PreTrainedModel

from optimum_gen_hpu.runtime.tracing import end_region

from .overrides import Overrides
from .rewrites import bypass_graph_wrappers


class HeadTap:
    """What it takes to run the LM head again. The backend fills it in during a pass."""

    states: Tensor | None = None  # [B, Q, hidden], the head's input
    run: Callable[[Tensor], Tensor]  # [1, T, hidden] to [1, T, V]


def tap_head(
    tap: HeadTap,
    model: PreTrainedModel,
    layers: Sequence[nn.Module],
    arguments: Mapping[str, object],
    overrides: Overrides,
) -> None:
    """Soft caps and scales follow the head in the model's own forward pass, so that is what runs again.

    Its layers, and the modules around them, then only return what they returned before.
    """
    outputs: dict[nn.Module, object] = {}

    def keep(modules: Sequence[nn.Module], output: object) -> None:
        if tap.states is None:  # a module that ends later has the head inside it
            outputs.update(dict.fromkeys(modules, output))

    overrides.after(layers[-1], functools.partial(keep, layers))
    for module in _around(layers[-1], model):
        overrides.after(module, functools.partial(keep, [module]))
    tap.run = functools.partial(_run_again, model, outputs, arguments)


def _around(layer: nn.Module, model: nn.Module) -> list[nn.Module]:
    names = next(path for path, module in model.named_modules() if module is layer).split(".")
    return [model.get_submodule(".".join(names[:depth])) for depth in range(1, len(names))]


def _run_again(
    model: PreTrainedModel,
    outputs: Mapping[nn.Module, object],
    arguments: Mapping[str, object],
    states: Tensor,
) -> Tensor:
    head = model.get_output_embeddings()
    with Overrides() as overrides:
        for module, output in outputs.items():
            overrides.function(module, "forward", lambda *_, output=output, **__: output)
        overrides.before(head, end_region)
        overrides.arguments(head, lambda args, kwargs: ((states, *args[1:]), kwargs))
        bypass_graph_wrappers(model, overrides)
        return model(**arguments).logits
