"""The backend for optimum-habana's decoder-only classes."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from optimum_gen_hpu.attention.access import Store
from optimum_gen_hpu.attention.dense import RowAccess
from optimum_gen_hpu.cache.storage import KEYS, VALUES
from optimum_gen_hpu.models.backends.base import Batch, DecoderOnlyBackend, ModelOptions
from optimum_gen_hpu.models.backends.latent import is_latent
from optimum_gen_hpu.models.code import forward_parameters
from optimum_gen_hpu.models.inspect.survey import Description
from optimum_gen_hpu.models.patches.overrides import Overrides
from optimum_gen_hpu.runtime import kernels
from optimum_gen_hpu.runtime.tracing import end_region

from . import versions


def suits(model: PreTrainedModel, description: Description) -> bool:
    """Whether an optimum-habana class is a plain decoder with static shapes, as this backend needs."""
    if description.states or description.language_model or any(map(is_latent, description.attention_calls)):
        return False
    # Its Llama applies a linear factor twice, which few tokens barely show, and the dynamic kinds keep state.
    has_plain_rope = versions.rope_parameters(model.config)["rope_type"] in ("default", "llama3", "yarn")
    return has_plain_rope and "token_idx" in forward_parameters(model)


class GaudiBackend(DecoderOnlyBackend):
    """Prefill returns keys and values, which we store. A decode step writes into the tensors it is given."""

    def __init__(self, model: PreTrainedModel, description: Description) -> None:
        super().__init__(model, description)
        self._parameters = forward_parameters(model)
        self._has_windows = any(reach.window for reach in self.reaches)
        self.stores_as_stock = self._has_stock_shapes(description)

    def refused_options(self, options: ModelOptions) -> list[str]:
        # These classes take the two switches from the model, once and for the whole process.
        homes = {"use_fused_rope": self.model.generation_config, "use_fused_rms_norm": self.model.config}
        refused = [
            n for n, home in homes.items() if not getattr(options, n) and getattr(home, n, None) is not False
        ]
        if options.use_flash_attention and getattr(self.model.config, "attn_logit_softcapping", None):
            refused.append("use_flash_attention")  # the kernel has no soft-capping
        return refused + [name for name in options.kernel_options() if name not in self._parameters]

    def why_no_beams(self, columns: int) -> str | None:
        return "its own code takes one token for each row"

    def forward(self, batch: Batch, store: Store, options: ModelOptions, source: object = None) -> Tensor:
        kwargs: dict[str, object] = dict.fromkeys(["use_cache", *options.kernel_options()], True)
        if self._has_windows:
            kwargs.pop("flash_attention_causal_mask", None)  # the kernel's own mask has no window
        if "position_ids" in self._parameters:
            kwargs["position_ids"] = batch.positions
        if "lazy_mode" in self._parameters:
            kwargs["lazy_mode"] = False  # it would flush after each layer, which `call_model` does anyway
        if batch.fresh:
            kwargs["attention_mask"] = torch.ones_like(batch.tokens)  # causality hides padding on the right
        else:
            assert isinstance(store, RowAccess)
            layers = range(len(self.layers))
            cache = tuple((_writable(store, i, KEYS), _writable(store, i, VALUES)) for i in layers)
            kwargs["past_key_values"] = cache
            kwargs["attention_mask"] = batch.visible()[:, 0, 0].long()
            kwargs["token_idx"] = batch.positions[0, 0] + 1  # only selects the in-place path; see `_writable`
            if not kernels.takes_in_place(cache[0][KEYS], is_step=True):
                kwargs.pop("use_flash_attention", None)
        with Overrides() as overrides:
            self._correct(batch, overrides)
            output = self.call_model(batch, options, overrides, **kwargs)
        assert output is not None  # it takes prompts whole, so every pass wants logits
        logits = batch.pick_last(output.logits).flatten(0, 1)
        if batch.fresh:
            for layer, (keys, values) in enumerate(output.past_key_values):
                end_region()
                store.update(layer, keys, values)
        return logits

    def _correct(self, batch: Batch, overrides: Overrides) -> None:
        """Mend the places where these classes depart from transformers."""
        if self._has_windows:
            # Some ignore the window; the others take it from the first row, one column too wide.
            self.give_masks(batch, overrides)
        if self.model.config.model_type == "opt":
            # It takes a step's position from `token_idx`, which is one too many and the same for all rows.
            table = self.model.model.decoder.embed_positions
            overrides.function(
                table, "forward", lambda *_: torch.embedding(table.weight, batch.positions + table.offset)
            )


def _writable(cache: RowAccess, layer: int, part: int) -> Tensor:
    """A view of the cache whose `index_copy_` writes each row at its own position, on the cache itself.

    The model would write one column for all rows, and through the view, which graphs do not support.
    """
    view = cache.read(layer, part)

    def write(dim: int, index: Tensor, states: Tensor) -> Tensor:
        cache.write(layer, part, states)
        return cache.read(layer, part)

    view.index_copy_ = write  # type: ignore[method-assign, assignment]
    return view
