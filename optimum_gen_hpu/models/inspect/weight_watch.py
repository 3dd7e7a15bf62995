"""Notices writes to a model's tensors. Graphs see them, but keys and values from before are stale.

A version counter tells of most at once. A write through `.data`, or to a buffer that a weight is a view of,
leaves no such trace, so the card also compares the values with a digest that it keeps.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from optimum_gen_hpu.errors import PLEASE_REPORT, Notices
from optimum_gen_hpu.models.code import is_plain_tensor
from optimum_gen_hpu.runtime import PassCounters
from optimum_gen_hpu.runtime.device import Readback, Runtime
from optimum_gen_hpu.runtime.graphs import CapturePolicy, GraphCache
from optimum_gen_hpu.runtime.kernels import without_autocast
from optimum_gen_hpu.runtime.tracing import end_region

_SMALL = 2**16  # elements. To copy so many takes a card less time than to start a second kernel.
_PIECE = 2**26  # elements that are widened at once, which then take 256 MiB
_LAYER = re.compile(r".*?\.\d+\.")

Digester = Callable[[Tensor], list[Tensor]]


class PendingComparison(NamedTuple):
    readbacks: Sequence[Readback]

    def wait(self) -> bool:
        """Whether any value differs from what the comparison before it saw."""
        return any(readback.wait()[0].any() for readback in self.readbacks)


class WeightWatch:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._kinds: list[Digester] = [_edges, _row_sums]
        self._digests: dict[Digester, list[Tensor]] = {}
        self._graphs = GraphCache(runtime.device)
        self._layouts: list[object] = []
        self._versions: list[int] = []
        self._tensors: list[Tensor] = []
        # Each layer's tensors are one region, so layers share a recipe.
        self._layers: defaultdict[str, list[Tensor]] = defaultdict(list)

    def follow(self, tensors: Mapping[str, Tensor]) -> bool:
        """Watches these tensors from now on. Returns whether they have the earlier ones' names and shapes."""
        if [*map(id, tensors.values())] != [*map(id, self._tensors)]:
            self.let_go()
            self._tensors = list(tensors.values())
            for name, tensor in tensors.items():
                local = getattr(tensor, "_local_tensor", tensor)  # this rank's part of a sharded weight
                if is_plain_tensor(local) and local.numel() and not (local.is_meta or local.is_complex()):
                    layer = _LAYER.match(name)
                    self._layers[layer[0] if layer else ""].append(local)
        before, self._layouts = self._layouts, [(name, tensor.shape) for name, tensor in tensors.items()]
        if before != self._layouts:
            self._digests.clear()
        return before == self._layouts

    def let_go(self) -> None:
        """Drops all that keeps the weights on the card. The digests stay."""
        self._graphs.clear()
        self._tensors = []
        self._layers.clear()

    def was_written(self) -> bool:
        """Whether a version counter has moved since the last call. It needs no work on the card."""
        versions = [tensor._version for tensor in self._tensors if not tensor.is_inference()]
        before, self._versions = self._versions, versions
        return before != versions

    def compare(self, is_whole: bool, captures: bool) -> PendingComparison:
        """Start to compare one element of each row and of each column, or else all. It does not wait."""
        kinds = self._kinds if is_whole else self._kinds[:1]
        with self._runtime.launch(), without_autocast():
            return PendingComparison([self._start(kind, captures) for kind in kinds if self._layers])

    def check_sums_repeat(self, captures: bool) -> None:
        """A card may add in another order each time, which would pass for a write."""
        self.compare(True, captures)
        if self.compare(True, captures).wait():
            self._kinds = self._kinds[:1]
            Notices().say(
                "this card's sums of the weights do not repeat, so a write through `.data` is noticed only "
                f"if it covers a whole row or column. {PLEASE_REPORT}."
            )

    def _start(self, kind: Digester, captures: bool) -> Readback:
        layers = list(self._layers.values())
        if kind not in self._digests:
            self._digests[kind] = [_digest(kind, tensors) for tensors in layers]
        body = functools.partial(_count_differences, kind, layers, self._digests[kind])
        counts = self._graphs.run(kind, body, [], CapturePolicy(captures), PassCounters())
        return self._runtime.start_read([counts])


def _count_differences(
    kind: Digester, layers: Sequence[Sequence[Tensor]], digests: Sequence[Tensor]
) -> Tensor:
    counts = []
    for tensors, kept in zip(layers, digests, strict=True):
        digest = _digest(kind, tensors)
        counts.append((digest != kept).float().sum(0, keepdim=True))
        kept.copy_(digest)
    end_region()
    return torch.cat(counts)


def _digest(kind: Digester, tensors: Sequence[Tensor]) -> Tensor:
    end_region()
    parts = [part.flatten().float() for tensor in tensors for part in kind(tensor)]
    return torch.cat(parts).nan_to_num(0)  # NaN would differ from itself


def _edges(tensor: Tensor) -> list[Tensor]:
    return [tensor[..., 0], tensor[..., 0, :]] if _is_large(tensor) else [tensor]


def _row_sums(tensor: Tensor) -> list[Tensor]:
    """`_edges` has all of a small tensor. One element stands in for it here, so that no digest is empty."""
    if not _is_large(tensor):
        return [tensor.flatten()[:1]]
    rows = max(_PIECE // tensor[0].numel(), 1)
    return [piece.float().sum(-1) for piece in (tensor.split(rows) if rows < len(tensor) else [tensor])]


def _is_large(tensor: Tensor) -> bool:
    return tensor.dim() > 1 and tensor.numel() > _SMALL
