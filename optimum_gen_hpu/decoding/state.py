"""The slots' state on the device: persistent tensors that graphs close over and update in place."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..runtime.device import Runtime
from ..sampling.draw import uniforms
from ..sampling.rules import HEADER, pack_rules
from .row import Row, Variant
from .stop_strings import StopAutomaton

_COLDEST = 1e-10  # logits divided by less could overflow


class Progress(NamedTuple):
    """The integers of B rows, each [B, 1]. A step changes the first five."""

    token: Tensor  # the newest one, which the next step feeds
    position: Tensor  # its position, and so its cache column
    length: Tensor  # of the history
    active: Tensor
    stop_state: Tensor
    prompt_length: Tensor
    end_length: Tensor
    top_k: Tensor
    ngram_size: Tensor


class Settings(NamedTuple):
    """The real numbers of B rows, each [B, 1]."""

    temperature: Tensor
    top_p: Tensor
    min_p: Tensor
    repetition_penalty: Tensor
    frequency_penalty: Tensor
    presence_penalty: Tensor


class State:
    """Tables with a row per slot, and a spare row that the padding of a batch points at.

    A table is made when a variant first needs it, and then stays, because graphs hold on to it.
    """

    def __init__(self, runtime: Runtime, slots: int, capacity: int) -> None:
        self._runtime, self._capacity = runtime, capacity
        self.spare = slots
        self._tables: dict[tuple[str, tuple[int, ...]], Tensor] = {}
        self._automata: dict[int, tuple[Tensor, Tensor]] = {}
        self._loaded: StopAutomaton | None = None

    def allocate(self, variant: Variant) -> None:
        for name, (shape, dtype) in self._layout(variant).items():
            if (name, shape) not in self._tables:
                self._tables[name, shape] = self._runtime.upload(np.zeros((self.spare + 1, *shape), dtype))

    def read(self, name: str, slots: Tensor, variant: Variant) -> Tensor:
        return self._table(name, variant).index_select(0, slots)

    def write(self, name: str, slots: Tensor, values: Tensor, variant: Variant) -> None:
        self._table(name, variant).index_copy_(0, slots, values)

    def progress(self, slots: Tensor, variant: Variant) -> Progress:
        return Progress(*self.read("progress", slots, variant).split(1, dim=1))

    def settings(self, slots: Tensor, variant: Variant) -> Settings:
        return Settings(*self.read("settings", slots, variant).split(1, dim=1))

    def insert(self, slots: Sequence[int], rows: Sequence[Row | None], variant: Variant) -> None:
        """Write rows into slots, with all that `variant` reads. None leaves a slot idle."""
        self.allocate(variant)
        layout = self._layout(variant)
        host: dict[str, np.ndarray] = {
            name: np.zeros((len(rows), *shape), dtype) for name, (shape, dtype) in layout.items()
        }
        for i, row in enumerate(rows):
            if row is not None:
                _fill(row, {name: table[i] for name, table in host.items()}, variant)
        index = self._runtime.upload(np.array(slots, np.int64))
        for name, values in host.items():
            self.write(name, index, self._runtime.upload(values), variant)

    def release(self, slot: int) -> None:
        idle = self._runtime.upload(np.zeros((1, len(Progress._fields)), np.int64))
        self.write("progress", self._runtime.upload(np.array([slot], np.int64)), idle, Variant())

    def checkpoint(self) -> Callable[[], None]:
        """Returns a function that takes back the steps run since. They changed nothing else that is read."""
        progress = self._table("progress", Variant())
        saved = progress.clone()

        def restore() -> None:
            progress.copy_(saved)

        return restore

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

    def _table(self, name: str, variant: Variant) -> Tensor:
        return self._tables[name, self._layout(variant)[name][0]]

    def _layout(self, variant: Variant) -> dict[str, tuple[tuple[int, ...], type]]:
        """The shape of one row, and the type, of each table that `variant` reads."""
        layout: dict[str, tuple[tuple[int, ...], type]] = {
            "progress": ((len(Progress._fields),), np.int64),
            "settings": ((len(Settings._fields),), np.float32),
            "stop_ids": ((variant.stop_ids,), np.int64),
        }
        if variant.needs_history:
            # The last token has no cache column, and an idle row writes just past it.
            layout["history"] = (self._capacity + 2,), np.int64
        if variant.sample:
            layout["uniforms"] = (self._capacity + 2, 2), np.float32
        if variant.rule_count:
            layout["rules"] = (variant.rule_count, HEADER + variant.rule_width), np.int64
            layout["biases"] = (variant.rule_count,), np.float32
        return layout


def _fill(row: Row, tables: dict[str, np.ndarray], variant: Variant) -> None:
    """The state just before the prompt's last token is answered."""
    length = len(row.history)
    changing = (0, row.prompt_positions - 1, length, 1, row.stop_state)
    tables["progress"][:] = (*changing, length, length + row.max_new_tokens, row.top_k, row.ngram_size)
    temperature = row.temperature and max(row.temperature, _COLDEST)
    penalties = (row.repetition_penalty, row.frequency_penalty, row.presence_penalty)
    tables["settings"][:] = (temperature, row.top_p, row.min_p, *penalties)
    tables["stop_ids"][:] = (*row.stop_ids, *[-1] * (variant.stop_ids - len(row.stop_ids)))
    if variant.needs_history:
        tables["history"][:length] = row.history
    if row.temperature:
        tables["uniforms"][: row.max_new_tokens] = uniforms(row.seed, row.max_new_tokens)
    if row.rules:
        tables["rules"][:], tables["biases"][:] = pack_rules(
            row.rules, variant.rule_count, variant.rule_width
        )
