"""Modes that a parent class runs equal unpatched transformers, or are refused by name."""

import functools

import peft
import pytest
import torch

import optimum_gen_hpu
from tests.support.models import FLAN, GPT2, load, tokenizer
from tests.support.prompts import batch, generate, random_prompts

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
    "guidance": {"guidance_scale": 3.0},
    "hidden-states": {"output_hidden_states": True, "return_dict_in_generate": True},
}


def sequences(output):
    return (output if isinstance(output, torch.Tensor) else output["sequences"]).tolist()


@pytest.mark.parametrize("family", ["gpt2", "llama", "opt", "gemma2", "phi3", "t5", "bart"])
def test_delegated_modes_equal_stock(family, tiny, stock):
    model = tiny(family)
    inputs = batch(random_prompts(7, 4), side="right" if model.config.is_encoder_decoder else "left")
    before = model.generation_config.to_dict()
    model.generation_config.static_shapes = before["static_shapes"] = True  # as optimum-habana's script sets
    for name, options in MODES.items():
        if name == "guidance" and model.config.is_encoder_decoder:
            continue  # transformers has none for them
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


def test_prompt_lookup_in_the_parents_loop_can_ignore_eos(tiny, stock):
    model, prompts = tiny("gpt_neo"), [random_prompts(5)[0] * 2]
    options = {"max_new_tokens": 12, "eos_token_id": list(range(2, 50))}
    rows = generate(model, prompts, ignore_eos=True, prompt_lookup_num_tokens=3, **options)
    assert rows == stock.solo(model, prompts, max_new_tokens=12, eos_token_id=None)
    assert rows != stock.solo(model, prompts, **options)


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
    model, inputs = tiny("gpt_neo", window_size=400), batch(random_prompts(6))
    eos = stock.generate(model, **inputs, max_new_tokens=4)[0, -1].item()
    options = {"max_new_tokens": 12, "eos_token_id": eos, "use_cache": False}
    before = model.generation_config.to_dict()
    output = model.generate(**inputs, static_shapes=True, **options)
    assert output.tolist() == stock.generate(model, **inputs, **options).tolist()
    assert "optimum-habana's own loop" in caplog.text
    assert model.generation_config.to_dict() == before


@pytest.mark.parametrize("family", ["t5", "llama"])
def test_a_subclass_with_its_own_forward_pass_is_not_bypassed(family, tiny):
    model = optimum_gen_hpu.disable(tiny(family))

    class Biased(type(model)):
        @functools.wraps(type(model).forward)
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            output.logits[..., 7] += 100
            return output

    model.__class__ = Biased
    assert generate(optimum_gen_hpu.enable(model), random_prompts(4), max_new_tokens=3) == [[7, 7, 7]]


@pytest.mark.parametrize(("family", "options"), [("gemma", {}), ("llama", {"num_beams": 2})])
def test_hooks_and_pruning_survive_the_move_to_transformers_code(family, options, tiny, stock):
    model, prompts, calls = tiny(family), random_prompts(4), []
    model.model.layers = model.model.layers[:1]
    model.model.layers[0].register_forward_hook(lambda *_: calls.append(None))

    def pruned(path=model.name_or_path):
        reference = load(path)
        reference.model.layers = reference.model.layers[:1]
        return reference.generate(**batch(prompts), max_new_tokens=4, **options).tolist()

    assert model.generate(**batch(prompts), max_new_tokens=4, **options).tolist() == stock.run(pruned)
    assert calls


def test_prompt_tuning_works_or_is_refused(stock, device, classes):
    def tuned(path=stock.tiny("llama")):  # noqa: B008
        torch.manual_seed(0)
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        return peft.get_peft_model(load(path), config).eval()

    model, options = (
        optimum_gen_hpu.enable(tuned().to(device)),
        {**batch(random_prompts(4)), "max_new_tokens": 4},
    )
    if classes == "gaudi":
        with pytest.raises(ValueError, match="prompt tuning is not supported"):
            model.generate(**options)
    else:
        assert model.generate(**options).tolist() == stock.run(lambda: tuned().generate(**options).tolist())


def test_iteration_times_are_kept_in_beam_search(tiny):
    times = []
    tiny().generate(
        **batch(random_prompts(4)), num_beams=2, max_new_tokens=5, ignore_eos=True, iteration_times=times
    )
    assert len(times) == 5
