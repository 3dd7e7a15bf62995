"""Times how long the host takes to admit a request beside many others that share its prefix."""

import itertools
import random
import statistics
import time

from optimum_gen_hpu import Engine, SamplingParams
from optimum_gen_hpu.tools.bench.spec import Measurement

from .contender import Contender, Measure
from .random_model import random_llama

_VOCAB_SIZE = 1024
_ENDING_TOKENS = 16
_NEW_TOKENS = 1024  # of a running row, so that it outlasts the arrival of the others
_ADMISSIONS = 5  # a round


def admission(contender: Contender, rows: int, prefix_tokens: int) -> Measure:
    return _BusyEngine(contender, rows, prefix_tokens).measure


class _BusyEngine:
    """An engine with `rows` requests decoding, and room for one more."""

    def __init__(self, contender: Contender, rows: int, prefix_tokens: int) -> None:
        self._rows = rows
        self._random = random.Random(0)
        self._prefix = self._tokens(prefix_tokens)
        self._first_tokens = itertools.cycle(range(_VOCAB_SIZE))
        self._running: set[str] = set()
        self._pass_starts: list[float] = []
        length = prefix_tokens + _ENDING_TOKENS + _NEW_TOKENS
        model = random_llama(contender.runtime.device, layers=1, positions=length, vocab_size=_VOCAB_SIZE)
        embeddings = model.get_input_embeddings()
        embeddings.register_forward_pre_hook(lambda *_: self._pass_starts.append(time.perf_counter()))
        # Without capture, so that the hook sees the start of every pass.
        self._engine = Engine(
            model, max_batch_size=rows + 1, max_model_len=length, hpu_graphs=False, torch_compile=False
        )
        self._engine.generate([self._prompt()], _greedy(1))  # from now on the prefix is cached
        self._admit_one()

    def measure(self) -> Measurement:
        return {"ms": 1000 * statistics.median(self._admit_one() for _ in range(_ADMISSIONS))}

    def _admit_one(self) -> float:
        """The seconds from `add_request` to the start of the next step's first forward pass."""
        self._fill()
        prompt = self._prompt()
        params = _greedy(1)
        self._pass_starts.clear()
        started = time.perf_counter()
        request_id = self._engine.add_request(prompt, params)
        finished = self._step()
        if self._engine.stats.waiting or not self._pass_starts:
            raise RuntimeError("the step after add_request() did not admit the request")
        seconds = self._pass_starts[0] - started
        while request_id not in finished:
            finished = self._step()
        if finished[request_id] < len(self._prefix):
            raise RuntimeError(f"the request reused only {finished[request_id]} tokens of its prefix")
        return seconds

    def _fill(self) -> None:
        """Step until every row is taken by a request that has its first token."""
        while len(self._running) < self._rows:
            missing = self._rows - len(self._running)
            starting = {
                self._engine.add_request(self._prompt(), _greedy(_NEW_TOKENS)) for _ in range(missing)
            }
            self._running |= starting
            while starting:
                self._step(starting)

    def _step(self, starting: set[str] | None = None) -> dict[str, int]:
        """Returns the reused tokens of each request that finished. One that got a token leaves `starting`."""
        finished = {}
        for delta in self._engine.step():
            if starting is not None:
                starting.discard(delta.request_id)
            if delta.output is not None:
                [completion] = delta.output.outputs
                if completion.error:
                    raise RuntimeError(completion.error)
                self._running.discard(delta.request_id)
                finished[delta.request_id] = completion.cached_tokens
        return finished

    def _prompt(self) -> list[int]:
        """The prefix, then an ending that differs from the others' at its first token."""
        return [*self._prefix, next(self._first_tokens), *self._tokens(_ENDING_TOKENS - 1)]

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(range(_VOCAB_SIZE), k=count)


def _greedy(new_tokens: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
