"""An engine on several ranks. Rank 0 schedules and samples; the others run the forward passes that it sends.

A step takes its tokens from rank 0 on the device, so the ranks cannot disagree on one. Everything that only
chooses tokens, such as a logits processor or a draft model, exists on rank 0 alone.
"""

import dataclasses
import queue
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from transformers import PreTrainedModel

from optimum_gen_hpu.cache.copies import Copy
from optimum_gen_hpu.errors import Notices
from optimum_gen_hpu.execution.plans import CacheSize, Chunk, Prefill, Shape, Step, StepRow, Tier
from optimum_gen_hpu.execution.results import PendingPrefill
from optimum_gen_hpu.execution.runner import Launch, ModelRunner
from optimum_gen_hpu.execution.self_check import without_failed_graphs
from optimum_gen_hpu.models.backends.base import ModelOptions
from optimum_gen_hpu.models.lora.bank import Factors, LoraRows
from optimum_gen_hpu.models.verified import VerifiedModel
from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.runtime.graphs import CapturePolicy
from optimum_gen_hpu.runtime.ranks import Ranks
from optimum_gen_hpu.sampling.rows import Variant

from .checked_model import verified_backend
from .lora import Lora, Loras


class Setup(NamedTuple):
    """Rank 0's settings, which the other ranks use in place of their own."""

    captures: bool
    sample_in_graph: bool
    model_options: Mapping[str, bool]
    kv_cache_dtype: str
    lora_capacity: int | None
    use_mtp: bool

    @classmethod
    def of(cls, launch: Launch, kv_cache_dtype: str, lora_capacity: int | None, use_mtp: bool) -> "Setup":
        options = dataclasses.asdict(launch.model_options)
        return cls(launch.captures, launch.sample_in_graph, options, kv_cache_dtype, lora_capacity, use_mtp)


class PoolSize(NamedTuple):
    size: CacheSize
    drafts: int
    graph_bytes: int
    prefill_tokens: int  # as in `Launch`


class LoraPlace(NamedTuple):
    weights: Mapping[str, Factors]
    lines: Sequence[int]
    bank_lines: int


Message = Setup | PoolSize | LoraPlace | Prefill | Step | Copy


def send(ranks: Ranks, message: Message) -> None:
    ranks.send([type(message).__name__, message])


def receive(ranks: Ranks) -> Message | None:
    """None once rank 0 has closed its engine. Tuples travel as lists, so they are made again here."""
    received = ranks.receive()
    if received is None:
        return None
    kind, fields = received
    message = next(each for each in Message.__args__ if each.__name__ == kind)(*fields)
    if isinstance(message, PoolSize):
        return message._replace(size=CacheSize(*message.size))
    if isinstance(message, LoraPlace):
        return message._replace(weights={path: Factors(*pair) for path, pair in message.weights.items()})
    if isinstance(message, Prefill):
        message = message._replace(chunks=[Chunk(*chunk) for chunk in message.chunks])
    elif isinstance(message, Step):
        message = message._replace(rows=[StepRow(*row) for row in message.rows])
    else:
        return message
    shape = Shape(*message.shape)
    shape = shape._replace(tiers=tuple(Tier(*tier) for tier in shape.tiers))
    return message._replace(shape=shape, loras=message.loras and LoraRows(*message.loras))


class LeadingRunner:
    """Rank 0's runner. It sends each plan for the model before it launches its own part."""

    def __init__(self, runner: ModelRunner, ranks: Ranks) -> None:
        self._runner = runner
        self._ranks = ranks
        self.insert = runner.insert
        self.sample = runner.sample

    def copy_blocks(self, copy: Copy, launch: Launch) -> None:
        with self._ranks.in_step():
            send(self._ranks, copy)
            self._runner.copy_blocks(copy, launch)

    def prefill(self, plan: Prefill, launch: Launch) -> PendingPrefill:
        with self._ranks.in_step():
            send(self._ranks, plan)
            return self._runner.prefill(plan, launch)

    def step(self, plan: Step, launch: Launch) -> None:
        with self._ranks.in_step():
            send(self._ranks, plan)
            self._runner.step(plan, launch)


class Follower:
    """It is made while rank 0 makes its engine, and takes the same steps in the same order."""

    def __init__(self, runtime: Runtime, model: PreTrainedModel, ranks: Ranks) -> None:
        self._runtime = runtime
        self._ranks = ranks
        with ranks.in_step(), runtime.launch():
            setup = receive(ranks)
            assert isinstance(setup, Setup)
            launch = Launch(
                CapturePolicy(setup.captures),
                model_options=ModelOptions(**setup.model_options),
                sample_in_graph=setup.sample_in_graph,
            )
            verified = VerifiedModel(model, runtime)
            backend = verified_backend(verified, launch, setup.kv_cache_dtype, Notices(), setup.use_mtp)
            self._loras = Loras(runtime, setup.lora_capacity)
            self._loras.attach(backend)
            ranks.least(runtime.free_memory())
            pool = receive(ranks)
            assert isinstance(pool, PoolSize)
            self._runner = ModelRunner(runtime, backend, pool.size, one_rank_samples=True)
            self._runner.state.allocate(Variant(drafts=pool.drafts))
            self._runner.graphs.byte_limit = pool.graph_bytes
            self._runner.lora_bank = self._loras.bank
        self._launch = dataclasses.replace(
            without_failed_graphs(launch, backend), prefill_tokens=pool.prefill_tokens
        )
        self._is_dismissed = False

    def follow(self) -> None:
        """Returns when rank 0 closes its engine."""
        if self._is_dismissed:
            return
        # Waiting in a queue, unlike waiting in gloo, lets signal handlers run.
        inbox: queue.SimpleQueue[Message | Exception | None] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(inbox,), name="plans", daemon=True).start()
        with self._ranks.in_step():
            while (message := inbox.get()) is not None:
                if isinstance(message, Exception):
                    raise message
                self._run(message)
            self._runtime.synchronize()
        self._is_dismissed = True

    def _listen(self, inbox: queue.SimpleQueue[Message | Exception | None]) -> None:
        try:
            while (message := receive(self._ranks)) is not None:
                inbox.put(message)
            inbox.put(None)
        except Exception as error:  # above all `RankLost`; the main thread must not wait for ever
            inbox.put(error)

    def _run(self, message: Message) -> None:
        if isinstance(message, Step):
            self._runner.step(message, self._launch)
        elif isinstance(message, Prefill):
            self._runner.prefill(message, self._launch)
        elif isinstance(message, Copy):
            self._runner.copy_blocks(message, self._launch)
        else:
            assert isinstance(message, LoraPlace)
            self._loras.place_at(Lora(message.weights), message.lines, message.bank_lines)
            if self._loras.bank is not self._runner.lora_bank:
                self._runner.replace_lora_bank(self._loras.bank)
