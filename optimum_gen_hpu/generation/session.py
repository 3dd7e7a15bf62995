"""What an enabled model keeps from call to call: KV caches, their graphs, stop-string tables."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from optimum_gen_hpu.errors import Notices, Refusal
from optimum_gen_hpu.execution.drafts.backoff import Backoff
from optimum_gen_hpu.execution.loop import Runner
from optimum_gen_hpu.execution.plans import CacheSize
from optimum_gen_hpu.execution.runner import ModelRunner, cache_bytes
from optimum_gen_hpu.models.backends.base import ModelBackend, Speedup
from optimum_gen_hpu.models.backends.fp8_cache import refresh_scales, with_fp8_cache
from optimum_gen_hpu.models.backends.select import make_backend
from optimum_gen_hpu.models.families import is_gaudi_class, uncompiled, without_adapter_names
from optimum_gen_hpu.models.inspect.fingerprint import ChangeWatch
from optimum_gen_hpu.models.inspect.weight_watch import PendingComparison, WeightWatch
from optimum_gen_hpu.models.lora.layers import is_adapter_state, lora_layers
from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.sampling.stop_strings import StopAutomaton, Vocabulary
from optimum_gen_hpu.text.grammars.compiler import GrammarCompiler
from optimum_gen_hpu.text.tokens import TokenBytes

from .lora import LoraBanks, LoraChoice
from .prefills import PrefillPlans
from .ranks import free_memory
from .returned_cache import Past
from .stats import GenerationStats

GRAPHS_PER_CACHE = 64
IDLE_MEMORY_SHARE = 0.1  # of the device's memory, for caches that the running call does not use
_AUTOMATA_KEPT = 8


class Session:
    def __init__(self) -> None:
        self.notices = Notices()
        # A function, since a delegated call's statistics cost a wait for the device.
        self.read_stats: Callable[[], GenerationStats | None] = lambda: None
        self.prefills = PrefillPlans()
        self.loras = LoraBanks()
        self.wrap_runner: Callable[[ModelRunner], Runner] = lambda runner: runner  # an estimate prices plans
        self._version = object()
        self._weights: WeightWatch | None = None  # from the first call that keeps a cache
        self._scaled_at: weakref.WeakKeyDictionary[ModelBackend, object] = weakref.WeakKeyDictionary()
        self._comparisons: list[PendingComparison] = []
        self.residents: weakref.WeakSet[Past] = weakref.WeakSet()  # of returned caches, in our decoders
        self._lock = threading.Lock()
        self._owner: int | None = None
        self._watch: ChangeWatch | None = None
        self._has_failed = False  # verification, with an error
        self._has_run = False  # a whole call, since the watch began
        # By `stock_code`. A string is the reason that there is none.
        self._backends: dict[bool, ModelBackend | str] = {}
        self._runners: dict[ModelRunner, int] = {}  # oldest first, each with the call that last used it
        self._calls = 0
        self.backoffs: dict[int, Backoff] = {}  # of the latest assistant
        self._assistant: tuple[PreTrainedModel, Session] | None = None  # the latest
        self._vocabulary: tuple[Any, int, Vocabulary] | None = None
        self._automata: dict[tuple[str, ...], StopAutomaton] = {}
        self._grammars: tuple[PreTrainedTokenizerBase, int, GrammarCompiler] | None = None

    def __reduce__(self) -> Any:
        """A copied or unpickled model starts afresh."""
        return Session, ()

    @property
    def in_call(self) -> bool:
        """Whether this thread is inside a call, as a streamer or a processor is."""
        return self._owner == threading.get_ident()

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Calls share caches and state, so they take turns."""
        if self.in_call:
            raise RuntimeError("This model is in the middle of a generate() call in the same thread.")
        with self._lock:
            try:
                self._owner = threading.get_ident()
                yield
            finally:
                self._owner = None

    def notice_changes(self, model: Any, runtime: Runtime, lora: LoraChoice | None = None) -> None:
        # What this call ignores still counts for a later one, unless `note_passes` is yet to learn it.
        ignores = lora.is_switchable if lora and self._has_run else None
        with runtime.launch():  # no other thread's forward pass has the model overridden meanwhile
            changed = self._watch and self._watch.change(ignores)
            changed = changed or next(filter(None, (each.overwritten() for each in self._verified)), None)
            if changed and self._runners:
                self.notices.say(f"`{changed}` has changed, so the step is captured again.")
            if changed or self._watch is None:
                self.free()
                self._version = object()
                self._weights = None
                self._watch = ChangeWatch(model)
                self._has_run = False

    @property
    def version(self) -> object:
        """It differs after a change. For writes to the weights, that takes `compare_weights` first."""
        comparisons, self._comparisons = self._comparisons, []
        if any(comparison.wait() for comparison in comparisons):
            self._version = object()
        return self._version

    def compare_weights(self, runtime: Runtime, captures: bool) -> None:
        """Graphs read the weights as they are, so only a cache that outlives its call needs this."""
        assert self._watch is not None
        with runtime.launch():
            weights = self._weights = self._weights or WeightWatch(runtime)
            is_comparable = weights.follow(self._watch.tensors())
            if weights.was_written() or not is_comparable:
                self._version = object()
            self._comparisons.append(
                weights.compare(True, captures and Speedup.GRAPHS not in self.turned_off())
            )

    def is_as_at(self, version: object, model: PreTrainedModel, runtime: Runtime) -> bool:
        """Whether the model has not changed, but for its choice of adapters. It waits for the card."""
        assert self._watch is not None
        with runtime.launch(), uncompiled(model):
            if self._watch.change(functools.partial(is_adapter_state, lora_layers(model))):
                return False
            self.compare_weights(runtime, captures=False)
            return self.version is version

    def with_fp8_cache(self, backend: ModelBackend, runtime: Runtime) -> ModelBackend:
        """Its scales follow the weights, so call `compare_weights` first."""
        narrowed = with_fp8_cache(backend, runtime, self.notices)
        if self._scaled_at.setdefault(narrowed, self.version) is not self.version:
            refresh_scales(narrowed, runtime)
            self._scaled_at[narrowed] = self.version
        return narrowed

    def note_passes(self, runtime: Runtime, again: bool = False) -> None:
        """After a call. Unless `again`, only the first since the last change counts."""
        if self._watch is not None and (again or not self._has_run):
            self._has_run = True
            with runtime.launch():
                self._watch.learn()

    def backend(self, model: Any, runtime: Runtime, stock_code: bool = False) -> ModelBackend | str:
        """The model is verified on first use. A string is the reason that it failed."""
        if stock_code in self._backends:
            return self._backends[stock_code]
        assert self._watch is not None
        try:
            with runtime.launch(), without_adapter_names(model):
                backend = self._backends[stock_code] = make_backend(model, stock_code)
            self._watch.ignores_code = not backend.needs.is_in_graphs
        except Refusal as refusal:
            # An error may pass, as a lack of memory does, so the next call tries once more.
            if refusal.__cause__ is not None and not self._has_failed:
                self._has_failed = True
                return str(refusal)
            self._backends[stock_code] = str(refusal)
        return self._backends[stock_code]

    def assistant_backend(self, assistant: PreTrainedModel, runtime: Runtime) -> ModelBackend | str:
        """It is verified and watched as the model is, whether or not it has been enabled itself."""
        if self._assistant is None or self._assistant[0] is not assistant:
            self._assistant = assistant, Session()
        own = self._assistant[1]
        version = own.version
        own.notice_changes(assistant, runtime)
        if own.version is not version:
            self.backoffs = {}
        backend = own.backend(assistant, runtime, stock_code=is_gaudi_class(assistant))
        own.note_passes(runtime)
        return backend

    def runner(
        self, runtime: Runtime, backend: ModelBackend, needed: CacheSize, allocated: CacheSize
    ) -> ModelRunner:
        """The oldest cache that is large enough, so that a bucket keeps finding its graphs, or a new one."""
        self._calls += 1
        runner = next((d for d in self._runners if d.backend is backend and d.size.holds(needed)), None)
        if runner is None:
            self._make_room(runtime, backend.model, cache_bytes(runtime, backend, allocated))
            runner = ModelRunner(runtime, backend, allocated, graph_limit=GRAPHS_PER_CACHE)
        self._runners[runner] = self._calls
        return runner

    def vacate(self, runner: ModelRunner, keep: Past | None = None) -> None:
        """Before a decoder's cache is written over or freed."""
        if keep is None:
            runner.drafted[:] = 0
        with runner.runtime.launch():  # another thread may be reading a returned cache
            for past in [past for past in self.residents if past.is_in(runner) and past is not keep]:
                past.evict()
                self.residents.discard(past)

    def automaton(self, tokenizer: Any, strings: tuple[str, ...], vocab_size: int) -> StopAutomaton:
        sizes = len(tokenizer) + vocab_size
        if self._vocabulary is None or self._vocabulary[0] is not tokenizer or self._vocabulary[1] != sizes:
            texts = TokenBytes(tokenizer).for_stop_strings()
            self._vocabulary = tokenizer, sizes, Vocabulary(texts, vocab_size)
            self._automata.clear()
        automaton = self._automata.pop(strings, None) or StopAutomaton(self._vocabulary[2], strings)
        self._automata = dict([*self._automata.items(), (strings, automaton)][-_AUTOMATA_KEPT:])
        return automaton

    def grammars(self, tokenizer: PreTrainedTokenizerBase) -> GrammarCompiler:
        size = len(tokenizer)
        if self._grammars is None or self._grammars[0] is not tokenizer or self._grammars[1] != size:
            self._grammars = tokenizer, size, GrammarCompiler(tokenizer)
        return self._grammars[2]

    def held(self) -> tuple[int, int]:
        """Graphs, and bytes of KV cache."""
        return sum(len(d.graphs) for d in self._runners), sum(d.bytes_held for d in self._runners)

    def turned_off(self) -> set[Speedup]:
        """By the self-check."""
        return {speedup for backend in self._verified for speedup in backend.turned_off}

    @property
    def _verified(self) -> list[ModelBackend]:
        return [backend for backend in self._backends.values() if isinstance(backend, ModelBackend)]

    def other_graphs_held(self) -> int:
        return sum(runner.other_graphs_held for runner in self._runners)

    def free_caches(self) -> None:
        for runner in self._runners:
            runner.drop_graphs()
            self.vacate(runner)
        self._runners.clear()
        self.loras = LoraBanks()
        self.prefills = PrefillPlans()

    def free(self) -> None:
        """The model is looked at afresh, too."""
        self.free_caches()
        self._backends.clear()
        self._assistant = None
        if self._weights is not None:
            self._weights.let_go()
        self._has_failed = False

    def _make_room(self, runtime: Runtime, model: PreTrainedModel, needed: int) -> None:
        allowance = IDLE_MEMORY_SHARE * runtime.memory_stats()["Limit"]
        while self._runners and (self.held()[1] > allowance or free_memory(model, runtime) < 2 * needed):
            with runtime.launch():  # destroying a graph would end another thread's capture
                self._free_oldest()

    def _free_oldest(self) -> None:
        oldest = min(self._runners, key=self._runners.__getitem__)
        self.vacate(oldest)
        del self._runners[oldest]
