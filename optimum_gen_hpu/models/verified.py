"""A model's verified backends, and the watch that tells when the model no longer matches them.

Two kinds of change matter. A change of structure (a module, a hook, a setting, a weight's storage) makes the
backends and their graphs stale, so the owner makes a new `VerifiedModel`. Graphs do see a write to a weight,
so that makes stale only what was computed before it: keys, values and an FP8 cache's scales.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

from transformers import PreTrainedModel

from optimum_gen_hpu.compat import unpatched
from optimum_gen_hpu.errors import Notices, Refusal
from optimum_gen_hpu.runtime.device import Runtime

from .backends.base import ModelBackend, Speedup
from .backends.fp8_cache import refresh_scales, with_fp8_cache
from .backends.select import make_backend
from .families import uncompiled, without_adapter_names
from .inspect.fingerprint import ChangeWatch, Key
from .inspect.weight_watch import PendingComparison, WeightWatch
from .lora.layers import is_adapter_state, lora_layers


class VerifiedModel:
    """Make it before the model's first pass, and call `note_passes` after that pass.

    A change in the structure of the `draft` model counts as one of this model. Its weights are not watched,
    because its stale keys only cost drafts, and change no answer.
    """

    def __init__(
        self, model: PreTrainedModel, runtime: Runtime, draft: "VerifiedModel | None" = None
    ) -> None:
        self.model = model
        self.draft = draft
        self._runtime = runtime
        self._structure = ChangeWatch(model)
        self._has_run = False
        self._backends: dict[bool, ModelBackend] = {}  # by `stock_code`
        # Only the messages are kept, because an exception would keep its frames' tensors alive.
        self._refusals: dict[bool, str] = {}
        self._may_retry = True
        # For a backend, its copy with an FP8 cache, and the version of the weights that the scales fit.
        self._fp8: dict[ModelBackend, tuple[ModelBackend, object]] = {}
        self._weights = WeightWatch(runtime)
        self._captures = False  # whether a comparison of the weights runs as a graph
        self._comparisons: list[PendingComparison] = []
        self._version = object()

    # Backends

    def backend(self, stock_code: bool = False) -> ModelBackend:
        """Verifies the model on first use. Raises Refusal. See `make_backend` for `stock_code`."""
        if stock_code in self._refusals:
            raise Refusal(self._refusals[stock_code])
        if stock_code not in self._backends:
            try:
                with self._runtime.launch(), without_adapter_names(self.model):
                    backend = make_backend(self.model, stock_code)
            except Refusal as refusal:
                # An error such as a lack of memory may pass, so the next call tries once more.
                if refusal.__cause__ is not None and self._may_retry:
                    self._may_retry = False
                else:
                    self._refusals[stock_code] = str(refusal)
                raise
            if stock_code and not self._backends:  # no backend runs the code of optimum-habana's class
                self._structure.ignore(unpatched.loop_state(backend.model, self.model))
            self._backends[stock_code] = backend
            self._structure.ignores_code = not backend.needs.is_in_graphs
        return self._backends[stock_code]

    def with_fp8_cache(self, backend: ModelBackend, notices: Notices) -> ModelBackend:
        """Always the same object for a backend, so that it finds its caches. Its scales fit `version`."""
        if backend not in self._fp8:
            self._fp8[backend] = with_fp8_cache(backend, self._runtime, notices), self.version
        return self._rescaled(backend)

    def _rescaled(self, backend: ModelBackend) -> ModelBackend:
        narrowed, scaled_at = self._fp8[backend]
        if scaled_at is not self.version:
            refresh_scales(narrowed, self._runtime)
            self._fp8[backend] = narrowed, self.version
        return narrowed

    @property
    def turned_off(self) -> set[Speedup]:
        """The speed-ups that the self-check has turned off in any backend."""
        return {speedup for backend in self._backends.values() for speedup in backend.turned_off}

    def free(self) -> None:
        """Drops the backends and the graphs, so that the model is verified again. `version` stays."""
        self._backends.clear()
        self._refusals.clear()
        self._may_retry = True
        self._fp8.clear()
        self._weights.let_go()

    # Changes of structure

    def change(self, ignores: Callable[[Key], bool] | None = None) -> str | None:
        """The name of anything that has made the backends stale, or None."""
        # Before the first passes are noted, an ignored change would be taken for theirs and never reported.
        return self.in_structure(ignores=ignores if self._has_run else None) or self.in_tables()

    def in_structure(
        self, is_quick: bool = False, ignores: Callable[[Key], bool] | None = None
    ) -> str | None:
        """The name of a change that graphs would miss. The quick look is for steps, which only replay."""
        with self._runtime.launch():  # no other thread's forward pass has the model overridden meanwhile
            self._runtime.flush()  # a lazy write may give a tensor new storage
            changed = (
                None if is_quick and self._structure.looks_the_same() else self._structure.change(ignores)
            )
        return changed or (self.draft.in_structure(is_quick) if self.draft else None)

    def in_tables(self) -> str | None:
        """The name of a tensor that was written to after tables were made from it. It waits for the card."""
        with self._runtime.launch():
            changed = next(filter(None, (each.overwritten() for each in self._backends.values())), None)
        return changed or (self.draft.in_tables() if self.draft else None)

    def note_passes(self, again: bool = False) -> None:
        """What passes have stored on the model is no change. Only the first call counts, unless `again`."""
        if again or not self._has_run:
            self._has_run = True
            with self._runtime.launch():
                self._structure.learn()
        if self.draft:
            self.draft.note_passes(again)

    @contextlib.contextmanager
    def own_changes(self) -> Iterator[None]:
        """What the model does to itself in here is no change. A vision tower, for one, installs hooks."""
        is_unchanged = self.in_structure() is None
        try:
            yield
        finally:
            if is_unchanged:
                self.note_passes(again=True)

    # Writes to the weights. `generate()` checks once in a call, by `update_version`. An engine checks between
    # its steps, by `was_written` and `compare_weights`, and reads the verdict with a step's other results.

    @property
    def version(self) -> object:
        """Stands for the weights' values as `update_version` last saw them. It waits for that comparison."""
        comparisons, self._comparisons = self._comparisons, []
        if any(comparison.wait() for comparison in comparisons):
            self._version = object()
        return self._version

    def update_version(self, captures: bool) -> None:
        """Starts to compare all weights. Only what outlives a call needs this: a cache, or FP8 scales."""
        with self._runtime.launch():
            if not self._follow_weights(captures):
                self._version = object()
            self._comparisons.append(self.compare_weights(is_whole=True))

    def is_as_at(self, version: object) -> bool:
        """Whether the model has not changed, but for its choice of adapters. It waits for the card."""
        with self._runtime.launch(), uncompiled(self.model):
            if self.in_structure(ignores=functools.partial(is_adapter_state, lora_layers(self.model))):
                return False
            self.update_version(captures=False)
            return self.version is version

    def watch_weights(self, captures: bool) -> None:
        """Takes the first digests, and captures the graphs that later comparisons replay."""
        self._follow_weights(captures)
        self._weights.check_sums_repeat(self._captures)

    def was_written(self) -> bool:
        """Whether a version counter has moved since the last call. It needs no work on the card."""
        return self._weights.was_written()

    def compare_weights(self, is_whole: bool) -> PendingComparison:
        """Starts to compare all values with the digests, or else one of each row and column."""
        return self._weights.compare(is_whole, self._captures)

    def accept_weights(self) -> None:
        """Makes the present values those to compare with, and fits any FP8 cache's scales to them."""
        self.was_written()
        self.compare_weights(is_whole=True)
        self._version = object()
        for backend in self._fp8:
            self._rescaled(backend)

    def _follow_weights(self, captures: bool) -> bool:
        """Returns whether the host knows of no change to the weights since the last call."""
        self._captures = captures and Speedup.GRAPHS not in self.turned_off
        is_comparable = self._weights.follow(self._structure.tensors())
        return not self.was_written() and is_comparable
