"""Follows an engine's models, so that no answer and no cached block comes from two versions of one."""

import contextlib
from collections.abc import Iterator, Sequence

from transformers import PreTrainedModel

from optimum_gen_hpu.models.backends.base import ModelBackend
from optimum_gen_hpu.models.backends.fp8_cache import refresh_scales
from optimum_gen_hpu.models.inspect.fingerprint import ChangeWatch
from optimum_gen_hpu.models.inspect.weight_watch import PendingComparison, WeightWatch
from optimum_gen_hpu.runtime.device import Runtime


class Changes:
    """Make it before the models' first pass, and `start` it after those that built the engine."""

    def __init__(self, runtime: Runtime, models: Sequence[PreTrainedModel]) -> None:
        self._runtime = runtime
        self._weights = WeightWatch(runtime)
        self._watches = [ChangeWatch(model) for model in models]

    def start(self, backends: Sequence[ModelBackend], captures: bool) -> None:
        """`adapters` are the model's, then any draft model's."""
        self._backends = backends
        for watch, backend in zip(self._watches, backends, strict=False):
            watch.ignores_code = not backend.needs.is_in_graphs
        for watch in self._watches:
            watch.learn()
        # A draft model's stale keys cost drafts, and change no answer.
        self._captures = captures
        self._weights.follow(self._watches[0].tensors())
        self._weights.was_written()
        self._weights.check_sums_repeat(captures)

    def in_structure(self, is_quick: bool = False) -> str | None:
        """The name of something that graphs would miss. The quick look is for steps, which only replay."""
        with self._runtime.launch():
            self._runtime.flush()  # a lazy write may give a tensor new storage
            suspects = (watch for watch in self._watches if not (is_quick and watch.looks_the_same()))
            return next(filter(None, (watch.change() for watch in suspects)), None)

    def in_tables(self) -> str | None:
        """The name of a tensor that was written to after tables were made from it. It waits for the card."""
        with self._runtime.launch():
            return next(filter(None, (backend.overwritten() for backend in self._backends)), None)

    def was_written(self) -> bool:
        return self._weights.was_written()

    def compare_weights(self, is_whole: bool) -> PendingComparison:
        return self._weights.compare(is_whole, self._captures)

    def accept_weights(self) -> None:
        """The present values are those to compare with from now on."""
        self._weights.was_written()
        self.compare_weights(is_whole=True)
        refresh_scales(self._backends[0], self._runtime)

    @contextlib.contextmanager
    def own_changes(self) -> Iterator[None]:
        """What the model does to itself in here is no change. A tower installs hooks."""
        is_unchanged = self.in_structure() is None
        try:
            yield
        finally:
            with self._runtime.launch():
                for watch in self._watches if is_unchanged else ():
                    watch.learn()
