"""`wrap_in_hpu_graph` and `wrap_in_hpu_graph_func`: a cache of graphs in front of a function."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from optimum_gen_hpu.emulator.machine.emulated_device import device
from optimum_gen_hpu.emulator.machine.refusals import refusal
from optimum_gen_hpu.emulator.machine.storage_tags import tensors_in
from optimum_gen_hpu.emulator.machine.thread_state import unobserved

from .graph_arguments import GraphArguments, reachable_tensors
from .hpu_graph import HPUGraph, capturing, copy_input, refuse_nesting, require_lazy_mode


@dataclass
class _CapturedCall:
    graph: HPUGraph
    arguments: GraphArguments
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

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        warmup = kwargs.pop("warmup_mode", False)
        if kwargs.pop("bypass_hpu_graphs", False):
            return self._func(*args, **kwargs)
        refuse_nesting("a graph wrapper")
        with unobserved():
            arguments = GraphArguments(args, kwargs)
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

    def _miss(
        self, arguments: GraphArguments, args: tuple[Any, ...], kwargs: dict[str, Any], keep: Any
    ) -> Any:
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
            graph.mark_user_outputs(reachable_tensors((outputs, keep)))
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
