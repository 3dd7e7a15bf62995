"""The persistent tensors that hold keys and values, and the copies within them."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from optimum_gen_hpu.runtime import fp8
from optimum_gen_hpu.runtime.collectives import all_reduce
from optimum_gen_hpu.runtime.kernels import gather, take_lines
from optimum_gen_hpu.runtime.tracing import end_region

from .groups import MAIN, StateLines
from .layout import LayerKind, LayerShape, Layout, Placement
from .recurrent import RecurrentStates, StateKey, StateShape

KEYS, VALUES = 0, 1


# Tokens are fetched in runs of at most so many, where they lie side by side. Tiles start at its multiples.
_LONGEST_RUN = 128
# So many layers share a region in a copy of pages. The host launches one slower than the card copies a layer.
_LAYERS_IN_A_COPY = 8


class Stored(NamedTuple):
    """Keys or values of [..., L, D], as the cache holds them."""

    tensor: Tensor
    scale: Tensor | None  # [1], for FP8 codes
    dtype: torch.dtype  # of their values

    @classmethod
    def plain(cls, states: Tensor) -> "Stored":
        return cls(states, None, states.dtype)

    def widened(self) -> Tensor:
        return self.tensor if self.scale is None else fp8.decode(self.tensor, self.scale, self.dtype)


class PageTable(NamedTuple):
    """Some blocks of B rows in one group."""

    pages: Tensor  # [B, N, the pages of a block]
    first: Tensor | None = None  # [B, 1]: the index of each row's first block here, if not 0

    def at(self, positions: Tensor, block_size: int) -> Tensor:
        """The pages of [B, L] positions. A position that the table does not cover gets its nearest block."""
        _, blocks, pages = self.pages.shape
        if blocks == 1:
            return self.pages
        index = positions // block_size
        index = (index if self.first is None else index - self.first).clamp(0, blocks - 1)
        return gather(self.pages, 1, index[:, :, None].expand(len(self.pages), -1, pages))


class Runs(NamedTuple):
    """Where the entries of [B, heads, L] lie, for `KVCache.fetch`."""

    starts: Tensor  # flat, and counted in runs
    length: int  # the lines of a run
    held: Tensor | None = None  # [B, 1, L, 1]: the entries that this rank has. The other ranks add theirs.


class KVCache:
    """Keys and values of [pages, heads, block_size, size], where `layout` says, and the recurrent states.

    A paged cache has many small pages. A dense one has a single page for each row, as long as the row.

    Each tensor is kept flat, as cells, so that one `index_copy_` on the tensor itself can write anywhere: HPU
    graphs do not support writes through views. Padding is written to a spare cell.

    An FP8 cache has `scales`: for each layer, a [1] tensor for its keys and one for its values.
    """

    def __init__(
        self,
        shapes: Sequence[LayerShape],
        layout: Layout,
        pages: int,
        paged: bool,
        states: RecurrentStates,
        device: torch.device,
        scales: Sequence[Sequence[Tensor]] = (),
    ) -> None:
        self._scales = scales
        self.shapes = shapes
        self.layout = layout
        self.placements = layout.placements
        self.kinds = [
            LayerKind(each.group, shape.reach) for each, shape in zip(self.placements, shapes, strict=True)
        ]
        self.pages = pages
        self.paged = paged
        self.states = states
        self.rank = dist.get_rank() if any(each.ranks > 1 for each in self.placements) else 0
        self.run = math.gcd(_LONGEST_RUN, *(placement.block_size for placement in self.placements))
        self._tensors: dict[int, list[Tensor]] = {}
        for layer in layout.owners:
            shape, placement = shapes[layer], self.placements[layer]
            # With a whole spare page or run, the cache is gathered from without being sliced first.
            spare = shape.heads * placement.block_entries if paged else self.run
            cells = (self.spare_line(placement) + spare) * placement.cells
            self._tensors[layer] = [
                torch.zeros(cells, size // placement.cells, dtype=shape.stored_dtype, device=device)
                for size in shape.sizes
            ]
            end_region()
        self.layers = [self._tensors[home] for home in layout.homes]

    @classmethod
    def dense(
        cls,
        shapes: Sequence[LayerShape],
        state_shapes: Mapping[StateKey, StateShape],
        rows: int,
        length: int,
        device: torch.device,
    ) -> "KVCache":
        states = RecurrentStates(state_shapes, StateLines(rows), device)
        return cls(shapes, Layout.plain(shapes, length), rows, False, states, device)

    def last_layers(self, count: int) -> "KVCache":
        """The same tensors, for the passes of a model that has only these layers."""
        part = copy.copy(self)
        for name in ("shapes", "placements", "kinds", "layers", "_scales"):
            setattr(part, name, getattr(self, name)[-count:])
        return part

    def stored(self, layer: int, part: int, tensor: Tensor) -> Stored:
        """Pair any selection from the layer's keys or values with their scale."""
        shape = self.shapes[layer]
        return Stored(tensor, self._scales[layer][part] if shape.in_fp8 else None, shape.dtype)

    def narrow(self, layer: int, part: int, states: Tensor) -> Tensor:
        """These keys or values in the dtype that the layer stores."""
        if self.shapes[layer].in_fp8:
            return fp8.encode(states, inverse_scales=self._scales[layer][part].reciprocal())
        return states.to(self.shapes[layer].dtype)

    def rounded(self, layer: int, part: int, states: Tensor) -> Tensor:
        return self.stored(layer, part, self.narrow(layer, part, states)).widened()

    # Where tokens lie. One head of one entry is a *line* of `size` numbers.

    def as_pages(self, layer: int, part: int) -> Tensor:
        """A view of [pages, heads, a block's entries, size], for a layer of the main group."""
        flat = self.layers[layer][part]
        placement = self.placements[layer]
        whole_pages = flat if self.paged else flat[: -self.run]
        return whole_pages.view(-1, placement.heads, placement.block_entries, self.shapes[layer].sizes[part])

    def head_blocks(self, placement: Placement, pages: Tensor) -> Tensor:
        """[..., heads]: for the [..., pages] of blocks, where each head's run of lines is."""
        heads = torch.arange(placement.page_heads, device=pages.device)
        return (
            (pages[..., None] * placement.page_heads + heads)
            .flatten(-2)
            .narrow(-1, placement.first_head, placement.heads)
        )

    def lines(self, placement: Placement, table: PageTable, positions: Tensor) -> Tensor:
        """[B, heads, L], for [B, L] or [1, L] positions."""
        size = placement.block_size
        head_blocks = self.head_blocks(placement, table.at(positions, size))
        offsets = positions % size if placement.spacing == 1 else positions % size // placement.spacing
        return head_blocks.transpose(1, 2) * placement.block_entries + offsets[:, None]

    def own_positions(self, placement: Placement, count: int, device: torch.device) -> Tensor:
        """Those of the first `count` entries that this rank holds."""
        first = placement.stride - 1 + self.rank
        return torch.arange(first, first + count * placement.spacing, placement.spacing, device=device)

    def holds(self, placement: Placement, positions: Tensor) -> Tensor:
        return positions % placement.ranks == self.rank

    def find(self, placement: Placement, table: PageTable, positions: Tensor, run: int = 1) -> Runs:
        """The entries at [B, L] positions, whichever rank has them. They come in runs of `run`."""
        run = run if placement.spacing == 1 else 1
        lines = self.lines(placement, table, positions[:, ::run]).flatten()
        held = self.holds(placement, positions)[:, None, :, None] if placement.ranks > 1 else None
        return Runs(lines // run if run > 1 else lines, run, held)

    def spare_line(self, placement: Placement) -> int:
        return self.pages * placement.page_heads * placement.block_entries

    def cells(self, placement: Placement, lines: Tensor, real: Tensor) -> Tensor:
        """What `write` takes, for [B, heads, L] lines of which only the [B, L] `real` ones are written."""
        lines = torch.where(real[:, None], lines, self.spare_line(placement)).flatten()
        if placement.cells == 1:
            return lines
        return (
            lines[:, None] * placement.cells + torch.arange(placement.cells, device=lines.device)
        ).flatten()

    def write(self, layer: int, part: int, cells: Tensor, states: Tensor) -> None:
        flat = self.layers[layer][part]
        flat.index_copy_(0, cells, self.narrow(layer, part, states.reshape(-1, flat.shape[1])))

    def fetch(self, layer: int, part: int, runs: Runs, rows: int) -> Stored:
        """[rows, heads, L, size]. Fetching each head's run by itself orders them with no second copy."""
        shape = self.shapes[layer]
        size = shape.sizes[part]
        fetched = take_lines(self.layers[layer][part].view(-1, runs.length, size), runs.starts)
        stored = self.stored(layer, part, fetched.view(rows, shape.heads, -1, size))
        if runs.held is None:
            return stored
        return Stored.plain(all_reduce(torch.where(runs.held, stored.widened(), 0)))

    # Whole pages

    def move_pages(self, numbers: Tensor) -> None:
        """`numbers` is [2, N]: the sources, then the targets."""
        sources, targets = numbers
        cells = self._page_cells(targets)
        for layer, parts in self._in_regions():
            for part, flat in enumerate(parts):
                moved = take_lines(self.as_pages(layer, part), sources)
                flat.index_copy_(0, cells[layer], moved.view(-1, flat.shape[1]))

    def copy_page(self, group: int, numbers: Tensor) -> None:
        """`numbers` is [3]: the source, the target, and the tokens to copy. The rest become zero."""
        source, target, count = numbers.split(1)
        cells = self._page_cells(target)
        # In another group's page, a head has the size of that group's heads.
        guest = next((each for each in self.placements if each.group == group != MAIN), None)
        for layer, parts in self._in_regions():
            placement = self.placements[layer]
            is_host = guest is not None and self.layout.homes.count(layer) > 1
            heads = guest.page_heads if guest and is_host else placement.heads
            entries = placement.block_entries
            unused = self.own_positions(placement, entries, numbers.device)[:, None] >= count
            for part in range(len(parts)):
                page = self.as_pages(layer, part).index_select(0, source).view(heads, entries, -1)
                # Whichever layer's codes they are, a power of two leaves them as they were.
                if self.shapes[layer].in_fp8:
                    page = fp8.decode(page, self._scales[layer][part], torch.float32)
                self.write(layer, part, cells[layer], page.masked_fill(unused, 0))

    def _in_regions(self) -> Iterator[tuple[int, list[Tensor]]]:
        for number, layer_and_parts in enumerate(self._tensors.items()):
            if number % _LAYERS_IN_A_COPY == 0:
                end_region()
            yield layer_and_parts

    @property
    def page_parts(self) -> list[tuple[torch.dtype, int]]:
        """The dtype and the size of each tensor that `read_page` gives."""
        flats = (flat for parts in self._tensors.values() for flat in parts)
        return [(flat.dtype, flat.numel() // (self.pages + 1)) for flat in flats]

    def read_page(self, page: Tensor) -> list[Tensor]:
        """`page` is [1]. `write_page` takes the result."""
        return [
            self.as_pages(layer, part).index_select(0, page)
            for layer, parts in self._tensors.items()
            for part in range(len(parts))
        ]

    def write_page(self, page: Tensor, contents: Sequence[Tensor]) -> None:
        cells = self._page_cells(page)
        flats = ((layer, flat) for layer, parts in self._tensors.items() for flat in parts)
        for (layer, flat), values in zip(flats, contents, strict=True):
            flat.index_copy_(0, cells[layer], values.view(-1, flat.shape[1]))

    def _page_cells(self, pages: Tensor) -> dict[int, Tensor]:
        """By layer that has tensors: all the cells of these pages."""
        counts = {layer: len(parts[0]) // (self.pages + 1) for layer, parts in self._tensors.items()}
        by_count = {
            count: (pages[:, None] * count + torch.arange(count, device=pages.device)).flatten()
            for count in dict.fromkeys(counts.values())
        }
        return {layer: by_count[count] for layer, count in counts.items()}
