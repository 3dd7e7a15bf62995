"""Times our engine."""

import time

from optimum_gen_hpu import Engine, SamplingParams
from optimum_gen_hpu.tools.bench.spec import Measurement

from .contender import SLOTS, Contender, Ids, Measure, check_lengths, timed_measurement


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
