"""The device side of generation: insert rows, run forward passes, sample.

Every method only launches work. The host learns what happened from a `ResultQueue`, when it chooses to.
A forward pass leaves its logits in a buffer that the sampler's own graph reads, so neither graph depends
on the other's variants.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from optimum_gen_hpu.cache.copies import Copy
from optimum_gen_hpu.models.backends.base import ModelBackend, ModelOptions
from optimum_gen_hpu.models.backends.seq2seq import Seq2SeqBackend
from optimum_gen_hpu.models.lora.bank import LoraBank, LoraRows
from optimum_gen_hpu.models.patches.head import HeadTap
from optimum_gen_hpu.runtime import PassCounters
from optimum_gen_hpu.runtime.compiled import Repeated
from optimum_gen_hpu.runtime.device import Readback, Runtime
from optimum_gen_hpu.runtime.graphs import CapturePolicy, GraphCache
from optimum_gen_hpu.runtime.kernels import without_autocast
from optimum_gen_hpu.sampling.beams import advance_beams
from optimum_gen_hpu.sampling.draw import UniformStream, top_logprobs
from optimum_gen_hpu.sampling.finish import SamplerKind, finish_pass
from optimum_gen_hpu.sampling.hooks import GRAMMAR, TOTAL, Hooks, StageTimer
from optimum_gen_hpu.sampling.masks import MaskBuffers, allow_only
from optimum_gen_hpu.sampling.rows import Row, Variant
from optimum_gen_hpu.sampling.state import State
from optimum_gen_hpu.sampling.stop_strings import StopAutomaton
from optimum_gen_hpu.text.grammars.matcher import MaskedRow, fill_masks

from .copier import Copier
from .passes import Passes, PrefillKind, layout_of, score_chunks
from .plans import CacheSize, Prefill, Sampling, Step
from .results import PendingPrefill, PendingTokens

T = TypeVar("T")


@dataclass(frozen=True)
class Launch:
    """How to run a pass."""

    policy: CapturePolicy
    counters: PassCounters = field(default_factory=PassCounters)
    model_options: ModelOptions = field(default_factory=ModelOptions)
    sample_in_graph: bool = True
    # The most tokens of a prefill that an engine captures. With None, the policy alone decides.
    prefill_tokens: int | None = None

    @property
    def captures(self) -> bool:
        return self.policy.captures

    def uncaptured(self) -> "Launch":
        return replace(self, policy=CapturePolicy(captures=False))


class _PassKey(NamedTuple):
    """All that decides the ops of a forward pass."""

    kind: Hashable
    loras: tuple[LoraBank, int, bool] | None  # the bank, the lines read, and whether the rows share them


def cache_bytes(runtime: Runtime, backend: ModelBackend, size: CacheSize) -> int:
    with runtime.launch():
        shapes = backend.cache_shapes
    own = (size.blocks or size.slots) * layout_of(shapes, size).block_bytes(shapes)
    source = size.slots * size.source_length * sum(shape.bytes_per_token for shape in shapes)
    return own + source + size.state_lines.total * backend.state_bytes


class ModelRunner:
    """One KV cache, with its slots' state and the graphs that use them."""

    def __init__(
        self,
        runtime: Runtime,
        backend: ModelBackend,
        size: CacheSize,
        *,
        graph_limit: int | None = None,
        state: State | None = None,
        one_rank_samples: bool = False,
    ) -> None:
        """A draft model's runner is given the `state` of the model that it drafts for.

        Unless `one_rank_samples`, each rank of a sharded model chooses the same tokens.
        """
        self.lora_bank: LoraBank | None = None  # the one that plans' `loras` refer to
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
            self._passes = Passes(backend, size, self.state, runtime.device, one_rank_samples)
        self.cache = self._passes.cache
        self.copier = Copier(runtime, self.cache)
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
            size = self.size.for_draft_model()
            self.draft = ModelRunner(
                self.runtime, backend, size, graph_limit=self._graph_limit, state=self.state
            )
        return self.draft

    @property
    def bytes_held(self) -> int:
        return self.bytes + (self.draft.bytes if self.draft else 0)

    @property
    def other_graphs_held(self) -> int:
        """All but those of the model's forward passes."""
        draft = self.draft
        return len(self.other_graphs) + (len(draft.graphs) + len(draft.other_graphs) if draft else 0)

    def replace_lora_bank(self, bank: LoraBank | None) -> None:
        """Drop the graphs that hold the old bank's weights, so that those can be freed."""
        self.runtime.synchronize()
        with self.runtime.launch():
            self.graphs.discard(lambda key: key.loras is not None)
            self.lora_bank = bank

    def insert(
        self, rows: Mapping[int, Row], variant: Variant, idle: Sequence[int] = (), padding: int = 0
    ) -> None:
        """`rows` is by slot, and the `idle` slots are emptied. `padding` fills the upload's bucket."""
        slots = [*rows, *idle, *[self.state.spare_slot] * padding]
        for slot, row in rows.items():
            self._uniforms[slot] = UniformStream(row.seed)
        with self._changing_histories():
            self.state.insert(slots, [rows.get(slot) for slot in slots], variant)

    def allocate_all_histories(self) -> None:
        """Then their table never grows, and no graph has to be captured again."""
        with self._changing_histories():
            self.state.histories.allocate(in_full=True)

    @contextlib.contextmanager
    def _changing_histories(self) -> Iterator[None]:
        with self.runtime.launch():
            before = self.state.histories.version
            try:
                yield
            finally:
                if self.state.histories.version != before:
                    self.runtime.synchronize()  # the graphs that hold the old table may still be running
                    self.other_graphs.clear()
                    if self.draft is not None:
                        self.draft.drop_graphs()

    def release(self, slot: int) -> None:
        """Stop a row that later passes still include."""
        with self.runtime.launch():
            self.state.release(slot)

    def use_stop_strings(self, automaton: StopAutomaton) -> None:
        with self.runtime.launch():
            self.state.load_automaton(automaton)

    def copy_blocks(self, copy: Copy, launch: Launch) -> None:
        with self.runtime.launch():
            self.copier.run(copy, functools.partial(self._run_other, launch=launch))

    def encode(self, inputs: Tensor, visible: Tensor, encoded: bool, loras: LoraRows | None = None) -> None:
        """Fill the first slots' cross-attention buffers from bucketed host tensors. Never captured."""
        assert isinstance(self.backend, Seq2SeqBackend) and self._passes.source is not None
        with self.runtime.launch():
            fill = functools.partial(self.backend.fill_source, self._passes.source, encoded=encoded)
            body, extras = self._with_loras(fill, loras, len(inputs))
            body(*map(self.runtime.upload, [*extras, inputs, visible]))

    def captures(self, plan: Prefill, launch: Launch) -> bool:
        """Never a prefill that is scored: a replay would run no Python, and so leave its tap empty."""
        if plan.scores or launch.prefill_tokens is None:
            return launch.captures and not plan.scores
        # Each HPU graph keeps its tensors, so there cannot be one for each context and each bank of LoRAs.
        is_too_varied = plan.inputs or (self.runtime.mode == "lazy" and (plan.shape.length or plan.loras))
        return launch.captures and not is_too_varied and plan.shape.tokens <= launch.prefill_tokens

    def prefill(self, plan: Prefill, launch: Launch) -> PendingPrefill:
        """The logits that follow last chunks go to the buffer that the sampler reads."""
        shape = plan.shape
        tap = HeadTap() if plan.scores else None
        captures = self.captures(plan, launch)
        is_traced = captures and self.runtime.mode == "eager"
        if is_traced and self.backend.uses_our_attention:  # one trace serves any number of tiles
            shape = shape.compiled
        with self.runtime.launch():
            # A trace runs its ops one by one too. The capture of an HPU graph cannot wait.
            is_paced = (is_traced or not captures) and self.backend.needs_pacing(
                shape.tokens, shape.rows * shape.length
            )
            kind = PrefillKind(
                shape,
                launch.model_options,
                wants_logits=plan.is_last or captures,  # an idle LM head costs less than a second graph
                rehearsal=not (plan.chunks or captures),
                is_paced=is_paced,
                extras=tuple(plan.inputs),
            )
            forward = functools.partial(self._passes.prefill, kind, tap)
            key = kind, *(values.shape for values in plan.inputs.values())
            inputs = self._passes.pack_prefill(plan)
            outputs = self._run_pass(key, forward, inputs, plan, launch if captures else launch.uncaptured())
            finite = self.runtime.start_read([outputs["finite"]])
            if plan.is_last:
                self._place_logits(outputs["logits"], plan)
            scores = [] if tap is None else list(score_chunks(self.runtime, tap, plan.chunks))
            return PendingPrefill(finite, scores, [len(chunk.scored) for chunk in plan.chunks])

    def step(self, plan: Step, launch: Launch) -> None:
        """Feed each active row its newest token and, at a width above 1, its drafts."""
        shape = plan.shape
        with self.runtime.launch():
            inputs = [torch.from_numpy(array) for array in self._passes.pack_step(plan)]
            if plan.head is not None:
                predicted = self.logits_buffer(shape.rows) if plan.head == "predict" else None
                body = functools.partial(self._passes.head_step, shape, launch.model_options, predicted)
                self._run_other((plan.head, shape, launch.model_options), body, inputs, launch)
                return
            logits = self.logits_buffer(shape.tokens if plan.draft is None else shape.rows)
            forward = functools.partial(self._passes.step, shape, launch.model_options, logits)
            if plan.draft is None:
                forward = functools.partial(forward, None)
            else:
                inputs.insert(0, torch.from_numpy(np.array([plan.draft], np.int64)))
            self._run_pass((shape, launch.model_options), forward, inputs, plan, launch)

    def rehearse(self, step: Step, sampling: Sampling, launch: Launch) -> None:
        """Capture a step that may come later. It draws nothing, and what it stores is stored again."""
        if not launch.captures:
            return
        if self._pass_key((step.shape, launch.model_options), step.loras) not in self.graphs:
            self.step(step, launch)
        if launch.sample_in_graph and self.sampler_kind(sampling) not in self.other_graphs:
            self.sample(sampling._replace(draws=[]), launch)

    def start_reading_drafts(self, count: int) -> Readback:
        """Every slot's, for the masks of the step that checks them."""
        with self.runtime.launch():
            return self.runtime.start_read([self.state.all_drafts(count).int()])

    def sample(
        self, plan: Sampling, launch: Launch, hooks: Hooks | None = None, masked: Sequence[MaskedRow] = ()
    ) -> PendingTokens:
        """It is captured if the forward pass was, unless Python has to run inside it.

        The matchers of the `masked` rows must have seen every earlier token.
        """
        if plan.variant.beams:
            return self._advance_beams(plan, launch)
        if plan.variant.needs_history:
            with self._changing_histories():
                self.state.reserve_histories(plan.draws, plan.variant.drafts + plan.width + 1)
        kind = self.sampler_kind(plan)
        timer = StageTimer(self.runtime, launch.counters)
        started = time.perf_counter()
        masks = None
        if masked or plan.allowed:
            masks = fill_masks(masked, plan.rows, plan.width, self.backend.logits_size)
            allow_only(masks, plan.allowed, plan.width)
        if masked and hooks and hooks.timed:
            timer.seconds |= dict.fromkeys((GRAMMAR, TOTAL), time.perf_counter() - started)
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
            return PendingTokens(self.runtime, outputs, plan.kept, timer.seconds)

    def _advance_beams(self, plan: Sampling, launch: Launch) -> PendingTokens:
        kind = self.sampler_kind(plan)
        candidates = plan.variant.candidates
        with self.runtime.launch():
            logits = self.logits_buffer(plan.rows * plan.width)
            arrays = self.pack_draws(plan, candidates, per_token=candidates)
            body = functools.partial(advance_beams, self.state, kind, logits)
            outputs = self.run_sampler(kind, body, arrays, launch)
            return PendingTokens(self.runtime, outputs, plan.kept, {})

    def sampler_kind(self, plan: Sampling) -> SamplerKind:
        history_width = self.state.histories.bucket(plan.longest) if plan.variant.scores_need_history else 0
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
        kind: Hashable,
        body: Callable[..., T],
        inputs: Sequence[Tensor | Repeated],
        plan: Prefill | Step,
        launch: Launch,
    ) -> T:
        body, extras = self._with_loras(body, plan.loras, plan.shape.rows)
        key = self._pass_key(kind, plan.loras)
        return self.graphs.run(key, body, [*extras, *inputs], launch.policy, launch.counters)

    def _with_loras(
        self, body: Callable[..., T], loras: LoraRows | None, rows: int
    ) -> tuple[Callable[..., T], list[Tensor]]:
        if loras is None:
            return body, []
        assert self.lora_bank is not None
        return self.lora_bank.attach(loras, body, rows)

    def _pass_key(self, kind: Hashable, loras: LoraRows | None) -> _PassKey:
        if loras is None:
            return _PassKey(kind, None)
        assert self.lora_bank is not None
        return _PassKey(kind, (self.lora_bank, loras.read_size, loras.shared))

    def _run_other(
        self, key: Hashable, body: Callable[..., T], inputs: Sequence[Tensor], launch: Launch
    ) -> T:
        counted = PassCounters()
        output = self.other_graphs.run(key, body, inputs, launch.policy, counted)
        launch.counters.other_captures += counted.graph_captures
        return output

    def logits_buffer(self, positions: int) -> Tensor:
        """One for all graphs of that size. Otherwise each would keep [positions, V] of its own."""
        if positions not in self._logits:
            size = positions, self.backend.logits_size
            self._logits[positions] = torch.zeros(size, dtype=torch.float32, device=self.runtime.device)
            self.runtime.flush()
        return self._logits[positions]

    def _place_logits(self, logits: Tensor, plan: Prefill) -> None:
        """Padding rows write the last real row's logits once more."""
        buffer = self.logits_buffer(plan.sampled_rows)
        rows = [chunk.slot if plan.batch_rows else row for row, chunk in enumerate(plan.chunks)] or [0]
        sources = np.minimum(np.arange(len(logits)), len(rows) - 1)
        index = self.runtime.start_upload(np.stack([sources, np.array(rows, np.int64)[sources]]))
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
