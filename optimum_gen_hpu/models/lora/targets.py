"""Which of a model's projections can have another LoRA in each row."""

from torch import nn
from transformers import PreTrainedModel

from optimum_gen_hpu.models.backends.base import Adapter
from optimum_gen_hpu.models.code import home_of
from optimum_gen_hpu.models.quant.modules import linear_sizes

from .bank import Target


def is_routed(path: str) -> bool:
    """An expert sees tokens sorted by their route, and no longer by their row."""
    return "experts" in path.split(".")


def has_peft_layers(model: nn.Module) -> bool:
    return any(home_of(type(module)).startswith("peft.") for module in model.modules())


def find_targets(adapter: Adapter) -> dict[str, Target]:
    """For a model without PEFT's layers."""
    model = adapter.model
    decoder = set((adapter.language_model or model).modules())
    targets = {}
    for path, module in model.named_modules():
        sizes = linear_sizes(module)
        if sizes and module in decoder and not _obstacle(adapter, path, module):
            targets[path] = Target(module, *sizes, model.dtype)
    return targets


def why_no_target(adapter: Adapter, path: str) -> str:
    """For a path that `find_targets` has left out. It continues "which ..."."""
    module = dict(adapter.model.named_modules()).get(path)
    if module is None:
        return "this model does not have"
    if obstacle := _obstacle(adapter, path, module):
        return obstacle
    return "is outside the language model" if linear_sizes(module) else "is not a linear layer"


def is_head(model: PreTrainedModel, module: nn.Module) -> bool:
    return module is model.get_output_embeddings()


def _obstacle(adapter: Adapter, path: str, module: nn.Module) -> str | None:
    if is_head(adapter.model, module):
        return "is the LM head"
    if is_routed(path):
        return "belongs to a routed expert"
    if path.endswith(".kv_b_proj") and any(not shape.value_size for shape in adapter.cache_shapes):
        return "is folded into the attention over the cached latent"
    return None
