"""`wrap_in_hpu_graph` and `wrap_in_hpu_graph_func`: a cache of graphs in front of a function."""

import functools
import os
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from optimum_gen_hpu.emulator.machine.emulated_device import device
from optimum_gen_hpu.emulator.machine.refusals import refusal
from optimum_gen_hpu.emulator.machine.storage_tags import is_view, on_host, tensors_in
from optimum_gen_hpu.emulator.machine.thread_state import Args, Kwargs, thread, unobserved

from .hpu_graph import HPUGraph, capturing, copy_input, refuse_nesting, require_lazy_mode

_PLAIN = (type(None), bool, int, float, str, bytes, torch.Size, torch.dtype, torch.device)
_WHAT = "a graph argument"


class _GraphArguments:
    """The bridge's cache key for a call, with the detail that the key leaves out."""

    def __init__(self, args: Args, kwargs: Kwargs) -> None:
        self._details: list[tuple[str, object]] = []
        self._objects: list[object] = []
        self.key = hash((self._key((args, kwargs)), torch.is_autocast_enabled("cpu")))

    def _key(self, value: object) -> Hashable:
        if isinstance(value, dict):
            return self._key(list(value.items()))
        if isinstance(value, (list, tuple)) and not isinstance(value, torch.Size):
            return tuple(map(self._key, value))
        if isinstance(value, torch.Tensor):
            return self._tensor_key(value)
        if not isinstance(value, _PLAIN):
            _refuse_if_holding_tensors(value)
            self._objects.append(value)
        self._details.append((type(value).__name__, value))
        return hash(value)

    def _tensor_key(self, tensor: torch.Tensor) -> Hashable:
        if thread.strict and on_host(tensor):
            raise refusal(_WHAT, "a host tensor would be frozen at its first value. Upload it first")
        self._details.append(("tensor of", tensor.dtype))
        geometry = (tensor.stride(), tensor.storage_offset()) if is_view(tensor) else None
        return tensor.shape, geometry

    def check_same_as(self, captured: "_GraphArguments") -> None:
        for then, now in zip(captured._details, self._details, strict=True):
            if then != now:
                raise refusal(
                    _WHAT,
                    f"{now[0]} {now[1]!r} has the same cache key as {then[0]} {then[1]!r}, so the bridge "
                    "would replay the graph that was captured for the latter",
                )

    def check_objects(self) -> None:
        """Run after the body too: a cache object is still empty when it is first passed in."""
        for value in self._objects:
            _refuse_if_holding_tensors(value)


def _refuse_if_holding_tensors(value: object) -> None:
    if _reachable_tensors(value):
        raise refusal(
            _WHAT,
            f"the bridge neither copies nor rebinds the tensors inside a {type(value).__name__}. Pass "
            "them in tuples, lists or dicts, or close over them",
        )


def _reachable_tensors(root: object) -> list[torch.Tensor]:
    """The tensors in `root`, through containers and attributes."""
    found: list[torch.Tensor] = []
    # Holds each object, so that its id is not reused.
    seen: dict[int, object] = {}
    queue = deque([root])
    while queue:
        value = queue.popleft()
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif id(value) not in seen and not isinstance(value, (*_PLAIN, type, ModuleType)):
            seen[id(value)] = value
            queue.extend(_members(value))
    return found


def _members(value: object) -> list[object]:
    if isinstance(value, (list, tuple, set, frozenset, deque)):
        return list(value)
    slots = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
    items = value.values() if isinstance(value, dict) else ()
    return [*items, *getattr(value, "__dict__", {}).values(), *slots]


@dataclass
class _CapturedCall:
    graph: HPUGraph
    arguments: _GraphArguments
    outputs: Any
    # The first call's own tensors, by position. Later arguments are copied into them.
    static_inputs: dict[int, torch.Tensor]
    # For each position, the first position that held the same tensor at capture.
    ties: list[int]

    def replay(self, tensors: list[torch.Tensor]) -> None:
        if any(tensors[slot] is not tensors[first] for slot, first in enumerate(self.ties)):
            raise refusal("a graph argument", "two arguments were one tensor at capture, and now differ")
        for slot, static in self.static_inputs.items():
            copy_input(static, tensors[slot])
        self.graph.replayV3(tensors)


class _GraphWrapper:
    def __init__(self, func: Callable[..., Any], disable_tensor_cache: bool, max_graphs: int | None) -> None:
        require_lazy_mode("wrap_in_hpu_graph")
        self._func = func
        self._disable_tensor_cache = disable_tensor_cache
        self._max_graphs = max_graphs
        self._entries: dict[int, _CapturedCall] = {}

    def call(self, args: Args, kwargs: Kwargs) -> Any:
        warmup = kwargs.pop("warmup_mode", False)
        if kwargs.pop("bypass_hpu_graphs", False):
            return self._func(*args, **kwargs)
        refuse_nesting("a graph wrapper")
        with unobserved():
            arguments = _GraphArguments(args, kwargs)
        keep = kwargs.pop("cache_tensors_list", [])
        entry = self._entries.get(arguments.key)
        if entry is None:
            return self._miss(arguments, args, kwargs, keep)
        arguments.check_same_as(entry.arguments)
        if warmup:
            device.flush()
        else:
            entry.replay(tensors_in((args, kwargs)))
        return entry.outputs

    def clear_cache(self) -> None:
        self._entries.clear()

    def clear_inputs(self) -> None:
        for entry in self._entries.values():
            entry.graph.clear_inputs()

    def _miss(self, arguments: _GraphArguments, args: Args, kwargs: Kwargs, keep: object) -> Any:
        if len(self._entries) == self._max_graphs:
            return self._func(*args, **kwargs)
        graph = HPUGraph()
        tensors = tensors_in((args, kwargs))
        rebind = self._rebinds_inputs()
        with capturing(graph):
            if rebind:
                graph.mark_user_inputs(tensors)
            outputs = self._func(*args, **kwargs)
            arguments.check_objects()
        if rebind:
            graph.mark_user_outputs(_reachable_tensors((outputs, keep)))
        rebound = graph.get_user_input_match_indices()
        ties = _first_positions(tensors)
        static = {i: t for i, t in enumerate(tensors) if i not in rebound and ties[i] == i}
        self._entries[arguments.key] = _CapturedCall(graph, arguments, outputs, static, ties)
        return outputs

    def _rebinds_inputs(self) -> bool:
        override = os.environ.get("PT_HPUGRAPH_DISABLE_TENSOR_CACHE")
        return self._disable_tensor_cache if override is None else override == "1"


def _first_positions(tensors: list[torch.Tensor]) -> list[int]:
    first: dict[int, int] = {}
    return [first.setdefault(id(tensor), slot) for slot, tensor in enumerate(tensors)]


# Neither wrapper needs `asynchronous` or `dry_run`. The bridge follows a dry run with one replay, which
# leaves the same state as a capture that executes.


def wrap_in_hpu_graph_func(
    func: Callable[..., Any],
    asynchronous: bool = False,
    disable_tensor_cache: bool = False,
    dry_run: bool = False,
    max_graphs: int | None = None,
) -> Callable[..., Any]:
    cache = _GraphWrapper(func, disable_tensor_cache, max_graphs)
    return lambda *args, **kwargs: cache.call(args, kwargs)


def wrap_in_hpu_graph(
    module: torch.nn.Module,
    asynchronous: bool = False,
    disable_tensor_cache: bool = False,
    dry_run: bool = False,
    max_graphs: int | None = None,
) -> torch.nn.Module:
    cache = _GraphWrapper(module.forward, disable_tensor_cache, max_graphs)

    @functools.wraps(module.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return cache.call(args, kwargs)

    module.forward = forward
    vars(module).update(clear_cache=cache.clear_cache, clear_inputs=cache.clear_inputs)
    return module
