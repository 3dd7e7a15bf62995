"""Rotary tables come from the model's own code on the host, so no large angle reaches the device."""

import pytest
import torch
import transformers
from torch import Tensor

from optimum_gen_hpu import Engine
from optimum_gen_hpu.models.backends.select import make_backend
from optimum_gen_hpu.models.patches.forms import Complex, RealForms
from optimum_gen_hpu.models.patches.overrides import Overrides
from tests.support.models import load
from tests.support.prompts import batch, generate, random_prompts
from tests.support.traffic import greedy

pytestmark = pytest.mark.classes("transformers")

IS_V5 = not transformers.__version__.startswith("4.")
LONG = {"max_position_embeddings": 2**18}
POSITIONS = torch.tensor([[0, 3, 150_001, 2**18 - 1]])
YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2**16}}


def rotary_of(model):
    return next(
        module
        for name, module in model.named_modules()
        if "visual" not in name and name.endswith("rotary_emb")
    )


def parts(output):
    return [output.real, output.imag] if isinstance(output, Tensor | Complex) else list(output)


@pytest.mark.parametrize("has_tables", [True, False])
@pytest.mark.parametrize(
    ("family", "config", "positions", "options"),
    [
        ("llama", YARN, POSITIONS, ()),
        ("gemma3_text", {}, POSITIONS, ("full_attention",) if IS_V5 else ()),
        ("deepseek_v2", {}, POSITIONS, ()),
        ("qwen2_vl", {}, torch.stack([POSITIONS, POSITIONS.flip(1), POSITIONS // 2]), ()),
    ],
    ids=["yarn", "by layer type", "complex", "three axes"],
)
def test_long_positions_get_the_models_own_values(
    family, config, positions, options, has_tables, stock, runtime, request
):
    path = stock.tiny(family, **config, **LONG)
    expected = parts(rotary_of(load(path))(torch.zeros(1), positions, *options))
    model = load(path).to(runtime.device)
    request.getfixturevalue("strict")
    with runtime.launch(), Overrides() as overrides:
        backend = make_backend(model)
        backend._rotaries.apply(overrides, backend.rotary_tables(2**18) if has_tables else {})
        overrides.enter_context(RealForms())
        found = parts(rotary_of(model)(runtime.upload(torch.zeros(1)), runtime.upload(positions), *options))
    for ours, own in zip(found, expected, strict=True):
        torch.testing.assert_close(
            ours.cpu().numpy(), own.cpu().numpy(), atol=2e-7 if has_tables else 2e-6, rtol=0
        )


@pytest.mark.slow
def test_tokens_past_150_000_positions_equal_stock(tiny, stock, strict):
    """Two windows of 6 see 11 tokens, so stock needs only the prompt's end, at its true positions."""
    model, (prompt,) = tiny("mistral", **LONG), random_prompts(160_000)
    (output,) = Engine(model, max_batch_size=1, max_model_len=2**18).generate(
        [prompt], greedy(3, ignore_eos=True)
    )
    assert generate(model, [prompt], max_new_tokens=3, eos_token_id=None) == [output.token_ids]
    for count, token in enumerate(output.token_ids):
        text = prompt + output.token_ids[:count]
        positions = torch.arange(len(text) - 16, len(text), device="cpu")[None]
        assert (
            stock.generate(model, **batch([text[-16:]]), position_ids=positions, max_new_tokens=1)[0, -1]
            == token
        )


def test_frequencies_that_are_changed_in_place_give_new_tables(tiny):
    model, prompts, options = tiny(), random_prompts(30), {"max_new_tokens": 8, "eos_token_id": None}
    before = generate(model, prompts, **options)
    rotary_of(model).inv_freq.data.mul_(0.3)
    fresh = tiny()
    rotary_of(fresh).inv_freq.mul_(0.3)
    assert before != generate(model, prompts, **options) == generate(fresh, prompts, **options)
    engine = Engine(model, max_batch_size=1, max_model_len=64)
    rotary_of(model).inv_freq.data.copy_(rotary_of(tiny()).inv_freq)
    assert [engine.generate(prompts, greedy(8, ignore_eos=True))[0].token_ids] == before
