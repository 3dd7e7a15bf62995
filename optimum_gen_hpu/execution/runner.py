"""The device side of generation: insert rows, run forward passes, sample.

Every method only launches work. The host learns what happened from a `ResultQueue`, when it chooses to.
A forward pass leaves its logits in a buffer that the sampler's own graph reads, so neither graph depends
on the other's variants.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from optimum_gen_hpu.cache.blocks import MOVES_AT_ONCE, BlockCopy, BlockMoves
from optimum_gen_hpu.models.backends.base import ModelBackend, ModelOptions
from optimum_gen_hpu.models.backends.seq2seq import Seq2SeqBackend
from optimum_gen_hpu.models.lora.bank import LoraRows
from optimum_gen_hpu.models.media import Media, pack_media
from optimum_gen_hpu.models.patches.head import HeadTap
from optimum_gen_hpu.runtime import PassCounters
from optimum_gen_hpu.runtime.device import Readback, Runtime
from optimum_gen_hpu.runtime.graphs import GraphCache
from optimum_gen_hpu.runtime.kernels import without_autocast
from optimum_gen_hpu.sampling.beams import advance_beams
from optimum_gen_hpu.sampling.draw import UniformStream, top_logprobs
from optimum_gen_hpu.sampling.finish import SamplerKind, finish_pass
from optimum_gen_hpu.sampling.hooks import GRAMMAR, TOTAL, Hooks, StageTimer
from optimum_gen_hpu.sampling.masks import MaskBuffers, Masks
from optimum_gen_hpu.sampling.rows import Row, Variant
from optimum_gen_hpu.sampling.state import State
from optimum_gen_hpu.sampling.stop_strings import StopAutomaton

from .passes import Passes, PrefillKind, score_chunks
from .plans import CacheSize, Prefill, Step
from .results import Kept, PendingCandidates, PendingCheck, PendingTokens, SamplerOutputs


@dataclass(frozen=True)
class Launch:
    """How to run a pass."""

    wrapper_kwargs: dict[str, Any]  # for the graph wrapper
    counters: PassCounters
    model_options: ModelOptions = field(default_factory=ModelOptions)
    sample_in_graph: bool = True
    lora: LoraRows | None = None  # in the order of the pass's rows


class Draw(NamedTuple):
    """One row of the logits to sample from."""

    slot: int
    generated: int  # the fewest new tokens that the sequence has by now


class Sampling(NamedTuple):
    """A plan for the sampler. It follows the forward pass that filled the same `rows` and `width`."""

    draws: Sequence[Draw]
    rows: int
    width: int
    variant: Variant
    longest: int  # the most tokens that a history may hold afterwards
    logprobs: bool = False
    kept: Kept = Kept()


def cache_bytes(runtime: Runtime, backend: ModelBackend, size: CacheSize) -> int:
    with runtime.launch():
        per_token = sum(shape.bytes_per_token for shape in backend.cache_shapes)
    return size.tokens * per_token + state_bytes(backend, size.slots)


def state_bytes(backend: ModelBackend, slots: int) -> int:
    """Of recurrent layers, with the spare slot."""
    return (slots + 1) * sum(shape.bytes for shape in backend.state_shapes.values())


def _pass_key(key: Hashable, launch: Launch) -> Hashable:
    return key, launch.lora.kind if launch.lora else None


class ModelRunner:
    """One KV cache, with its slots' state and the graphs that use them."""

    one_rank_samples = False  # or else each rank of a sharded model chooses the same tokens

    def __init__(
        self,
        runtime: Runtime,
        backend: ModelBackend,
        size: CacheSize,
        graph_limit: int | None = None,
        state: State | None = None,
    ) -> None:
        """A draft model's is given the `state` of the model that it drafts for."""
        self._graph_limit = graph_limit
        self.draft: ModelRunner | None = None
        self.runtime = runtime
        self.backend = backend
        self.size = size
        self.bytes = cache_bytes(runtime, backend, size)
        if self.bytes > runtime.free_memory():
            raise MemoryError(
                f"A KV cache of {size.tokens:,} tokens needs {self.bytes / 2**30:.2f} GiB, but only "
                f"{runtime.free_memory() / 2**30:.2f} GiB is free. Use fewer rows or fewer tokens."
            )
        with runtime.launch():
            self.state = state or State(runtime, size.slots, size.capacity)
            self._passes = Passes(backend, size, self.state, runtime.device, self.one_rank_samples)
        self.cache = self._passes.cache
        # By block: the leading tokens that `draft` has stored too.
        self.drafted = np.zeros(size.blocks or size.slots, np.int64)
        self._logits: dict[int, Tensor] = {}  # by number of positions
        self._masks = MaskBuffers(runtime, backend.logits_size)
        self._uniforms: dict[int, UniformStream] = {}  # by slot
        self.graphs = GraphCache(runtime.device, graph_limit)  # of forward passes
        self.other_graphs = GraphCache(runtime.device, graph_limit)

    def drop_graphs(self) -> None:
        self.graphs.clear()
        self.other_graphs.clear()
        if self.draft is not None:
            self.draft.drop_graphs()

    def draft_runner(self, backend: ModelBackend) -> "ModelRunner":
        """A draft model's cache, with the same blocks and slots. Only the latest is kept."""
        if self.draft is None or self.draft.backend is not backend:
            with self.runtime.launch():  # destroying a graph would end another thread's capture
                self.draft = None
            self.drafted[:] = 0
            self.draft = ModelRunner(self.runtime, backend, self.size, self._graph_limit, self.state)
        return self.draft

    @property
    def bytes_held(self) -> int:
        return self.bytes + (self.draft.bytes if self.draft else 0)

    @property
    def other_graphs_held(self) -> int:
        """All but those of the model's forward passes."""
        draft = self.draft
        return len(self.other_graphs) + (len(draft.graphs) + len(draft.other_graphs) if draft else 0)

    def drop_lora_graphs(self) -> None:
        """They keep their bank alive."""
        self.graphs.discard(lambda key: key[1] is not None)

    def history_bucket(self, length: int) -> int:
        return self.state.history_bucket(length)

    def insert(
        self, rows: dict[int, Row], variant: Variant, idle: Sequence[int] = (), padding: int = 0
    ) -> None:
        """`rows` is by slot, and the `idle` slots are emptied. `padding` fills the upload's bucket."""
        slots = [*rows, *idle, *[self.state.spare_slot] * padding]
        for slot, row in rows.items():
            self._uniforms[slot] = UniformStream(row.seed)
        with self.runtime.launch():
            self.state.insert(slots, [rows.get(slot) for slot in slots], variant)

    def release(self, slot: int) -> None:
        """Stop a row that later passes still include."""
        with self.runtime.launch():
            self.state.release(slot)

    def use_stop_strings(self, automaton: StopAutomaton) -> None:
        with self.runtime.launch():
            self.state.load_automaton(automaton)

    def copy_blocks(self, copy: BlockCopy | BlockMoves, launch: Launch) -> None:
        if isinstance(copy, BlockCopy):
            body = self.cache.copy_block
            numbers = np.array(copy, np.int64)
        else:
            body = self.cache.move_blocks
            numbers = np.full((2, MOVES_AT_ONCE), self.size.blocks, np.int64)  # the spare block, onto itself
            numbers[:, : len(copy.sources)] = copy
        with self.runtime.launch():
            self._run_other(body.__name__, body, [torch.from_numpy(numbers)], launch)

    def encode(self, inputs: Tensor, visible: Tensor, encoded: bool, lora: LoraRows | None = None) -> None:
        """Fill the first slots' cross-attention buffers from bucketed host tensors. Never captured."""
        assert isinstance(self.backend, Seq2SeqBackend) and self._passes.source is not None
        with self.runtime.launch():
            fill = functools.partial(self.backend.fill_source, self._passes.source, encoded=encoded)
            body, extras = lora.attach(fill, len(inputs)) if lora else (fill, [])
            body(*map(self.runtime.upload, [*extras, inputs, visible]))

    def prefill(
        self,
        plan: Prefill,
        launch: Launch,
        targets: Sequence[int],
        rows: int,
        embeds: Tensor | None = None,
        media: Sequence[Media | None] = (),
    ) -> PendingCheck:
        """A last chunk's logits go to its row among `targets`, of the `rows` that will be sampled.

        A plan without chunks changes nothing, and only compiles its recipes. `media` is by chunk.
        """
        parts = [
            (given, chunk.start, len(chunk.tokens)) for given, chunk in zip(media, plan.chunks, strict=False)
        ]
        with self.runtime.launch():
            extras = pack_media(parts, plan.shape.rows, plan.shape.width, self.backend.windows_read)
            if embeds is not None:
                extras["inputs_embeds"] = embeds
            tap = HeadTap() if plan.scores else None
            # A replay would run no Python, and so leave the tap empty.
            wrapper_kwargs = launch.wrapper_kwargs if tap is None else {"bypass_hpu_graphs": True}
            shape = plan.shape
            is_paced = bool(wrapper_kwargs.get("bypass_hpu_graphs")) and self.backend.needs_pacing(
                shape.rows * shape.width, shape.rows * shape.length
            )
            kind = PrefillKind(
                shape, launch.model_options, plan.is_last, not plan.chunks, is_paced, tuple(extras)
            )
            packed = self._passes.pack_prefill(plan, [given.shift if given else 0 for given in media])
            inputs = [torch.from_numpy(packed), *extras.values()]
            forward = functools.partial(self._passes.prefill, kind, tap)
            key = kind, *(values.shape for values in extras.values())
            outputs = self._run_pass(key, forward, inputs, plan.shape.rows, launch, wrapper_kwargs)
            check = PendingCheck(self.runtime.start_read([outputs["finite"]]))
            if plan.is_last:
                self._place_logits(outputs["logits"], targets or [0], rows)
            if tap is not None:
                check.tiles = list(score_chunks(self.runtime, tap, plan.chunks))
                check.targets = [len(chunk.targets) for chunk in plan.chunks]
            return check

    def step(self, plan: Step, launch: Launch) -> None:
        """Feed each active row its newest token and, at a width above 1, its drafts."""
        shape = plan.shape
        with self.runtime.launch():
            logits = self.logits_buffer(shape.rows * shape.width if plan.draft is None else shape.rows)
            forward = functools.partial(self._passes.step, shape, launch.model_options, logits)
            inputs = [torch.from_numpy(array) for array in self._passes.pack_step(plan)]
            if plan.draft is None:
                forward = functools.partial(forward, None)
            else:
                inputs.insert(0, torch.from_numpy(np.array([plan.draft], np.int64)))
            key = shape, launch.model_options
            self._run_pass(key, forward, inputs, shape.rows, launch, launch.wrapper_kwargs)

    def rehearse(self, step: Step, sampling: Sampling, launch: Launch) -> None:
        """Capture a step that may come later. It draws nothing, and what it stores is stored again."""
        if launch.wrapper_kwargs.get("bypass_hpu_graphs"):
            return
        if _pass_key((step.shape, launch.model_options), launch) not in self.graphs:
            self.step(step, launch)
        if launch.sample_in_graph and self.sampler_kind(sampling) not in self.other_graphs:
            self.sample(sampling._replace(draws=[]), launch)

    def start_reading_drafts(self, count: int) -> Readback:
        """Every slot's, for the masks of the step that checks them."""
        with self.runtime.launch():
            return self.runtime.start_read([self.state.all_drafts(count).int()])

    def sample(
        self, plan: Sampling, launch: Launch, hooks: Hooks | None = None, masks: Masks | None = None
    ) -> PendingTokens:
        """It is captured if the forward pass was, unless Python has to run inside it."""
        kind = self.sampler_kind(plan)
        timer = StageTimer(self.runtime, launch.counters)
        if masks and hooks and hooks.timed:
            timer.seconds |= dict.fromkeys((GRAMMAR, TOTAL), masks.seconds)
        with self.runtime.launch():
            logits = self.logits_buffer(plan.rows * plan.width)
            allowed = self._masks.load(plan.rows * plan.width, masks) if plan.variant.masked else None
            # The step in flight may have had its drafts accepted, and this one has drafts too.
            arrays = self.pack_draws(plan, plan.variant.drafts + plan.width)
            # Graphs keep their bodies, so a body must not refer back to this object.
            body = functools.partial(finish_pass, self.state, kind, logits, allowed)
            kept = hooks.keeping_autocast(self.runtime.device) if hooks else Hooks()
            body = functools.partial(body, kept, timer if kept.timed else None)
            outputs = self.run_sampler(kind, body, arrays, launch, is_plain=hooks is None)
            tokens = outputs.pop("tokens")
            if plan.logprobs:
                outputs["logprobs"], outputs["top_ids"] = top_logprobs(logits, tokens[:, 0])
            outputs["logits"] = logits
            return PendingTokens(SamplerOutputs(self.runtime, outputs, plan.kept), timer.seconds)

    def advance_beams(self, plan: Sampling, launch: Launch) -> PendingCandidates:
        """Takes the sampler's place in beam search."""
        kind = self.sampler_kind(plan)
        candidates = plan.variant.candidates
        with self.runtime.launch():
            logits = self.logits_buffer(plan.rows * plan.width)
            arrays = self.pack_draws(plan, candidates, per_token=candidates)
            body = functools.partial(advance_beams, self.state, kind, logits)
            outputs = self.run_sampler(kind, body, arrays, launch)
            return PendingCandidates(SamplerOutputs(self.runtime, outputs, plan.kept))

    def sampler_kind(self, plan: Sampling) -> SamplerKind:
        history_width = self.history_bucket(plan.longest) if plan.variant.scores_need_history else 0
        return SamplerKind(plan.rows, plan.width, plan.variant, history_width)

    def run_sampler(
        self,
        key: Hashable,
        body: Callable[..., dict[str, Tensor]],
        arrays: Sequence[np.ndarray],
        launch: Launch,
        is_plain: bool = True,
    ) -> dict[str, Tensor]:
        with without_autocast():
            if is_plain and launch.sample_in_graph:
                outputs = self._run_other(key, body, list(map(torch.from_numpy, arrays)), launch)
            else:
                outputs = body(*map(self.runtime.start_upload, arrays))
        self.runtime.flush()
        return dict(outputs)

    def _run_pass(
        self,
        key: Hashable,
        body: Callable[..., Any],
        inputs: Sequence[Tensor],
        rows: int,
        launch: Launch,
        wrapper_kwargs: dict[str, Any],
    ) -> Any:
        lora = launch.lora
        body, extras = lora.attach(body, rows) if lora else (body, [])
        return self.graphs.run(
            _pass_key(key, launch), body, [*extras, *inputs], wrapper_kwargs, launch.counters
        )

    def _run_other(
        self, key: Hashable, body: Callable[..., Any], inputs: Sequence[Tensor], launch: Launch
    ) -> Any:
        counted = PassCounters()
        output = self.other_graphs.run(key, body, inputs, launch.wrapper_kwargs, counted)
        launch.counters.other_captures += counted.graph_captures
        return output

    def logits_buffer(self, positions: int) -> Tensor:
        """One for all graphs of that size. Otherwise each would keep [positions, V] of its own."""
        if positions not in self._logits:
            size = positions, self.backend.logits_size
            self._logits[positions] = torch.zeros(size, dtype=torch.float32, device=self.runtime.device)
            self.runtime.flush()
        return self._logits[positions]

    def _place_logits(self, logits: Tensor, targets: Sequence[int], rows: int) -> None:
        """Padding rows write the last real row's logits once more."""
        buffer = self.logits_buffer(rows)
        sources = np.minimum(np.arange(len(logits)), len(targets) - 1)
        index = self.runtime.start_upload(np.stack([sources, np.array(targets, np.int64)[sources]]))
        buffer.index_copy_(0, index[1], logits.index_select(0, index[0]))

    def pack_draws(self, plan: Sampling, count: int, per_token: int = 1) -> list[np.ndarray]:
        """The draws, and for a variant that samples, each row's next `count` pairs of random numbers."""
        packed = np.zeros((plan.rows, 2), np.int64)
        packed[:, 0] = self.state.spare_slot
        if plan.draws:
            packed[: len(plan.draws)] = plan.draws
        if not plan.variant.sample:
            return [packed]
        uniforms = np.zeros((plan.rows, count, 2), np.float32)
        for row, draw in enumerate(plan.draws):
            uniforms[row] = self._uniforms[draw.slot].take(draw.generated * per_token, count)
        return [packed, uniforms]
