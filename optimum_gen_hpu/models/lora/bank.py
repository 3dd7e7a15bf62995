"""Several LoRAs' weights in tensors that graphs close over, and the term that they add to a projection.

The LoRAs lie one after another along the rank axis, and each owns as many of its lines as its rank. A pass
multiplies by all the lines that it reads, and a mask keeps each row's own. That reads a LoRA once however
many rows use it, where gathering by row would move more bytes than the model has from a few dozen rows on.

Shapes: B rows, N lines read, R one LoRA's rank, I and O a projection's inputs and outputs.
"""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from optimum_gen_hpu.models.patches.overrides import Overrides
from optimum_gen_hpu.runtime.tracing import end_region

# A gather reads, writes and reads again, so it pays only for a small part of a large bank.
_FEWEST_GATHERED = 128
_GATHER_STEP = 4


T = TypeVar("T")


class Target(NamedTuple):
    """A projection that LoRAs may change."""

    module: nn.Module
    inputs: int
    outputs: int
    dtype: torch.dtype
    base: nn.Module | None = None  # if `module` is PEFT's wrapper: the layer inside it


class Factors(NamedTuple):
    """The term is x @ down.T @ up."""

    down: Tensor  # [R, I]
    up: Tensor  # [R, O], scaled


class LoraRows(NamedTuple):
    """The LoRAs of one pass, as each row's lines in the bank. Rows past the last have none."""

    lines: Sequence[Sequence[int]]
    read_size: int  # one of the bank's, and enough for these rows
    shared: bool = False  # the one entry is for every row


def bytes_per_line(targets: Mapping[str, Target]) -> int:
    return sum((target.inputs + target.outputs) * target.dtype.itemsize for target in targets.values())


class LoraBank:
    def __init__(self, targets: Mapping[str, Target], lines: int, device: torch.device) -> None:
        self.targets = targets  # by the module's path
        self.lines = lines
        self.placed: dict[Hashable, Sequence[int]] = {}  # each LoRA's lines, by whatever names it
        self._factors: dict[str, Factors] = {}
        for paths in _by_layer(list(targets)):
            for path in paths:
                target = targets[path]
                self._factors[path] = Factors(
                    torch.zeros(lines, target.inputs, dtype=target.dtype, device=device),
                    torch.zeros(lines, target.outputs, dtype=target.dtype, device=device),
                )
            end_region()

    @property
    def read_sizes(self) -> list[int]:
        """The numbers of lines that a pass may read, ascending. The last is the whole bank, in place."""
        sizes = []
        size = _FEWEST_GATHERED
        while size * _GATHER_STEP <= self.lines:
            sizes.append(size)
            size *= _GATHER_STEP
        return [*sizes, self.lines]

    def keep_only(self, loras: Collection[Hashable]) -> None:
        """The lines of all other LoRAs become free."""
        self.placed = {lora: lines for lora, lines in self.placed.items() if lora in loras}

    def free_lines(self) -> list[int]:
        taken = {line for lines in self.placed.values() for line in lines}
        return [line for line in range(self.lines) if line not in taken]

    def rows(self, loras_by_row: Sequence[Collection[Hashable]]) -> LoraRows:
        """For a pass that reads as few lines as it can. A name that is not in the bank stands for no LoRA."""
        lines = [[line for lora in loras for line in self.placed.get(lora, ())] for loras in loras_by_row]
        used = len(set().union(*lines))
        return LoraRows(lines, next(size for size in self.read_sizes if size >= used))

    def write(self, lines: Tensor, factors_for: Callable[[str], Factors]) -> None:
        """Fill these lines of every target. `up` must be finite: a mask cannot hide it, as 0 x NaN is NaN."""
        for paths in _by_layer(list(self.targets)):
            for path in paths:
                for stored, values in zip(self._factors[path], factors_for(path), strict=True):
                    stored.index_copy_(0, lines, values)
            end_region()

    def attach(
        self, loras: LoraRows, body: Callable[..., T], rows: int
    ) -> tuple[Callable[..., T], list[Tensor]]:
        """A body with the terms added, and the host tensors that it takes before its own."""
        owned = np.zeros((1 if loras.shared else rows, 1, self.lines), bool)
        for row, lines in zip(owned, loras.lines, strict=False):
            row[0, lines] = True
        gathers = loras.read_size < self.lines
        arrays: list[np.ndarray] = [owned]
        if gathers:
            # The lines in use come first. The others fill the list, and no row owns them.
            listed = np.argsort(~owned.any((0, 1)), kind="stable")[: loras.read_size]
            arrays = [np.ascontiguousarray(owned[:, :, listed]), listed]
        return functools.partial(self._run, body, gathers), list(map(torch.from_numpy, arrays))

    def _run(self, body: Callable[..., T], gathers: bool, mask: Tensor, *inputs: Tensor) -> T:
        """If it `gathers`, the first input lists the lines to read."""
        listed = inputs[0] if gathers else None
        with Overrides() as overrides:
            for path, target in self.targets.items():
                base = target.module.forward if target.base is None else target.base
                forward = functools.partial(_project, base, self._factors[path], mask, listed)
                overrides.function(target.module, "forward", forward)
            return body(*inputs[gathers:])


def _project(
    base: Callable[..., Tensor],
    factors: Factors,
    mask: Tensor,
    listed: Tensor | None,
    states: Tensor,
    *args: object,
    **kwargs: object,
) -> Tensor:
    """`states` is [B, ..., I], or has its leading axes flattened. `mask` is [B, 1, N]."""
    kwargs.pop("adapter_names", None)  # from PEFT's hooks; the mask says the same
    result = base(states, *args, **kwargs)
    down, up = factors if listed is None else (part.index_select(0, listed) for part in factors)
    reduced = nn.functional.linear(states.to(down.dtype), down)
    # Selected and not multiplied, so that another LoRA's NaN or infinity stops here.
    own = torch.where(mask, reduced.reshape(len(mask), -1, len(down)), 0.0).reshape(reduced.shape)
    return (result + own @ up).to(result.dtype)


def _by_layer(paths: Sequence[str]) -> list[list[str]]:
    """Work on one layer's projections is a region, so that its recipe serves every layer."""
    return [list(group) for _, group in itertools.groupby(paths, lambda path: re.findall(r"\d+", path)[:1])]
