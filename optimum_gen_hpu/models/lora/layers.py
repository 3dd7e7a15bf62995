"""Which of a model's projections can have another LoRA in each row, and PEFT's layers as their weights."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn
from transformers import PreTrainedModel

from optimum_gen_hpu.models.backends.base import ModelBackend
from optimum_gen_hpu.models.code import home_of, is_library_code, is_plain_linear
from optimum_gen_hpu.models.quant.modules import linear_sizes

from .bank import Factors, Target

if TYPE_CHECKING:  # PEFT is optional
    from peft.tuners.lora import LoraLayer


def is_routed(path: str) -> bool:
    """An expert sees tokens sorted by their route, and no longer by their row."""
    return "experts" in path.split(".")


def has_peft_layers(model: nn.Module) -> bool:
    return any(home_of(type(module)).startswith("peft.") for module in model.modules())


def find_targets(backend: ModelBackend) -> dict[str, Target]:
    """For a model without PEFT's layers."""
    model = backend.model
    decoder = set((backend.language_model or model).modules())
    targets = {}
    for path, module in model.named_modules():
        sizes = linear_sizes(module)
        if sizes and module in decoder and not _obstacle(backend, path, module):
            targets[path] = Target(module, *sizes, model.dtype)
    return targets


def why_no_target(backend: ModelBackend, path: str) -> str:
    """For a path that `find_targets` has left out. It continues "which ..."."""
    module = dict(backend.model.named_modules()).get(path)
    if module is None:
        return "this model does not have"
    if obstacle := _obstacle(backend, path, module):
        return obstacle
    return "is outside the language model" if linear_sizes(module) else "is not a linear layer"


def is_head(model: PreTrainedModel, module: nn.Module) -> bool:
    return module is model.get_output_embeddings()


def _obstacle(backend: ModelBackend, path: str, module: nn.Module) -> str | None:
    if is_head(backend.model, module):
        return "is the LM head"
    if is_routed(path):
        return "belongs to a routed expert"
    if type(module).__name__.endswith("GroupedLinear"):
        return "multiplies each group of its inputs apart"
    if path.endswith(".kv_b_proj") and any(shape.is_latent for shape in backend.cache_shapes):
        return "is folded into the attention over the cached latent"
    return None


# What a layer knows about its adapters. A bank is filled from it for each call, so no graph depends on it.
_ADAPTER_STATE = frozenset(
    {"_active_adapter", "_disable_adapters", "r", "lora_alpha", "scaling"}
    | {"use_dora", "use_rslora", "lora_bias", "lora_variant"}
)
_ADAPTER_PARTS = ("lora_A", "lora_B", "lora_dropout")
_DROPOUT_CLASSES = ("Identity", "Dropout", "_DropoutNd")  # an adapter may be the first to bring them

Layers = Mapping[str, "LoraLayer"]  # by path


def lora_layers(model: nn.Module) -> Layers:
    return {
        path: module
        for path, module in model.named_modules()
        if home_of(type(module)).startswith("peft.tuners.lora.") and hasattr(module, "lora_A")
    }


def loaded_ranks(layers: Layers) -> dict[str, int]:
    """Each adapter's largest."""
    lora_ranks: dict[str, int] = {}
    for layer in layers.values():
        for name in layer.lora_A:
            lora_ranks[name] = max(lora_ranks.get(name, 0), layer.r[name])
    return lora_ranks


def why_not_plain(path: str, layer: "LoraLayer", names: Collection[str]) -> str | None:
    """Why a bank cannot stand in for the layer with these adapters. It continues "the layer ..."."""
    kind = type(layer)
    if (kind.__module__, kind.__name__) != ("peft.tuners.lora.layer", "Linear"):
        return "is not a plain linear layer"
    if is_routed(path):
        return "belongs to a routed expert"
    if layer.merged:
        return "has an adapter merged into it"
    if "forward" in vars(layer) or not is_library_code(kind.forward):
        return "has a forward pass of its own"
    for name in filter(layer.lora_A.__contains__, names):
        if name in layer.lora_variant:
            return f"has a variant of LoRA, such as DoRA, in {name!r}"
        if not is_plain_linear(layer.lora_A[name]) or not is_plain_linear(layer.lora_B[name]):
            return f"has a bias, a hook or sharded weights in {name!r}"
        dropout = layer.lora_dropout[name]
        if dropout.training and not isinstance(dropout, nn.Identity):
            return "applies dropout (call model.eval())"
    return None


def as_target(layer: "LoraLayer") -> Target:
    """PEFT computes in the adapter's dtype, which is float32 by default even on a 16-bit model."""
    dtypes = {weight.dtype for weight in layer.lora_A.parameters()}
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
    return Target(layer, layer.in_features, layer.out_features, dtype, layer.base_layer)


def factors_of(target: Target, name: str, lora_rank: int, device: torch.device) -> Factors:
    """Padded with zeros to `lora_rank`, on the device."""
    layer: LoraLayer = target.module
    if name not in layer.lora_A:
        sizes = target.inputs, target.outputs
        return Factors(*(torch.zeros(lora_rank, size, dtype=target.dtype, device=device) for size in sizes))
    down = layer.lora_A[name].weight.to(target.dtype)
    up = layer.lora_B[name].weight.to(target.dtype).T * layer.scaling[name]
    # A bank needs a finite `up`. A NaN in `down` spoils this LoRA's rows just as well, and no others.
    is_finite = (up * 0).sum(1, keepdim=True) == 0
    parts = torch.where(is_finite, down, torch.nan), torch.where(is_finite, up, 0.0)
    return Factors(*(nn.functional.pad(part, (0, 0, 0, lora_rank - len(part))) for part in parts))


def layout_of(layers: Layers, name: str) -> Sequence[object]:
    """Equal for adapters that `factors_of` copies with the same ops."""
    return tuple(
        (layer.r[name], layer.scaling[name], layer.lora_A[name].weight.dtype)
        if name in layer.lora_A
        else None
        for layer in layers.values()
    )


def is_adapter_state(layers: Collection[str], key: tuple[str, str]) -> bool:
    """Whether an entry of a model's fingerprint only says which adapters these layers have or use."""
    path, name = key
    if key == ("", "peft_config") or path in _DROPOUT_CLASSES:
        return True
    if path in layers:
        return name in _ADAPTER_STATE
    return any(path.partition(f".{part}")[0] in layers for part in _ADAPTER_PARTS)
