"""Which of an engine's prefills run in graphs, and that they then give stock's tokens."""

import pytest

from optimum_gen_hpu import Engine
from tests.support.graphs import prefill_shapes
from tests.support.prompts import random_prompts
from tests.support.traffic import greedy

pytestmark = [pytest.mark.classes("transformers"), pytest.mark.depends_on("mode")]

FULL = {"max_new_tokens": 3, "eos_token_id": None}


def tokens_of(engine, prompts, **options):
    return [output.token_ids for output in engine.generate(prompts, greedy(3, ignore_eos=True, **options))]


def test_prompts_of_one_bucket_replay_one_graph_unless_they_are_scored(tiny, stock):
    model, prompts = tiny(), random_prompts(5, 31, 17)
    engine = Engine(model, max_batch_size=1, max_model_len=64)
    expected = stock.solo(model, prompts, **FULL)
    assert tokens_of(engine, prompts) == expected
    stats = engine.stats
    assert (stats.graph_captures, stats.graph_replays, stats.bypassed_calls) == (2, 7, 0)
    assert tokens_of(engine, prompts[:1], prompt_logprobs=0) == expected[:1]
    assert engine.stats.bypassed_calls == 1


@pytest.mark.slow_except("bloom")
@pytest.mark.parametrize("family", ["bloom", "gptj", "mamba"])
def test_later_chunks_of_models_without_our_attention(family, tiny, stock):
    model, prompts = tiny(family), random_prompts(50)
    engine = Engine(model, max_batch_size=1, max_model_len=64, prefill_chunk_size=32)
    assert tokens_of(engine, prompts) == stock.solo(model, prompts, **FULL)
    assert prefill_shapes(engine)


@pytest.mark.emulator
@pytest.mark.slow_except("llama")
@pytest.mark.parametrize("family", ["llama", "gemma2", "deepseek_v3"])
def test_a_longer_context_needs_no_new_graph(family, tiny, stock, runtime):
    """Eager mode repeats the regions of a tile. Lazy mode captures no chunk that reads the cache."""
    model = tiny(family, num_hidden_layers=2, max_position_embeddings=2**14)
    engine = Engine(model, max_batch_size=1, max_model_len=2**14, prefill_chunk_size=1024)
    short, long = random_prompts(2048, 4096)
    tokens_of(engine, [short])
    captured, bypassed = set(prefill_shapes(engine)), engine.stats.bypassed_calls
    assert tokens_of(engine, [long]) == stock.solo(model, [long], **FULL)
    assert set(prefill_shapes(engine)) == captured
    assert engine.stats.bypassed_calls - bypassed == (3 if runtime.mode == "lazy" else 0)
