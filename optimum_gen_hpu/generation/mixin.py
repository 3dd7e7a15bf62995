"""`generate()` on the static step, for any transformers model class."""

import contextlib
import functools
import time
from typing import Any

from transformers.generation import GenerationMixin

from optimum_gen_hpu import runtime as runtimes
from optimum_gen_hpu.compat import gaudi_loop
from optimum_gen_hpu.errors import Refusal
from optimum_gen_hpu.models.backends.base import ModelBackend
from optimum_gen_hpu.models.backends.select import check_model
from optimum_gen_hpu.models.families import remove_adapter_names, uncompiled
from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.runtime.failures import explaining_out_of_memory
from optimum_gen_hpu.runtime.graphs import CapturePolicy

from . import delegation, ranks
from .call import GenerateCall, parse_call
from .collector import InvalidScores
from .fitting import checked_layout, fit_call
from .layout import CallLayout
from .lora import choose_loras
from .request import GenerateRequest
from .session import Session
from .static_call import StaticCall
from .stats import GenerationStats

SESSION = "_static_generation_session"


class StaticGenerationMixin(GenerationMixin):
    """Greedy search, sampling and beam search through one captured step. Other modes go to the parent."""

    @property
    def generation_stats(self) -> GenerationStats | None:
        """Of the last call that finished; None before the first."""
        return self._session.read_stats()

    def free_generation_cache(self) -> None:
        """Free the KV caches and their graphs. The next call allocates and captures again."""
        with self._session.exclusive(), runtimes.current().launch():
            self._session.free()

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Takes transformers' arguments and optimum-habana's, and returns what transformers returns."""
        started = time.perf_counter()
        try:
            with explaining_out_of_memory():
                return self._generate_call(parse_call(self, args, kwargs), started)
        except BaseException:
            remove_adapter_names(self)
            raise

    def _generate_call(self, call: GenerateCall, started: float) -> Any:
        runtime = runtimes.current()
        ranks.check_call(self, call, runtime)
        session = self._session
        verified = backend = None
        with contextlib.ExitStack() as held:
            try:
                check_model(self)
                runtime.check_holds(self)
                call.check_supported(self)
                gaudi_loop.check_call(self, call)
                lora = choose_loras(self)
                held.enter_context(session.exclusive())
                held.enter_context(uncompiled(self))
                verified = session.notice_changes(self, runtime, lora)
                backend = verified.backend()
                stats = GenerationStats(emulated=runtime.emulated)
                request, backend = fit_call(self, call, backend, session, runtime, stats, lora)
                request, layout = checked_layout(request, backend, session, runtime)
            except Refusal as refusal:
                reason = str(refusal)  # the parent runs outside this block, which holds the failed frames
            else:
                return self._generate_static(request, layout, backend, runtime, stats, started)
        is_refused = verified is not None and backend is None  # the model has failed verification
        try:
            return self._generate_in_parent(call, reason, runtime, is_refused)
        finally:
            if is_refused:
                with session.exclusive(), uncompiled(self):
                    session.verified.note_passes(again=True)  # or else it would be verified at every call

    def _get_hpu_graphs_kwargs(self, model_kwargs: dict[str, Any]) -> dict[str, Any]:
        """The keywords for the graph wrapper on a call's next forward pass.

        As in optimum-habana, `model_kwargs` lives as long as the call and is marked by its first pass.
        """
        is_prefill = "first_token" not in model_kwargs
        model_kwargs["first_token"] = True
        if model_kwargs.get("hpu_graphs") is False:
            return {"bypass_hpu_graphs": True}
        return {"bypass_hpu_graphs": is_prefill} if model_kwargs.get("limit_hpu_graphs", True) else {}

    @property
    def _session(self) -> Session:
        return self.__dict__.get(SESSION) or self.__dict__.setdefault(SESSION, Session())

    def _generate_static(
        self,
        request: GenerateRequest,
        layout: CallLayout,
        backend: ModelBackend,
        runtime: Runtime,
        stats: GenerationStats,
        started: float,
    ) -> Any:
        session = self._session
        options = request.options
        model_kwargs = {"hpu_graphs": options.hpu_graphs, "limit_hpu_graphs": options.limit_hpu_graphs}

        def next_policy() -> CapturePolicy:
            return CapturePolicy.of_keywords(self._get_hpu_graphs_kwargs(model_kwargs))

        # A NaN in the cache would outlast any mask, and `remove_invalid_values` hides that one is there.
        keep_cache = not (options.clear_hpu_graphs_cache or request.config.remove_invalid_values)
        try:
            runner = session.runner(runtime, backend, layout.needed, layout.allocated)
            if request.turn is None:
                session.vacate(runner)
            else:
                request.turn.move_in(runner, layout.rows)
            loras = None
            if request.lora is not None:
                runner.lora_bank, loras = session.loras.fill(request.lora, layout.needed.slots, runtime)
            call = StaticCall(request, runner, loras, next_policy, stats, started)
            collector = call.run(layout, session.wrap_runner(runner))
        except InvalidScores:
            keep_cache = False
            raise
        finally:
            with runtime.launch():
                if not keep_cache:
                    session.free_caches()
        session.verified.note_passes()
        output = collector.output()
        stats.graphs_held, stats.cache_bytes = session.held()
        stats.other_graphs_held = session.other_graphs_held()
        session.read_stats = lambda: stats
        return output

    def _generate_in_parent(self, call: GenerateCall, reason: str, runtime: Runtime, is_refused: bool) -> Any:
        def parent_generate(model: "StaticGenerationMixin", **arguments: Any) -> Any:
            return super().generate(**arguments)

        session = self._session
        delegated = delegation.Delegation(
            self, call, reason, parent_generate, runtime, session.notices, is_refused
        )
        output, read_stats = delegated.run()
        session.read_stats = functools.cache(read_stats)
        return output
