"""HPU graphs, keyed by us and safe against errors in their bodies. Eager mode compiles instead."""

import gc
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from .bridge import hpu, internal
from .compiled import Checkpoint, compile_body
from .counters import Counters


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
        output = self._wrapped(*args, **wrapper_kwargs)
        if self._errors:
            raise self._errors.pop()
        return output


class GraphCache:
    """Runs bodies through the bridge's wrapper, one graph per key.

    The bridge never evicts, so the limit is kept here: past it, the graph unused for longest is dropped.
    """

    def __init__(self, checkpoint: Checkpoint, limit: int | None = None) -> None:
        self._checkpoint, self._limit, self._lazy = checkpoint, limit, internal.is_lazy()
        self._graphs: OrderedDict[Hashable, Callable[..., Any]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._graphs)

    def clear(self) -> None:
        self._graphs.clear()

    def run(
        self,
        key: Hashable,
        body: Callable[..., Any],
        args: tuple[Any, ...],
        wrapper_kwargs: dict[str, Any],
        counters: Counters,
    ) -> Any:
        """A replay returns the same tensors as the capture did, with new contents."""
        if wrapper_kwargs.get("bypass_hpu_graphs"):
            counters.bypassed_calls += 1
            return _Graph(body)(*args, **wrapper_kwargs) if self._lazy else body(*args)
        wrapper_kwargs = wrapper_kwargs if self._lazy else {}
        if key in self._graphs:
            counters.graph_replays += 1
            self._graphs.move_to_end(key)
            return self._graphs[key](*args, **wrapper_kwargs)
        if len(self._graphs) == self._limit:
            self._graphs.popitem(last=False)
        graph = _Graph(body) if self._lazy else compile_body(body, args, self._checkpoint)
        output = _without_collection(lambda: graph(*args, **wrapper_kwargs))
        self._graphs[key] = graph
        counters.graph_captures += 1
        return output


def _without_collection(capture: Callable[[], Any]) -> Any:
    """Destroying any graph ends a capture in progress, so the garbage collector must wait."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return capture()
    finally:
        if was_enabled:
            gc.enable()
