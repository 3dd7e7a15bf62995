"""The engine's public face."""

import contextlib
import dataclasses
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from optimum_gen_hpu import checks
from optimum_gen_hpu import runtime as runtimes
from optimum_gen_hpu.cache.groups import DEFAULT_BLOCK_SIZE
from optimum_gen_hpu.errors import Notices, logger
from optimum_gen_hpu.execution.buckets import DEFAULT_CHUNK_SIZE
from optimum_gen_hpu.execution.runner import Launch
from optimum_gen_hpu.models.backends.base import ModelOptions
from optimum_gen_hpu.models.families import static_limit
from optimum_gen_hpu.params import (
    DEFAULT_ASSISTANT_TOKENS,
    DEFAULT_IMAGE_TOKENS,
    KV_CACHE_DTYPES,
    RANGES,
    SamplingParams,
    check_choice,
    check_range,
)
from optimum_gen_hpu.runtime import PassCounters
from optimum_gen_hpu.runtime.graphs import CapturePolicy
from optimum_gen_hpu.runtime.process import memory_share
from optimum_gen_hpu.runtime.ranks import RankLost
from optimum_gen_hpu.text.grammars.compiler import Grammar
from optimum_gen_hpu.text.prompts import Prompt, is_one_prompt

from . import warmup
from .building import Builder
from .checked_model import checked_draft_model, checked_model, engine_ranks
from .core import Core
from .defaults import DEFAULT_LENGTH, DEFAULT_ROWS, Sizing
from .lora import Lora, Loras, load_error
from .media import MediaReader, is_processed_list
from .outputs import Delta, EngineStats, RequestOutput
from .ranks import Follower, LoraPlace, send
from .requests import Grammars, Request, RequestMaker
from .sizes import EngineSizes

T = TypeVar("T")


class Engine:
    """Continuous batching on a decoder-only model. Its methods may be called from any thread."""

    _watches_model = True
    _sizing = Sizing()

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | None = None,
        *,
        max_batch_size: int = DEFAULT_ROWS,
        max_model_len: int | None = None,
        prefill_chunk_size: int = DEFAULT_CHUNK_SIZE,
        prompt_lookup_num_tokens: int = 0,
        hpu_graphs: bool | None = None,
        torch_compile: bool | None = None,
        sample_in_graph: bool = True,
        use_flash_attention: bool = False,
        kv_cache_bytes: int | None = None,
        block_size: int = DEFAULT_BLOCK_SIZE,
        use_fused_rope: bool = True,
        use_fused_rms_norm: bool = True,
        attn_softmax_bf16: bool = False,
        lora_capacity: int | None = None,
        draft_model: PreTrainedModel | None = None,
        num_assistant_tokens: int = DEFAULT_ASSISTANT_TOKENS,
        kv_cache_dtype: str = "auto",
        kv_offload_bytes: int = 0,
        max_image_tokens: int = DEFAULT_IMAGE_TOKENS,
        use_mtp: bool = False,
    ) -> None:
        self._runtime = runtimes.current()
        self._model = checked_model(model)
        draft_model = None if draft_model is None else checked_draft_model(draft_model)
        self._tokenizer = tokenizer
        self._grammars = Grammars(tokenizer)
        check_range("max_batch_size", max_batch_size)
        self.max_batch_size = int(max_batch_size)
        self.max_model_len = _checked_length(max_model_len, static_limit(self._model.config))
        check_range("prefill_chunk_size", prefill_chunk_size)
        check_range("prompt_lookup_num_tokens", prompt_lookup_num_tokens)
        check_range("num_assistant_tokens", num_assistant_tokens)
        if draft_model is not None and prompt_lookup_num_tokens:
            raise ValueError("Give either `draft_model` or `prompt_lookup_num_tokens`, not both.")
        if checks.flag("use_mtp", use_mtp) and (draft_model is not None or prompt_lookup_num_tokens):
            raise ValueError("`use_mtp` cannot be combined with `draft_model` or `prompt_lookup_num_tokens`.")
        drafts = prompt_lookup_num_tokens if draft_model is None else num_assistant_tokens
        check_range("block_size", block_size)
        check_range("max_image_tokens", max_image_tokens)
        _check_host_bytes(kv_offload_bytes)
        wanted = dataclasses.replace(
            EngineSizes.wanted(
                self.max_batch_size, self.max_model_len, int(block_size), int(prefill_chunk_size)
            ),
            drafts=1 if use_mtp else int(drafts),
            has_draft_model=draft_model is not None,
            has_head=bool(use_mtp),
            reuses_prefixes=self._sizing.reuses_prefixes,
            host_bytes=int(kv_offload_bytes),
            image_tokens=min(int(max_image_tokens), self.max_model_len),
        )
        check_choice("kv_cache_dtype", kv_cache_dtype, KV_CACHE_DTYPES)
        if kv_cache_bytes is not None:
            check_range("kv_cache_bytes", kv_cache_bytes)
            kv_cache_bytes = int(kv_cache_bytes)
        self._ranks = engine_ranks(self._model)
        self.rank = self._ranks.rank if self._ranks else 0
        self._loras = Loras(self._runtime, lora_capacity)
        self._counters = PassCounters()
        step_launch = Launch(
            CapturePolicy(self._runtime.captures(hpu_graphs, torch_compile)),
            self._counters,
            ModelOptions(
                use_flash_attention=checks.flag("use_flash_attention", use_flash_attention),
                use_fused_rope=checks.flag("use_fused_rope", use_fused_rope),
                use_fused_rms_norm=checks.flag("use_fused_rms_norm", use_fused_rms_norm),
                attn_softmax_bf16=checks.flag("attn_softmax_bf16", attn_softmax_bf16),
            ),
            checks.flag("sample_in_graph", sample_in_graph),
        )
        self._notices = Notices()
        self._lock = threading.RLock()
        self._stepping = False
        self._ids = (f"request-{number}" for number in itertools.count())
        self._requests: dict[str, Request] = {}
        self._inboxes: dict[str, deque[Delta]] = {}  # of the requests that `generate` and `stream` wait for
        self._unclaimed: list[Delta] = []
        self._abandoned: list[Request] = []
        self._built: Core | None = None
        self._media: MediaReader
        self._builder = Builder(
            self._runtime,
            self._model,
            draft_model,
            wanted,
            kv_cache_bytes,
            kv_cache_dtype,
            step_launch,
            self._loras,
            self._notices,
            self._ranks,
            tokenizer,
            sizing=self._sizing,
        )
        self._is_closed = False
        if self._ranks and self.rank:
            self._follower = Follower(self._runtime, self._model, self._ranks)
        else:
            self._build()

    def follow(self) -> None:
        """On every rank but 0 of a sharded model: run this rank's part of each pass, until rank 0 closes."""
        if not self.rank:
            raise RuntimeError("Rank 0 takes the requests. Only the other ranks call follow().")
        self._follower.follow()

    def close(self) -> None:
        """Take no more requests, drop the open ones, and let the other ranks return from `follow`."""
        with self._exclusive():
            if self._is_closed or self.rank:
                return
            self._is_closed = True
            if self._ranks is not None:
                self._ranks.dismiss()
            with self._runtime.launch():
                if self._built is not None:
                    self._built.loop.results.clear()  # they refer to the core, and would keep its cache
                self._built = None

    def add_request(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        group: Hashable = None,
    ) -> str:
        """Queue a request and return its id. An invalid one raises ValueError and changes nothing.

        Requests take turns. Those with the same `group` share one turn, and run in order of arrival.
        """
        hash(group)  # so that it fails before anything has changed
        grammar = self._grammars.of(params)
        with self._lock:
            self._notice_model_changes()
            return self._add(self._prepare(prompt, params, grammar, request_id), group)

    def step(self) -> list[Delta]:
        """Run some prefill and one decode step. Returns what `add_request`'s requests gained."""
        with self._lock:
            self._advance()
            deltas = self._unclaimed
            self._unclaimed = []
            return deltas

    def has_unfinished_requests(self) -> bool:
        """Whether `step` still has something to do or to return."""
        with self._lock:
            return self._core.busy or bool(self._unclaimed)

    def abort(self, request_id: str) -> bool:
        """End a request; its last delta says "abort". False if it is unknown or has finished."""
        with self._exclusive():
            request = self._requests.get(request_id)
            if request is not None:
                self._core.abort(request)
            return request is not None

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
    ) -> list[RequestOutput]:
        """One output per prompt, in order. If any request is invalid, none runs."""
        listed: Any = [prompts] if is_one_prompt(prompts) and not is_processed_list(prompts) else prompts
        settings = list(params) if isinstance(params, list | tuple) else [params] * len(listed)
        if len(settings) != len(listed):
            raise ValueError(f"There are {len(listed)} prompts but {len(settings)} SamplingParams.")
        grammars = [_numbered(i, self._grammars.of, own) for i, own in enumerate(settings)]
        with self._lock:
            self._notice_model_changes()
            parts = enumerate(zip(listed, settings, grammars, strict=True))
            requests = [_numbered(i, self._prepare, *own) for i, own in parts]
        deltas = self._run_to_end(requests, is_streamed=False)
        outputs = {delta.request_id: delta.output for delta in deltas if delta.output}
        return [outputs[request.id] for request in requests]

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> Iterator[Delta]:
        """A request's deltas as they come. Closing the iterator aborts the request."""
        grammar = self._grammars.of(params)
        with self._lock:
            self._notice_model_changes()
            return self._run_to_end([self._prepare(prompt, params, grammar)], is_streamed=True)

    def warmup(self, progress: bool = True) -> None:
        """Run every shape once, so that no request causes a capture or a compilation."""
        with self._exclusive():
            if not self._core.settle():
                raise RuntimeError("warmup() needs an idle engine, but requests are running.")
            self._notice_model_changes()
            self._core.forget_prefixes()
            warmup.run(list(warmup.all_passes(self._core, self._media)), progress)
            self._runtime.synchronize()
            self._is_warm = True

    def load_adapter(self, name: str, path: str | os.PathLike[str]) -> None:
        """Offer a LoRA that PEFT has saved as `SamplingParams(adapter=name)`.

        Requests may be running. An adapter that cannot be used raises ValueError and changes nothing.
        """
        lora = Lora.read(name, path)
        with self._lock:
            self._notice_model_changes()
            with self._exclusive():
                if name in self._loras.named:
                    raise ValueError(f"An adapter named {name!r} is loaded already. Unload it first.")
                try:
                    self._loras.check(lora)
                except ValueError as error:
                    raise load_error(name, path, error) from None
                self._place(lora)
                self._loras.named[name] = lora

    def unload_adapter(self, name: str) -> None:
        """Free the name at once, and the adapter's room when the requests that use it have finished."""
        with self._lock:
            self._loras.find(name)
            del self._loras.named[name]

    def reset_prefix_cache(self) -> None:
        """Forget reusable prefixes."""
        with self._exclusive():
            if not self._core.settle():
                raise RuntimeError("reset_prefix_cache() needs an idle engine, but requests are running.")
            self._core.forget_prefixes()

    @property
    def stats(self) -> EngineStats:
        with self._lock:
            scheduler = self._core.scheduler
            runner = self._core.runner
            pages = scheduler.pool.pages
            return EngineStats(
                **dataclasses.asdict(self._counters),
                waiting=len(scheduler.waiting),
                running=len(scheduler.running),
                graphs_held=len(runner.graphs),
                cache_bytes=runner.bytes_held,
                other_graphs_held=runner.other_graphs_held,
                preemptions=scheduler.preemptions,
                total_blocks=pages.count,
                used_blocks=pages.count - pages.available,
                cached_blocks=pages.cached_pages,
                offloaded_bytes=scheduler.pool.host.bytes,
            )

    @property
    def _core(self) -> Core:
        if self.rank:
            raise RuntimeError(f"Rank 0 takes the requests. Call follow() on this one, rank {self.rank}.")
        if self._is_closed:
            raise RuntimeError("This engine is closed.")
        if self._ranks is not None and self._ranks.failure is not None:
            raise RankLost(self._ranks.failure)
        return self._built or self._build()  # there is none after a rebuild has failed

    def _build(self) -> Core:
        with self._runtime.launch():
            self._built = None  # the old cache goes before the new one comes
        self._is_warm = False
        core = self._builder.build(self._watches_model)
        sizes = core.sizes
        logger.warning(
            "optimum-gen-hpu: the KV cache of %s takes %.1f MiB%s.",
            f"{sizes.blocks} blocks x {sizes.block_size} tokens"
            + (f" and {sizes.snapshots} snapshots" if sizes.snapshots else ""),
            core.runner.bytes_held / 2**20,
            f" on each of {self._ranks.count} ranks" if self._ranks else "",
        )
        if self._sizing.picks_rows:
            self.max_batch_size = sizes.slots
        if sizes.max_length < self.max_model_len and not self._sizing.picks_context:
            self._notices.say(
                f"the KV cache holds a sequence of {sizes.max_length} tokens at most, which is less than "
                f"`max_model_len={self.max_model_len}`."
            )
        backend = core.runner.backend
        self.max_sequence_len = sizes.max_length
        self.block_size = sizes.block_size
        self._media = MediaReader(backend, sizes, self._runtime, self._counters, self._running_tower)
        self._built = core
        self._make_maker()
        return core

    def _make_maker(self) -> None:
        self._eos = checks.id_list(self._model.generation_config.eos_token_id)
        backend = self._core.runner.backend
        self._maker = RequestMaker(
            backend,
            self._tokenizer,
            self._media,
            self._loras,
            self.max_model_len,
            self.max_sequence_len,
            self._eos,
        )

    @contextlib.contextmanager
    def _running_tower(self) -> Iterator[None]:
        """Frames a vision tower's pass. An earlier write to the weights must not end its request."""
        with self._exclusive():
            self._core.look_at_weights()
        watched = self._core.watched
        with watched.own_changes() if watched else contextlib.nullcontext():
            yield

    def _notice_model_changes(self) -> None:
        """Before a request. Graphs and cached prefixes would go on with the old modules, adapter or hooks."""
        is_idle = self._core.settle()
        self._route()
        watched = self._core.watched
        if watched is None:
            return
        changed = watched.change() if is_idle else watched.in_structure(is_quick=True)
        if changed and self._ranks is not None:
            raise RuntimeError(
                f"`{changed}` has changed. Close this engine, and make a new one on each rank."
            )
        if changed and not is_idle:  # they can go on if the change is undone before the next step
            raise RuntimeError(
                f"`{changed}` has changed while requests are open. Let those finish first, or abort them."
            )
        if changed:
            self._build()
        elif self._eos != checks.id_list(self._model.generation_config.eos_token_id):
            self._make_maker()

    def _prepare(
        self,
        prompt: Prompt,
        params: SamplingParams | None,
        grammar: Grammar | None,
        request_id: str | None = None,
    ) -> Request:
        params = SamplingParams() if params is None else params
        if not isinstance(params, SamplingParams):
            raise ValueError(f"`params` must be a SamplingParams, but is a {type(params).__name__}.")
        if request_id is None:
            request_id = next(name for name in self._ids if name not in self._requests)
        if request_id in self._requests:
            raise ValueError(f"The request id {request_id!r} is in use.")
        if params.prompt_logprobs is not None and (reason := self._core.runner.backend.needs.exact_prompts):
            raise ValueError(f"`prompt_logprobs` is not supported when {reason}.")
        request = self._maker.make(request_id, prompt, params, grammar)
        if params.logits_processors:
            self._notices.say("logits processors run outside the graph, so the host waits for every token.")
        return request

    def _place(self, lora: Lora) -> None:
        """A new bank needs graphs of its own. An engine that was warm stays so."""
        lines = self._loras.place(lora, (request.lora for request in self._requests.values()))
        if lines and self._ranks is not None:
            send(self._ranks, LoraPlace(lora.weights, lines, self._loras.capacity))
        core = self._core
        if self._loras.bank is core.runner.lora_bank:
            return
        self._notices.say(self._loras.room_notice())
        core.runner.replace_lora_bank(self._loras.bank)
        for launch in warmup.lora_passes(core, self._media) if self._is_warm else ():
            launch()

    def _add(self, request: Request, group: Hashable, is_streamed: bool = True) -> str:
        if request.lora is not None:
            self._place(request.lora)  # it may have been unloaded since the request was prepared
        self._core.add(request, object() if group is None else group, is_streamed)
        self._requests[request.id] = request
        return request.id

    def _run_to_end(self, requests: list[Request], is_streamed: bool) -> Iterator[Delta]:
        """Run these requests to their end. Other requests advance too, and their deltas are kept."""
        inbox: deque[Delta] = deque()
        unfinished = len(requests)
        group = object()
        try:
            with self._lock:
                if is_streamed:  # it begins only when it is first read
                    self._notice_model_changes()
                self._inboxes.update({self._add(request, group, is_streamed): inbox for request in requests})
            while unfinished:
                with self._lock:
                    if not inbox:
                        self._advance()
                while inbox:
                    unfinished -= inbox[0].output is not None
                    yield inbox.popleft()
        finally:
            with self._lock:
                # The garbage collector may close a stream in the middle of a step.
                self._abandoned += requests if unfinished else []
                if not self._stepping:
                    self._route()

    def _advance(self) -> None:
        with self._exclusive():
            if self._core.busy:
                self._core.step()

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Afterwards, new deltas go to whoever waits for them."""
        with self._lock:
            if self._stepping:
                raise RuntimeError("A logits processor cannot call back into the engine.")
            try:
                self._stepping = True
                yield
            finally:
                self._stepping = False
                self._route()

    def _route(self) -> None:
        if self._built is None:
            return
        while self._abandoned:
            self._built.abort(self._abandoned.pop())
        deltas = self._built.deltas
        self._built.deltas = []
        for delta in deltas:
            self._inboxes.get(delta.request_id, self._unclaimed).append(delta)
            if delta.output is not None:
                del self._requests[delta.request_id]
                self._inboxes.pop(delta.request_id, None)


class PrivateEngine(Engine):
    """For our own tools, in which no other code can reach the model. It does not watch for changes."""

    _watches_model = False

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | None = None,
        *,
        sizing: Sizing = Engine._sizing,
        **options: Any,
    ) -> None:
        self._sizing = sizing
        super().__init__(model, tokenizer, **options)


def _numbered(number: int, make: Callable[..., T], *arguments: object) -> T:
    try:
        return make(*arguments)
    except ValueError as error:
        raise ValueError(f"Prompt {number}: {error}") from None


def _check_host_bytes(kv_offload_bytes: int) -> None:
    """The host's memory is taken as prefixes arrive, so too large a size would kill the process later."""
    check_range("kv_offload_bytes", kv_offload_bytes)
    if kv_offload_bytes > (share := memory_share()):
        raise ValueError(
            f"`kv_offload_bytes={kv_offload_bytes}` is more than the {share} that the host has for each card."
        )


def _checked_length(wanted: int | None, limit: int | None) -> int:
    if wanted is None:
        return min(limit or DEFAULT_LENGTH, DEFAULT_LENGTH)
    RANGES["max_model_len"]._replace(high=limit or 2**24).check("max_model_len", wanted)
    return int(wanted)
