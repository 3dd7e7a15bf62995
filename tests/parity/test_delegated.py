"""Modes that a parent class runs equal unpatched transformers, or are refused by name."""

import functools

import peft
import pytest
import torch
import transformers

import optimum_gen_hpu
from tests.support import processors
from tests.support.models import EOS, GPT2, PAD, load, tokenizer
from tests.support.prompts import batch, generate, random_prompts

MANY_EOS = list(range(2, 12))
MODES = {
    "beams-criterion": {"num_beams": 4, "num_return_sequences": 2, "max_time": 1000.0},
    "beams-processor": {"num_beams": 3, "eos_token_id": MANY_EOS, "remove_invalid_values": True},
    "no-cache": {"use_cache": False, "eos_token_id": MANY_EOS, "begin_suppress_tokens": [45]},
    "guidance": {"guidance_scale": 3.0},
    "hidden-states": {"output_hidden_states": True, "return_dict_in_generate": True},
}


def sequences(output):
    return (output if isinstance(output, torch.Tensor) else output["sequences"]).tolist()


@pytest.mark.slow_except("llama", "gpt2", "t5")
@pytest.mark.depends_on("classes", "stack")
@pytest.mark.parametrize("family", ["gpt2", "llama", "opt", "gemma2", "phi3", "t5", "bart"])
def test_delegated_modes_equal_stock(family, tiny, stock):
    model = tiny(family)
    inputs = batch(random_prompts(7, 4), side="right" if model.config.is_encoder_decoder else "left")
    before = model.generation_config.to_dict()
    model.generation_config.static_shapes = before["static_shapes"] = True  # as optimum-habana's script sets
    for name, options in MODES.items():
        if name == "guidance" and model.config.is_encoder_decoder:
            continue  # transformers has none for them
        shapes = {"static_shapes": False} if name == "no-cache" else {}  # or else the step would take it
        output = model.generate(**inputs, max_new_tokens=10, **options, **shapes)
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
    assert model.generation_stats.delegated is None


def test_prompt_lookup_in_the_parents_loop_can_ignore_eos(tiny, stock):
    model, prompts = tiny("gpt_neo"), [random_prompts(5)[0] * 2]
    options = {"max_new_tokens": 12, "eos_token_id": list(range(2, 50))}
    rows = generate(model, prompts, ignore_eos=True, prompt_lookup_num_tokens=3, **options)
    assert rows == stock.solo(model, prompts, max_new_tokens=12, eos_token_id=None)
    assert rows != stock.solo(model, prompts, **options)


@pytest.mark.parametrize("option", [{"seed": 1}, {"frequency_penalty": 0.5}, {"logit_bias": {3: 1.0}}])
def test_options_that_the_parent_would_drop_are_refused(option, tiny):
    with pytest.raises(ValueError, match=f"`{next(iter(option))}` is not supported when .* beam search"):
        tiny().generate(**batch(random_prompts(4)), num_beams=2, max_time=9.0, max_new_tokens=3, **option)


def test_uncaptured_family_honours_history_options(tiny, stock):
    """optimum-habana's loop would ignore them."""
    model, inputs = tiny("gpt_neo"), batch(random_prompts(6))
    options = {"max_new_tokens": 30, "no_repeat_ngram_size": 1, "forced_eos_token_id": 2}
    assert model.generate(**inputs, **options).tolist() == stock.generate(model, **inputs, **options).tolist()


@pytest.mark.classes("gaudi")
def test_optimum_habanas_loop_has_its_padding_trimmed(tiny, stock, caplog):
    model, inputs = tiny("gpt_neo", window_size=400), batch(random_prompts(6))
    eos = stock.generate(model, **inputs, max_new_tokens=4)[0, -1].item()
    options = {"max_new_tokens": 12, "eos_token_id": eos, "use_cache": False}
    before = model.generation_config.to_dict()
    output = model.generate(**inputs, **options)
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


@pytest.mark.depends_on("classes")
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


@pytest.mark.depends_on("classes")
def test_prompt_tuning_works_or_is_refused(stock, device, classes):
    def tuned(path=stock.tiny("llama")):  # noqa: B008
        torch.manual_seed(0)
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        return peft.get_peft_model(load(path), config).eval()

    model = optimum_gen_hpu.enable(tuned().to(device))
    options = {**batch(random_prompts(4)), "max_new_tokens": 4}
    expected = stock.run(lambda: tuned().generate(**options).tolist())
    if classes == "gaudi":
        with pytest.raises(ValueError, match="prompt tuning is not supported"):
            model.generate(**options)
    assert model.generate(**options, static_shapes=False).tolist() == expected


def test_each_row_can_have_its_own_adapter(stock, device, tmp_path):
    base, folder = stock.tiny("llama"), str(tmp_path)
    inputs = {**batch(random_prompts(5, 3, 4)), "max_new_tokens": 6}
    calls = [{"adapter_names": ["a", "b", "__base__"]}, {}, {"adapter_names": ["b", "b", "a"]}]

    def train_and_generate():
        torch.manual_seed(0)
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False)
        tuned = peft.get_peft_model(load(base), config, adapter_name="a")
        tuned.add_adapter("b", config)
        tuned.eval().save_pretrained(folder)
        return [tuned.generate(**inputs, **call).tolist() for call in calls]

    expected = stock.run(train_and_generate)
    model = peft.PeftModel.from_pretrained(load(base), f"{folder}/a", adapter_name="a", torch_device="cpu")
    model.load_adapter(f"{folder}/b", adapter_name="b", torch_device="cpu")
    optimum_gen_hpu.enable(model.to(device).eval())
    for call, rows in zip(calls, expected, strict=True):
        assert model.generate(**inputs, **call).tolist() == rows
        assert model.generation_stats.delegated is None
    assert expected[0] != expected[1] != expected[2]
    with pytest.raises(ValueError, match="`seed` is not supported"):
        model.generate(**inputs, **calls[0], seed=1, use_cache=False)
    assert model.generate(**inputs).tolist() == expected[1]


@pytest.mark.parametrize(
    ("name", "argument"), [("MaxTimeCriteria", 1000.0), ("MaxLengthCriteria", 10), ("EosTokenCriteria", [13])]
)
def test_beam_search_takes_transformers_own_criteria(name, argument, tiny, stock):
    model, options = tiny(), {**batch(random_prompts(7, 7)), "max_new_tokens": 8, "num_beams": 2}

    def search(searched):
        criteria = [getattr(transformers, name)(argument)]
        return searched.generate(**options, stopping_criteria=criteria).tolist()

    assert search(model) == stock.run(lambda path=model.name_or_path: search(load(path)))


@pytest.mark.parametrize("pad", [PAD, EOS])
@pytest.mark.parametrize("eos", [EOS, None])
@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("gpt_neo", {"window_size": 400})])
def test_a_criterion_ends_a_row_with_stop_and_padding_is_not_counted(family, changes, eos, pad, tiny, stock):
    model, prompts = tiny(family, **changes), random_prompts(*[6] * 6, seed=1)
    options = {"stopping_criteria": [processors.stop_on_multiple_of_five], "max_new_tokens": 5}
    options.update(eos_token_id=eos, pad_token_id=pad, use_cache=False)
    alone = stock.solo(model, prompts, **options)
    model.generate(**batch(prompts), **options)
    stats = model.generation_stats
    assert stats.delegated and stats.new_tokens == list(map(len, alone))
    assert stats.finish_reasons == [
        "stop" if row[-1] % 5 == 0 or row[-1] == eos else "length" for row in alone
    ]
    assert len(set(stats.new_tokens)) > 1


@pytest.mark.parametrize("mode", [{"use_cache": False}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 2}])
def test_stop_strings_and_time_are_reported_in_every_mode(mode, tiny, stock):
    model, words = tiny("gpt_neo", window_size=400), tokenizer(GPT2)
    prompts = random_prompts(*([5] if "prompt_lookup_num_tokens" in mode else [5, 5, 5]))
    options = {**mode, "max_new_tokens": 8, "pad_token_id": EOS}
    letters = [words.decode(row[2]) for row in stock.solo(model, prompts, **options)]
    stop = {"stop_strings": letters[:2], "tokenizer": words}
    alone = stock.solo(model, prompts, **options, **stop)
    model.generate(**batch(prompts), **options, **stop)
    stats = model.generation_stats
    assert stats.new_tokens == list(map(len, alone))
    ended = [words.decode(row[-1]) in letters[:2] or row[-1] == EOS for row in alone]
    assert stats.finish_reasons == ["stop" if stopped else "length" for stopped in ended] and any(ended)
    output = model.generate(**batch(prompts), **options, max_time=0.0, ignore_eos=True)
    assert model.generation_stats.finish_reasons == ["time"] * len(prompts)
    assert model.generation_stats.new_tokens == [output.shape[1] - 5] * len(prompts) < [8]


def test_a_prepended_start_token_is_not_counted_as_new(tiny):
    model, options = tiny("t5"), {"max_new_tokens": 3, "use_cache": False, "eos_token_id": None}
    model.generate(**batch(random_prompts(4)), decoder_input_ids=torch.tensor([[8, 9]]), **options)
    assert model.generation_stats.new_tokens == [3]


@pytest.mark.parametrize("delegating", [{}, {"use_cache": False}])
def test_iteration_times_are_kept_in_beam_search(delegating, tiny):
    times = []
    tiny().generate(
        **batch(random_prompts(4)),
        num_beams=2,
        **delegating,
        max_new_tokens=5,
        ignore_eos=True,
        iteration_times=times,
    )
    assert len(times) == 5
