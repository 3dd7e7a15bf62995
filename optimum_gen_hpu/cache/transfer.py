"""Copies rows' tokens and states out of a cache, in transformers' layout, and back into any other."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.runtime.kernels import take_lines

from .groups import RowPages, blocks_for, pages_of
from .layout import Placement
from .storage import KVCache, PageTable


class Contents(NamedTuple):
    layers: Sequence[
        Sequence[Tensor]
    ]  # by layer: its keys and its values, or its latent, as [B, heads, W, size]
    firsts: Sequence[int]  # by layer: the column that those begin at. A window may have kept only its last.
    states: Sequence[Tensor] = ()  # each [B, ...]


class Columns(NamedTuple):
    """Which of [B, W] columns are tokens of which positions, in rows of a cache."""

    positions: np.ndarray
    real: np.ndarray  # the others are padding, or are not stored
    counts: np.ndarray  # [B] the stored tokens
    rows: Sequence[RowPages]

    @classmethod
    def of_rows(cls, is_token: np.ndarray, counts: Sequence[int], rows: Sequence[RowPages]) -> "Columns":
        """For the first `counts` of the tokens that [B, W] `is_token` marks in each row."""
        positions = is_token.cumsum(1) - 1
        real = is_token & (positions < np.array(counts)[:, None])
        return cls(positions * real, real, np.array(counts), rows)

    def last(self, count: int | None) -> np.ndarray:
        """[B, W]: those of each row's last so many tokens, or of all."""
        return self.real if count is None else self.real & (self.positions >= self.counts[:, None] - count)


def read_rows(
    cache: KVCache,
    columns: Columns,
    margin: int,
    rows: int,
    round_width: Callable[[int], int],
    runtime: Runtime,
) -> Contents:
    """A column without a token gets finite numbers of no meaning. `margin` is the cache's `window_margin`."""
    width = columns.real.shape[1]
    found: dict[tuple[Placement, int | None], tuple[int, Tensor]] = {}
    layers, firsts = [], []
    for layer, placement in enumerate(cache.placements):
        key = placement, _kept(cache, layer, margin)
        if key not in found:
            real = columns.last(key[1])
            first = int(real.any(0).argmax()) if key[1] else 0
            cells = _cells(
                cache, placement, columns, real, (rows, first, round_width(width - first)), runtime
            )
            found[key] = first, cells
        runtime.flush()
        first, cells = found[key]
        stored = (
            cache.stored(layer, part, take_lines(flat, cells))
            for part, flat in enumerate(cache.layers[layer])
        )
        sizes = cache.shapes[layer].sizes
        layers.append(
            [
                each.widened().view(rows, placement.heads, -1, size)
                for each, size in zip(stored, sizes, strict=True)
            ]
        )
        firsts.append(first)
    runtime.flush()
    states = cache.states.read_lines(_lines(cache, columns, rows, runtime)) if cache.states.tensors else []
    return Contents(layers, firsts, states)


def write_rows(cache: KVCache, columns: Columns, margin: int, contents: Contents, runtime: Runtime) -> None:
    found: dict[object, Tensor] = {}
    for layer, (placement, parts) in enumerate(zip(cache.placements, contents.layers, strict=True)):
        span = len(parts[0]), contents.firsts[layer], parts[0].shape[2]
        kept = _kept(cache, layer, margin)
        if (key := (placement, kept, span)) not in found:
            found[key] = _cells(cache, placement, columns, columns.last(kept), span, runtime)
        runtime.flush()
        for part, states in enumerate(parts):
            cache.write(layer, part, found[key], states.to(runtime.device))
    if contents.states:
        runtime.flush()
        cache.states.write_lines(_lines(cache, columns, len(contents.states[0]), runtime), contents.states)


def _kept(cache: KVCache, layer: int, margin: int) -> int | None:
    """How many of a row's last tokens the layer has room for, if not for all."""
    window = cache.shapes[layer].window
    return window + margin if window and margin else None


def _cells(
    cache: KVCache,
    placement: Placement,
    columns: Columns,
    real: np.ndarray,
    span: tuple[int, int, int],
    runtime: Runtime,
) -> Tensor:
    """The `span` is the rows, the first column and the width. What is not `real` gets the spare cell."""
    rows, first, width = span

    def cut(array: np.ndarray) -> Tensor:
        part = array[:, first : first + width]
        return runtime.start_upload(np.pad(part, [(0, rows - len(part)), (0, width - part.shape[1])]))

    pages = cache.layout.groups[placement.group].pages
    blocks = blocks_for(first + width, placement.block_size) if cache.paged else 1
    table = np.zeros((rows, blocks * pages), np.int64)
    table[: len(columns.rows)] = [
        pages_of(row, placement.group, pages, range(blocks)) for row in columns.rows
    ]
    lines = cache.lines(
        placement, PageTable(runtime.start_upload(table.reshape(rows, blocks, pages))), cut(columns.positions)
    )
    return cache.cells(placement, lines, cut(real))


def _lines(cache: KVCache, columns: Columns, rows: int, runtime: Runtime) -> Tensor:
    lines = cache.states.lines
    own = [lines.after(slot, count) for slot, count in enumerate(columns.counts.tolist())]
    return runtime.start_upload(np.array(own + [lines.spare] * (rows - len(own)), np.int64))
