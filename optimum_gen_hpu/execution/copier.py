"""Runs the pool's copies on one cache. Each kind is one graph."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optimum_gen_hpu.cache.copies import MOVES_AT_ONCE, Copy, Discard, Offload, PageCopy, PageMoves, StateCopy
from optimum_gen_hpu.cache.offload import HostCopies
from optimum_gen_hpu.cache.storage import KVCache
from optimum_gen_hpu.runtime.device import Runtime

# Takes a graph's key, its body and its inputs on the host.
RunGraph = Callable[[Hashable, Callable[..., Any], Sequence[Tensor]], Any]


class Copier:
    def __init__(self, runtime: Runtime, cache: KVCache) -> None:
        self._runtime = runtime
        self._cache = cache
        self.on_host = HostCopies()

    def run(self, copy: Copy, run_graph: RunGraph) -> None:
        cache = self._cache
        if isinstance(copy, Discard):
            self.on_host.discard(copy.keys)
        elif isinstance(copy, StateCopy):
            run_graph("copy states", cache.states.copy_line, [_numbers(copy)])
        elif isinstance(copy, PageCopy):
            if cache.layers:
                run_graph(
                    ("copy", copy.group), functools.partial(cache.copy_page, copy.group), [_numbers(copy[:3])]
                )
        elif isinstance(copy, PageMoves):
            numbers = np.full((2, MOVES_AT_ONCE), cache.pages, np.int64)  # the spare page, onto itself
            numbers[:, : len(copy.sources)] = copy
            run_graph("move", cache.move_pages, [_numbers(numbers)])
        else:
            parts = cache.states.parts if copy.is_state else cache.page_parts
            key, place = (type(copy).__name__, copy.is_state), _numbers([copy.place])
            if isinstance(copy, Offload):
                read = cache.states.read_lines if copy.is_state else cache.read_page
                joined = run_graph(key, functools.partial(_read_joined, read), [place]) if parts else []
                self.on_host.add(copy.key, self._runtime.start_read(joined))
            elif parts:
                write = cache.states.write_lines if copy.is_state else cache.write_page
                run_graph(
                    key, functools.partial(_write_joined, write, parts), [place, *self.on_host.get(copy.key)]
                )


def _numbers(values: Sequence[int] | np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(values, np.int64))


def _read_joined(read: Callable[[Tensor], list[Tensor]], place: Tensor) -> list[Tensor]:
    """One tensor for each dtype. A transfer for each layer would cost the host more than the link."""
    parts = read(place)
    dtypes = dict.fromkeys(part.dtype for part in parts)
    return [torch.cat([part.flatten() for part in parts if part.dtype == dtype]) for dtype in dtypes]


def _write_joined(
    write: Callable[[Tensor, Sequence[Tensor]], None],
    parts: Sequence[tuple[torch.dtype, int]],
    place: Tensor,
    *joined: Tensor,
) -> None:
    pieces = {
        each.dtype: iter(each.split([count for dtype, count in parts if dtype == each.dtype]))
        for each in joined
    }
    write(place, [next(pieces[dtype]) for dtype, _ in parts])
