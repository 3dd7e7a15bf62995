"""A checkpoint's prediction head, in transformers' code, called as a model is, so that we can verify it.

From the model's hidden state at one position, and the token that follows, it predicts the token after that.
"""

from torch import Tensor, nn
from transformers import Cache, PreTrainedModel, modeling_layers
from transformers.modeling_outputs import CausalLMOutput

from .patches.overrides import Overrides

MtpModel = getattr(modeling_layers, "MtpModel", PreTrainedModel)  # version 4.55 has none


class PredictionHead(MtpModel):  # type: ignore[misc, valid-type]
    """Its embedding, rotary module and LM head are the model's."""

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        hidden_states: Tensor | None = None,
        **_: object,
    ) -> CausalLMOutput:
        """Verification runs it without the model, so the embeddings then stand in for `hidden_states`."""
        embeds = self.embed_tokens(input_ids)
        states = embeds if hidden_states is None else hidden_states
        with Overrides() as overrides:
            if attention_mask is not None and attention_mask.dim() == 4:  # a model then builds none either
                masks = {"attention_mask": attention_mask}
                overrides.function(self, "create_masks_for_mtp_layer", lambda *_: masks)
            states = self.forward_layer(0, states, position_ids, cache, inputs_embeds=embeds)
        return CausalLMOutput(logits=self._project_to_logits(states))

    def get_input_embeddings(self) -> nn.Module | None:
        return self.embed_tokens

    def get_output_embeddings(self) -> nn.Module | None:
        return self.shared_head
