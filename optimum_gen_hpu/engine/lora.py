"""An engine's LoRAs: their names, their lines in the bank, and their share of the prefix cache."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from optimum_gen_hpu.cache.prefixes import unused_keys
from optimum_gen_hpu.execution.buckets import doubling
from optimum_gen_hpu.models.backends.base import ModelBackend
from optimum_gen_hpu.models.lora.bank import Factors, LoraBank, Target, bytes_per_line
from optimum_gen_hpu.models.lora.files import paths_in, rank_of, read_lora
from optimum_gen_hpu.models.lora.layers import find_targets, has_peft_layers, why_no_target
from optimum_gen_hpu.models.parallel.shares import share_of
from optimum_gen_hpu.params import check_range
from optimum_gen_hpu.runtime.device import Runtime

# Sixteen LoRAs of rank 16, or four of rank 64. On an 8B model, a twelfth of the size of its weights.
DEFAULT_CAPACITY = 256
# Weights are uploaded so many lines at a time, so that every rank has the same recipes.
_PIECE = 16


@dataclass(eq=False)
class Lora:
    """One loading of an adapter. Its weights stay on the host too, from where a new bank is filled."""

    weights: Mapping[str, Factors]
    _first_keys: dict[int, int] = field(default_factory=dict)

    @classmethod
    def read(cls, name: object, path: str | os.PathLike[str]) -> "Lora":
        if not isinstance(name, str) or not name:
            raise ValueError(f"An adapter's name must be a non-empty string, but is {name!r}.")
        try:
            return cls(read_lora(path))
        except ValueError as error:
            raise load_error(name, path, error) from None

    @property
    def rank(self) -> int:
        return rank_of(self.weights)

    def keys(self, keys: Sequence[int]) -> list[int]:
        """For the prefix cache. A first key that is this loading's own leads to a branch of its own."""
        if keys[0] not in self._first_keys:
            self._first_keys[keys[0]] = next(unused_keys)
        return [self._first_keys[keys[0]], *keys[1:]]


def load_error(name: str, path: str | os.PathLike[str], error: ValueError) -> ValueError:
    return ValueError(f"Cannot load the adapter {name!r} from {path}: {str(error).rstrip('.')}.")


class Loras:
    """There is no bank until a LoRA or `capacity` asks for one."""

    def __init__(self, runtime: Runtime, capacity: int | None) -> None:
        self._runtime = runtime
        if capacity is not None:
            check_range("lora_capacity", capacity)
        self.capacity = int(capacity or 0)
        self.named: dict[str, Lora] = {}
        self.bank: LoraBank | None = None  # it also holds unloaded ones, until the room is needed

    def attach(self, backend: ModelBackend) -> None:
        """To a new or changed model. LoRAs are checked against it and copied again as they are used."""
        self._backend = backend
        self.bank = None
        if self.capacity and not has_peft_layers(backend.model):
            self._make_bank(self.capacity)

    def find(self, name: str) -> Lora:
        if name not in self.named:
            loaded = ", ".join(map(repr, list(self.named)[:20])) or "none"
            raise ValueError(f"The `adapter` {repr(name)[:200]} is not loaded. The engine has {loaded}.")
        return self.named[name]

    def usable(self, name: str) -> Lora:
        lora = self.find(name)
        try:
            self.check(lora)
        except ValueError as error:
            raise ValueError(f"The `adapter` {name!r} no longer fits the changed model: {error}.") from None
        return lora

    def check(self, lora: Lora) -> None:
        """Raises ValueError, with a message that continues "it cannot be used, because ...".

        The LoRA's weights then go by this model's own paths.
        """
        if self.bank and lora in self.bank.placed:
            return
        if has_peft_layers(self._backend.model):
            raise ValueError("the engine's model has PEFT's layers in it. Give the engine the base model")
        targets = self.bank.targets if self.bank else find_targets(self._backend)
        weights = {
            own: lora.weights[path] for path, own in paths_in(self._backend.model, lora.weights).items()
        }
        # Training on text leaves a vision tower's matrices as they began, at zero.
        weights = {
            path: each for path, each in weights.items() if path in targets or each.up.numpy().any()
        } or weights
        for path, (down, up) in weights.items():
            if path not in targets:
                raise ValueError(f"it changes `{path}`, which {why_no_target(self._backend, path)}")
            target = targets[path]
            share = share_of(target.module)
            inputs, outputs = (
                (share.all_inputs, share.all_outputs) if share else (target.inputs, target.outputs)
            )
            if (down.shape[1], up.shape[1]) != (inputs, outputs):
                raise ValueError(
                    f"it was made for another model: its `{path}` has {down.shape[1]} inputs and "
                    f"{up.shape[1]} outputs, and this model's has {inputs} and {outputs}"
                )
            largest = torch.finfo(target.dtype).max
            if not all(np.abs(part.numpy()).max() <= largest for part in (down, up)):
                raise ValueError(f"its weights for `{path}` are NaN or infinite in {target.dtype}")
        lora.weights = weights

    def place(self, lora: Lora, in_use: Iterable[Lora | None]) -> list[int]:
        """Copy a checked LoRA into the bank, or into a larger one. Those `in_use` stay, loaded or not.

        Returns its lines, or none if it was there already.
        """
        if self.bank and lora in self.bank.placed:
            return []
        taken = 0
        if self.bank is not None:
            self.bank.keep_only({*self.named.values(), *in_use})
            taken = self.bank.lines - len(self.bank.free_lines())
        if self.bank is None or taken + lora.rank > self.bank.lines:
            self._make_bank(doubling(taken + lora.rank, self.capacity or DEFAULT_CAPACITY))
        assert self.bank is not None
        lines = self.bank.free_lines()[: lora.rank]
        self.place_at(lora, lines, self.bank.lines)
        return lines

    def place_at(self, lora: Lora, lines: Sequence[int], bank_lines: int) -> None:
        """It takes the place of whatever has these lines."""
        if self.bank is not None:
            self.bank.keep_only(
                [kept for kept, own in self.bank.placed.items() if set(own).isdisjoint(lines)]
            )
        if self.bank is None or self.bank.lines != bank_lines:
            self._make_bank(bank_lines)
        assert self.bank is not None
        self._upload(self.bank, lora, lines)

    def room_notice(self) -> str:
        assert self.bank is not None
        size = self.bank.lines * bytes_per_line(self.bank.targets) / 2**20
        return (
            f"made room for LoRAs of {self.bank.lines} ranks in all, which takes {size:.1f} MiB and needs "
            "new graphs. `lora_capacity` sets it aside from the start."
        )

    def _make_bank(self, lines: int) -> None:
        """The old bank goes only once the new one is whole, so a failure loses nothing."""
        targets = find_targets(self._backend)
        needed = lines * bytes_per_line(targets)
        free = self._runtime.free_memory()
        if needed > free:
            raise MemoryError(
                f"Room for LoRAs of {lines} ranks in all needs {needed / 2**30:.2f} GiB, but only "
                f"{free / 2**30:.2f} GiB is free. Unload an adapter, or give the engine the `lora_capacity` "
                "that it needs, which is set aside before the KV cache is sized."
            )
        with self._runtime.launch():
            bank = LoraBank(targets, lines, self._runtime.device)
        self._upload(bank, Lora({}), [0])  # compiles the recipes of all later uploads
        bank.keep_only(())
        for lora, place in self.bank.placed.items() if self.bank else ():
            assert isinstance(lora, Lora)
            self._upload(bank, lora, place)
        self.bank = bank
        self.capacity = lines

    def _upload(self, bank: LoraBank, lora: Lora, lines: Sequence[int]) -> None:
        runtime = self._runtime
        for start in range(0, len(lines), _PIECE):
            # A short piece writes its last line several times.
            indices = np.minimum(np.arange(start, start + _PIECE), len(lines) - 1)

            def piece(path: str, indices: np.ndarray = indices) -> Factors:
                parts = _piece(lora.weights.get(path), bank.targets[path], indices)
                return Factors(*map(runtime.upload, parts))

            with runtime.launch():
                bank.write(runtime.upload(np.array(lines, np.int64)[indices]), piece)
        bank.placed[lora] = lines


def _piece(factors: Factors | None, target: Target, indices: np.ndarray) -> list[torch.Tensor]:
    """These lines of a LoRA's matrices, on the host. Past this module's own rank they are zero."""
    parts = [np.zeros((len(indices), size), np.float32) for size in (target.inputs, target.outputs)]
    share = share_of(target.module)
    outputs, inputs = share.slices if share else (slice(None), slice(None))
    for part, whole, own in zip(parts, factors or (), (inputs, outputs), strict=False):
        values = whole.numpy()[indices[indices < len(whole)], own]
        part[: len(values), : values.shape[1]] = values
    return [torch.from_numpy(part).to(target.dtype) for part in parts]
