"""Before a model's first answer: do the card's kernels and graphs give what the model's own code does?

A few tokens go through a small runner, as a request's would. If they come out wrong, or something raises,
speed-ups are turned off until they come out right.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from optimum_gen_hpu.cache.copies import PageMoves
from optimum_gen_hpu.cache.storage import VALUES
from optimum_gen_hpu.errors import PLEASE_REPORT, Notices, Refusal
from optimum_gen_hpu.models.backends.base import Batch, ModelBackend, Speedup
from optimum_gen_hpu.models.backends.seq2seq import Seq2SeqBackend
from optimum_gen_hpu.models.families import rank_count, without_adapter_names
from optimum_gen_hpu.models.inspect.reference import LENGTH, Reference
from optimum_gen_hpu.models.patches.overrides import Overrides
from optimum_gen_hpu.runtime import PassCounters
from optimum_gen_hpu.runtime.collectives import all_reduce
from optimum_gen_hpu.runtime.device import Readback, Runtime
from optimum_gen_hpu.runtime.failures import DeviceOutOfMemoryError, explaining_out_of_memory, recover
from optimum_gen_hpu.runtime.kernels import attention_with_statistics
from optimum_gen_hpu.runtime.tracing import end_region
from optimum_gen_hpu.sampling.draw import uniforms
from optimum_gen_hpu.sampling.rows import Row, Variant

from .plans import CacheSize, Chunk, Draw, Prefill, Sampling, Shape, Step, StepRow, Tier
from .prefill_shapes import unpadded
from .results import PendingPrefill, PendingTokens
from .runner import Launch, ModelRunner

_PROMPTS = 4, 3  # the lengths of the reference's two sequences before their steps
_SEQUENCES = 0, 1, 1  # by row. The last row samples, so only its tokens are judged.
_ROWS = len(_SEQUENCES)
_FIRST_CHUNK = 2  # tokens
_BLOCK_SIZE = 4
_BLOCKS_PER_ROW = LENGTH // _BLOCK_SIZE
_TIERS = Tier(1, _ROWS), Tier(2, 2)  # so that each way to read a block is tried
_TILE = 128  # queries, keys and a head's size, in the check of softmax sums
_LOG_TOLERANCE = 0.1  # a few steps of bfloat16, at those scores
# The values of tokens that are not there. If attention reads any, no tolerance for rounding hides it.
_JUNK = 256.0
# The sampled row is given these weights for its first tokens. Top-k drops the last, and top-p the one before.
_WEIGHTS = np.array([0.3, 0.4, 0.2, 0.1])
_SAMPLED = Row((), 0, LENGTH, temperature=1.0, top_k=3, top_p=0.7, seed=(5,))
_SHARE_OF_FIRST = 3 / 7
_VARIANT = Variant(sample=True, truncate=True)


def self_check(
    runtime: Runtime, backend: ModelBackend, launch: Launch, is_paged: bool, notices: Notices
) -> None:
    """Adds to `backend.turned_off`. Raises Refusal if it fails whatever is turned off.

    Each rank of a sharded model must call it. What has passed, or any part of it, is not checked again.
    """
    covered = _covered(backend, launch, is_paged)
    if backend.model.device.type == "meta" or backend.needs.exact_passes:
        return
    if any(covered <= passed for passed in backend.passed_checks):
        return
    settings = launch.model_options, covered
    if settings in backend.failed_checks:
        raise Refusal(backend.failed_checks[settings])
    with runtime.launch(), without_adapter_names(backend.model):
        reference = backend.reference(_PROMPTS)
        faults: list[str | None] = []

        def find_fault() -> str | None:
            faults.append(_find_fault(runtime, backend, reference, launch, is_paged))
            return faults[-1]

        fault = find_fault() and find_fault()  # else one that passes by itself is blamed on a kernel
        given_up = _step_down(backend, list(_in_use(backend, launch, is_paged)), find_fault) if fault else []
    if fault and not given_up:
        fault = faults[-1] or fault
        kind, _, message = fault.partition(": ")
        if kind == DeviceOutOfMemoryError.__name__:  # it was only probable, until nothing else helped
            raise DeviceOutOfMemoryError(message)
        backend.failed_checks[settings] = f"it fails the self-check, with no kernel or graph too ({fault})"
        raise Refusal(backend.failed_checks[settings])
    if fault:
        model = backend.model
        names = " and ".join(speedup.value for speedup in given_up)
        notices.say(
            f"the self-check of {model.config.model_type} in {model.dtype} failed in {runtime.mode} mode "
            f"({fault}), so the model runs without {names}, which is slower. {PLEASE_REPORT}."
        )
    backend.passed_checks.add(_covered(backend, launch, is_paged))


def without_failed_graphs(launch: Launch, backend: ModelBackend) -> Launch:
    if Speedup.GRAPHS in backend.turned_off:
        return launch.uncaptured()
    if Speedup.SAMPLER_GRAPH in backend.turned_off:
        return dataclasses.replace(launch, sample_in_graph=False)
    return launch


def _covered(backend: ModelBackend, launch: Launch, is_paged: bool) -> frozenset[Speedup | str]:
    return frozenset(["a paged cache" if is_paged else "a dense cache", *_in_use(backend, launch, is_paged)])


def _in_use(backend: ModelBackend, launch: Launch, is_paged: bool) -> Iterator[Speedup]:
    launch = without_failed_graphs(launch, backend)
    options = launch.model_options
    narrows_softmax = options.attn_softmax_bf16 and not options.use_flash_attention  # in ordinary ops
    is_wanted = {
        Speedup.NORM: options.use_fused_rms_norm and Speedup.NORM in backend.speedups,
        Speedup.ROTARY: options.use_fused_rope and Speedup.ROTARY in backend.speedups,
        Speedup.STATISTICS: not narrows_softmax and Speedup.STATISTICS in backend.speedups,
        Speedup.ATTENTION: not narrows_softmax and Speedup.ATTENTION in backend.speedups,
        Speedup.BLOCKS: is_paged and backend.attends_by_blocks,
        Speedup.SHARED_CACHE: is_paged and backend.sharing_ranks > 1,
        Speedup.PREFILL_GRAPHS: launch.captures
        and bool(launch.prefill_tokens)
        and not backend.needs.exact_prompts,
        Speedup.SAMPLER_GRAPH: launch.captures and launch.sample_in_graph,
        Speedup.GRAPHS: launch.captures,
    }
    for speedup in Speedup:
        if is_wanted.get(speedup, speedup in backend.speedups) and speedup not in backend.turned_off:
            yield speedup


def _step_down(
    backend: ModelBackend, in_use: Sequence[Speedup], find_fault: Callable[[], str | None]
) -> list[Speedup]:
    """Turn off one more until no fault is left, then try each earlier one again. Returns what stays off."""
    before = backend.turned_off

    def passes_without(speedups: Sequence[Speedup]) -> bool:
        with Overrides() as overrides:
            overrides.attribute(backend, "turned_off", {*before, *speedups})
            return not find_fault()

    counts = range(1, len(in_use) + 1)
    off = next((list(in_use[:count]) for count in counts if passes_without(in_use[:count])), [])
    for earlier in off[:-1]:
        if passes_without(fewer := [speedup for speedup in off if speedup is not earlier]):
            off = fewer
    before.update(off)
    return off


def _find_fault(
    runtime: Runtime, backend: ModelBackend, reference: Reference, launch: Launch, is_paged: bool
) -> str | None:
    def forward(own: Callable[..., Tensor | None], batch: Batch, *rest: object) -> Tensor | None:
        reference.begin_pass(sequences, batch.positions)
        return own(batch, *rest)

    launch = without_failed_graphs(dataclasses.replace(launch, counters=PassCounters()), backend)
    try:
        sequences = runtime.upload(np.array(_SEQUENCES, np.int64)[:, None])
        in_use = set(_in_use(backend, launch, is_paged))
        trial = functools.partial(_Trial, runtime, backend, reference, launch, is_paged)
        with explaining_out_of_memory(), reference.comparing(backend.model), Overrides() as overrides:
            overrides.around(backend, "forward", forward)
            # This goes first, so that the trial's wait for the device serves both.
            statistics = _StatisticsTrial(runtime, backend) if Speedup.STATISTICS in in_use else None
            fault = trial(captures_prefill=False).run()
            if not fault and Speedup.SHARED_CACHE in in_use:
                fault = trial(captures_prefill=False, ranks=backend.sharing_ranks).run()
            # Larger passes than these have Intel's op for experts in their graphs.
            overrides.attribute(backend, "turned_off", backend.turned_off | {Speedup.EXPERT_PRODUCTS})
            if not fault and in_use & {Speedup.PREFILL_GRAPHS, Speedup.EXPERT_PRODUCTS}:
                fault = trial(captures_prefill=Speedup.PREFILL_GRAPHS in in_use).run()
            fault = fault or (statistics.judge() if statistics else None)
    except Exception as error:  # a kernel can fail in any way
        fault = recover(error)
    if (
        rank_count(backend.model) > 1
        and all_reduce(runtime.upload(np.array([bool(fault)], np.float32))).item()
    ):
        return fault or "on another rank"
    return fault


class _StatisticsTrial:
    """The logits may not show a fault: a factor in all softmax sums cancels unless they meet unfused ones."""

    def __init__(self, runtime: Runtime, backend: ModelBackend) -> None:
        rng = np.random.default_rng(0)
        query, keys = (
            rng.integers(-8, 9, (1, heads, _TILE, _TILE)).astype(np.float32) / 4 for heads in (4, 2)
        )
        scale = _TILE**-0.5
        scores = query @ keys.repeat(2, axis=1).swapaxes(2, 3) * scale
        self._expected = np.log(np.exp(scores).sum(3, keepdims=True))
        tensors = [runtime.upload(values).to(backend.model.dtype) for values in (query, keys, keys)]
        _, largest, total = attention_with_statistics(
            tensors[0], tensors[1], tensors[2], None, scale, backend.has_wide_scores
        )
        self._found = runtime.start_read([largest + total.log()])

    def judge(self) -> str | None:
        (found,) = self._found.wait()
        is_right = np.allclose(found, self._expected, rtol=0, atol=_LOG_TOLERANCE)
        return None if is_right else "its softmax sums are wrong"


class _Trial:
    """Each pass's logits are kept, and then replaced, so that the sampler's right choices are known."""

    def __init__(
        self,
        runtime: Runtime,
        backend: ModelBackend,
        reference: Reference,
        launch: Launch,
        is_paged: bool,
        captures_prefill: bool,
        ranks: int = 1,
    ) -> None:
        self._captures_prefill = captures_prefill
        self._reference = reference
        self._launch = launch
        source_length = LENGTH if isinstance(backend, Seq2SeqBackend) else 0
        size = CacheSize(_ROWS, LENGTH, source_length=source_length)
        self._blocks = [[row] for row in range(_ROWS)]
        if is_paged:
            size = size._replace(
                blocks=_ROWS * _BLOCKS_PER_ROW + 1, block_size=_BLOCK_SIZE * ranks, ranks=ranks
            )
            self._blocks = np.arange(size.blocks - 1).reshape(_ROWS, -1).tolist()  # the last one stays free
        self._runner = ModelRunner(runtime, backend, size)
        for layer in self._runner.cache.layers:
            for values in layer[VALUES:]:
                values.fill_(_JUNK)
            end_region()
        self._texts = [reference.sequences[sequence] for sequence in _SEQUENCES]
        self._prompts = [_PROMPTS[sequence] for sequence in _SEQUENCES]
        # Nothing is waited for until all is launched, as in a call that runs ahead of the device.
        self._prefills: list[PendingPrefill] = []
        self._logits: list[Readback] = []  # after each pass
        self._choices: list[tuple[PendingTokens, list[int]]] = []  # each with the right tokens

    def run(self) -> str | None:
        """What went wrong, or None."""
        runner = self._runner
        backend = runner.backend
        self._prefill()
        whole_rows = Shape(_ROWS, length=LENGTH)
        shape = whole_rows
        if runner.size.blocks and backend.attends_by_blocks:
            shape = Shape(_ROWS, blocks=runner.size.blocks, in_place=True, tiers=_TIERS)
        self._step(shape)
        self._step(shape)
        if shape.in_place:
            self._move_first_blocks()
        self._step(shape)
        self._step(whole_rows)  # an engine reads a single short row so
        return self._judge()

    def _judge(self) -> str | None:
        chosen = [(pending.wait().tokens, wanted) for pending, wanted in reversed(self._choices)]
        for prefill in self._prefills:
            prefill.wait()
        logits = [torch.from_numpy(readback.wait()[0][:2]) for readback in self._logits]  # the greedy rows'
        # The replays are judged apart, or else the passes before them would halve their error.
        for passes, what in ((range(2), "prefill and a first step"), (range(2, 5), "later steps")):
            places = [row * LENGTH + _PROMPTS[row] - 1 + number for number in passes for row in range(2)]
            if not self._reference.agrees(torch.cat([logits[number] for number in passes]), places):
                return f"the logits of {what} differ from the model's own"
        for rows, wanted in chosen:
            if [[token.id for token in row] for row in rows] != [[id_] for id_ in wanted]:
                return "the sampler chose other tokens than it should"
        return None

    def _prefill(self) -> None:
        runner = self._runner
        rows = [Row(text[:end], end, LENGTH) for text, end in zip(self._texts, self._prompts, strict=True)]
        rows[-1] = dataclasses.replace(_SAMPLED, history=rows[-1].history, positions=rows[-1].positions)
        runner.insert(dict(enumerate(rows)), _VARIANT)
        if isinstance(runner.backend, Seq2SeqBackend):
            runner.encode(*runner.backend.example_source(_ROWS))
        launch = self._launch if self._captures_prefill else self._launch.uncaptured()
        # Lazy mode captures no later chunk, so there only a whole prompt gets its logits from a graph.
        has_hpu_graph = self._captures_prefill and runner.runtime.mode == "lazy"
        for plan in self._prefill_plans(rows, may_cut=not has_hpu_graph):
            if has_hpu_graph:  # a replay is reported to go wrong once a second shape has been captured
                for shape in (plan.shape, plan.shape._replace(width=LENGTH)):
                    runner.prefill(plan._replace(chunks=[], shape=shape), launch)
            self._prefills.append(runner.prefill(plan, launch))
        self._sample(self._launch.uncaptured())

    def _prefill_plans(self, rows: Sequence[Row], may_cut: bool) -> Iterator[Prefill]:
        backend = self._runner.backend
        is_exact = backend.needs.exact_prompts
        is_cut = may_cut and backend.takes_chunks and not is_exact
        for start, end in [(0, _FIRST_CHUNK), (_FIRST_CHUNK, None)] if is_cut else [(0, None)]:
            chunks = [
                Chunk(slot, self._blocks[slot], row.history[start:end], start, end is None)
                for slot, row in enumerate(rows)
            ]
            later = Shape(_ROWS, max(_PROMPTS), LENGTH, tile=_FIRST_CHUNK, common=_FIRST_CHUNK)
            plans = [Prefill(chunks, later if start else Shape(_ROWS, max(_PROMPTS)), end is None)]
            yield from (plan._replace(batch_rows=_ROWS) for plan in (unpadded(chunks) if is_exact else plans))

    def _step(self, shape: Shape) -> None:
        positions = [prompt + len(self._logits) - 1 for prompt in self._prompts]
        rows = [StepRow(slot, self._blocks[slot], at, at) for slot, at in enumerate(positions)]
        self._runner.step(Step(rows, shape), self._launch)
        self._sample(self._launch)

    def _move_first_blocks(self) -> None:
        """One takes the place that the other leaves."""
        first, second = self._blocks[:2]
        places = [second[0], self._runner.size.blocks - 1]
        self._runner.copy_blocks(PageMoves([first[0], second[0]], places), self._launch)
        first[0], second[0] = places

    def _sample(self, launch: Launch) -> None:
        runner = self._runner
        generated = len(self._logits)
        buffer = runner.logits_buffer(_ROWS)
        self._logits.append(runner.runtime.start_read([buffer]))
        # A sequence that has reached its end is given its first token.
        wanted = [self._texts[row][(self._prompts[row] + generated) % LENGTH] for row in range(2)]
        planted = np.full(buffer.shape, -20.0, np.float32)
        planted[range(2), wanted] = 0
        planted[2, : len(_WEIGHTS)] = np.log(_WEIGHTS)
        wanted.append(int(uniforms(_SAMPLED.seed, generated + 1)[-1, 1] > _SHARE_OF_FIRST))
        buffer.copy_(torch.from_numpy(planted), non_blocking=True)
        plan = Sampling([Draw(slot, generated) for slot in range(_ROWS)], _ROWS, 1, _VARIANT, LENGTH)
        self._choices.append((runner.sample(plan, launch), wanted))
