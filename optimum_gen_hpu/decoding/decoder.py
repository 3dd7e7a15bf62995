"""The device side of generation: insert rows, prefill their prompts, step, release.

Every method only launches work. The host learns what happened from `Result.wait`, when it chooses to.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..models.adapter import Adapter, ModelOptions
from ..models.batch import Batch
from ..models.kv_cache import CacheAccess, KVCache
from ..models.seq2seq import Seq2SeqAdapter, Source
from ..runtime import Counters
from ..runtime.device import Readback, Runtime
from ..runtime.graphs import GraphCache
from .row import Row, Variant
from .shapes import Chunk, Shape
from .state import State
from .step import Chooser, Finish, Hooks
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


class Result:
    """The outcome of one pass, on its way to the host. `kept` stays on the device."""

    def __init__(self, readback: Readback, kept: dict[str, Tensor], on_wait: Callable[[], None]) -> None:
        self._readback, self.kept, self._on_wait = readback, kept, on_wait

    def wait(self) -> dict[int, Token]:
        """The tokens by row of the pass. Idle rows have none."""
        self._on_wait()
        record, *extras = (array.tolist() for array in self._readback.wait())
        tokens = {i: Token(token, Finish(finish)) for i, (token, finish) in enumerate(record) if token >= 0}
        if extras:
            for i, token in tokens.items():
                (chosen, *values), ids = extras[0][i], extras[1][i]
                tokens[i] = Token(token.id, token.finish, chosen, dict(zip(ids, values, strict=True)))
        return tokens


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
        self._passes = _Passes(runtime, adapter, slots, capacity, source_length)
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
            numbers = (self._runtime.upload(np.array([n], np.int64)) for n in (source, target, count))
            self._passes.cache.copy(*numbers, length=length)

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
        fresh = shape.length == shape.width
        packed = _pack(chunks, shape, self._state.spare)
        passes, options = self._passes, plan.model_options

        def forward(packed: Tensor, embeds: Tensor | None = None) -> tuple[Tensor, Tensor]:
            return passes.prefill(packed, embeds, shape.length, fresh, options)

        with self._runtime.launch():
            args = tuple(self._runtime.upload(array) for array in (packed, embeds) if array is not None)
            return self._run(("prefill", shape, len(args)), forward, args, plan, wrapper_kwargs)

    def step(self, shape: Shape, plan: Plan, wrapper_kwargs: dict[str, Any]) -> Result:
        """One more token for each active row among the first `shape.rows` slots."""
        passes, options = self._passes, plan.model_options
        with self._runtime.launch():
            return self._run(("step", shape), lambda: passes.step(shape, options), (), plan, wrapper_kwargs)

    def _run(
        self,
        name: Hashable,
        forward: Callable[..., tuple[Tensor, Tensor]],
        args: tuple[Tensor, ...],
        plan: Plan,
        wrapper_kwargs: dict[str, Any],
    ) -> Result:
        # Graphs keep their bodies, so a body must not refer back to this object or to the caller's hooks.
        state, variant, key = self._state, plan.variant, (name, plan.model_options)
        state.allocate(variant)

        def whole(*args: Tensor) -> dict[str, Tensor]:
            logits, slots = forward(*args)
            return Chooser(state, slots, variant).run(logits, Hooks())

        if plan.sample_in_graph and plan.hooks is None:
            outputs = self.graphs.run((key, variant), whole, args, wrapper_kwargs, plan.counters)
        else:
            logits, slots = self.graphs.run(key, forward, args, wrapper_kwargs, plan.counters)
            outputs = Chooser(state, slots, variant).run(logits, plan.hooks or Hooks())
        return self._send(outputs, plan.counters)

    def _send(self, outputs: dict[str, Tensor], counters: Counters) -> Result:
        kept = {name: outputs[name].clone() for name in ("scores", "logits") if name in outputs}
        sent = [outputs[name] for name in ("record", "logprobs", "top_ids") if name in outputs]
        launch = self._launches = self._launches + 1

        def count_wait() -> None:
            counters.blocking_syncs += launch == self._launches

        return Result(self._runtime.start_read(sent), kept, count_wait)


class _Passes:
    """The forward passes. Each returns [B, V] logits and the [B] slots that they belong to."""

    def __init__(self, runtime: Runtime, adapter: Adapter, slots: int, capacity: int, source: int) -> None:
        self._adapter, self._device = adapter, runtime.device
        with runtime.launch():
            self.cache = KVCache(adapter.cache_shapes, slots, capacity, runtime.device)
            self.source = Source(adapter.cache_shapes, slots, source, runtime.device) if source else None
            self.state = State(runtime, slots, capacity)
            self.state.allocate(Variant())

    def prefill(
        self, packed: Tensor, embeds: Tensor | None, length: int, fresh: bool, options: ModelOptions
    ) -> tuple[Tensor, Tensor]:
        slots, answered, start, count = packed[:, :_PACKED].unbind(1)
        tokens = packed[:, _PACKED:].contiguous()
        columns = torch.arange(tokens.shape[1], device=self._device)
        positions, real = start[:, None] + columns, columns < count[:, None]
        batch = Batch(tokens, positions, real, length, slots, fresh, (count - 1).clamp(min=0), embeds)
        return self._forward(batch, options), answered.clone()

    def step(self, shape: Shape, options: ModelOptions) -> tuple[Tensor, Tensor]:
        slots = torch.arange(shape.rows, device=self._device)
        progress = self.state.progress(slots, Variant())
        # An idle row may lie beyond this length bucket, so it feeds token 0 at position 0.
        tokens, positions = progress.token * progress.active, progress.position * progress.active
        return self._forward(Batch(tokens, positions, progress.active > 0, shape.length), options), slots

    def _forward(self, batch: Batch, options: ModelOptions) -> Tensor:
        return self._adapter.forward(batch, CacheAccess(self.cache, batch), options, self.source)


_PACKED = 4  # columns before the tokens: the cache slot, the state slot to answer, start, token count


def _pack(chunks: Sequence[Chunk], shape: Shape, spare: int) -> np.ndarray:
    """Everything that a prefill needs, in one upload."""
    packed = np.zeros((shape.rows, _PACKED + shape.width), np.int64)
    packed[:, 1] = spare
    for line, (slot, tokens, start, is_last) in zip(packed, chunks, strict=False):
        line[:_PACKED] = slot, slot if is_last else spare, start, len(tokens)
        line[_PACKED : _PACKED + len(tokens)] = tokens
    return packed
