"""A model's own attention may hold a mask of fixed size, which padded chunks and drafts must not outgrow."""

import pytest
import torch

from optimum_gen_hpu import Engine
from tests.support.prompts import batch, generate, random_prompts
from tests.support.traffic import greedy

POSITIONS = 80
PROMPTS = random_prompts(POSITIONS - 5, 30, 5)
FULL = {"max_new_tokens": 5, "eos_token_id": None}


@pytest.fixture(params=["gpt2", pytest.param("bloom", marks=pytest.mark.slow)])
def model(request, tiny):
    """BLOOM makes its mask in each pass, and takes the fed tokens for the last columns too."""
    changes = {"reorder_and_upcast_attn": True} if request.param == "gpt2" else {}
    model = tiny(request.param, max_position_embeddings=POSITIONS, **changes)
    model.config._attn_implementation = "eager"
    return model


def test_generate_reaches_the_last_position(model, stock, restless_drafts):
    options = {**FULL, "return_dict_in_generate": True, "output_logits": True}
    logits = model.generate(**batch(PROMPTS), **options, prefill_chunk_size=64).logits
    assert model.generation_stats.delegated is None
    expected = stock.generate(model, **batch(PROMPTS[:1]), **options)["logits"]
    torch.testing.assert_close(torch.stack(logits)[:, :1].cpu(), torch.stack(expected), atol=2e-4, rtol=0)
    assert generate(model, PROMPTS, **FULL, prompt_lookup_num_tokens=3) == stock.solo(model, PROMPTS, **FULL)


@pytest.mark.classes("transformers")
def test_the_engine_reaches_the_last_position(model, stock, restless_drafts):
    engine = Engine(model, max_batch_size=4, block_size=16, prefill_chunk_size=32, prompt_lookup_num_tokens=3)
    outputs = engine.generate(PROMPTS, greedy(5, ignore_eos=True))
    assert [output.token_ids for output in outputs] == stock.solo(model, PROMPTS, **FULL)
