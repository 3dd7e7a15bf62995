"""Sparse and compressed attention against stock, far past the indexers' budgets of 7 to 12 tokens."""

import importlib

import pytest
import torch

from optimum_gen_hpu import Engine
from optimum_gen_hpu.attention import functions, sparse
from tests.support import agents, loras
from tests.support.prompts import batch, generate, random_prompts
from tests.support.sweep import LOGITS
from tests.support.traffic import greedy

pytestmark = [pytest.mark.stack("5"), pytest.mark.depends_on("mode", slow=True)]

FULL = {"max_new_tokens": 8, "eos_token_id": None}
PROMPTS = random_prompts(150, 41, 2)
KINDS = ["deepseek_v32", "qwen4_text", "deepseek_v4"]
# As in the real model, whose entries are then larger than a test's blocks and tiles.
REAL_RATES = {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}}


def engine_tokens(engine):
    return [output.token_ids for output in engine.generate(PROMPTS, greedy(8, ignore_eos=True))]


@pytest.mark.slow_except("deepseek_v32")
@pytest.mark.parametrize("family", KINDS)
def test_whole_prompts_and_tiles_equal_stock_where_the_choice_matters(family, tiny, stock, strict):
    def stock_logits(model, prompt):
        return torch.cat(stock.generate(model, **batch([prompt]), **FULL, **LOGITS)["logits"])

    model = tiny(family)
    expected = torch.stack([stock_logits(model, prompt) for prompt in PROMPTS])
    dense = stock.tiny(family, **{"indexer_budget" if family == "qwen4_text" else "index_topk": 400})
    assert (stock_logits(dense, PROMPTS[0]) - expected[0]).abs().max() > 0.05
    for chunk_size in (None, 64):
        with agents.small_tiles():
            output = model.generate(**batch(PROMPTS), **FULL, **LOGITS, prefill_chunk_size=chunk_size)
        assert model.generation_stats.delegated is None
        torch.testing.assert_close(torch.stack(output.logits, 1).cpu(), expected, atol=5e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", KINDS)
@pytest.mark.usefixtures("restless_drafts")
def test_drafts_and_a_returned_cache_equal_stock(family, tiny, stock):
    model, (prompt, more) = tiny(family), random_prompts(45, 270)
    output = model.generate(
        **batch([prompt]), **FULL, return_dict_in_generate=True, prompt_lookup_num_tokens=3
    )
    assert model.generation_stats.draft_tokens > 0
    history = output.sequences[0].tolist()
    assert [history[45:]] == stock.solo(model, [prompt], **FULL)
    output = model.generate(**batch([prompt]), **FULL, return_dict_in_generate=True)
    found = generate(model, [history + more], past_key_values=output.past_key_values, **FULL)
    assert found == stock.solo(model, [history + more], **FULL)
    assert model.generation_stats.cached_tokens == [len(history) - 1]


@pytest.mark.slow
def test_blocks_grow_to_hold_whole_entries(tiny, stock, caplog):
    model = tiny("deepseek_v4", **REAL_RATES)
    with agents.small_tiles():
        engine = Engine(model, max_batch_size=2, max_model_len=200, block_size=24, prefill_chunk_size=40)
        assert engine_tokens(engine) == stock.solo(model, PROMPTS, **FULL)
    assert "`block_size` is 128" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("family", KINDS)
def test_an_fp8_cache_gives_the_same_tokens_wherever_a_prompt_is_cut(family, tiny):
    model = tiny(family)
    engines = [
        Engine(model, max_batch_size=1, max_model_len=256, kv_cache_dtype=dtype, prefill_chunk_size=size)
        for dtype, size in (("fp8", 32), ("fp8", 64), ("auto", 64))
    ]
    assert engine_tokens(engines[0]) == engine_tokens(engines[1])
    assert engines[0].stats.cache_bytes < engines[2].stats.cache_bytes


@pytest.mark.slow
def test_long_rows_and_wide_chunks_are_taken_in_parts(tiny, stock, strict, monkeypatch):
    monkeypatch.setattr(sparse, "_RANKED_AT_ONCE", 20)
    monkeypatch.setattr(sparse, "MOST_PRODUCTS", 2**17)
    monkeypatch.setattr(functions, "WORKSPACE_BYTES", 2**17)
    model = tiny("deepseek_v32")
    assert generate(model, PROMPTS, **FULL) == stock.solo(model, PROMPTS, **FULL)
    assert model.generation_stats.delegated is None


@pytest.mark.slow
@pytest.mark.parametrize("family", KINDS)
def test_a_lora_equals_pefts(family, tiny, stock, tmp_path):
    path, folder = stock.tiny(family), str(tmp_path)
    stock.run(loras.save_loras, path, folder, {"a": {"r": 2, "target_modules": ["q_a_proj", "q_proj"]}})
    expected = stock.run(loras.alone, path, folder, ["a"], PROMPTS[1:2], **FULL)
    engine = Engine(tiny(family), max_batch_size=1, max_model_len=64)
    engine.load_adapter("a", tmp_path / "a")
    (output,) = engine.generate(PROMPTS[1:2], greedy(8, ignore_eos=True, adapter="a"))
    assert [output.token_ids] == expected["a"]


def test_an_indexer_that_scores_in_another_way_is_refused(tiny, monkeypatch):
    """Verification's eight tokens are all chosen whatever their scores, so the logits could not show this."""
    home = importlib.import_module("transformers.models.deepseek_v32.modeling_deepseek_v32")
    model = tiny("deepseek_v32", index_topk=64)
    monkeypatch.setattr(home.F, "relu", torch.abs)
    with pytest.raises(ValueError, match="its indexer scores tokens in a way that we do not know"):
        Engine(model)


def test_an_indexer_that_does_more_with_its_keys_is_refused(tiny):
    model = tiny("minimax_m3_vl_text", layer_types=["indexed_attention"] * 4)
    with pytest.raises(ValueError, match="it has an indexer of a kind that we do not know"):
        Engine(model)
