"""The K beams of a prompt in one row of a dense cache, where keys and values stay as they were written.

A row holds its prompt once, and then K columns for each step: the token that each beam fed. A beam sees the
prompt and its ancestors' columns. So choosing other beams reorders a table of ancestors, and no cache.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from optimum_gen_hpu.cache.groups import Reach
from optimum_gen_hpu.cache.storage import KVCache, PageTable
from optimum_gen_hpu.runtime.kernels import gather

from . import functions
from .access import NewTokens
from .dense import RowAccess
from .functions import Queries


class BeamTree(NamedTuple):
    first: Tensor  # [B, 1] the column and position that follow the prompt
    positions: Tensor  # [B, K] of the tokens being fed
    ancestors: Tensor  # [B, K, T]: which beam fed each of this beam's new tokens

    @property
    def beams(self) -> int:
        return self.ancestors.shape[1]

    def columns(self) -> Tensor:
        """[B, K]: where the tokens being fed are stored."""
        beam = torch.arange(self.beams, device=self.first.device)
        return self.first + (self.positions - self.first).clamp(min=0) * self.beams + beam

    def key_positions(self, columns: Tensor) -> Tensor:
        """[B, L] positions of the tokens in [B, L] or [1, L] columns."""
        return torch.minimum(columns, self.first) + (columns - self.first).clamp(min=0) // self.beams

    def sees(self, columns: Tensor, reach: Reach) -> Tensor:
        """[B, K, L] bool"""
        positions = self.key_positions(columns)
        steps = (positions - self.first).clamp(0, self.ancestors.shape[2] - 1)
        writers = (columns - self.first).clamp(min=0) % self.beams
        is_ancestor = gather(self.ancestors, 2, steps[:, None].expand(-1, self.beams, -1)) == writers[:, None]
        is_prompt = (columns < self.first)[:, None]
        return functions.sees(Queries(self.positions), positions, reach) & (is_prompt | is_ancestor)


class BeamAccess(RowAccess):
    """The beams are a row's K queries, so they read its keys and values once for all."""

    def __init__(self, cache: KVCache, tree: BeamTree, real: Tensor, table: PageTable, length: int) -> None:
        self._beams = tree.beams
        super().__init__(cache, NewTokens(tree.columns(), real), [table], length, in_place=True)
        self._masks = {
            shape: functions.additive(tree.sees(columns, shape.reach), shape.dtype)[:, None]
            for shape, columns in self._columns.items()
        }

    def _columns_back(self, window: int) -> int:
        return (window - 1) * self._beams
