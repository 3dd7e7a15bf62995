"""The slots' state on the device: persistent tensors that graphs close over and update in place."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from optimum_gen_hpu.runtime.device import Runtime

from .history_table import HistoryTable
from .rows import UNLIKELY, Row, Variant
from .rules import HEADER, TimestampRules, pack_rules
from .stop_strings import StopAutomaton

_COLDEST = 1e-10  # logits divided by less could overflow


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
        self.histories = HistoryTable(runtime, slots, capacity)
        self._prompt_lengths: dict[int, int] = {}  # by slot, of the rows that need their history
        self._tables: dict[_Table, Tensor] = {}
        self._automata: dict[int, tuple[Tensor, Tensor]] = {}
        self._loaded: StopAutomaton | None = None
        self.allocate(Variant())

    def allocate(self, variant: Variant) -> None:
        lines = self.spare_slot + 1
        for table in _tables_of(variant).values():
            if table not in self._tables:
                self._tables[table] = self._runtime.upload(np.zeros((lines, *table.line), table.dtype))
        if variant.needs_history:
            self.histories.allocate()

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

    def reserve_histories(self, generated: Iterable[tuple[int, int]], ahead: int) -> None:
        """For pairs of a slot and its new tokens, which the next pass may exceed by `ahead`."""
        lengths = self._prompt_lengths
        self.histories.reserve(
            {slot: lengths[slot] + count + ahead for slot, count in generated if slot in lengths}
        )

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
        histories: dict[int, Sequence[int]] = {}
        for slot, row in zip(slots, rows, strict=True):
            if self._prompt_lengths.pop(slot, None) is not None:
                histories[slot] = ()
            if row is not None and (row.needs_history or variant.drafts):
                histories[slot] = row.history
                self._prompt_lengths[slot] = len(row.history) - row.generated
        if histories or variant.needs_history:
            self.histories.insert(histories)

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
