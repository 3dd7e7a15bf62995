"""The engine's public face."""

import contextlib
import dataclasses
import itertools
import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from tqdm.auto import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from .. import checks
from .. import runtime as runtimes
from ..cache.blocks import DEFAULT_BLOCK_SIZE, blocks_for
from ..decoding.buckets import DEFAULT_CHUNK_SIZE
from ..decoding.decoder import Launch
from ..models.adapter import ModelOptions
from ..models.fingerprint import ChangeWatch, frozen_code_notice
from ..models.positions import static_limit
from ..notices import Notices, logger
from ..params import DEFAULT_ASSISTANT_TOKENS, RANGES, SamplingParams, check_range
from ..runtime import PassCounters
from ..text.prompts import Prompt, PromptEncoder, is_one_prompt
from ..text.reader import TextReader
from .checked_model import checked_model, draft_adapter, verified_adapter
from .controls import ParamsReader
from .core import Core
from .lora import Lora, Loras, load_refusal
from .media import MediaReader, is_processed_list, split_processed
from .memory import fit_pool
from .outputs import Delta, EngineStats, RequestOutput
from .runner import Runner
from .sample import Request, Sample
from .scheduler import Scheduler
from .sizes import EngineSizes

_DEFAULT_LENGTH = 2048


class Engine:
    """Continuous batching on a stock decoder-only model. Its methods may be called from any thread."""

    def __init__(
        self,
        model: Any,
        tokenizer: PreTrainedTokenizerBase | None = None,
        *,
        max_batch_size: int = 8,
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
    ) -> None:
        self._runtime = runtimes.current()
        self._model = checked_model(model)
        self._draft_model = None if draft_model is None else checked_model(draft_model, "`draft_model`")
        self._tokenizer = tokenizer
        check_range("max_batch_size", max_batch_size)
        self.max_batch_size = int(max_batch_size)
        self.max_model_len = _checked_length(max_model_len, static_limit(self._model.config))
        check_range("prefill_chunk_size", prefill_chunk_size)
        check_range("prompt_lookup_num_tokens", prompt_lookup_num_tokens)
        check_range("num_assistant_tokens", num_assistant_tokens)
        if draft_model is not None and prompt_lookup_num_tokens:
            raise ValueError("Give either `draft_model` or `prompt_lookup_num_tokens`, not both.")
        check_range("block_size", block_size)
        block_size = min(int(block_size), self.max_model_len)
        self._wanted = EngineSizes(
            slots=self.max_batch_size,
            max_length=self.max_model_len,
            blocks=self.max_batch_size * blocks_for(self.max_model_len, block_size),
            block_size=block_size,
            chunk_size=int(prefill_chunk_size),
            drafts=int(prompt_lookup_num_tokens if draft_model is None else num_assistant_tokens),
            has_draft_model=draft_model is not None,
        )
        self._kv_cache_bytes = kv_cache_bytes
        if kv_cache_bytes is not None:
            check_range("kv_cache_bytes", kv_cache_bytes)
            self._kv_cache_bytes = int(kv_cache_bytes)
        self._loras = Loras(self._runtime, lora_capacity)
        self._counters = PassCounters()
        self._step_launch = Launch(
            {"bypass_hpu_graphs": not self._runtime.captures(hpu_graphs, torch_compile)},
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
        self._build()

    def add_request(
        self, prompt: Prompt, params: SamplingParams | None = None, request_id: str | None = None
    ) -> str:
        """Queue a request and return its id. An invalid one raises ValueError and changes nothing."""
        with self._lock:
            self._notice_model_changes()
            return self._add(self._prepare(prompt, params, request_id))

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
            for sample in list(request.samples) if request else ():
                self._core.abort(sample)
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
        with self._lock:
            self._notice_model_changes()
            requests = [
                self._prepare_numbered(i, *pair) for i, pair in enumerate(zip(listed, settings, strict=True))
            ]
        outputs = {delta.request_id: delta.output for delta in self._follow(requests) if delta.output}
        return [outputs[request.id] for request in requests]

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> Iterator[Delta]:
        """A request's deltas as they come. Closing the iterator aborts the request."""
        with self._lock:
            self._notice_model_changes()
            return self._follow([self._prepare(prompt, params, None)])

    def warmup(self, progress: bool = True) -> None:
        """Run every shape once, so that no request causes a capture or a compilation."""
        with self._exclusive():
            if not self._core.settle():
                raise RuntimeError("warmup() needs an idle engine, but requests are running.")
            self._notice_model_changes()
            self._core.scheduler.pool.forget()
            for launch in tqdm(list(self._core.runner.warmup_passes()), "Warming up", disable=not progress):
                launch()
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
                    raise load_refusal(name, path, error) from None
                self._place(lora)
                self._loras.named[name] = lora

    def unload_adapter(self, name: str) -> None:
        """Free the name at once, and the adapter's room when the requests that use it have finished."""
        with self._lock:
            self._loras.find(name)
            del self._loras.named[name]

    def reset_prefix_cache(self) -> None:
        """Forget reusable prefixes. Needed after writing to the model's weights in place."""
        with self._exclusive():
            if not self._core.settle():
                raise RuntimeError("reset_prefix_cache() needs an idle engine, but requests are running.")
            self._core.scheduler.pool.forget()

    @property
    def stats(self) -> EngineStats:
        with self._lock:
            scheduler = self._core.scheduler
            decoder = self._core.runner.decoder
            return EngineStats(
                **dataclasses.asdict(self._counters),
                waiting=len(scheduler.waiting),
                running=len(scheduler.running),
                graphs_held=len(decoder.graphs),
                cache_bytes=decoder.bytes_held,
                other_graphs_held=decoder.other_graphs_held,
                preemptions=scheduler.preemptions,
                total_blocks=scheduler.pool.count,
                used_blocks=scheduler.pool.count - scheduler.pool.available,
                cached_blocks=scheduler.pool.cached,
            )

    @property
    def _core(self) -> Core:
        return self._built or self._build()  # there is none after a rebuild has failed

    def _build(self) -> Core:
        model = self._model
        models = [model] if self._draft_model is None else [model, self._draft_model]
        for each in models:
            self._runtime.check_holds(each)
        captures = not self._step_launch.wrapper_kwargs["bypass_hpu_graphs"]
        with self._runtime.launch():
            self._built = None  # the old cache goes before the new one comes
            self._watches = [(each, ChangeWatch(each)) for each in models]
            adapter = verified_adapter(model, captures)
            draft = draft_adapter(self._draft_model, adapter, captures)
            adapter.check_options(self._step_launch.model_options)
            self._is_warm = False
            self._loras.attach(adapter)  # before the cache takes the memory that is left
            sizes = self._wanted.for_model(adapter, self._notices)
            if self._kv_cache_bytes is not None and not adapter.cache_shapes:
                self._notices.say("`kv_cache_bytes` has no effect, since this model has no keys and values.")
            sizes = fit_pool(adapter, sizes, self._kv_cache_bytes, self._runtime.free_memory(), draft)
            runner = Runner(self._runtime, adapter, sizes, self._step_launch, self._loras, draft)
            self._built = Core(Scheduler[Sample](sizes), runner, self._counters)
            for each, watch in self._watches:
                watch.learn(each)  # sizing the cache has run a pass
            frozen = frozen_code_notice(model, "make a new engine after each change")
        if frozen and captures:
            self._notices.say(frozen)
        self.max_sequence_len = sizes.max_length
        vocab_size = adapter.text_config.vocab_size
        self._encoder = PromptEncoder(self._tokenizer, vocab_size)
        self._media = MediaReader(adapter, sizes, self._runtime, self._counters)
        self._text_reader = TextReader(self._tokenizer)
        eos = _ids_within(model.generation_config.eos_token_id, vocab_size)
        tokenizer_eos = _ids_within(getattr(self._tokenizer, "eos_token_id", None), vocab_size)
        self._reader = ParamsReader(
            self._encoder,
            eos or tokenizer_eos,
            tokenizer_eos,
            vocab_size,
            self.max_model_len,
            sizes.max_length,
        )
        size = f"{sizes.blocks} blocks x {sizes.block_size} tokens"
        logger.warning(
            "optimum-gen-hpu: the KV cache of %s takes %.1f MiB.", size, runner.decoder.bytes_held / 2**20
        )
        if sizes.max_length < self.max_model_len:
            self._notices.say(
                f"the KV cache holds a sequence of {sizes.max_length} tokens at most, which is less than "
                f"`max_model_len={self.max_model_len}`."
            )
        return self._built

    def _notice_model_changes(self) -> None:
        """Graphs and cached prefixes would go on with the old weights, adapter or hooks."""
        if not self._core.settle():
            return
        with self._runtime.launch():
            changed = any(watch.change(model) for model, watch in self._watches)
        if changed:
            self._build()

    def _prepare(self, prompt: Any, params: Any, request_id: str | None) -> Request:
        params = SamplingParams() if params is None else params
        if not isinstance(params, SamplingParams):
            raise ValueError(f"`params` must be a SamplingParams, but is a {type(params).__name__}.")
        if request_id is None:
            request_id = next(name for name in self._ids if name not in self._requests)
        if request_id in self._requests:
            raise ValueError(f"The request id {request_id!r} is in use.")
        if params.stop and self._tokenizer is None:
            raise ValueError("`stop` needs an engine with a tokenizer.")
        if params.logits_processors:
            self._notices.say("logits processors run outside the graph, so the host waits for every token.")
        prompt, media_inputs = split_processed(prompt)
        request = Request(request_id, self._encoder.encode(prompt), params)
        rows = self._reader.rows(request.prompt, params)
        if media_inputs:
            request.media, request.keys = self._media.read(request.prompt, media_inputs)
        if params.adapter is not None:
            request.lora = self._loras.usable(params.adapter)
            request.keys = request.lora.keys(request.keys or request.prompt)
        request.samples = [Sample(request, index, row, self._text_reader) for index, row in enumerate(rows)]
        return request

    def _prepare_numbered(self, number: int, prompt: Any, params: Any) -> Request:
        try:
            return self._prepare(prompt, params, None)
        except ValueError as error:
            raise ValueError(f"Prompt {number}: {error}") from None

    def _place(self, lora: Lora) -> None:
        """A new bank needs graphs of its own. An engine that was warm stays so."""
        before = self._loras.bank
        self._loras.place(lora, (request.lora for request in self._requests.values()))
        if self._loras.bank is before:
            return
        runner = self._core.runner
        self._notices.say(self._loras.room_notice())
        self._runtime.synchronize()
        with self._runtime.launch():
            runner.decoder.drop_lora_graphs()
        for rows in self._loras.warmup_rows() if self._is_warm else ():
            for launch in runner.warmup_forward_passes(rows):
                launch()

    def _add(self, request: Request) -> str:
        if request.lora is not None:
            self._place(request.lora)  # it may have been unloaded since the request was prepared
        self._requests[request.id] = request
        for sample in request.samples:
            self._core.scheduler.add(sample)
        return request.id

    def _follow(self, requests: list[Request]) -> Iterator[Delta]:
        """Run these requests to their end. Other requests advance too, and their deltas are kept."""
        inbox: deque[Delta] = deque()
        unfinished = len(requests)
        try:
            with self._lock:
                self._inboxes.update({self._add(request): inbox for request in requests})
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
            for sample in list(self._abandoned.pop().samples):
                self._built.abort(sample)
        deltas = self._built.deltas
        self._built.deltas = []
        for delta in deltas:
            self._inboxes.get(delta.request_id, self._unclaimed).append(delta)
            if delta.output is not None:
                del self._requests[delta.request_id]
                self._inboxes.pop(delta.request_id, None)


def _checked_length(wanted: int | None, limit: int | None) -> int:
    if wanted is None:
        return min(limit or _DEFAULT_LENGTH, _DEFAULT_LENGTH)
    RANGES["max_model_len"]._replace(high=limit or 2**24).check("max_model_len", wanted)
    return int(wanted)


def _ids_within(ids: int | Sequence[int] | None, vocab_size: int) -> list[int]:
    return [token for token in checks.id_list(ids) if 0 <= token < vocab_size]
