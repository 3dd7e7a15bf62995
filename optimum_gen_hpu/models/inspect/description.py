"""What a decoder-only model is, as far as the step cares. `survey` derives it from the model itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from optimum_gen_hpu.cache.recurrent import StateKey, StateShape
from optimum_gen_hpu.cache.storage import LayerShape, Reach
from optimum_gen_hpu.models.patches.rotary import Rotaries


class AttentionCall(NamedTuple):
    """One call of transformers' attention function in a forward pass."""

    module: nn.Module
    shape: LayerShape  # of the keys and values that it is given
    source: int | None  # an earlier call whose keys and values these are
    softcap: bool
    sinks: bool


@dataclass(frozen=True)
class Description:
    layer_paths: Sequence[str]  # the names of the decoder's layers
    reaches: Sequence[Reach]  # by layer
    logits_size: int
    # Empty unless our attention can take the place of all of the model's.
    attention_calls: Sequence[AttentionCall]
    # What the model's own attention hands to its cache, by the index that it gives.
    own_shapes: Mapping[int, LayerShape]
    own_attention_fault: str | None  # why that attention cannot run on our cache
    states: Mapping[StateKey, StateShape]  # of recurrent layers
    language_model: nn.Module | None  # the decoder, if a wrapper feeds it images or sounds
    attends_to_cache: bool  # each call gets the very keys and values that a layer of its own has just cached
    rotaries: Rotaries

    @property
    def has_attention(self) -> bool:
        return bool(self.attention_calls or self.own_shapes)
