"""The work of beams, drafts and scoring. `pytest -rP` prints the figures of docs/performance.md."""

import pytest

from optimum_gen_hpu import emulator
from optimum_gen_hpu.execution.plans import CacheSize, Chunk, Prefill, Sampling, Shape, Step
from optimum_gen_hpu.sampling.rows import Variant
from tests.support.counting import UNCAPTURED, figure, step_work
from tests.support.models import GPT2, tokenizer
from tests.support.prompts import generate
from tests.support.real_sizes import KV_BYTES, llama_8b

pytestmark = [pytest.mark.emulator, pytest.mark.classes("transformers")]

STORIES = [
    "Once upon a time, in a village by the sea,",
    "The most surprising thing about the new museum is",
]


def test_beams_read_their_prompt_once_and_copy_no_cache(weightless):
    """Eight prompts of 3,584 tokens, each with four beams of 128 new ones."""
    rows, beams, columns = 8, 4, 4096
    variant = Variant(beams=beams, candidates=2 * beams, beam_length=512)

    def bytes_moved(layers):
        runner = weightless(llama_8b(layers), CacheSize(rows, columns))
        runner.insert({}, variant, padding=1)
        runner.logits_buffer(rows * beams)
        with emulator.measure() as work:
            runner.step(Step([], Shape(rows, beams, columns, beam_length=512)), UNCAPTURED)
            runner.sample(Sampling([], rows, beams, variant, columns), UNCAPTURED)
        plain = weightless(llama_8b(layers), CacheSize(rows * beams, columns))
        return work.bytes_moved, step_work(plain, Shape(rows * beams, length=3584 + 128)).bytes_moved

    shared, apart = (more - fewer for more, fewer in zip(bytes_moved(3), bytes_moved(2), strict=True))
    weights = sum(weight.nbytes for weight in llama_8b().model.layers[0].parameters())
    figure("a layer's bytes against those of a row for each beam, not reordered", shared / apart)
    # A copy would read and write it, which with attention's own read makes three times.
    assert (
        figure("beside the weights, against the cache", (shared - weights) / (rows * columns * KV_BYTES)) < 3
    )
    assert shared < apart


def test_scoring_holds_logits_for_one_tile(weightless):
    runner = weightless(llama_8b(), CacheSize(1, 2048))
    chunk = Chunk(0, [0], [3] * 2048, is_last=False)
    peaks = []
    for chunks in ([chunk], [chunk.scoring([3] * 2049, first=1)]):
        with emulator.measure() as work:
            runner.prefill(Prefill(chunks, Shape(1, 2048), is_last=False), UNCAPTURED)
        peaks.append(figure("peak MB", work.peak_temporaries / 1e6))
    assert peaks[1] < 2048 * 128256 * 4 / 1e6 / 4


@pytest.mark.slow
@pytest.mark.parametrize("sampled", [False, True])
def test_open_text_costs_little_more_than_plain_decoding(sampled, real):
    model = real(GPT2)
    # Left alone, greedy gpt2 soon repeats itself, which is no open text.
    options = {"do_sample": sampled, "seed": 0, "no_repeat_ngram_size": 3, "ignore_eos": True, "pad": 50256}
    prompts = tokenizer(GPT2)(STORIES)["input_ids"]

    def work_of(**drafts):
        generate(model, prompts[:1], max_new_tokens=4, **options, **drafts)
        with emulator.measure() as work:
            for prompt in prompts:
                generate(model, [prompt], max_new_tokens=100, **options, **drafts)
        return work

    plain = work_of()
    for drafts in ({"prompt_lookup_num_tokens": 10}, {"assistant_model": real("distilbert/distilgpt2")}):
        work = work_of(**drafts)
        figure(f"{next(iter(drafts))}: FLOPs against plain decoding", work.matrix_flops / plain.matrix_flops)
        assert figure("bytes", work.bytes_moved / plain.bytes_moved) <= 1.1
