"""Checkpoints and adapters load as published: with their vision tower, and under any class's names."""

import argparse
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from optimum_gen_hpu import Engine, load_model
from optimum_gen_hpu.tools import loading, peft_adapter
from tests.support import images, loras
from tests.support.models import CONFIGS, load
from tests.support.prompts import batch, generate, random_prompts
from tests.support.shrinking import shrunk_settings
from tests.support.traffic import greedy

pytestmark = pytest.mark.classes("transformers")

PROMPTS = [[token % 80 + 3 for token in prompt] for prompt in random_prompts(5, 19)]  # no image's id
FULL = {"max_new_tokens": 6, "eos_token_id": None}
SMALL = {"max_batch_size": 2, "max_model_len": 32}
TOWERS = {
    "qwen3_5": {
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 32,
            "patch_size": 2,
            "num_position_embeddings": 16,
        },
        **images._QWEN_IDS,
    },
    "llama4": {
        "vision_config": {
            **CONFIGS["gemma3"]["vision_config"],
            "vision_output_dim": 16,
            "projector_input_dim": 16,
            "projector_output_dim": 16,
            "intermediate_size": 64,
        }
    },
    "mllama": {},
}
TOWERS["qwen3_5_moe"] = TOWERS["qwen3_5"]


@pytest.fixture
def whole(stock, tmp_path):
    def save(family):
        if family not in transformers.CONFIG_MAPPING:
            pytest.skip("this transformers lacks it")
        settings = (CONFIGS.get(family) or shrunk_settings(family)) | TOWERS[family]
        stock.run(images.save_with_tower, tmp_path / "base", family, settings)
        return tmp_path / "base"

    return save


def as_the_tools_load(path):
    settings = loading.ModelSettings(str(path))
    return loading.load_weights(settings, loading.load_config(settings))


def with_adapter(model, folder):
    tuned = peft_adapter.attach(model, argparse.Namespace(name_or_path=""), str(folder), "base", None)
    return peft_adapter.merge_if_possible(tuned, model)


def served(engine, **settings):
    return [output.token_ids for output in engine.generate(PROMPTS, greedy(6, ignore_eos=True, **settings))]


@pytest.mark.depends_on("stack")
@pytest.mark.parametrize(
    "family", ["llama4", *(pytest.param(name, marks=pytest.mark.slow) for name in TOWERS if name != "llama4")]
)
def test_the_named_class_is_loaded_and_still_takes_text(family, whole, stock):
    path = whole(family)
    (named,) = json.loads((path / "config.json").read_text())["architectures"]
    assert named.endswith("ForConditionalGeneration")
    assert type(as_the_tools_load(path)).__name__ == named
    model = load_model(path, dtype=torch.float32)
    assert isinstance(model, getattr(transformers, named))
    expected = stock.solo(path, PROMPTS, **FULL)
    assert generate(model, PROMPTS, **FULL) == expected
    if images.IS_V5:  # on 4.55 both classes of each fail verification
        assert served(Engine(model, **SMALL)) == expected


def test_an_image_reaches_the_loaded_tower(whole, stock):
    path = whole("qwen3_5")
    inputs = images.processed("qwen3_vl", [5, ("image", 0), 6, 7])
    auto = transformers.AutoModelForImageTextToText
    expected = stock.run(lambda: auto.from_pretrained(path).generate(**inputs, **FULL))
    assert load_model(path, dtype=torch.float32).generate(**inputs, **FULL).tolist() == expected.tolist()


def test_llama_4s_tower_runs_in_real_numbers(whole, stock):
    path, auto = whole("llama4"), transformers.AutoModelForImageTextToText
    config = json.loads((path / "config.json").read_text())
    (path / "config.json").write_text(json.dumps(config | {"image_token_index": images.IMAGE}))
    pixels = torch.randn(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    inputs = {**batch([[5, images.IMAGE, 6]]), "pixel_values": pixels}
    expected = stock.run(lambda: auto.from_pretrained(path).generate(**inputs, **FULL))
    assert load_model(path, dtype=torch.float32).generate(**inputs, **FULL).tolist() == expected.tolist()


def rewrite(file, change):
    save_file(change(load_file(file)), file, {"format": "pt"})


def test_a_checkpoint_without_its_tower_is_a_text_model(whole, stock):
    path = whole("qwen3_5")
    expected = stock.solo(path, PROMPTS, **FULL)
    rewrite(
        path / "model.safetensors", lambda weights: {k: v for k, v in weights.items() if "visual" not in k}
    )
    assert type(as_the_tools_load(path)) is transformers.Qwen3_5ForCausalLM
    assert generate(load_model(path, dtype=torch.float32), PROMPTS, **FULL) == expected


def test_the_tools_leave_no_weight_random(stock, tmp_path):
    path = shutil.copytree(stock.tiny("llama"), tmp_path / "base")
    rewrite(path / "model.safetensors", lambda weights: {k: v for k, v in weights.items() if "head" not in k})
    with pytest.raises(OSError, match=r"lacks `lm_head\.weight`"):
        as_the_tools_load(path)


def test_the_tools_name_a_value_that_transformers_does_not_know(stock, tmp_path):
    config = json.loads((Path(stock.tiny("llama")) / "config.json").read_text())
    path = shutil.copytree(stock.tiny("llama"), tmp_path / "base")
    changes = [("hidden_act", "SILU", "'SILU'"), *[("vocab_size", "96", "vocab_size.* int")] * images.IS_V5]
    for name, value, cause in changes:
        (path / "config.json").write_text(json.dumps(config | {name: value}))
        with pytest.raises(OSError, match=f"cannot load .*{cause}"):
            as_the_tools_load(path)


LORA = {
    "r": 2,
    "target_modules": r".*layers\.\d\.self_attn\.[qv]_proj",
    "alpha_pattern": {r"^model\.layers\.0.*": 30},
}
PREFIXES = ["model.", "model.language_model.", "language_model.model.", "language_model.", ""]


def respelled(source, folder, prefix, tower=None):
    """With `tower`, it also has matrices of that value for the vision tower, under 4.55's names."""

    def change(weights):
        weights = {k.replace(".model.layers", f".{prefix}layers"): v for k, v in weights.items()}
        path = "base_model.model.vision_tower.vision_model.encoder.layers.0.self_attn.q_proj"
        if tower is not None:
            weights[f"{path}.lora_A.weight"] = torch.ones(2, 16)
            weights[f"{path}.lora_B.weight"] = torch.full((16, 2), tower)
        return weights

    rewrite(shutil.copytree(source, folder) / "adapter_model.safetensors", change)
    config = json.loads((folder / "adapter_config.json").read_text())
    config["alpha_pattern"] = {"^" + prefix.replace(".", r"\.") + r"layers\.0.*": 30}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def trained(stock, tmp_path_factory):
    """Gemma 3 whole, its text class with the same weights, a LoRA trained on that, and PEFT's tokens."""
    folder, whole = tmp_path_factory.mktemp("classes"), stock.tiny("gemma3")

    def save_text_class():
        model = load(whole)
        text = transformers.Gemma3ForCausalLM(model.config.text_config)
        text.model.load_state_dict(model.model.language_model.state_dict())
        text.lm_head.load_state_dict(model.lm_head.state_dict())
        text.save_pretrained(folder / "text")

    stock.run(save_text_class)
    tokens = loras.prepare(stock, str(folder / "text"), folder, {"lora": LORA}, PROMPTS, **FULL)
    return {"whole": whole, "text": folder / "text"}, folder / "lora", tokens["lora"]


@pytest.mark.parametrize("kind", ["whole", "text"])
def test_a_lora_of_another_class_gives_pefts_tokens(kind, trained, device, tmp_path):
    bases, lora, expected = trained
    engine = Engine(load(bases[kind]).to(device), **SMALL, lora_capacity=16)
    for index, prefix in enumerate(PREFIXES):
        # A tower's matrices act only if they were trained, and if the model has the tower.
        folder = respelled(lora, tmp_path / str(index), prefix, tower=float(kind == "text"))
        engine.load_adapter(str(index), folder)
        assert served(engine, adapter=str(index)) == expected, prefix
        merged = with_adapter(load(bases[kind]), folder)
        assert merged.generate(**batch(PROMPTS[:1]), **FULL)[0, 5:].tolist() == expected[0], prefix


def test_what_no_class_explains_is_refused(trained, device, tmp_path):
    bases, lora, _ = trained
    engine = Engine(load(bases["whole"]).to(device), **SMALL)
    with pytest.raises(ValueError, match=r"vision_tower.* is outside the language model"):
        engine.load_adapter("sees", respelled(lora, tmp_path / "sees", "model.", tower=1.0))
    with pytest.raises(ValueError, match="which this model does not have"):
        with_adapter(load(bases["text"]), respelled(lora, tmp_path / "other", "encoder."))
