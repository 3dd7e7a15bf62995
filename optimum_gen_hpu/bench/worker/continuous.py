"""Times the continuous batching of transformers 5."""

import time
from typing import Any

import transformers

from optimum_gen_hpu.bench.spec import Measurement
from optimum_gen_hpu.bench.worker.contender import Contender
from optimum_gen_hpu.bench.worker.measurement import (
    SLOTS,
    WARMUP_TOKENS,
    Ids,
    Measure,
    check_lengths,
    timed_measurement,
)

_PAGE = 32


def continuous(
    contender: Contender, prompts: Ids, lengths: list[int], sampling: dict[str, float] | None = None
) -> Measure:
    manager = contender.cleanup.enter_context(_manager(contender, prompts, lengths, sampling))

    def serve(prompts: Ids, lengths: list[int]) -> Measurement:
        started = time.perf_counter()
        ids = [
            manager.add_request(prompt, max_new_tokens=length, record_timestamps=True)
            for prompt, length in zip(prompts, lengths, strict=True)
        ]
        done = _collect(manager, len(ids))
        total = time.perf_counter() - started
        tokens = [list(done[name].generated_tokens) for name in ids]
        check_lengths(tokens, lengths)
        return timed_measurement(
            prompts, tokens, max(done[name].timestamps[0] for name in ids) - started, total
        )

    serve(prompts[:SLOTS], [min(length, WARMUP_TOKENS) for length in lengths[:SLOTS]])
    return lambda: serve(prompts, lengths)


def _manager(
    contender: Contender, prompts: Ids, lengths: list[int], sampling: dict[str, float] | None
) -> Any:
    """It stays up between rounds, so that its start is not timed."""
    sampled = {"do_sample": True, "top_k": 0, **sampling} if sampling else {"do_sample": False}
    longest = max(map(len, prompts))
    config = transformers.ContinuousBatchingConfig(
        page_size=_PAGE,
        num_blocks=4 * SLOTS * ((longest + max(lengths)) // _PAGE + 2),
        max_batch_tokens=SLOTS * longest,
        max_requests_per_batch=SLOTS,
        allow_block_sharing=False,  # or a round would reuse the last one's prompts; ours forgets them too
        drop_unsupported_processors=False,  # leaving a penalty out would be another job
    )
    return contender.network.continuous_batching_context_manager(
        generation_config=transformers.GenerationConfig(eos_token_id=-1, pad_token_id=0, **sampled),
        continuous_batching_config=config,
        timeout=10,
    )


def _collect(manager: Any, count: int) -> dict[str, Any]:
    done: dict[str, Any] = {}
    while len(done) < count:
        result = manager.get_result(timeout=1)
        if result is None:
            if not manager.is_running():
                raise RuntimeError("its generation thread ended")
        elif result.error:
            raise RuntimeError(result.error)
        elif result.is_finished():
            done[result.request_id] = result
    return done
