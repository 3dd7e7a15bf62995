"""What an enabled model keeps from call to call: KV caches, their graphs, stop-string tables."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from optimum_gen_hpu.checkpoint.prediction_head import load_head
from optimum_gen_hpu.errors import Notices, Refusal
from optimum_gen_hpu.execution.drafts.backoff import Backoff
from optimum_gen_hpu.execution.loop import Runner
from optimum_gen_hpu.execution.plans import CacheSize
from optimum_gen_hpu.execution.runner import ModelRunner, cache_bytes
from optimum_gen_hpu.models.backends.base import ModelBackend, Speedup
from optimum_gen_hpu.models.backends.with_head import with_head
from optimum_gen_hpu.models.verified import VerifiedModel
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
        self._verified: VerifiedModel | None = None
        self.residents: weakref.WeakSet[Past] = weakref.WeakSet()  # returned caches that live in a runner
        self._lock = threading.Lock()
        self._owner: int | None = None
        self._runners: dict[ModelRunner, int] = {}  # oldest first, each with the call that last used it
        self._calls = 0
        self.backoffs: dict[int, Backoff] = {}  # of the latest assistant
        self._assistant: VerifiedModel | None = None  # the latest
        self._with_head: dict[ModelBackend, ModelBackend | None] = {}
        self._vocabulary: tuple[PreTrainedTokenizerBase, int, Vocabulary] | None = None
        self._automata: dict[tuple[str, ...], StopAutomaton] = {}
        self._grammars: tuple[PreTrainedTokenizerBase, int, GrammarCompiler] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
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

    @property
    def verified(self) -> VerifiedModel:
        """The model as `notice_changes` last found it."""
        assert self._verified is not None
        return self._verified

    def notice_changes(
        self, model: PreTrainedModel, runtime: Runtime, lora: LoraChoice | None = None
    ) -> VerifiedModel:
        """Starts afresh if the model has changed. With `lora`, another choice of adapters is no change."""
        with runtime.launch():
            changed = self._verified and self._verified.change(lora.is_switchable if lora else None)
            if changed and self._runners:
                self.notices.say(f"`{changed}` has changed, so the step is captured again.")
            if changed or self._verified is None:
                self.free()
                self._verified = VerifiedModel(model, runtime)
        return self.verified

    def assistant_backend(self, assistant: PreTrainedModel, runtime: Runtime) -> ModelBackend:
        """An assistant is verified and watched as the model is, enabled or not. Raises Refusal."""
        with runtime.launch():
            if self._assistant is None or self._assistant.model is not assistant or self._assistant.change():
                self._assistant = VerifiedModel(assistant, runtime)
                self.backoffs = {}
        try:
            return self._assistant.backend(stock_code=True)
        finally:
            self._assistant.note_passes()

    def with_head(self, backend: ModelBackend, runtime: Runtime) -> ModelBackend | None:
        """Always the same object for a backend, so that it finds its caches. None if the head cannot run."""
        if backend not in self._with_head:
            try:
                self._with_head[backend] = with_head(backend, load_head(backend.model, runtime), runtime)
            except Refusal as refusal:
                self.notices.say(f"`use_mtp` is off, since the step cannot run the head ({refusal}).")
                self._with_head[backend] = None
        return self._with_head[backend]

    def runner(
        self, runtime: Runtime, backend: ModelBackend, needed: CacheSize, allocated: CacheSize
    ) -> ModelRunner:
        """The oldest cache that is large enough, so that a bucket keeps finding its graphs, or a new one."""
        self._calls += 1
        fitting = (each for each in self._runners if each.backend is backend and each.size.holds(needed))
        runner = next(fitting, None)
        if runner is None:
            self._make_room(runtime, backend.model, cache_bytes(runtime, backend, allocated))
            runner = ModelRunner(runtime, backend, allocated, graph_limit=GRAPHS_PER_CACHE)
        self._runners[runner] = self._calls
        return runner

    def vacate(self, runner: ModelRunner, keep: Past | None = None) -> None:
        """Moves returned caches out of a runner, but for `keep`. Call it before that cache is overwritten."""
        if keep is None:
            runner.drafted[:] = 0
        with runner.runtime.launch():  # another thread may be reading a returned cache
            for past in [past for past in self.residents if past.is_in(runner) and past is not keep]:
                past.evict()
                self.residents.discard(past)

    def automaton(
        self, tokenizer: PreTrainedTokenizerBase, strings: tuple[str, ...], vocab_size: int
    ) -> StopAutomaton:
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
        """The number of graphs, and the bytes of KV cache."""
        graphs = sum(len(runner.graphs) for runner in self._runners)
        return graphs, sum(runner.bytes_held for runner in self._runners)

    def turned_off(self) -> set[Speedup]:
        """The speed-ups that the self-check has turned off."""
        return self._verified.turned_off if self._verified else set()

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
        """Frees the caches, and has the next call verify the model again."""
        self.free_caches()
        self._assistant = None
        self._with_head.clear()
        if self._verified is not None:
            self._verified.free()

    def _make_room(self, runtime: Runtime, model: PreTrainedModel, needed: int) -> None:
        allowance = IDLE_MEMORY_SHARE * runtime.memory_stats()["Limit"]
        while self._runners and (self.held()[1] > allowance or free_memory(model, runtime) < 2 * needed):
            with runtime.launch():  # destroying a graph would end another thread's capture
                self._free_oldest()

    def _free_oldest(self) -> None:
        oldest = min(self._runners, key=self._runners.__getitem__)
        self.vacate(oldest)
        del self._runners[oldest]
