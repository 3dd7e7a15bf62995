"""Times continuous batching: our engine, and the manager of transformers 5."""

import time
from typing import Any

import transformers

from optimum_gen_hpu import Engine, SamplingParams
from optimum_gen_hpu.tools.bench.spec import Measurement

from .contender import SLOTS, WARMUP_TOKENS, Contender, Ids, Measure, check_lengths, timed_measurement


def engine(contender: Contender, prompts: Ids, lengths: list[int]) -> Measure:
    built = make_engine(contender, min(SLOTS, len(prompts)), max(map(len, prompts)) + max(lengths))
    params = [greedy(length) for length in lengths]

    def run() -> Measurement:
        built.reset_prefix_cache()  # or a round would reuse the last one's prompts
        started = time.perf_counter()
        outputs = [output.outputs[0] for output in built.generate(prompts, params)]
        total = time.perf_counter() - started
        tokens = [list(output.token_ids) for output in outputs]
        check_lengths(tokens, lengths)
        first = max(output.time_to_first_token_s or 0 for output in outputs)
        cached = sum(output.cached_tokens for output in outputs)
        return {**timed_measurement(tokens, first, total), "cached tokens": cached}

    return run


def make_engine(contender: Contender, slots: int, length: int | None) -> Engine:
    return Engine(
        contender.model,
        contender.tokenizer,
        max_batch_size=slots,
        max_model_len=length,
        use_flash_attention=contender.use_flash_attention,
    )


def greedy(length: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=length, ignore_eos=True)


_PAGE = 32
_SHARED_PAGE = 8  # the manager reuses only whole pages
# With SDPA, each token of a pass is scored against the keys of all its requests, so passes are kept short.
_PASS_TOKENS = 256


def continuous(
    contender: Contender, prompts: Ids, lengths: list[int], sampling: dict[str, float] | None = None
) -> Measure:
    longest = max(map(len, prompts))
    # A time per step needs rows that begin together.
    pass_tokens = SLOTS * longest if len(prompts) <= SLOTS else _PASS_TOKENS
    manager = Manager(contender, SLOTS, longest + max(lengths), pass_tokens, sampling)
    manager.warm_up(sorted(prompts, key=len), lengths)
    return lambda: manager.serve(prompts, lengths)


class Manager:
    """transformers' continuous-batching manager. It stays up between rounds, so its start is not timed."""

    def __init__(
        self,
        contender: Contender,
        sequences: int,
        length: int,
        pass_tokens: int = _PASS_TOKENS,
        sampling: dict[str, float] | None = None,
        shares_blocks: bool = False,
    ) -> None:
        """The cache gets ample room for `sequences` sequences of `length` tokens."""
        sampled = {"do_sample": True, "top_k": 0, **sampling} if sampling else {"do_sample": False}
        page = _SHARED_PAGE if shares_blocks else _PAGE
        config = transformers.ContinuousBatchingConfig(
            page_size=page,
            num_blocks=4 * sequences * (length // page + 2),
            max_batch_tokens=pass_tokens,
            max_requests_per_batch=SLOTS,
            allow_block_sharing=shares_blocks,
            drop_unsupported_processors=False,  # leaving a penalty out would be another job
        )
        running = contender.model.continuous_batching_context_manager(
            generation_config=transformers.GenerationConfig(eos_token_id=-1, pad_token_id=0, **sampled),
            continuous_batching_config=config,
            timeout=10,
        )
        self._manager = contender.cleanup.enter_context(running)

    def warm_up(self, prompts: Ids, lengths: list[int]) -> None:
        self.serve(prompts[:SLOTS], [min(length, WARMUP_TOKENS) for length in lengths[:SLOTS]])

    def serve(self, prompts: Ids, lengths: list[int]) -> Measurement:
        started = time.perf_counter()
        ids = [
            self._manager.add_request(prompt, max_new_tokens=length, record_timestamps=True)
            for prompt, length in zip(prompts, lengths, strict=True)
        ]
        done = self._collect(len(ids))
        total = time.perf_counter() - started
        tokens = [list(done[name].generated_tokens) for name in ids]
        check_lengths(tokens, lengths)
        first = max(done[name].timestamps[0] for name in ids) - started
        return timed_measurement(tokens, first, total)

    def forget_prefixes(self) -> None:
        """Keep a round from reusing the last one's prompts, as we do for our engine."""
        with self._manager.pause():
            self._manager.batch_processor.cache.evict_cached_blocks()

    def _collect(self, count: int) -> dict[str, Any]:
        done: dict[str, Any] = {}
        while len(done) < count:
            result = self._manager.get_result(timeout=1)
            if result is None:
                if not self._manager.is_running():
                    raise RuntimeError("its generation thread ended")
            elif result.error:
                raise RuntimeError(result.error)
            elif result.is_finished():
                done[result.request_id] = result
        return done
