"""An engine on several ranks. Rank 0 schedules and samples; the others run the forward passes that it sends.

A step takes its tokens from rank 0 on the device, so the ranks cannot disagree on one. Everything that only
chooses tokens, such as a logits processor or a draft model, exists on rank 0 alone.
"""

import dataclasses
import queue
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor
from transformers import PreTrainedModel

from optimum_gen_hpu.cache.blocks import BlockCopy, BlockMoves
from optimum_gen_hpu.errors import Notices
from optimum_gen_hpu.execution.plans import CacheSize, Prefill, Step
from optimum_gen_hpu.execution.results import PendingCheck
from optimum_gen_hpu.execution.runner import Launch, ModelRunner
from optimum_gen_hpu.execution.self_check import without_failed_graphs
from optimum_gen_hpu.models.backends.base import ModelBackend, ModelOptions
from optimum_gen_hpu.models.lora.bank import Factors, LoraRows
from optimum_gen_hpu.models.media import Media
from optimum_gen_hpu.models.verified import VerifiedModel
from optimum_gen_hpu.runtime import PassCounters
from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.runtime.ranks import RankLost, Ranks
from optimum_gen_hpu.sampling.rows import Variant

from .checked_model import verified_backend
from .lora import Lora, Loras


class Setup(NamedTuple):
    """Rank 0's settings, which the other ranks use in place of their own."""

    captures: bool
    sample_in_graph: bool
    model_options: ModelOptions
    kv_cache_dtype: str
    lora_capacity: int | None


class PoolSize(NamedTuple):
    size: CacheSize
    drafts: int
    graph_bytes: int


class LoraPlace(NamedTuple):
    weights: Mapping[str, Factors]
    lines: Sequence[int]
    bank_lines: int


class Pass(NamedTuple):
    plan: Prefill | Step | BlockCopy | BlockMoves
    loras: tuple[Sequence[Sequence[int]], int] | None = None  # each row's lines, and how many are read
    media: Sequence[Media | None] = ()


class SharedRunner(ModelRunner):
    one_rank_samples = True


class LeadingRunner(SharedRunner):
    """Sends each pass before it launches its own part."""

    def __init__(self, runtime: Runtime, backend: ModelBackend, size: CacheSize, ranks: Ranks) -> None:
        super().__init__(runtime, backend, size)
        self._ranks = ranks

    def copy_blocks(self, copy: BlockCopy | BlockMoves, launch: Launch) -> None:
        with self._ranks.in_step():
            self._ranks.send(Pass(copy))
            super().copy_blocks(copy, launch)

    def prefill(
        self,
        plan: Prefill,
        launch: Launch,
        targets: Sequence[int],
        rows: int,
        embeds: Tensor | None = None,
        media: Sequence[Media | None] = (),
    ) -> PendingCheck:
        with self._ranks.in_step():
            self._ranks.send(Pass(plan, _lora_lines(launch), media))
            return super().prefill(plan, launch, targets, rows, embeds, media)

    def step(self, plan: Step, launch: Launch) -> None:
        with self._ranks.in_step():
            self._ranks.send(Pass(plan, _lora_lines(launch)))
            super().step(plan, launch)


def _lora_lines(launch: Launch) -> tuple[Sequence[Sequence[int]], int] | None:
    return None if launch.lora is None else (launch.lora.rows, launch.lora.read_size)


class Follower:
    """It is made while rank 0 makes its engine, and takes the same steps in the same order."""

    def __init__(self, runtime: Runtime, model: PreTrainedModel, ranks: Ranks) -> None:
        self._runtime = runtime
        self._ranks = ranks
        with ranks.in_step(), runtime.launch():
            setup = ranks.receive()
            assert isinstance(setup, Setup)
            launch = Launch(
                {"bypass_hpu_graphs": not setup.captures},
                PassCounters(),
                setup.model_options,
                setup.sample_in_graph,
            )
            backend = verified_backend(VerifiedModel(model, runtime), launch, setup.kv_cache_dtype, Notices())
            self._loras = Loras(runtime, setup.lora_capacity)
            self._loras.attach(backend)
            ranks.least(runtime.free_memory())
            pool = ranks.receive()
            assert isinstance(pool, PoolSize)
            self._decoder = SharedRunner(runtime, backend, pool.size)
            self._decoder.state.allocate(Variant(drafts=pool.drafts))
            self._decoder.graphs.byte_limit = pool.graph_bytes
        self._launch = without_failed_graphs(launch, backend)
        self._is_dismissed = False

    def follow(self) -> None:
        """Returns when rank 0 closes its engine."""
        if self._is_dismissed:
            return
        # Waiting in a queue, unlike waiting in gloo, lets signal handlers run.
        inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(inbox,), name="plans", daemon=True).start()
        with self._ranks.in_step():
            while (message := inbox.get()) is not None:
                if isinstance(message, RankLost):
                    raise message
                if isinstance(message, LoraPlace):
                    self._place(message)
                else:
                    assert isinstance(message, Pass)
                    self._run(message)
            self._runtime.synchronize()
        self._is_dismissed = True

    def _listen(self, inbox: queue.SimpleQueue[object]) -> None:
        try:
            while (message := self._ranks.receive()) is not None:
                inbox.put(message)
            inbox.put(None)
        except RankLost as error:
            inbox.put(error)

    def _run(self, message: Pass) -> None:
        plan = message.plan
        launch = self._launch
        if message.loras is not None:
            assert self._loras.bank is not None
            launch = dataclasses.replace(launch, lora=LoraRows(self._loras.bank, *message.loras))
        if isinstance(plan, Step):
            self._decoder.step(plan, launch)
        elif isinstance(plan, Prefill):
            launch = dataclasses.replace(launch, wrapper_kwargs={"bypass_hpu_graphs": True})
            self._decoder.prefill(plan, launch, (), plan.shape.rows, media=message.media)
        else:
            self._decoder.copy_blocks(plan, launch)

    def _place(self, message: LoraPlace) -> None:
        before = self._loras.bank
        self._loras.place_at(Lora(message.weights), message.lines, message.bank_lines)
        if self._loras.bank is not before:
            self._runtime.synchronize()
            with self._runtime.launch():
                self._decoder.drop_lora_graphs()
