"""The slots' state on the device: persistent tensors that graphs close over and update in place."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from optimum_gen_hpu.cache.blocks import blocks_for
from optimum_gen_hpu.runtime.device import Runtime

from .rows import UNLIKELY, Row, Variant
from .rules import HEADER, TimestampRules, pack_rules
from .stop_strings import StopAutomaton

_COLDEST = 1e-10  # logits divided by less could overflow
# Histories are uploaded in pieces of this many tokens, and read in this width times a power of 8. Work on
# a history is small beside work on the vocabulary, so few buckets do.
_HISTORY_PIECE = 4096
# A history's last token has no place in the cache, and an idle row writes just past it.
_PAST_THE_CACHE = 2


class Progress(NamedTuple):
    """The integers of B rows, each [B, 1]. A step changes the first five."""

    token: Tensor  # the newest one, which the next step feeds
    position: Tensor  # its position
    length: Tensor  # of the history
    active: Tensor
    stop_state: Tensor
    prompt_length: Tensor
    end_length: Tensor
    top_k: Tensor
    ngram_size: Tensor
    rule_count: Tensor


class Settings(NamedTuple):
    """The real numbers of B rows, each [B, 1]."""

    temperature: Tensor
    top_p: Tensor
    min_p: Tensor
    repetition_penalty: Tensor
    frequency_penalty: Tensor
    presence_penalty: Tensor


class _Table(NamedTuple):
    name: str
    line: tuple[int, ...]  # the shape of one slot's part
    dtype: type


_PROGRESS = _Table("progress", (len(Progress._fields),), np.int64)
_SETTINGS = _Table("settings", (len(Settings._fields),), np.float32)


class State:
    """Tables with a line per slot, and a spare line that the padding of a batch points at.

    A table is made when a variant first needs it, and then stays, because graphs hold on to it.
    """

    def __init__(self, runtime: Runtime, slots: int, capacity: int) -> None:
        self._runtime = runtime
        self.spare_slot = slots
        self.history_width = capacity + _PAST_THE_CACHE
        self._history: Tensor | None = None  # flat, so that single tokens can be written
        self._tables: dict[_Table, Tensor] = {}
        self._automata: dict[int, tuple[Tensor, Tensor]] = {}
        self._loaded: StopAutomaton | None = None
        self.allocate(Variant())

    def allocate(self, variant: Variant) -> None:
        lines = self.spare_slot + 1
        for table in _tables_of(variant).values():
            if table not in self._tables:
                self._tables[table] = self._runtime.upload(np.zeros((lines, *table.line), table.dtype))
        if variant.needs_history and self._history is None:
            self._history = self._runtime.upload(np.zeros(lines * self.history_width, np.int64))

    def read(self, name: str, slots: Tensor, variant: Variant) -> Tensor:
        return self._tables[_tables_of(variant)[name]].index_select(0, slots)

    def write(self, name: str, slots: Tensor, values: Tensor, variant: Variant) -> None:
        self._tables[_tables_of(variant)[name]].index_copy_(0, slots, values)

    def progress(self, slots: Tensor) -> Progress:
        return Progress(*self._tables[_PROGRESS].index_select(0, slots).split(1, dim=1))

    def settings(self, slots: Tensor) -> Settings:
        return Settings(*self._tables[_SETTINGS].index_select(0, slots).split(1, dim=1))

    def drafts(self, slots: Tensor, count: int) -> Tensor:
        return self.read("drafts", slots, Variant(drafts=count))

    def all_drafts(self, count: int) -> Tensor:
        """[slots + 1, count]"""
        return self._tables[_tables_of(Variant(drafts=count))["drafts"]]

    def previous_token(self, slots: Tensor, length: Tensor) -> Tensor:
        """[B, 1]: the one before the newest, in histories of this `length`."""
        assert self._history is not None
        cells = slots * self.history_width + (length[:, 0] - 2).clamp(min=0)
        return self._history.index_select(0, cells)[:, None]

    def history_bucket(self, length: int) -> int:
        width = _HISTORY_PIECE
        while width + _PAST_THE_CACHE < length:
            width *= 8
        return min(width + _PAST_THE_CACHE, self.history_width)

    def history(self, slots: Tensor, width: int) -> Tensor:
        """[B, width]. Past a row's length it holds whatever was there before."""
        assert self._history is not None
        return self._history.view(-1, self.history_width)[:, :width].index_select(0, slots)

    def extend_history(self, slots: Tensor, length: Tensor, tokens: Tensor) -> None:
        """Write [B, Q] tokens after each row's first `length`."""
        assert self._history is not None
        columns = length + torch.arange(tokens.shape[1], device=tokens.device)
        cells = slots[:, None] * self.history_width + columns.clamp(max=self.history_width - 1)
        self._history.index_copy_(0, cells.flatten(), tokens.flatten())

    def insert(self, slots: Sequence[int], rows: Sequence[Row | None], variant: Variant) -> None:
        """Write rows into slots. They can then run in this variant or a larger one. None is an idle row."""
        self.allocate(variant)
        host: dict[str, np.ndarray] = {
            name: np.zeros((len(rows), *table.line), table.dtype)
            for name, table in _tables_of(variant).items()
        }
        for i, row in enumerate(rows):
            if row is not None:
                _fill(row, {name: table[i] for name, table in host.items()}, variant)
        index = self._runtime.start_upload(np.array(slots, np.int64))
        for name, values in host.items():
            self.write(name, index, self._runtime.start_upload(values), variant)
        if variant.needs_history:
            pairs = zip(slots, rows, strict=True)
            wanted = {slot: row for slot, row in pairs if row and (row.needs_history or variant.drafts)}
            self._insert_histories(wanted)

    def release(self, slot: int) -> None:
        idle = self._runtime.start_upload(np.zeros((1, *_PROGRESS.line), np.int64))
        self._tables[_PROGRESS].index_copy_(0, self._runtime.start_upload(np.array([slot], np.int64)), idle)

    def automaton(self, variant: Variant) -> tuple[Tensor, Tensor]:
        return self._automata[variant.stop_table]

    def load_automaton(self, automaton: StopAutomaton) -> None:
        if automaton is self._loaded:
            return
        self._loaded = None
        arrays = automaton.offsets, automaton.table
        if automaton.size not in self._automata:
            offsets, table = (self._runtime.upload(np.zeros_like(array)) for array in arrays)
            self._automata[automaton.size] = offsets, table
        for tensor, array in zip(self._automata[automaton.size], arrays, strict=True):
            tensor.copy_(self._runtime.upload(array))
        self._loaded = automaton

    def _insert_histories(self, rows: dict[int, Row]) -> None:
        """Pieces of one size need one recipe, and their number follows the tokens."""
        assert self._history is not None
        count = sum(len(row.history) for row in rows.values()) or 1
        total = blocks_for(count, _HISTORY_PIECE) * _HISTORY_PIECE
        cells = np.full(total, self.spare_slot * self.history_width, np.int64)
        tokens = np.zeros(total, np.int64)
        start = 0
        for slot, row in rows.items():
            end = start + len(row.history)
            cells[start:end] = slot * self.history_width + np.arange(end - start)
            tokens[start:end] = row.history
            start = end
        for start in range(0, total, _HISTORY_PIECE):
            self._runtime.flush()
            piece = slice(start, start + _HISTORY_PIECE)
            index, values = (self._runtime.start_upload(array[piece]) for array in (cells, tokens))
            self._history.index_copy_(0, index, values)


def _tables_of(variant: Variant) -> dict[str, _Table]:
    tables = [_PROGRESS, _SETTINGS, _Table("stop_ids", (variant.stop_ids,), np.int64)]
    if variant.drafts:
        tables.append(_Table("drafts", (variant.drafts,), np.int64))
    if variant.rule_count:
        tables.append(_Table("rules", (variant.rule_count, HEADER + variant.rule_width), np.int64))
        tables.append(_Table("biases", (variant.rule_count,), np.float32))
    if variant.timestamps:
        tables.append(_Table("timestamps", (len(TimestampRules._fields),), np.int64))
    if variant.beams:
        by_token = variant.beams, variant.beam_length
        tables += [
            _Table("beam_generated", (1,), np.int64),
            _Table("beam_tokens", by_token, np.int64),
            _Table("beam_ancestors", by_token, np.int64),
            _Table("beam_sums", (variant.beams,), np.float32),
            _Table("beam_stop_states", (variant.beams,), np.int64),
        ]
    return {table.name: table for table in tables}


def _fill(row: Row, lines: dict[str, np.ndarray], variant: Variant) -> None:
    """The state just before the history's last token is answered."""
    prompt_length = len(row.history) - row.generated
    progress = {
        "token": 0,
        "position": row.positions - 1,
        "length": len(row.history),
        "active": 1,
        "stop_state": row.stop_state,
        "prompt_length": prompt_length,
        "end_length": prompt_length + row.max_new_tokens,
        "top_k": row.top_k,
        "ngram_size": row.ngram_size,
        "rule_count": len(row.rules),
    }
    settings = vars(row) | {"temperature": max(row.temperature, _COLDEST) if row.temperature else 0.0}
    lines["progress"][:] = [progress[name] for name in Progress._fields]
    lines["settings"][:] = [settings[name] for name in Settings._fields]
    lines["stop_ids"][:] = -1
    lines["stop_ids"][: len(row.stop_ids)] = row.stop_ids
    if row.rules:
        lines["rules"][:], lines["biases"][:] = pack_rules(row.rules, variant.rule_count, variant.rule_width)
    if row.timestamps:
        lines["timestamps"][:] = row.timestamps
    if variant.beams:
        lines["beam_sums"][1:] = UNLIKELY  # all beams are alike at first, so only one may branch
        lines["beam_stop_states"][:] = row.stop_state
