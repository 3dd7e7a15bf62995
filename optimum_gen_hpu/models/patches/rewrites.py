"""What stands in for a model's own code in every pass of ours, the one that we compare with included."""

from collections.abc import Mapping
from typing import Any, NoReturn

from torch import nn
from transformers import PreTrainedModel

from optimum_gen_hpu.errors import Refusal
from optimum_gen_hpu.models.code import forward_parameters, is_graph_wrapped, plain_settings
from optimum_gen_hpu.models.moe.layers import MoELayer, Reroute
from optimum_gen_hpu.runtime.experts import Routing
from optimum_gen_hpu.runtime.tracing import Args, Kwargs, end_region

from .forms import RealForms
from .indexers import Indexers
from .overrides import Arguments, Overrides

TOKEN_ID = 3  # for passes that read no value; a lower one is often padding, of which some models warn

# Our layout, the model's class and its settings, and whether the op can express it.
MoEKind = tuple[type, type, tuple[object, ...], bool]
# The kinds of MoE layer that we stand in for. True means with Intel's op, and False with ordinary ops.
ExpertForms = Mapping[MoEKind, bool]


def moe_kind(layer: MoELayer) -> MoEKind:
    return type(layer), type(layer.module), plain_settings(layer.module), layer.experts().kernel() is not None


class Rewrites:
    """Our forms for a model's MoE layers, its complex arithmetic and its indexers' helpers."""

    def __init__(self, moe_layers: list[MoELayer], forms: ExpertForms, indexers: Indexers) -> None:
        self.indexers = indexers
        kinds = [moe_kind(layer) for layer in moe_layers]
        self.moe_layers = [
            (layer, forms[kind]) for layer, kind in zip(moe_layers, kinds, strict=True) if kind in forms
        ]
        # Watching each torch call takes time, so the survey turns this off for a model that has no need.
        self.needs_real_forms = True
        # Scans over many tokens have many dimensions, which are reported not to compile beside Intel's op.
        self.isolates_experts = True
        self.reroute: Reroute = lambda routing: routing  # verification looks at each routing, or imposes one

    def apply(
        self,
        overrides: Overrides,
        *,
        allows_kernel: bool = True,
        may_skip_kernel: bool = False,
        is_one_token: bool = False,
    ) -> RealForms:
        def reroute(routing: Routing) -> Routing:
            if self.isolates_experts and not is_one_token:
                end_region()
            return self.reroute(routing)

        for layer, use_kernel in self.moe_layers:
            replacement = layer.replacement(use_kernel and allows_kernel, may_skip_kernel, reroute)
            overrides.function(layer.module, layer.method, replacement)
        self.indexers.run_on_host(overrides)
        real_forms = RealForms()
        if self.needs_real_forms:
            overrides.enter_context(real_forms)
        return real_forms


def bypass_graph_wrappers(model: nn.Module, overrides: Overrides) -> None:
    for module in filter(is_graph_wrapped, model.modules()):
        overrides.arguments(module, lambda args, kwargs: (args, {**kwargs, "bypass_hpu_graphs": True}))


class _Reached(Exception):
    pass


def run_as_far_as(module: nn.Module, model: nn.Module, inputs: Mapping[str, object]) -> Arguments | None:
    """The arguments and keywords that `module` would get, or None if the pass goes around it."""

    def stop(args: Args, kwargs: Kwargs) -> NoReturn:
        raise _Reached((args, kwargs))

    with Overrides() as overrides:
        overrides.arguments(module, stop)
        bypass_graph_wrappers(model, overrides)
        try:
            model(**inputs, return_dict=True)
        except _Reached as reached:
            return reached.args[0]
    return None


def inputs_reaching(decoder: nn.Module, model: nn.Module, inputs: Mapping[str, object]) -> dict[str, Any]:
    """Run a model as far as its decoder, and return the keywords that this would get."""
    call = run_as_far_as(decoder, model, inputs)
    if call is None:
        raise Refusal("its forward pass goes around its decoder")
    _, keywords = call
    return keywords


def call_arguments(model: PreTrainedModel, cache: object, positions: object) -> dict[str, Any]:
    """The cache and the positions, under the keywords by which the model's forward pass takes them."""
    parameters = forward_parameters(model)
    arguments = {"position_ids": positions} if "position_ids" in parameters else {}
    if getattr(model.config.get_text_config(), "output_router_logits", False):
        arguments["output_router_logits"] = False  # a config left from training asks for a loss over them
    if cache is None or ("cache_params" in parameters and "cache" not in parameters):
        return arguments | {"use_cache": False}  # Mamba on 4.55 would make a cache of its own kind
    return arguments | {"cache" if "cache" in parameters else "past_key_values": cache, "use_cache": True}
