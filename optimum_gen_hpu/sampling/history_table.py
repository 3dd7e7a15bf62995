"""The token ids of the rows that need their history, in pieces that slots take as they grow."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from optimum_gen_hpu.cache.groups import blocks_for
from optimum_gen_hpu.runtime.device import Runtime

_PIECE = 1024  # tokens
_TOKENS_AT_ONCE = 4096  # in an upload
_ENTRIES_AT_ONCE = 64  # of the map
# Histories are read in this width times a power of 8. Work on a history is small beside work on the
# vocabulary, so few buckets do.
_NARROWEST_READ = 4096
# The table starts with room for so many tokens at most. Growing replaces it, and the sampler's graphs.
_FIRST_ROOM = 2**20
# A history's last token has no place in the cache, and an idle row writes just past it.
_PAST_THE_CACHE = 2


class HistoryTable:
    """Piece 0 stands for every piece that a slot lacks. Nothing that counts is written there."""

    def __init__(self, runtime: Runtime, slots: int, capacity: int) -> None:
        self._runtime = runtime
        self.width = capacity + _PAST_THE_CACHE  # of the longest history
        self._piece = min(_PIECE, self.width)
        self._host_map = np.zeros((slots + 1, blocks_for(self.width, self._piece)), np.int64)
        self._held = [0] * slots  # by slot: how many pieces
        self._free: list[int] = []
        self._pieces = 1
        self._most_pieces = 1 + slots * self._host_map.shape[1]
        self._map: Tensor | None = None  # flat; by slot, its pieces
        self._tokens: Tensor | None = None  # flat, so that single tokens can be written
        self.version = 0  # it changes when a graph that has read the table can no longer be used

    def bucket(self, length: int) -> int:
        width = _NARROWEST_READ
        while width + _PAST_THE_CACHE < length:
            width *= 8
        return min(width + _PAST_THE_CACHE, self.width)

    def allocate(self, in_full: bool = False) -> None:
        if self._map is None:
            self._map = self._runtime.upload(self._host_map.flatten())
        self._grow(self._most_pieces if in_full else 1 + _FIRST_ROOM // self._piece)

    def reserve(self, lengths: Mapping[int, int]) -> None:
        """Make room for so many tokens, by slot."""
        self._write_map(self._take_pieces(lengths))

    def insert(self, histories: Mapping[int, Sequence[int]]) -> None:
        """By slot. Both writes run even for none, so that warm-up compiles them."""
        changed = {self._host_map.size - 1}  # an entry of the spare slot
        for slot in histories:
            self._free += self._host_map[slot, : self._held[slot]].tolist()
            changed.update(
                range(slot * self._host_map.shape[1], slot * self._host_map.shape[1] + self._held[slot])
            )
            self._host_map[slot] = self._held[slot] = 0
        self._write_map(
            changed | self._take_pieces({slot: len(history) for slot, history in histories.items()})
        )
        assert self._tokens is not None
        cells, tokens = [np.zeros(1, np.int64)], [np.zeros(1, np.int64)]
        for slot, history in histories.items():
            pieces, offsets = np.divmod(np.arange(len(history)), self._piece)
            cells.append(self._host_map[slot, pieces] * self._piece + offsets)
            tokens.append(np.array(history, np.int64))
        self._write(self._tokens, np.concatenate(cells), np.concatenate(tokens), _TOKENS_AT_ONCE, 0)

    def read(self, slots: Tensor, width: int) -> Tensor:
        """[B, width]. Past a row's length it holds whatever was there before."""
        assert self._map is not None and self._tokens is not None
        pieces = self._map.view(self._host_map.shape)[:, : blocks_for(width, self._piece)].index_select(
            0, slots
        )
        return (
            self._tokens.view(-1, self._piece)
            .index_select(0, pieces.flatten())
            .view(len(slots), -1)[:, :width]
        )

    def previous_token(self, slots: Tensor, length: Tensor) -> Tensor:
        """[B, 1]: the one before the newest, in histories of this `length`."""
        assert self._tokens is not None
        return self._tokens.index_select(0, self._cells(slots, (length - 2).clamp(min=0)))[:, None]

    def extend(self, slots: Tensor, length: Tensor, tokens: Tensor) -> None:
        """Write [B, Q] tokens after each row's first `length`."""
        assert self._tokens is not None
        columns = length + torch.arange(tokens.shape[1], device=tokens.device)
        self._tokens.index_copy_(0, self._cells(slots, columns.clamp(max=self.width - 1)), tokens.flatten())

    def _take_pieces(self, lengths: Mapping[int, int]) -> set[int]:
        """Returns the entries of the flat map that it has changed."""
        changed = set()
        for slot, length in lengths.items():
            for index in range(self._held[slot], blocks_for(min(length, self.width), self._piece)):
                if not self._free:
                    self._grow(4 * self._pieces)
                self._host_map[slot, index] = self._free.pop()
                self._held[slot] += 1
                changed.add(slot * self._host_map.shape[1] + index)
        return changed

    def _write_map(self, changed: set[int]) -> None:
        assert self._map is not None
        entries = np.array(sorted(changed), np.int64)
        self._write(
            self._map, entries, self._host_map.ravel()[entries], _ENTRIES_AT_ONCE, self._host_map.size - 1
        )

    def _write(
        self, table: Tensor, cells: np.ndarray, values: np.ndarray, at_once: int, spare_cell: int
    ) -> None:
        """Uploads of one size need one recipe, and their number follows the need."""
        for start in range(0, len(cells), at_once):
            self._runtime.flush()
            padding = 0, max(start + at_once - len(cells), 0)
            index = np.pad(cells[start : start + at_once], padding, constant_values=spare_cell)
            table.index_copy_(
                0, *map(self._runtime.start_upload, (index, np.pad(values[start : start + at_once], padding)))
            )
            self._runtime.flush()

    def _cells(self, slots: Tensor, columns: Tensor) -> Tensor:
        assert self._map is not None
        entries = slots[:, None] * self._host_map.shape[1] + columns // self._piece
        return self._map.index_select(0, entries.flatten()) * self._piece + columns.flatten() % self._piece

    def _grow(self, pieces: int) -> None:
        pieces = min(pieces, self._most_pieces)
        if pieces <= self._pieces:
            return
        if self._tokens is None:
            self._tokens = self._runtime.upload(np.zeros(pieces * self._piece, np.int64))
        else:
            self._tokens = torch.nn.functional.pad(self._tokens, (0, (pieces - self._pieces) * self._piece))
            self._runtime.flush()
            self.version += 1
        self._free += reversed(range(self._pieces, pieces))
        self._pieces = pieces
