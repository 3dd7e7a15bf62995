"""HPU graphs, keyed by us and safe against errors in their bodies. Eager mode compiles instead."""

import gc
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optimum_gen_hpu.errors import Notices

from .bridge import hpu, internal
from .compiled import Input, Repeated, compile_body
from .counters import PassCounters
from .tracing import leaves_of


class CapturePolicy(NamedTuple):
    """Whether a pass runs in a graph."""

    captures: bool
    given: Mapping[str, object] | None = None  # the keywords that a user's policy has for the wrapper

    @classmethod
    def of_keywords(cls, keywords: Mapping[str, object]) -> "CapturePolicy":
        return cls(not keywords.get("bypass_hpu_graphs"), keywords)

    @property
    def keywords(self) -> Mapping[str, object]:
        """For the bridge's wrapper."""
        return {"bypass_hpu_graphs": not self.captures} if self.given is None else self.given


class _Graph:
    """One body behind the bridge's wrapper. Its arguments must keep their shapes."""

    def __init__(self, body: Callable[..., Any]) -> None:
        errors: list[BaseException] = []

        def guarded(*args: Any) -> Any:
            # The bridge does not end a capture whose body raises, which spoils the whole process.
            try:
                return body(*args)
            except BaseException as error:
                errors.append(error)
                return None

        self._errors = errors
        self._wrapped = hpu.wrap_in_hpu_graph_func(guarded)

    def __call__(self, *args: Any, **wrapper_kwargs: Any) -> Any:
        try:
            return self._wrapped(*args, **wrapper_kwargs)
        finally:
            if self._errors:  # the body's error comes before any from the end of its capture
                raise self._errors.pop()


class _Held(NamedTuple):
    graph: Callable[..., Any]
    args: tuple[Input, ...]
    bytes: int


class GraphCache:
    """Runs bodies through the bridge's wrapper, one graph per key.

    The bridge never evicts, so the limits are kept here: on the number of graphs, and on the bytes by which
    the card's memory has grown while they were captured. Past one, the graph unused for longest is dropped.
    """

    def __init__(self, device: torch.device, limit: int | None = None) -> None:
        self._device = device
        self._limit = limit
        self.byte_limit = math.inf
        self._notices = Notices()
        self._lazy = internal.is_lazy()
        self._graphs: OrderedDict[Hashable, _Held] = OrderedDict()

    def __len__(self) -> int:
        return len(self._graphs)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._graphs

    def clear(self) -> None:
        self._graphs.clear()

    def discard(self, is_stale: Callable[[Any], bool]) -> None:
        for key in list(filter(is_stale, self._graphs)):
            del self._graphs[key]

    def run(
        self,
        key: Hashable,
        body: Callable[..., Any],
        inputs: Sequence[Tensor | Repeated],
        policy: CapturePolicy,
        counters: PassCounters,
    ) -> Any:
        """Pass the host tensors `inputs` to the body, on the device. The caller must not change them.

        A replay returns the same tensors as the capture did, with new contents. Only in eager mode can it
        have another number of `Repeated` inputs.
        """
        wrapper_kwargs = policy.keywords if self._lazy else {}
        if not policy.captures:
            counters.bypassed_calls += 1
            args = self._upload(inputs)
            return _Graph(body)(*args, **wrapper_kwargs) if self._lazy else body(*args)
        if key in self._graphs:
            counters.graph_replays += 1
            self._graphs.move_to_end(key)
            graph, args, _ = self._graphs[key]
            if not self._lazy:
                return graph(*self._upload(inputs))
            # Given the tensors of its capture, the wrapper has nothing to copy and no recipe to compile.
            for tensor, values in zip(leaves_of(args), leaves_of(_listed(inputs)), strict=True):
                tensor.copy_(values, non_blocking=True)
            return graph(*args, **wrapper_kwargs)
        self._make_room()
        in_use = self._bytes_in_use()
        args = self._upload(inputs, copy=True)  # replays write to them
        graph = _Graph(body) if self._lazy else self._compile(body, inputs)
        output = _without_collection(lambda: graph(*args, **wrapper_kwargs))
        self._graphs[key] = _Held(graph, args if self._lazy else (), max(self._bytes_in_use() - in_use, 0))
        counters.graph_captures += 1
        return output

    def _compile(self, body: Callable[..., Any], inputs: Sequence[Tensor | Repeated]) -> Callable[..., Any]:
        examples = [
            each._replace(tensors=[each.example]) if isinstance(each, Repeated) else each for each in inputs
        ]
        return compile_body(body, self._upload(examples, copy=True), self._device)

    def _make_room(self) -> None:
        """Drop graphs until there is room for one more, as large as the largest so far."""
        if len(self._graphs) == self._limit:
            self._graphs.popitem(last=False)
        largest = max((held.bytes for held in self._graphs.values()), default=0)
        while self._graphs and sum(held.bytes for held in self._graphs.values()) + largest > self.byte_limit:
            self._notices.say(
                "the graphs have filled the memory beside the KV cache, so some are dropped, and captured "
                "again when they are needed. A lower `kv_cache_bytes` leaves room for more."
            )
            hpu.synchronize()  # the graph that is dropped may still be running
            self._graphs.popitem(last=False)

    def _bytes_in_use(self) -> int:
        """0 where it does not matter: compiled regions keep no memory, and there may be no limit."""
        return int(hpu.memory_allocated()) if self._lazy and self.byte_limit < math.inf else 0

    def _upload(self, inputs: Sequence[Tensor | Repeated], copy: bool = False) -> tuple[Input, ...]:
        def upload(values: Tensor) -> Tensor:
            return values.to(self._device, non_blocking=True, copy=copy)

        return tuple(
            list(map(upload, each)) if isinstance(each, list) else upload(each) for each in _listed(inputs)
        )


def _listed(inputs: Sequence[Tensor | Repeated]) -> list[Input]:
    return [each.tensors if isinstance(each, Repeated) else each for each in inputs]


def _without_collection(capture: Callable[[], Any]) -> Any:
    """Destroying any graph ends a capture in progress, so the garbage collector must wait."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return capture()
    finally:
        if was_enabled:
            gc.enable()
