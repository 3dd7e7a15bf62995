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

from ..runtime import PassCounters
from ..runtime.device import Readback, Runtime
from ..runtime.graphs import GraphCache
from ..runtime.kernels import without_autocast
from ..runtime.tracing import end_region
from .code import is_plain_tensor

_SMALL = 2**16  # elements. To copy so many takes a card less time than to start a second kernel.
_LAYER = re.compile(r".*?\.\d+\.")


class PendingComparison(NamedTuple):
    readbacks: Sequence[Readback]

    def wait(self) -> bool:
        """Whether any value differs from what the comparison before it saw."""
        return any(readback.wait()[0].any() for readback in self.readbacks)


class WeightWatch:
    def __init__(self, runtime: Runtime, tensors: Mapping[str, Tensor], captures: bool) -> None:
        self._runtime = runtime
        self.tensors = list(tensors.values())
        self._counted = [tensor for tensor in self.tensors if not tensor.is_inference()]
        self._versions = self._read_versions()
        # Each layer's tensors are one region, so layers share a recipe.
        self._layers: defaultdict[str, list[Tensor]] = defaultdict(list)
        for name, tensor in tensors.items():
            local = getattr(tensor, "_local_tensor", tensor)  # this rank's part of a sharded weight
            if is_plain_tensor(local) and local.numel() and not (local.is_meta or local.is_complex()):
                layer = _LAYER.match(name)
                self._layers[layer[0] if layer else ""].append(local)
        self._digests: dict[Callable[[Tensor], list[Tensor]], list[Tensor]] = {}
        self._graphs = GraphCache(runtime.device)
        self._wrapper_kwargs = {"bypass_hpu_graphs": not captures}

    def was_written(self) -> bool:
        """By the version counters, since the last call. It needs no work on the card."""
        before, self._versions = self._versions, self._read_versions()
        return before != self._versions

    def compare(self, is_whole: bool) -> PendingComparison:
        """Start to compare one element of each row and of each column, or else all. It does not wait."""
        kinds = [_edges, _row_sums] if is_whole else [_edges]
        with self._runtime.launch(), without_autocast():
            return PendingComparison([self._start(kind) for kind in kinds if self._layers])

    def _start(self, kind: Callable[[Tensor], list[Tensor]]) -> Readback:
        layers = list(self._layers.values())
        if kind not in self._digests:
            self._digests[kind] = [_digest(kind, tensors) for tensors in layers]
        body = functools.partial(_count_differences, kind, layers, self._digests[kind])
        return self._runtime.start_read(
            [self._graphs.run(kind, body, [], self._wrapper_kwargs, PassCounters())]
        )

    def _read_versions(self) -> list[int]:
        return [tensor._version for tensor in self._counted]


def _count_differences(
    kind: Callable[[Tensor], list[Tensor]], layers: Sequence[Sequence[Tensor]], digests: Sequence[Tensor]
) -> Tensor:
    counts = []
    for tensors, kept in zip(layers, digests, strict=True):
        digest = _digest(kind, tensors)
        counts.append((digest != kept).float().sum(0, keepdim=True))
        kept.copy_(digest)
    end_region()
    return torch.cat(counts)


def _digest(kind: Callable[[Tensor], list[Tensor]], tensors: Sequence[Tensor]) -> Tensor:
    end_region()
    parts = [part.flatten().float() for tensor in tensors for part in kind(tensor)]
    return torch.cat(parts).nan_to_num(0)  # NaN would differ from itself


def _edges(tensor: Tensor) -> list[Tensor]:
    return [tensor[..., 0], tensor[..., 0, :]] if _is_large(tensor) else [tensor]


def _row_sums(tensor: Tensor) -> list[Tensor]:
    """`_edges` has all of a small tensor. One element stands in for it here, so that no digest is empty."""
    return [tensor.float().sum(-1)] if _is_large(tensor) else [tensor.flatten()[:1]]


def _is_large(tensor: Tensor) -> bool:
    return tensor.dim() > 1 and tensor.numel() > _SMALL
