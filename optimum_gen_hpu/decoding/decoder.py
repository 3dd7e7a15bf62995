"""The device side of generation: insert rows, prefill their prompts, step, release.

Every method only launches work. The host learns what happened from `Result.wait`, when it chooses to.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..models.adapter import Adapter, ModelOptions
from ..models.seq2seq import Seq2SeqAdapter
from ..runtime import Counters
from ..runtime.device import Readback, Runtime
from ..runtime.graphs import GraphCache
from .hooks import Hooks, StageTimer
from .passes import Passes, pack
from .row import Row, Variant
from .shapes import Chunk, Shape
from .step import Finish, Forward, finish_pass
from .stop_strings import StopAutomaton


@dataclass(frozen=True)
class Plan:
    """How to run a prefill or a step."""

    variant: Variant
    model_options: ModelOptions = field(default_factory=ModelOptions)
    sample_in_graph: bool = True
    hooks: Hooks | None = None
    counters: Counters = field(default_factory=Counters)


class Token(NamedTuple):
    """What one row got from one pass."""

    id: int
    finish: Finish
    logprob: float | None = None
    top_logprobs: dict[int, float] | None = None


@dataclass
class Result:
    """The outcome of one pass, on its way to the host."""

    _readback: Readback
    _on_wait: Callable[[], None]
    kept: dict[str, Tensor]  # "scores" and "logits", which stay on the device
    stage_seconds: dict[str, float]  # empty unless the hooks asked for them

    def wait(self) -> dict[int, list[Token]]:
        """The tokens by row of the pass: none for an idle row, several where drafts were accepted."""
        self._on_wait()
        record, *extras = (array.tolist() for array in self._readback.wait())

        def token(at: int, id_: int, finish: int) -> Token:
            if not extras:
                return Token(id_, Finish(finish))
            (chosen, *values), ids = extras[0][at], extras[1][at]
            return Token(id_, Finish(finish), chosen, dict(zip(ids, values, strict=True)))

        return {
            row: [token(row * len(line) + i, *pair) for i, pair in enumerate(line) if pair[0] >= 0]
            for row, line in enumerate(record)
        }


def cache_bytes(runtime: Runtime, adapter: Adapter, slots: int, tokens: int) -> int:
    with runtime.launch():
        return slots * tokens * sum(shape.bytes_per_token for shape in adapter.cache_shapes)


class Decoder:
    """One KV cache of `slots` rows and `capacity` columns, with its state and the graphs that use them."""

    def __init__(
        self,
        runtime: Runtime,
        adapter: Adapter,
        slots: int,
        capacity: int,
        source_length: int = 0,
        graph_limit: int | None = None,
    ) -> None:
        self._runtime, self._adapter = runtime, adapter
        self.slots, self.capacity, self.source_length = slots, capacity, source_length
        self.bytes = cache_bytes(runtime, adapter, slots, capacity + source_length)
        if self.bytes > runtime.free_memory():
            raise MemoryError(
                f"A KV cache of {slots} rows x {capacity} tokens needs {self.bytes / 2**30:.2f} GiB, "
                f"but only {runtime.free_memory() / 2**30:.2f} GiB is free. Use fewer rows or fewer tokens."
            )
        self._passes = Passes(runtime, adapter, slots, capacity, source_length)
        self._state = self._passes.state
        # Running a pass twice writes the same keys and values twice, so only the state needs restoring.
        self.graphs = GraphCache(self._state.checkpoint, graph_limit)
        self._launches = 0

    def insert(self, slots: Sequence[int | None], rows: Sequence[Row | None], variant: Variant) -> None:
        """A slot of None is padding, which keeps the upload's shape in its bucket."""
        with self._runtime.launch():
            self._state.insert([self._state.spare if slot is None else slot for slot in slots], rows, variant)

    def release(self, slot: int) -> None:
        with self._runtime.launch():
            self._state.release(slot)

    def copy_prefix(self, source: int, target: int, count: int, length: int) -> None:
        """Copy the keys and values of `count` tokens to another slot. `length` is that count's bucket."""
        with self._runtime.launch():
            numbers = self._runtime.upload(np.array([[source], [target], [count]], np.int64))
            self._passes.cache.copy(numbers[0], numbers[1], numbers[2], length)

    def erase(self, slot: int) -> None:
        """A mask hides stale keys and values, but not a stale NaN."""
        self.copy_prefix(slot, slot, 0, self.capacity)

    def use_stop_strings(self, automaton: StopAutomaton) -> None:
        with self._runtime.launch():
            self._state.load_automaton(automaton)

    def encode(self, inputs: Tensor, visible: Tensor, encoded: bool) -> None:
        """Fill the first slots' cross-attention buffers from bucketed host tensors. Never captured."""
        assert isinstance(self._adapter, Seq2SeqAdapter) and self._passes.source is not None
        with self._runtime.launch():
            inputs, visible = self._runtime.upload(inputs), self._runtime.upload(visible)
            self._adapter.fill_source(self._passes.source, inputs, visible, encoded)

    def prefill(
        self,
        chunks: Sequence[Chunk],
        shape: Shape,
        plan: Plan,
        wrapper_kwargs: dict[str, Any],
        embeds: Tensor | None = None,
    ) -> Result:
        """Row i of the result belongs to chunk i. Each start plus `shape.width` must fit `shape.length`."""
        packed = pack(chunks, shape, self._state.spare)
        forward = functools.partial(self._passes.prefill, shape.length, plan.model_options)
        with self._runtime.launch():
            args = tuple(self._runtime.upload(array) for array in (packed, embeds) if array is not None)
            return self._run(("prefill", shape, len(args)), forward, args, plan, wrapper_kwargs)

    def step(self, shape: Shape, plan: Plan, wrapper_kwargs: dict[str, Any]) -> Result:
        """At least one more token for each active row among the first `shape.rows` slots.

        A width above 1 also feeds drafts. Each row's position plus the width must fit `shape.length`.
        """
        longest_match = plan.variant.longest_match
        forward = functools.partial(self._passes.step, shape, plan.model_options, longest_match)
        with self._runtime.launch():
            return self._run(("step", shape, longest_match), forward, (), plan, wrapper_kwargs)

    def _run(
        self,
        name: Hashable,
        forward: Callable[..., Forward],
        args: tuple[Tensor, ...],
        plan: Plan,
        wrapper_kwargs: dict[str, Any],
    ) -> Result:
        # Graphs keep their bodies, so a body must not refer back to this object or to the caller's hooks.
        state, variant, key = self._state, plan.variant, (name, plan.model_options)
        state.allocate(variant)

        def whole(*args: Tensor) -> dict[str, Tensor]:
            return finish_pass(state, forward(*args), variant, Hooks())

        if plan.sample_in_graph and plan.hooks is None:
            return self._send(
                self.graphs.run((key, variant), whole, args, wrapper_kwargs, plan.counters), plan, {}
            )
        hooks, timer = plan.hooks or Hooks(), StageTimer(self._runtime, plan.counters)
        result = self.graphs.run(key, forward, args, wrapper_kwargs, plan.counters)
        self._runtime.flush()  # so that the sampler's recipes do not depend on the forward pass's shape
        outputs = finish_pass(state, result, variant, hooks, timer if hooks.timed else None)
        return self._send(outputs, plan, timer.seconds)

    def _send(self, outputs: dict[str, Tensor], plan: Plan, stage_seconds: dict[str, float]) -> Result:
        kept: dict[str, Tensor] = {
            name: outputs[name].clone() for name in ("scores", "logits") if name in outputs
        }
        sent = [outputs[name] for name in ("record", "logprobs", "top_ids") if name in outputs]
        launch = self._launches = self._launches + 1

        def count_wait() -> None:
            plan.counters.blocking_syncs += launch == self._launches

        return Result(self._runtime.start_read(sent), count_wait, kept, stage_seconds)
