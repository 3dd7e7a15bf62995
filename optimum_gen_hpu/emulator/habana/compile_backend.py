"""The `hpu_backend` of `torch.compile`.

Dynamo traces, guards and recompiles as it does for a card. Its graph then runs as it is, which keeps
input mutations and takes no time to compile.
"""

import functools
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from optimum_gen_hpu.emulator.machine.emulated_device import device, variable_is_on
from optimum_gen_hpu.emulator.machine.refusals import refusal
from optimum_gen_hpu.emulator.machine.thread_state import Args, thread
from optimum_gen_hpu.emulator.observing.observer import hidden, strict

NAME = "hpu_backend"
_PLUMBING = tuple(sys.modules[name].__path__[0] + os.sep for name in ("torch", "optimum_gen_hpu.emulator"))

_CONFIG_MODULE = "habana_frameworks.torch.dynamo.compile_backend.config"

# The settings of the bridge's 1.19 release, and one that later releases add.
_ON = """
    enable_allreduce_graph_split inference keep_input_mutations reassign_copy_ reassign_full_copy
    reinplace_add remove_unnecessary_clones use_boxed_input use_compiled_recipes use_cpp_partitioner
    use_eager_fallback use_inplace_allreduce use_inplace_index_copy
"""
_OFF = "discard_frozen_params enable_flex_attention enable_sfg force_static_compile use_graph_freezing"
DEFAULTS: dict[str, bool | str] = {
    **dict.fromkeys(_ON.split(), True),
    **dict.fromkeys(_OFF.split(), False),
    "decomposition_mode": "habana",
}


class ConfigurationFlags:
    """The attributes of the bridge's `dynamo.compile_backend.config`, by subscript."""

    def __getitem__(self, name: str) -> bool | str:
        return getattr(sys.modules[_CONFIG_MODULE], name)

    def __setitem__(self, name: str, value: bool | str) -> None:
        setattr(sys.modules[_CONFIG_MODULE], name, value)


configuration_flags = ConfigurationFlags()


def forces_static_shapes() -> bool:
    return bool(configuration_flags["force_static_compile"]) or variable_is_on("PT_HPU_FORCE_STATIC_COMPILE")


class _Blaming(torch.fx.Interpreter):
    """Runs a graph so that a refusal names the line that the op came from."""

    def run_node(self, node: torch.fx.Node) -> Any:
        thread.traced_line = _traced_line(node.stack_trace or "")
        try:
            return super().run_node(node)
        finally:
            thread.traced_line = None


@functools.lru_cache(maxsize=4096)
def _traced_line(stack: str) -> str | None:
    frames = re.findall(r'File "(.+)", line (\d+)', stack)
    for file, line in reversed(frames):
        if not file.startswith(_PLUMBING):
            return f"{file}:{line}"
    return None


class _Recipes:
    """One graph from dynamo. A recipe's first run is checked, and under strict mode every run is."""

    def __init__(self, graph: torch.fx.GraphModule, one_per_shape: bool) -> None:
        self._graph = graph
        self._one_per_shape = one_per_shape
        self._compiled: dict[tuple[int, ...], str] = {}

    def run(self, *args: Any) -> Any:
        # Dynamo passes each symbolic size as an int.
        sizes = tuple(arg for arg in args if isinstance(arg, int)) if self._one_per_shape else ()
        new = sizes not in self._compiled
        ops_before = thread.eager_ops
        started = time.perf_counter()
        checked = new or thread.strict
        outer, thread.in_compiled_graph = thread.in_compiled_graph, True
        try:
            outputs = self._run_checked(args) if checked else self._graph.forward(*args)
        finally:
            thread.in_compiled_graph = outer
        if new:
            self._compiled[sizes] = device.count_compilation(thread.eager_ops - ops_before, started)
        else:
            device.count_hit(self._compiled[sizes])
        device.launch()
        return outputs

    def _run_checked(self, args: Args) -> Any:
        interpreter = _Blaming(self._graph)
        interpreter.extra_traceback = False
        with strict():
            return interpreter.run(*args)


def hpu_backend(
    graph: torch.fx.GraphModule, example_inputs: Sequence[Any], **settings: Any
) -> Callable[..., Any]:
    options = settings.get("options") or {}
    symbolic = any(isinstance(value, torch.SymInt) for value in example_inputs)
    static = options.get("force_static_compile", forces_static_shapes())
    return _Recipes(graph, one_per_shape=symbolic and bool(static)).run


def _check_request(options: dict[str, Any] | None) -> None:
    if device.lazy:
        raise refusal(NAME, "torch.compile needs eager mode. Set PT_HPU_LAZY_MODE=0, or use HPU graphs")
    unknown = sorted(set(options or {}) - DEFAULTS.keys())
    if unknown:
        raise refusal(NAME, f"there is no option named {unknown[0]!r}")


@functools.cache
def _register() -> None:
    from torch._dynamo import register_backend

    register_backend(hpu_backend, name=NAME)


def _out_of_sight(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo would trace the observers and guard on them, so entering strict mode would recompile."""

    @functools.wraps(compiled)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return compiled(*args, **kwargs)
        with hidden():
            return compiled(*args, **kwargs)

    return call


def register_on_first_use() -> None:
    """Wrap `torch.compile`. Registering the back end now would import dynamo, which takes seconds."""
    original = torch.compile

    @functools.wraps(original)
    def compile_(model: Any = None, **settings: Any) -> Any:
        if settings.get("backend") != NAME:
            return original(model, **settings)
        _check_request(settings.get("options"))
        if model is None:
            return functools.partial(compile_, **settings)
        _register()
        compiled = original(model, **settings)
        if not isinstance(compiled, torch.nn.Module):
            return _out_of_sight(compiled)
        compiled.forward = _out_of_sight(compiled.forward)
        return compiled

    vars(torch)["compile"] = compile_
