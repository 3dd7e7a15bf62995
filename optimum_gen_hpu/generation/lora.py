"""A PEFT model's adapters in one call: which each row uses, and the banks that the step reads them from."""

import functools
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from transformers import PreTrainedModel

from optimum_gen_hpu.errors import Refusal
from optimum_gen_hpu.execution.buckets import doubling
from optimum_gen_hpu.models.backends.base import ModelBackend
from optimum_gen_hpu.models.families import adapter_names, is_sharded
from optimum_gen_hpu.models.lora.bank import LoraBank, LoraRows
from optimum_gen_hpu.models.lora.layers import (
    Layers,
    as_target,
    factors_of,
    is_adapter_state,
    is_head,
    layout_of,
    loaded_ranks,
    lora_layers,
    why_not_plain,
)
from optimum_gen_hpu.runtime.device import Runtime

_NO_ADAPTER = "__base__"
# So that a few more small adapters fit without a capture. For an 8B model, that is 2% of a pass's FLOPs.
_FEWEST_LINES = 64


@dataclass(frozen=True)
class LoraChoice:
    layers: Layers  # that a bank stands in for
    names: Sequence[str]  # as `adapter_names` gives them, or else the active ones
    shared: bool  # every row uses all of `names`

    def is_switchable(self, key: tuple[str, str]) -> bool:
        """Whether this entry of the model's fingerprint may change without a new capture."""
        return is_adapter_state(self.layers, key)

    def for_rows(self, rows: int, copies: int, beams: int) -> "LoraChoice":
        """With a name for each row. Each prompt has `copies` of the rows, and each row has its `beams`."""
        if self.shared or (len(self.names) == rows and beams == 1):
            return self
        if len(self.names) == rows * beams:  # PEFT has repeated them
            if any(name != self.names[at - at % beams] for at, name in enumerate(self.names)):
                raise Refusal("`adapter_names` gives the beams of one prompt different adapters")
            return replace(self, names=self.names[::beams])
        if len(self.names) * copies != rows or beams > 1:
            given = len(self.names) if len(self.names) % beams else len(self.names) // beams
            raise ValueError(
                f"`adapter_names` has {given} names for {rows // copies} prompts. Give one for each prompt, "
                f"and {_NO_ADAPTER!r} for a prompt without an adapter."
            )
        return replace(self, names=[name for name in self.names for _ in range(copies)])

    def check_media(self, backend: ModelBackend) -> None:
        """A tower runs before prefill, on images and not on rows."""
        decoder = set(backend.language_model.modules()) if backend.language_model else set()
        for path, layer in self.layers.items():
            if layer not in decoder and not self.shared:
                raise _refusal(path, "is outside the language model")


def choose_loras(model: PreTrainedModel) -> LoraChoice | None:
    """None if PEFT's own layers are to run in the step. Raises Refusal if neither way will do."""
    layers = lora_layers(model)
    given = adapter_names(model)
    if not given:
        return None if is_sharded(model) else _active_choice(layers)
    # With beams, an encoder gets the names once and a decoder once for each beam.
    names = max(given.values(), key=len)
    if is_sharded(model):
        raise Refusal("the call passes `adapter_names` to a sharded model")
    for path in given:
        if path not in layers:
            raise _refusal(path, "is trained whole or in part, as with `modules_to_save`")
        if is_head(model, layers[path]):
            raise _refusal(path, "is the LM head")
        if layers[path].disable_adapters:
            raise _refusal(path, "has its adapters turned off")
        if reason := why_not_plain(path, layers[path], set(names)):
            raise _refusal(path, reason)
    return LoraChoice(layers, names, shared=False)


def _active_choice(layers: Layers) -> LoraChoice | None:
    """With one adapter there is nothing to switch to, and copying it would be all cost."""
    if len(loaded_ranks(layers)) < 2:
        return None
    active = {() if layer.disable_adapters else tuple(layer.active_adapters) for layer in layers.values()}
    if len(active) > 1:
        return None
    (names,) = active
    plain = {path: layer for path, layer in layers.items() if not why_not_plain(path, layer, names)}
    return LoraChoice(plain, names, shared=True) if plain else None


def _refusal(path: str, reason: str) -> Refusal:
    return Refusal(f"the call passes `adapter_names`, and `{path}` {reason}")


class LoraBanks:
    """A call copies its adapters into a bank, so it sees any training since the last one."""

    def __init__(self) -> None:
        self._banks: dict[Hashable, LoraBank] = {}
        self._copied: set[Hashable] = set()  # banks, each with a layout that it has had

    def fill(self, choice: LoraChoice, rows: int, runtime: Runtime) -> tuple[LoraBank, LoraRows]:
        """For steps of so many rows, padding included."""
        lora_ranks = loaded_ranks(choice.layers)
        chosen = [name for name in dict.fromkeys(choice.names) if name in lora_ranks]
        # It holds any choice for so many rows, and is read whole, so another choice finds the same graphs.
        largest = sorted(lora_ranks.values(), reverse=True)
        size = doubling(sum(largest[:rows]), _FEWEST_LINES)
        if choice.shared:
            size = max(sum(lora_ranks[name] for name in chosen), *largest, 1)
        with runtime.launch():
            bank = self._bank(choice, size, runtime)
            self._rehearse(bank, choice.layers, lora_ranks, runtime)
            bank.keep_only(())
            for name in chosen:
                bank.placed[name] = bank.free_lines()[: lora_ranks[name]]
                _copy(bank, name, bank.placed[name], runtime)
        by_row = [choice.names] if choice.shared else [[name] for name in choice.names]
        return bank, bank.rows(by_row)._replace(read_size=bank.lines, shared=choice.shared)

    def _bank(self, choice: LoraChoice, lines: int, runtime: Runtime) -> LoraBank:
        targets = {path: as_target(layer) for path, layer in choice.layers.items()}
        key = tuple(targets.values()), lines
        if key not in self._banks:
            self._banks[key] = LoraBank(targets, lines, runtime.device)
        return self._banks[key]

    def _rehearse(self, bank: LoraBank, layers: Layers, lora_ranks: dict[str, int], runtime: Runtime) -> None:
        """Copy each kind of adapter once, so that switching to it later compiles no recipe."""
        for name, lora_rank in lora_ranks.items():
            key = bank, layout_of(layers, name)
            if key not in self._copied and _is_plain(layers, [name]):
                _copy(bank, name, range(lora_rank), runtime)
            self._copied.add(key)


def _is_plain(layers: Layers, names: Collection[str]) -> bool:
    return not any(why_not_plain(path, layer, names) for path, layer in layers.items())


def _copy(bank: LoraBank, name: str, lines: Sequence[int], runtime: Runtime) -> None:
    factors = functools.partial(factors_of, name=name, lora_rank=len(lines), device=runtime.device)
    bank.write(runtime.start_upload(np.array(lines, np.int64)), lambda path: factors(bank.targets[path]))
