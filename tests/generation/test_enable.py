"""An enabled model is still the model that it was."""

import copy
import json
import pickle

import peft
import pytest
import torch
import transformers

import optimum_gen_hpu
from optimum_gen_hpu.models.code import hooks
from tests.support.models import GPT2, load, tokenizer
from tests.support.prompts import batch, generate, random_prompts

PROMPTS = random_prompts(6, 3)


@pytest.mark.depends_on("classes")
def test_enable_changes_one_model_and_disable_undoes_it(stock, device):
    model, other = load(stock.tiny("llama")).to(device), load(stock.tiny("llama"))
    original, attributes = type(model), set(vars(model))
    assert optimum_gen_hpu.enable(model) is model
    enabled = type(model)
    assert type(optimum_gen_hpu.enable(model)) is enabled and type(other) is original
    assert isinstance(model, optimum_gen_hpu.StaticGenerationMixin) and model.generation_stats is None
    generate(model, PROMPTS, max_new_tokens=2)
    assert optimum_gen_hpu.disable(optimum_gen_hpu.disable(model)) is model
    assert type(model) is original and set(vars(model)) == attributes


@pytest.mark.classes("gaudi")
def test_gaudi_classes_get_a_real_subclass_of_gaudis_mixin(tiny):
    from optimum.habana.transformers.generation import GaudiGenerationMixin

    assert issubclass(optimum_gen_hpu.HpuGenerationMixin, GaudiGenerationMixin)
    assert isinstance(tiny("llama"), optimum_gen_hpu.HpuGenerationMixin)
    assert not isinstance(tiny("phi3"), GaudiGenerationMixin)  # optimum-habana has no class for it


def test_a_call_writes_nothing_onto_the_model(tiny):
    model = tiny()
    before = model.generation_config.to_dict(), model.config.to_dict()
    generate(model, PROMPTS, max_new_tokens=3, ignore_eos=True, do_sample=True, bucket_size=8, lazy_mode=True)
    assert (model.generation_config.to_dict(), model.config.to_dict()) == before
    assert not any(hooks(module) or "forward" in vars(module) for module in model.modules())


def test_options_come_from_configs_too(tiny):
    model = tiny()
    (text,) = generate(model, PROMPTS[:1], max_new_tokens=5, ignore_eos=True)
    model.generation_config.eos_token_id = text[0]
    config = transformers.GenerationConfig(max_new_tokens=5, ignore_eos=True)
    assert generate(model, PROMPTS[:1], generation_config=config) == [text]
    assert generate(model, PROMPTS[:1], generation_config=config, ignore_eos=False) == [text[:1]]


def test_iteration_times_gets_one_entry_per_token(tiny):
    model, times = tiny(), []
    generate(model, PROMPTS, max_new_tokens=4, ignore_eos=True, iteration_times=times)
    assert len(times) == 4 and times[0] == model.generation_stats.time_to_first_token_s


@pytest.mark.depends_on("classes")
def test_saving_writes_the_original_architecture(tiny, stock, tmp_path):
    tiny().save_pretrained(tmp_path / "enabled")
    load(stock.tiny("llama")).save_pretrained(tmp_path / "plain")
    enabled, plain = (
        json.loads((tmp_path / name / "config.json").read_text()) for name in ("enabled", "plain")
    )
    assert enabled["architectures"] == plain["architectures"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_enabled_and_shares_nothing(duplicate, tiny):
    model = tiny("gpt2")
    expected = generate(model, PROMPTS, max_new_tokens=4)
    twin = duplicate(model)
    assert generate(twin, PROMPTS, max_new_tokens=4) == expected
    assert twin.generation_stats.graph_captures == 1


def test_inference_mode_may_come_and_go(tiny):
    model = tiny()
    with torch.inference_mode():
        expected = generate(model, PROMPTS, max_new_tokens=4)
    assert generate(model, PROMPTS, max_new_tokens=4) == expected


def test_pipeline(real, stock, device):
    def complete(model, **where):
        pipe = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer(GPT2), **where)
        return pipe(["It was a", "She is looking for"], do_sample=False, max_new_tokens=6, batch_size=2)

    model = real(GPT2)
    assert complete(model, device=device) == stock.run(lambda: complete(load(GPT2)))
    assert model.generation_stats.graph_replays == 4


@pytest.mark.depends_on("classes")
def test_lora_through_peft(stock, device, tmp_path):
    base, folder, options = stock.tiny("llama"), str(tmp_path), {**batch(PROMPTS), "max_new_tokens": 8}

    def train_and_generate():
        torch.manual_seed(0)
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False
        )
        tuned = peft.get_peft_model(load(base), config).eval()
        tuned.save_pretrained(folder)
        return tuned.generate(**options).tolist(), tuned.generate(**options, num_beams=2).tolist()

    (tuned, beams), plain = stock.run(train_and_generate), stock.generate(base, **options).tolist()
    model = optimum_gen_hpu.enable(peft.PeftModel.from_pretrained(load(base), folder).to(device))
    assert model.generate(**options).tolist() == tuned != plain
    assert model.generation_stats.graph_replays > 0
    assert model.generate(**options, num_beams=2).tolist() == beams
    with model.disable_adapter():
        assert model.generate(**options).tolist() == plain
    assert model.merge_and_unload().generate(**options).tolist() == tuned


@pytest.mark.classes("gaudi")
def test_beams_that_the_step_cannot_take_give_transformers_tokens(stock, device, caplog):
    path = stock.tiny("qwen3_moe")
    options = {**batch(random_prompts(7, 7)), "max_new_tokens": 8, "num_beams": 2}
    options["encoder_repetition_penalty"] = 1.2
    model = optimum_gen_hpu.enable(load(path).to(device))
    assert model.generate(**options, lazy_mode=True).tolist() == stock.generate(path, **options).tolist()
    assert "runs in transformers' own loop" in caplog.text
