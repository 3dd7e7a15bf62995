"""Several LoRAs' weights in tensors that graphs close over, and the term that they add to a projection.

The LoRAs lie one after another along the rank axis, and each owns as many of its lines as its rank. A pass
multiplies by all the lines that it reads, and a mask keeps each row's own. That reads a LoRA once however
many rows use it, where gathering by row would move more bytes than the model has from a few dozen rows on.

Shapes: B rows, N lines read, R one LoRA's rank, I and O a projection's inputs and outputs.
"""

import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from optimum_gen_hpu.models.patches.overrides import Overrides
from optimum_gen_hpu.runtime.tracing import end_region

# A gather reads, writes and reads again, so it pays only for a small part of a large bank.
_FEWEST_GATHERED = 128
_GATHER_STEP = 4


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


def bytes_per_line(targets: Mapping[str, Target]) -> int:
    return sum((target.inputs + target.outputs) * target.dtype.itemsize for target in targets.values())


class LoraBank:
    def __init__(self, targets: Mapping[str, Target], lines: int, device: torch.device) -> None:
        self.targets = targets  # by the module's path
        self.lines = lines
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

    def write(self, lines: Tensor, factors_for: Callable[[str], Factors]) -> None:
        """Fill these lines of every target. `up` must be finite: a mask cannot hide it, as 0 x NaN is NaN."""
        for paths in _by_layer(list(self.targets)):
            for path in paths:
                for stored, values in zip(self._factors[path], factors_for(path), strict=True):
                    stored.index_copy_(0, lines, values)
            end_region()

    def run(self, body: Callable[..., Any], gathers: bool, mask: Tensor, *inputs: Tensor) -> Any:
        """`body(*inputs)` with the terms added. If it `gathers`, the first input lists the lines to read."""
        listed = inputs[0] if gathers else None
        with Overrides() as overrides:
            for path, target in self.targets.items():
                base = target.module.forward if target.base is None else target.base
                forward = functools.partial(_project, base, self._factors[path], mask, listed)
                overrides.function(target.module, "forward", forward)
            return body(*inputs[gathers:])


class LoraRows(NamedTuple):
    """The LoRAs of one pass, as each row's lines in the bank. Rows past the last have none."""

    bank: LoraBank
    rows: Sequence[Sequence[int]]
    read_size: int  # one of the bank's, and enough for these rows
    shared: bool = False  # the one entry is for every row

    def select(self, rows: Sequence[int]) -> "LoraRows":
        """For a pass over some of the rows."""
        return self if self.shared else self._replace(rows=[self.rows[row] for row in rows])

    def attach(self, body: Callable[..., Any], rows: int) -> tuple[Callable[..., Any], list[Tensor]]:
        """A body with the terms added, and the host tensors that it takes before its own."""
        owned = np.zeros((1 if self.shared else rows, 1, self.bank.lines), bool)
        for row, lines in zip(owned, self.rows, strict=False):
            row[0, lines] = True
        gathers = self.read_size < self.bank.lines
        arrays: list[np.ndarray] = [owned]
        if gathers:
            # The lines in use come first. The others fill the list, and no row owns them.
            listed = np.argsort(~owned.any((0, 1)), kind="stable")[: self.read_size]
            arrays = [np.ascontiguousarray(owned[:, :, listed]), listed]
        return functools.partial(self.bank.run, body, gathers), list(map(torch.from_numpy, arrays))

    @property
    def kind(self) -> tuple[LoraBank, int, bool]:
        """All of it that decides a pass's ops."""
        return self.bank, self.read_size, self.shared


def _project(
    base: Callable[..., Tensor],
    factors: Factors,
    mask: Tensor,
    listed: Tensor | None,
    states: Tensor,
    *args: Any,
    **kwargs: Any,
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
