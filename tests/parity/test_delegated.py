"""Modes that a parent class runs equal unpatched transformers, or are refused by name."""

import pytest
import torch

from tests.support.models import FLAN, GPT2, tokenizer
from tests.support.prompts import batch, random_prompts

MANY_EOS = list(range(2, 12))
MODES = {
    "beams": {"num_beams": 4, "num_return_sequences": 2},
    "beams-eos": {"num_beams": 3, "eos_token_id": MANY_EOS},
    "beams-processors": {"num_beams": 3, "no_repeat_ngram_size": 2, "repetition_penalty": 1.4},
    "beams-lengths": {
        "num_beams": 3,
        "eos_token_id": MANY_EOS,
        "min_new_tokens": 4,
        "forced_eos_token_id": 2,
    },
    "no-cache": {"use_cache": False, "eos_token_id": MANY_EOS, "no_repeat_ngram_size": 1},
    "hidden-states": {"output_hidden_states": True, "return_dict_in_generate": True},
}


def sequences(output):
    return (output if isinstance(output, torch.Tensor) else output["sequences"]).tolist()


@pytest.mark.parametrize("family", ["gpt2", "llama", "opt", "gemma2", "phi3", "t5", "bart"])
def test_delegated_modes_equal_stock(family, tiny, stock):
    model = tiny(family)
    inputs = batch(random_prompts(7, 4), side="right" if model.config.is_encoder_decoder else "left")
    before = model.generation_config.to_dict()
    for name, options in MODES.items():
        output = model.generate(**inputs, max_new_tokens=10, **options)
        assert sequences(output) == sequences(
            stock.generate(model, **inputs, max_new_tokens=10, **options)
        ), name
        assert model.generation_stats.delegated
    assert model.generation_config.to_dict() == before


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_assisted_decoding_equals_stock(family, tiny, stock):
    model, inputs = tiny(family), batch(random_prompts(9))
    options = {"max_new_tokens": 12, "repetition_penalty": 1.3}
    output = model.generate(**inputs, assistant_model=tiny(family, num_hidden_layers=1), **options)
    assert output.tolist() == stock.generate(model, **inputs, **options).tolist()
    assert model.generation_stats.delegated == "the call asks for assisted generation"


@pytest.mark.parametrize(
    ("name", "prompt"),
    [(GPT2, "A telescope is an instrument"), (FLAN, "translate English to German: Where is the station?")],
)
def test_beam_search_returns_several_scored_sequences(name, prompt, real, stock):
    inputs = dict(tokenizer(name)(prompt, return_tensors="pt"))
    options = {"num_beams": 4, "num_return_sequences": 2, "max_new_tokens": 32}
    options.update(return_dict_in_generate=True, output_scores=True)
    output, expected = real(name).generate(**inputs, **options), stock.generate(name, **inputs, **options)
    assert output.sequences.tolist() == expected["sequences"].tolist()
    torch.testing.assert_close(output.sequences_scores.cpu(), expected["sequences_scores"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("option", [{"seed": 1}, {"frequency_penalty": 0.5}, {"logit_bias": {3: 1.0}}])
def test_options_that_the_parent_would_drop_are_refused(option, tiny):
    with pytest.raises(ValueError, match=f"`{next(iter(option))}` is not supported when .* beam search"):
        tiny().generate(**batch(random_prompts(4)), num_beams=2, max_new_tokens=3, **option)


def test_uncaptured_family_honours_history_options(tiny, stock):
    """optimum-habana's loop would ignore them."""
    model, inputs = tiny("gpt_neo"), batch(random_prompts(6))
    options = {"max_new_tokens": 30, "no_repeat_ngram_size": 1, "forced_eos_token_id": 2}
    assert model.generate(**inputs, **options).tolist() == stock.generate(model, **inputs, **options).tolist()


@pytest.mark.classes("gaudi")
def test_static_shapes_selects_optimum_habanas_loop_and_trims_its_padding(tiny, stock, caplog):
    model, inputs = tiny("gpt2"), batch(random_prompts(6))
    eos = stock.generate(model, **inputs, max_new_tokens=4)[0, -1].item()
    options = {"max_new_tokens": 12, "eos_token_id": eos, "use_cache": False}
    before = model.generation_config.to_dict()
    output = model.generate(**inputs, static_shapes=True, **options)
    assert output.tolist() == stock.generate(model, **inputs, **options).tolist()
    assert "optimum-habana's own loop" in caplog.text
    assert model.generation_config.to_dict() == before
