"""What one forward pass works on."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from optimum_gen_hpu.attention.beams import BeamTree
from optimum_gen_hpu.attention.functions import Queries, additive, sees
from optimum_gen_hpu.cache.recurrent import StateAccess
from optimum_gen_hpu.cache.storage import Reach
from optimum_gen_hpu.models.patches.head import HeadTap
from optimum_gen_hpu.models.patches.rotary import RotaryTables

_WHOLE_CONTEXT = Reach()


@dataclass
class Batch:
    """Rows are padded on the right, and a token's column is its position, except in a `tree`."""

    tokens: Tensor  # [B, Q]
    positions: Tensor  # [B, Q]
    length: int  # the columns that a model with its own attention is given
    fresh: bool = False  # every row starts at position 0, so nothing is read from the cache
    last: Tensor | None = None  # [B] in prefill: the token whose logits are wanted
    embeds: Tensor | None = None  # [B, Q, hidden], used in place of `tokens`
    wants_logits: bool = True
    rehearsal: bool = False  # only the recipes matter, so layers that repeat one are skipped
    feigned_length: int | None = None  # what the cache says in place of `length`, to see whether that matters
    states: StateAccess | None = None  # of recurrent layers
    position_ids: Tensor | None = None  # [B, Q] or [axes, B, Q], if images make them differ from `positions`
    media: Mapping[str, Tensor] | None = None  # as `pack_media` makes them
    head_tap: HeadTap | None = None  # to be filled in, if the prompt is scored
    tree: BeamTree | None = None  # a row's tokens are then its beams' newest
    rotary_tables: RotaryTables = field(default_factory=dict)
    is_paced: bool = False  # the host waits for each layer but the last two that it has launched

    @property
    def is_prefill(self) -> bool:
        return self.last is not None

    def visible(self, reach: Reach = _WHOLE_CONTEXT) -> Tensor:
        """[B, 1, Q, length] bool: the columns that each token attends to. B is 1 for a fresh batch."""
        columns = torch.arange(self.length, device=self.positions.device)[None]
        if self.tree is not None:
            return self.tree.sees(columns, reach)[:, None]
        return sees(Queries(columns if self.fresh else self.positions), columns, reach)[:, None]

    def key_positions(self) -> Tensor:
        """[B, length] or [1, length]: the position of the token in each column."""
        columns = torch.arange(self.length, device=self.positions.device)[None]
        return columns if self.tree is None else self.tree.key_positions(columns)

    def mask(self, dtype: torch.dtype, reach: Reach = _WHOLE_CONTEXT) -> Tensor:
        """`visible` as an additive mask, [B, 1, Q, length]."""
        return additive(self.visible(reach), dtype).expand(self.tokens.shape[0], -1, -1, -1)

    def pick_last(self, states: Tensor) -> Tensor:
        """[B, Q, X] to [B, 1, X], by an index tensor so that no prompt length enters the recipe."""
        rows, width, size = states.shape
        if self.last is None or width == 1:
            return states
        index = torch.arange(rows, device=states.device) * width + self.last
        return states.reshape(rows * width, size).index_select(0, index).view(rows, 1, size)
