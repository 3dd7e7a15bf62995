"""The backend for a user's code that must see transformers' own passes, and no others."""

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from optimum_gen_hpu.attention.access import Store
from optimum_gen_hpu.compat import unpatched, versions
from optimum_gen_hpu.errors import Refusal
from optimum_gen_hpu.models.code import forward_parameters
from optimum_gen_hpu.models.families import rank_count
from optimum_gen_hpu.models.inspect.code_needs import CodeNeeds
from optimum_gen_hpu.models.patches.overrides import Overrides
from optimum_gen_hpu.models.patches.rewrites import bypass_graph_wrappers

from .base import Batch, ModelBackend, ModelOptions, Speedup


class OwnPassesBackend(ModelBackend):
    """Each pass is one turn of transformers' loop, on transformers' cache, so there is nothing to verify.

    It holds one batch of rows of one length at a time, whose shapes grow with every token.
    """

    takes_embeds = False

    def __init__(self, model: PreTrainedModel, needs: CodeNeeds) -> None:
        super().__init__(model)
        if versions.CACHE_NAME not in forward_parameters(model):  # transformers' loop returns no other cache
            raise Refusal(needs.exact_passes)
        self.needs = needs
        self.turned_off = set(Speedup)
        self.cache_shapes = []
        head = None if rank_count(model) > 1 else model.get_output_embeddings()
        self.logits_size = getattr(head, "out_features", self.text_config.vocab_size)
        self._loop = unpatched.on_stock_loops(model)
        self._loop.generation_config = GenerationConfig(
            max_new_tokens=1, return_dict_in_generate=True, output_logits=True, pad_token_id=0
        )
        self._ids = torch.empty(0)
        self._cache: object = None
        # [B, 1] on the host. If set, they are fed in place of the step's tokens, which are 0 in ended rows.
        self.next_tokens: Tensor | None = None

    def forward(self, batch: Batch, store: Store, options: ModelOptions, source: object = None) -> Tensor:
        if batch.fresh:
            self._ids, self._cache = batch.tokens, None
        else:
            tokens = batch.tokens if self.next_tokens is None else self.next_tokens.to(batch.tokens.device)
            self._ids = torch.cat([self._ids, tokens], dim=1)
        arguments = {"input_ids": self._ids, "attention_mask": torch.ones_like(self._ids)}
        with Overrides() as overrides:
            bypass_graph_wrappers(self._loop, overrides)
            cache = {} if self._cache is None else {versions.CACHE_NAME: self._cache}
            output = unpatched.generation_mixin().generate(self._loop, **arguments, **cache)
        self._cache = getattr(output, versions.CACHE_NAME)
        return output.logits[0]
