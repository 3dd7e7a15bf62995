"""What an enabled model keeps from call to call: KV caches, their graphs, stop-string tables."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ..decoding.decoder import Decoder, cache_bytes
from ..decoding.plans import CacheSize
from ..decoding.stop_strings import StopAutomaton, Vocabulary
from ..models.adapter import Adapter
from ..models.fingerprint import Fingerprint, fingerprint, first_difference
from ..models.select import make_adapter
from ..notices import Notices
from ..runtime.device import Runtime
from ..text.token_bytes import TokenBytes
from .prefills import PrefillPlans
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
        self._lock = threading.Lock()
        self._owner: int | None = None
        self._fingerprint: Fingerprint = {}
        self._adapters: dict[bool, Adapter] = {}  # by whether it runs a Gaudi class in stock code
        self._decoders: dict[Decoder, int] = {}  # oldest first, each with the call that last used it
        self._calls = 0
        self._vocabulary: tuple[Any, int, Vocabulary] | None = None
        self._automata: dict[tuple[str, ...], StopAutomaton] = {}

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

    def notice_changes(self, model: Any, runtime: Runtime) -> None:
        with runtime.launch():  # no other thread's forward pass has the model overridden meanwhile
            current = fingerprint(model)
            if current == self._fingerprint:
                return
            if self._decoders:
                changed = first_difference(self._fingerprint, current)
                self.notices.say(f"`{changed}` has changed, so the step is captured again.")
            self.free()
            self._fingerprint = current

    def adapter(self, model: Any, runtime: Runtime, stock_code: bool = False) -> Adapter:
        if stock_code not in self._adapters:
            with runtime.launch():
                self._adapters[stock_code] = make_adapter(model, stock_code)
        return self._adapters[stock_code]

    def decoder(self, runtime: Runtime, adapter: Adapter, needed: CacheSize, allocated: CacheSize) -> Decoder:
        """The oldest cache that is large enough, so that a bucket keeps finding its graphs, or a new one."""
        self._calls += 1
        decoder = next((d for d in self._decoders if d.adapter is adapter and d.size.holds(needed)), None)
        if decoder is None:
            self._make_room(runtime, cache_bytes(runtime, adapter, allocated))
            decoder = Decoder(runtime, adapter, allocated, GRAPHS_PER_CACHE)
        self._decoders[decoder] = self._calls
        return decoder

    def automaton(self, tokenizer: Any, strings: tuple[str, ...], vocab_size: int) -> StopAutomaton:
        sizes = len(tokenizer) + vocab_size
        if self._vocabulary is None or self._vocabulary[0] is not tokenizer or self._vocabulary[1] != sizes:
            texts = TokenBytes(tokenizer).for_stop_strings()
            self._vocabulary = tokenizer, sizes, Vocabulary(texts, vocab_size)
            self._automata.clear()
        automaton = self._automata.pop(strings, None) or StopAutomaton(self._vocabulary[2], strings)
        self._automata = dict([*self._automata.items(), (strings, automaton)][-_AUTOMATA_KEPT:])
        return automaton

    def held(self) -> tuple[int, int]:
        """Graphs, and bytes of KV cache."""
        return sum(len(d.graphs) for d in self._decoders), sum(d.bytes for d in self._decoders)

    def other_graphs_held(self) -> int:
        return sum(len(decoder.other_graphs) for decoder in self._decoders)

    def drop_graphs(self) -> None:
        for decoder in self._decoders:
            decoder.drop_graphs()

    def free(self) -> None:
        self.drop_graphs()
        self._decoders.clear()
        self._adapters.clear()
        self.prefills = PrefillPlans()

    def _make_room(self, runtime: Runtime, needed: int) -> None:
        allowance = IDLE_MEMORY_SHARE * runtime.memory_stats()["Limit"]
        while self._decoders and (self.held()[1] > allowance or runtime.free_memory() < 2 * needed):
            with runtime.launch():  # destroying a graph would end another thread's capture
                del self._decoders[min(self._decoders, key=self._decoders.__getitem__)]
