"""The contract between a model and the decoder."""

import abc
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .batch import Batch
from .families import is_gaudi_class
from .kv_cache import LayerShape, ShapeProbe, Store
from .overrides import Overrides
from .positions import static_limit


@dataclass(frozen=True)
class ModelOptions:
    """Settings that change which ops the forward pass runs, under optimum-habana's names."""

    trim_logits: bool = True
    use_fused_rope: bool = True
    use_fused_rms_norm: bool = True
    attn_softmax_bf16: bool = False
    use_flash_attention: bool = False
    flash_attention_recompute: bool = False
    flash_attention_causal_mask: bool = False
    flash_attention_fast_softmax: bool = False

    def kernel_options(self) -> list[str]:
        """The names of the attention settings that are on."""
        return [name for name, on in vars(self).items() if on and not getattr(ModelOptions, name)]


class Adapter(abc.ABC):
    """Runs one model's forward pass with static shapes and no host read."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.max_length = static_limit(model.config)

    @abc.abstractmethod
    def forward(self, batch: Batch, store: Store, options: ModelOptions, source: Any = None) -> Tensor:
        """Float32 logits: [B, V] at `last`, or else [B x Q, V]. `source` is what an encoder left."""

    def refused_options(self, options: ModelOptions) -> list[str]:
        """The names of those that are on but that this model cannot honour."""
        return options.kernel_options()

    def check_options(self, options: ModelOptions) -> None:
        for name in self.refused_options(options):
            hint = " Try transformers' own model class." if is_gaudi_class(self.model) else ""
            raise ValueError(f"`{name}` is not supported for {type(self.model).__name__}.{hint}")

    @functools.cached_property
    def cache_shapes(self) -> list[LayerShape]:
        """Found by running one token."""
        zero = torch.zeros(1, 1, dtype=torch.long, device=self.model.device)
        probe = ShapeProbe()
        self.forward(Batch(zero, zero, zero == 0, length=1, fresh=True), probe, ModelOptions())
        return probe.shapes

    def call_model(self, batch: Batch, options: ModelOptions, overrides: Overrides, **kwargs: Any) -> Any:
        """Call a decoder-only model. Trimming happens at the head's input, so what follows it still runs."""
        if options.trim_logits:
            head = self.model.get_output_embeddings()
            overrides.arguments(head, lambda args, kw: ((batch.pick_last(args[0]), *args[1:]), kw))
        bypass_graph_wrappers(self.model, overrides)  # captures cannot nest
        inputs = {"input_ids": batch.tokens} if batch.embeds is None else {"inputs_embeds": batch.embeds}
        return self.model(**inputs, use_cache=True, return_dict=True, **kwargs)


def is_graph_wrapped(module: torch.nn.Module) -> bool:
    """Whether `wrap_in_hpu_graph` was applied to it."""
    return {"forward", "clear_cache", "clear_inputs"} <= vars(module).keys()


def bypass_graph_wrappers(model: torch.nn.Module, overrides: Overrides) -> None:
    for module in filter(is_graph_wrapped, model.modules()):
        overrides.arguments(module, lambda args, kwargs: (args, {**kwargs, "bypass_hpu_graphs": True}))
