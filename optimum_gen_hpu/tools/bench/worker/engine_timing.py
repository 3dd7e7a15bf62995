"""Times our engine."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

from optimum_gen_hpu import Engine, SamplingParams
from optimum_gen_hpu.emulator.habana.hpu_graph import HPUGraph
from optimum_gen_hpu.runtime.device import Readback
from optimum_gen_hpu.tools.bench.spec import Measurement

from .contender import SLOTS, Contender, Ids, Measure, check_lengths, timed_measurement

_HOST_STEPS = 8


def engine(
    contender: Contender,
    prompts: Ids,
    lengths: list[int],
    eos: bool = False,
    lookup: int = 0,
    schema: dict[str, Any] | None = None,
) -> Measure:
    """With a `schema`, every second request is held to it."""
    extra = {"prompt_lookup_num_tokens": lookup} if lookup else {}
    built = build(contender, min(SLOTS, len(prompts)), max(map(len, prompts)) + max(lengths), **extra)
    params = [greedy(length, eos) for length in lengths]
    if schema is not None:
        structured = {"json": schema}
        params[::2] = [replace(own, ignore_eos=False, structured_outputs=structured) for own in params[::2]]

    def run() -> Measurement:
        built.reset_prefix_cache()  # or a round would reuse the last one's prompts
        started = time.perf_counter()
        outputs = [output.outputs[0] for output in built.generate(prompts, params)]
        total = time.perf_counter() - started
        tokens = [list(output.token_ids) for output in outputs]
        if not eos:
            check_lengths(tokens, lengths)
        first = max(output.time_to_first_token_s or 0 for output in outputs)
        cached = sum(output.cached_tokens for output in outputs)
        return {**timed_measurement(prompts, tokens, first, total), "cached tokens": cached}

    return run


def prefix(contender: Contender, prefix: list[int], endings: Ids, reuse: bool) -> Measure:
    built = build(contender, 1, len(prefix) + len(endings[0]) + 1)

    def run() -> Measurement:
        built.reset_prefix_cache()  # or the last round's ending would be reused too
        if reuse:
            built.generate([prefix + endings[0]], greedy(1))
        started = time.perf_counter()
        output = built.generate([prefix + endings[1]], greedy(1))[0].outputs[0]
        elapsed = 1000 * (time.perf_counter() - started)
        return {"ms": elapsed, "tokens": [list(output.token_ids)], "cached tokens": output.cached_tokens}

    built.generate([prefix[:256]], greedy(1))
    return run


def host_time(contender: Contender, prompts: Ids) -> Measure:
    """Steps in which every slot decodes, with text made for each."""
    if contender.runtime.emulated and contender.runtime.mode != "lazy":
        raise RuntimeError("the emulator tells host from device time only in lazy mode")
    built = build(contender, len(prompts), 128, prefill_chunk_size=sum(map(len, prompts)))

    def run() -> Measurement:
        ids = [built.add_request(prompt, greedy(128 - len(prompt))) for prompt in prompts]
        decoding: set[str] = set()
        while len(decoding) < len(ids):
            decoding.update(delta.request_id for delta in built.step())
        built.step()
        with _device_time(contender) as spans:
            started = time.perf_counter()
            for _ in range(_HOST_STEPS):
                built.step()
            total = time.perf_counter() - started
        _drain(built, ids)
        host = total - sum(spans)
        return {"% of the step": 100 * host / total, "host ms": 1000 * host / _HOST_STEPS}

    return run


def _drain(built: Engine, ids: list[str]) -> None:
    for name in ids:
        built.abort(name)
    while built.has_unfinished_requests():
        built.step()


@contextlib.contextmanager
def _device_time(contender: Contender) -> Iterator[list[float]]:
    """The emulator does the device's work inside a replay. On a card, the host waits for it in a read."""
    owner, name = (HPUGraph, "_run") if contender.runtime.emulated else (Readback, "wait")
    original = getattr(owner, name)
    spans: list[float] = []

    def timed(*args: Any) -> Any:
        started = time.perf_counter()
        result = original(*args)
        spans.append(time.perf_counter() - started)
        return result

    with mock.patch.object(owner, name, timed):
        yield spans


def build(contender: Contender, slots: int, length: int | None, **extra: Any) -> Engine:
    extra["use_flash_attention"] = contender.use_flash_attention
    return Engine(contender.network, contender.tokenizer, max_batch_size=slots, max_model_len=length, **extra)


def greedy(length: int, eos: bool = False) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=length, ignore_eos=not eos)
