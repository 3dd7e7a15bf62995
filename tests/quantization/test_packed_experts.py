"""MXFP4 experts, and experts that are modules of their own, stay packed and are gathered from stacks."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from optimum_gen_hpu import Engine, load_model, quantize
from optimum_gen_hpu.compat.unpatched import is_gaudi_class, stock_twin
from optimum_gen_hpu.models.moe import experts, forms
from optimum_gen_hpu.models.moe.experts import StackedExperts
from optimum_gen_hpu.models.moe.layouts import find_moe_layers
from optimum_gen_hpu.models.quant import modules
from optimum_gen_hpu.models.quant.matrices import Mxfp4Matrix
from optimum_gen_hpu.models.quant.weights import QuantizedWeight, has_fp8_weights, inputs_unrounded
from optimum_gen_hpu.runtime.experts import Routing
from optimum_gen_hpu.tools import peft_adapter
from optimum_gen_hpu.tools.estimate.model import placed_model
from tests.support import loras, mxfp4
from tests.support.counting import Dispatched
from tests.support.prompts import generate, random_prompts
from tests.support.traffic import greedy

pytestmark = pytest.mark.depends_on("mode", slow=True)

FULL = {"max_new_tokens": 6, "eos_token_id": None}
DOWN = "model.layers.0.mlp.experts.down_proj"
MANY = {"num_experts": 24, "num_hidden_layers": 1}


@pytest.fixture(scope="module")
def folders(stock, tmp_path_factory):
    return mxfp4.write(stock, tmp_path_factory.mktemp("mxfp4"), num_local_experts=12)


def assert_same_experts(model, plain, dtype=torch.float32):
    wanted = load_file(plain / "model.safetensors")
    for number, layer in enumerate(model.model.layers):
        for name in ("gate_up_proj", "down_proj"):
            found = getattr(layer.mlp.experts, name).cpu().as_subclass(torch.Tensor)
            assert torch.equal(found, wanted[f"model.layers.{number}.mlp.experts.{name}"].to(dtype))


@pytest.mark.slow_except("bfloat16")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_mxfp4_stays_packed_and_has_transformers_values(dtype, folders, monkeypatch):
    monkeypatch.setattr(Mxfp4Matrix, "values", lambda _: pytest.fail("the host has widened an expert"))
    monkeypatch.setattr(modules, "_EXPERTS_AT_ONCE", 5)
    model = load_model(folders[0], dtype=dtype)
    assert_same_experts(model, folders[1], model.dtype)
    stacks = [weight for name, weight in model.named_parameters() if "_quantized" in name]
    stored = load_file(folders[0] / "model.safetensors")
    published = sum(tensor.nbytes for tensor in stored.values() if tensor.dtype == torch.uint8)
    assert published <= sum(weight.nbytes for weight in stacks) < 1.25 * published


@pytest.mark.slow
def test_mxfp4_is_exact_at_any_magnitude(stock, tmp_path):
    packed, plain = mxfp4.write(stock, tmp_path, exponents=(2, 253))
    assert_same_experts(load_model(packed), plain, torch.bfloat16)


@pytest.mark.depends_on("classes")
@pytest.mark.slow_except("gaudi2")
@pytest.mark.parametrize("card", ["gaudi2", "gaudi3"])
def test_mxfp4_generates_as_stock_does(card, folders, stock, classes, monkeypatch, caplog):
    """A step gathers, the short prompts meet every expert, and the long one lies in tiles."""
    monkeypatch.setenv("OPTIMUM_GEN_HPU_EMULATED_CARD", card)
    model, prompts = load_model(folders[0], dtype=torch.float32), random_prompts(3, 9)
    assert generate(model, prompts, **FULL) == stock.solo(folders[1], prompts, **FULL)
    assert model.generation_stats.graph_replays > 0 and "slower" not in caplog.text
    if classes == "transformers":
        prompts = random_prompts(60)
        (output,) = Engine(model).generate(prompts, greedy(6, ignore_eos=True))
        assert [output.token_ids] == stock.solo(folders[1], prompts, **FULL)


@pytest.mark.slow
@pytest.mark.emulator
@pytest.mark.stack("5")
@pytest.mark.parametrize(("expert_dtype", "kind"), [("fp4", "Mxfp4Weight"), ("fp8", "Fp8Weight")])
def test_deepseek_v4s_formats_load_as_transformers_dequantizes_them(
    expert_dtype, kind, stock, tmp_path, monkeypatch
):
    monkeypatch.setenv("OPTIMUM_GEN_HPU_EMULATED_CARD", "gaudi3")  # a Gaudi 2 rounds the smallest codes
    folder = mxfp4.write_as_deepseek_v4(stock, tmp_path / "model", expert_dtype)
    (prompt,) = random_prompts(30)

    def dequantized():
        settings = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **settings)
        tokens = model.generate(torch.tensor([prompt]), **FULL)[:, 30:].tolist()
        return model.model.layers[1].mlp.experts.down_proj.detach(), tokens

    weights, tokens = stock.run(dequantized)
    model = load_model(folder, dtype=torch.float32)
    stacked = find_moe_layers(model)[1].experts()
    assert type(stacked.down).__name__ == kind
    torch.testing.assert_close(stacked.down.widened().cpu(), weights, rtol=0, atol=0)
    assert expert_dtype == "fp8" or generate(model, [prompt], **FULL) == tokens


@pytest.mark.slow
@pytest.mark.emulator
@pytest.mark.stack("5")
def test_deepseek_v4s_projections_stay_in_fp8_beside_packed_experts_also_in_an_estimate(
    stock, tmp_path, runtime, monkeypatch
):
    folder = mxfp4.write_as_deepseek_v4(stock, tmp_path / "model", "fp4", also_in_fp8="shared_experts")
    models = [load_model(folder)]
    monkeypatch.setattr(runtime, "device", torch.device("meta"))
    models.append(placed_model(transformers.AutoConfig.from_pretrained(folder), runtime, 1, False, False))
    for model in models:
        assert has_fp8_weights(model.model.layers[1].mlp.shared_experts)
        assert type(find_moe_layers(model)[1].experts().down).__name__ == "Mxfp4Weight"


@pytest.mark.slow
@pytest.mark.stack("5")
def test_an_adapter_on_packed_experts_is_refused(folders, stock, tmp_path):
    settings = {"r": 2, "target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj"]}
    stock.run(loras.save_loras, str(folders[1]), str(tmp_path), {"experts": settings})
    with pytest.raises(ValueError, match="experts, which are quantized"):
        peft_adapter.attach(load_model(folders[0]), None, str(tmp_path / "experts"), "", None)  # no tokenizer


@pytest.mark.emulator
@pytest.mark.classes("transformers")
@pytest.mark.parametrize("tokens", [1, 7, 3000])
def test_each_form_of_mxfp4_equals_the_plain_experts(tokens, folders, device, monkeypatch):
    monkeypatch.setenv("OPTIMUM_GEN_HPU_EMULATED_CARD", "gaudi3")  # a Gaudi 2 gets no op for these experts
    packed, plain = (find_moe_layers(load_model(each, dtype=torch.float32))[0].experts() for each in folders)
    generator = torch.Generator().manual_seed(0)
    chosen = (torch.rand(tokens, 12, generator=generator) * torch.arange(12)).topk(2)
    parts = torch.randn(tokens, packed.hidden_size, generator=generator), chosen.indices, chosen.values
    routing = Routing(*(part.to(device) for part in parts))
    expected = forms.mix(plain, routing, use_kernel=False)
    monkeypatch.setattr(experts, "WIDENED_AT_ONCE", packed.widened_bytes * 5 // 12)
    monkeypatch.setattr(forms, "_UNPACKED_AT_ONCE", (packed.stored_bytes + packed.widened_bytes) * 5 // 12)
    for form in (forms.mix_densely, forms.mix_in_tiles, lambda stacked, routing: stacked.kernel()(routing)):
        ends = []
        monkeypatch.setattr(experts, "end_region", lambda ends=ends: ends.append(1))
        torch.testing.assert_close(form(packed, routing), expected, atol=1e-3, rtol=1e-4)
        assert len(ends) >= 2 or (form is forms.mix_in_tiles and tokens == 1)  # two tiles are one group
    assert len(ends) == 2  # the op's three runs of experts are never unpacked at once


@pytest.mark.emulator
@pytest.mark.slow_except("gaudi2")
@pytest.mark.parametrize("card", ["gaudi2", "gaudi3"])
def test_mxfp4_becomes_fp8_exactly(card, stock, tmp_path, monkeypatch):
    """A row's scales span ten doublings here. Below that lie FP8's subnormals, which a card may flush."""
    monkeypatch.setenv("OPTIMUM_GEN_HPU_EMULATED_CARD", card)
    packed, plain = mxfp4.write(stock, tmp_path, exponents=(114, 125))
    loaded = load_model(packed, dtype=torch.float32, quantization="fp8")
    for model in (loaded, quantize(load_model(packed, dtype=torch.float32), "fp8")):
        assert_same_experts(model, plain)
        assert find_moe_layers(model)[0].experts().widened_bytes == 0
    assert len(generate(loaded, [[5, 6]], **FULL)[0]) == 6


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop(f"{DOWN}_scales"), f"lacks `{DOWN}_scales`"),
        (lambda tensors: tensors.update({f"{DOWN}_scales": tensors[f"{DOWN}_scales"][1:]}), "do not fit"),
        (lambda tensors: tensors[f"{DOWN}_scales"][3, 1].fill_(255), "holds NaN"),
    ],
)
def test_damaged_mxfp4_is_refused(change, cause, folders, tmp_path):
    folder = shutil.copytree(folders[0], tmp_path / "damaged")
    tensors = load_file(folders[0] / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=cause):
        load_model(folder)


@pytest.mark.depends_on("stack")
@pytest.mark.depends_on("classes")
@pytest.mark.parametrize("name", ["mxfp4", "gptq-experts"])
def test_a_step_unpacks_only_the_chosen_experts(name, folders, capture):
    model = load_model(folders[0] if name == "mxfp4" else Path(__file__).with_name("checkpoints") / name)

    def unpacked(new_tokens):
        with Dispatched() as seen:
            generate(model, [[5]], max_new_tokens=new_tokens, eos_token_id=None, **{capture: False})
        return sum(8 * args[0].numel() for op, args, _ in seen.calls if op == "convert_from_uint4")

    unpacked(2)  # with verification
    shapes = [module.shape for module in model.modules() if isinstance(module, QuantizedWeight)]
    routes = model.config.num_experts_per_tok
    needed = sum(shape[-2:].numel() * (routes if len(shape) == 3 else 1) for shape in shapes)
    assert unpacked(3) - unpacked(2) == needed < sum(shape.numel() for shape in shapes)


def is_stacked(model):
    return [isinstance(layer.experts(), StackedExperts) for layer in find_moe_layers(model)] == [True]


@pytest.mark.stack("4.55")
@pytest.mark.depends_on("classes")
@pytest.mark.slow_except("qwen3_moe")
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen2_moe", "deepseek_v3"])
def test_many_listed_experts_are_stacked_and_stay_parameters(family, stock, tmp_path):
    many = {"n_routed_experts": 24} if family == "deepseek_v3" else MANY
    path, prompts = stock.tiny(family, **many), random_prompts(9, 3)
    model = load_model(path, dtype=torch.float32)
    assert generate(model, prompts, **FULL) == stock.solo(path, prompts, **FULL)
    assert is_stacked(stock_twin(model) if is_gaudi_class(model) else model)
    assert model.generation_stats.graph_replays > 0
    model.save_pretrained(tmp_path)
    saved, original = (load_file(Path(folder) / "model.safetensors") for folder in (tmp_path, path))
    torch.testing.assert_close(saved, original, rtol=0, atol=0)


def scale_in_place(listed):
    for expert in listed:
        expert.down_proj.weight.mul_(-30)


def replace_data(listed):
    for expert in listed[1:]:
        expert.down_proj.weight.data = expert.down_proj.weight * -30


def swap_experts(listed):
    for number in range(12):
        listed[number], listed[23 - number] = listed[23 - number], listed[number]
    scale_in_place(listed)


@pytest.mark.stack("4.55")
@pytest.mark.classes("transformers")
@pytest.mark.slow_except("replace_data")
@pytest.mark.parametrize("change", [scale_in_place, replace_data, swap_experts])
def test_a_change_to_a_stacked_expert_is_seen(change, stock):
    path, prompts = stock.tiny("qwen3_moe", **MANY), random_prompts(9)
    model = load_model(path, dtype=torch.float32)
    before = generate(model, prompts, **FULL)
    with torch.no_grad():
        change(model.model.layers[0].mlp.experts)
    found = generate(model, prompts, **FULL)
    assert before != found == generate(model, prompts, use_cache=False, **FULL)
    assert is_stacked(model) == (change is scale_in_place)


@pytest.mark.slow
@pytest.mark.stack("4.55")
@pytest.mark.classes("transformers")
def test_a_hook_on_a_quantized_listed_expert_runs(stock):
    path, prompts = stock.tiny("qwen3_moe"), random_prompts(9)
    model = load_model(path, dtype=torch.float32, quantization="fp8")
    with inputs_unrounded():
        before = generate(model, prompts, **FULL)
        for expert in model.model.layers[0].mlp.experts:
            expert.down_proj.register_forward_hook(lambda _, args, output: output * -30)
        assert before != generate(model, prompts, **FULL) == generate(model, prompts, use_cache=False, **FULL)
