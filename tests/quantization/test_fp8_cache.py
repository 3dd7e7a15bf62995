"""`kv_cache_dtype="fp8"`."""

import copy
import math

import numpy as np
import pytest
import torch

from optimum_gen_hpu import Engine
from tests.support.graphs import step_shapes
from tests.support.prompts import generate, random_prompts
from tests.support.traffic import drain, greedy

pytestmark = pytest.mark.depends_on("mode", slow=True)

FP8 = {"kv_cache_dtype": "fp8"}
(PROMPT,) = random_prompts(50)
engines = pytest.mark.classes("transformers")


def expected_for(stock, model, tokens):
    return -stock.losses(model, PROMPT + tokens).numpy()


def assert_near_stock(model, stock):
    params = greedy(16, ignore_eos=True, prompt_logprobs=0, logprobs=0)
    (output,) = Engine(model, block_size=8, prefill_chunk_size=32, **FP8).generate(PROMPT, params)
    expected = expected_for(stock, model, output.token_ids)
    logprobs = [entry.logprob for entry in (*output.prompt_logprobs[1:], *output.outputs[0].logprobs)]
    errors = abs(np.array(logprobs) - expected) / expected.std()
    assert 1e-4 < np.median(errors[32:49]) < 0.12 and 1e-4 < np.median(errors[49:]) < 0.12


@pytest.mark.slow_except("llama", "gemma2", "deepseek_v3")
@engines
@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma2", "gpt_oss", "deepseek_v3", "bloom"])
def test_prefill_and_steps_stay_near_stock(family, tiny, stock):
    assert_near_stock(tiny(family), stock)


@engines
@pytest.mark.parametrize("factor", [2.0**12, 2.0**-12])
def test_the_scales_follow_each_layers_magnitudes(factor, tiny, stock):
    """The model computes the same, but a scale of 1 would clip its keys and flush its values to zero."""
    model = tiny()
    attention = model.model.layers[1].self_attn
    for name, power in {"k_proj": 1, "q_proj": -1, "v_proj": -1, "o_proj": 1}.items():
        getattr(attention, name).weight.data *= factor**power
    assert_near_stock(model, stock)


@engines
def test_it_takes_half_of_bfloat16(tiny):
    model = tiny().to(torch.bfloat16)
    wide, narrow = (Engine(model, kv_cache_bytes=2**20, **options) for options in ({}, FP8))
    assert narrow.stats.total_blocks == 2 * wide.stats.total_blocks
    assert narrow.stats.cache_bytes == wide.stats.cache_bytes == 2**20
    assert {part.itemsize for layer in narrow._core.runner.cache.layers for part in layer} == {1}


def test_generate_keeps_a_cache_of_each_kind(tiny, stock):
    model = tiny()
    options = {"max_new_tokens": 16, "ignore_eos": True, "logprobs": 0, "return_dict_in_generate": True}
    output = model.generate(torch.tensor([PROMPT], device=model.device), **options, **FP8)
    tokens, logprobs = output.sequences[0, 50:].tolist(), output.token_logprobs[0].tolist()
    narrow = model.generation_stats
    errors = abs(np.array(logprobs) - expected_for(stock, model, tokens)[49:])
    assert 1e-4 < np.median(errors) < 0.15 and narrow.graph_replays > 0
    assert generate(model, [PROMPT], max_new_tokens=8) == stock.solo(model, [PROMPT], max_new_tokens=8)
    assert model.generation_stats.cache_bytes == (1 + 4) * narrow.cache_bytes
    assert generate(model, [PROMPT], **options, **FP8) == [tokens]
    assert model.generation_stats.graph_captures == 0


def test_beams_drafts_and_a_second_turn(tiny):
    model, options = tiny(), {"max_new_tokens": 6, "eos_token_id": None, **FP8}
    single = generate(model, [PROMPT], **options)
    assert generate(model, [PROMPT], prompt_lookup_num_tokens=3, **options) == single
    assert generate(model, [PROMPT], num_beams=2, **options) and model.generation_stats.delegated is None
    first = model.generate(
        torch.tensor([PROMPT], device=model.device), return_dict_in_generate=True, **options
    )
    name = "cache" if "cache" in first else "past_key_values"
    turn = [*first.sequences[0].tolist(), 7, 8, 9]
    generate(model, [[4] * 30], **options)  # the returned cache must now copy itself out
    continued = generate(model, [turn], **{name: first[name]}, **options)
    assert (
        model.generation_stats.delegated is None
        and continued[0][:2] == generate(model, [turn], **options)[0][:2]
    )


@engines
def test_chunks_and_a_reused_prefix_change_no_token(tiny):
    model, params = tiny(), greedy(12, ignore_eos=True)
    whole = Engine(model, block_size=8, **FP8).generate(PROMPT, params)[0]
    engine = Engine(model, block_size=8, prefill_chunk_size=16, **FP8)
    engine.generate([*PROMPT[:21], 3], greedy(1))
    (reusing,) = engine.generate(PROMPT, params)
    assert (reusing.cached_tokens, reusing.token_ids) == (21, whole.token_ids)


@engines
def test_nan_reaches_no_neighbour_and_no_later_owner(tiny):
    model, prompts = tiny(), random_prompts(9, 20)
    model.get_input_embeddings().weight.data[1] = math.nan
    engine = Engine(model, max_batch_size=3, max_model_len=32, block_size=4, **FP8)
    clean = greedy(logit_bias={1: -math.inf})
    expected = [output.token_ids for output in engine.generate(prompts, clean)]
    for _ in range(2):
        engine.reset_prefix_cache()
        failing, *names = (engine.add_request(prompt, clean) for prompt in ([5, 1, *[6] * 18], *prompts))
        outputs = drain(engine)
        assert outputs[failing].finish_reason == "error"
        assert [outputs[name].token_ids for name in names] == expected


@engines
def test_where_it_cannot_be_had_it_says_so(tiny, caplog):
    with pytest.raises(ValueError, match="`kv_cache_dtype` must be one of auto, fp8"):
        Engine(tiny(), kv_cache_dtype="int8")
    with pytest.raises(ValueError, match="`kv_cache_dtype` must be one of auto, fp8"):
        generate(tiny(), [PROMPT], kv_cache_dtype=torch.float8_e4m3fn)
    with pytest.raises(ValueError, match="not supported for encoder-decoder models"):
        generate(tiny("t5"), [PROMPT], **FP8)
    with pytest.raises(ValueError, match="`kv_cache_dtype` is not supported when"):
        generate(tiny(), [PROMPT], use_cache=False, **FP8)
    Engine(tiny("mamba"), **FP8)
    assert "`kv_cache_dtype` has no effect" in caplog.text


@engines
@pytest.mark.parametrize(
    ("dtype", "options"), [(torch.bfloat16, FP8), (torch.float16, FP8), (torch.float16, {})]
)
def test_shared_and_own_blocks_use_only_ops_that_a_card_has_in_that_dtype(
    dtype, options, tiny, stock, strict
):
    model, prompts = tiny(num_hidden_layers=1), [[*PROMPT, ending] for ending in (3, 4)]
    engine = Engine(copy.deepcopy(model).to(dtype), max_batch_size=2, block_size=8, **options)
    outputs = engine.generate(prompts, greedy(4, ignore_eos=True, logprobs=0))
    assert any(shape.tiers for shape in step_shapes(engine))
    for prompt, output in zip(prompts, outputs, strict=True):
        expected = -stock.losses(model, prompt + output.token_ids).numpy()[-4:]
        assert [entry.logprob for entry in output.outputs[0].logprobs] == pytest.approx(expected, abs=0.5)
