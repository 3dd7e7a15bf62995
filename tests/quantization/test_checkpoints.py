"""Checkpoints that the formats' own libraries wrote, against stock on the weights that they dequantize to."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.numpy import load_file as load_arrays
from safetensors.torch import load_file, save_file

from optimum_gen_hpu import Engine, load_model, quantize
from optimum_gen_hpu.checkpoint import convert, placing
from optimum_gen_hpu.models.quant.weights import QuantizedWeight, inputs_unrounded, is_quantized
from tests.support import rounding
from tests.support.models import load
from tests.support.prompts import generate, random_prompts
from tests.support.traffic import greedy

pytestmark = pytest.mark.depends_on("mode", slow=True)

FOLDER = Path(__file__).with_name("checkpoints")
NAMES = sorted(path.name for path in FOLDER.iterdir() if path.is_dir())
FP8 = [name for name in NAMES if "fp8" in name]
FOUR_BITS = [name for name in NAMES if name not in FP8]
UP = "model.layers.0.mlp.up_proj"
FULL = {"max_new_tokens": 8, "ignore_eos": True}


def expected(name):
    arrays = load_arrays(FOLDER / name / "expected.safetensors")
    return arrays["prompt"].tolist(), arrays["logits"], arrays["tokens"].tolist()


def error_of(model, name):
    """Of its own forward pass, relative to the spread of the logits."""
    prompt, logits, _ = expected(name)
    with torch.no_grad():
        found = model(torch.tensor([prompt], device=model.device)).logits[0].float().cpu().numpy()
    return (found - logits).std() / logits.std()


def bits_per_weight(model):
    weights = [module for module in model.modules() if isinstance(module, QuantizedWeight)]
    count = sum(weight.shape.numel() for weight in weights)
    matrices = (weight for weight in model.model.layers.parameters() if weight.dim() > 1)
    wide = sum(weight.numel() for weight in matrices if weight.is_floating_point() and weight.itemsize > 1)
    assert wide < count / 8
    return 8 * sum(part.nbytes for weight in weights for part in weight.parameters()) / count


@pytest.mark.depends_on("classes")
@pytest.mark.slow_except("awq", "gptq-act-order", "gptq-experts", "ct-w4a16-asymmetric")
@pytest.mark.parametrize("name", FOUR_BITS)
def test_4_bits_equal_stock_on_the_dequantized_weights(name, classes):
    model, (prompt, _, tokens) = load_model(FOLDER / name, dtype=torch.float32), expected(name)
    assert error_of(model, name) < 1e-5 and bits_per_weight(model) < 6
    assert generate(model, [prompt, [5, 6]], **FULL)[0] == tokens
    assert model.generation_stats.graph_replays > 0
    if classes == "transformers":
        assert Engine(model).generate(prompt, greedy(ignore_eos=True))[0].token_ids == tokens


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["gptq-act-order", "ct-fp8-channel"])
def test_16_bit_activations(name, dtype):
    model = load_model(FOLDER / name, dtype=dtype)
    with inputs_unrounded():
        assert error_of(model, name) < 0.05
    generate(model, [expected(name)[0]], **FULL)
    assert model.generation_stats.graph_replays > 0


def projections(model):
    """Each [..., outputs, inputs], as the model's own code reads them."""
    found = {}
    for path, module in model.model.layers.named_modules():
        names = ["weight"] if path.endswith("_proj") else ["gate_up_proj", "down_proj"]
        weights = {name: getattr(module, name, None) for name in names}
        found |= {(path, name): w.cpu() for name, w in weights.items() if isinstance(w, torch.Tensor)}
    return found


@pytest.mark.emulator
@pytest.mark.parametrize(("card", "largest"), [("gaudi2", 240), ("gaudi3", 448)])
@pytest.mark.parametrize("name", FP8)
def test_fp8_codes_are_kept_unless_scaled_by_block(name, card, largest, monkeypatch):
    """Halving for Gaudi 2 rounds the smallest codes. Blocks are rounded a second time, by output."""
    monkeypatch.setenv("OPTIMUM_GEN_HPU_EMULATED_CARD", card)
    model = load_model(FOLDER / name, dtype=torch.float32)
    monkeypatch.setattr(convert, "can_stay_quantized", lambda *_: False)
    monkeypatch.setattr(convert, "stack_of", lambda *_: None)
    monkeypatch.setattr(placing.Placer, "_for_the_card", staticmethod(lambda matrix, _: matrix))
    monkeypatch.setattr(placing, "stackable_lists", lambda _: [])
    widened = load_model(FOLDER / name, dtype=torch.float32)
    assert error_of(widened, name) < 1e-5 and not is_quantized(widened)

    wanted = projections(widened)
    if "block" in name:
        wanted = {key: rounding.rounded(weight, largest) for key, weight in wanted.items()}
    found = {key: weight.as_subclass(torch.Tensor) for key, weight in projections(model).items()}
    torch.testing.assert_close(found, wanted, rtol=0, atol=5e-6 if card == "gaudi2" else 0)
    codes = [weight for weight in model.parameters() if weight.itemsize == 1]
    assert largest / 2 < max(weight.cpu().float().max() for weight in codes) <= largest
    assert bits_per_weight(model) <= 8 + 32 / 64 + 0.01


@pytest.mark.parametrize("name", ["input_scale", "activation_scale"])
def test_a_calibrated_input_scale_is_used(name, tmp_path):
    def rename(tensors):
        tensors[f"{UP}.{name}"] = tensors.pop(f"{UP}.input_scale")

    layer = (
        load_model(changed("ct-fp8-tensor", tmp_path, change=rename), dtype=torch.float32)
        .model.layers[0]
        .mlp.up_proj
    )
    stored = load_file(FOLDER / "ct-fp8-tensor" / "model.safetensors")
    scale = stored[f"{UP}.input_scale"].float()
    inputs = torch.linspace(-400, 400, 64)[None] * scale
    expected = ((inputs / scale).to(torch.float8_e4m3fn).float() * scale) @ layer.weight.cpu().T
    torch.testing.assert_close(layer(inputs.to(layer.weight.device)).cpu(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.classes("transformers")
@pytest.mark.parametrize("name", ["ct-fp8-tensor", "fp8-block", "fp8-block-experts"])
def test_fp8_in_the_step(name):
    model, prompts = load_model(FOLDER / name, dtype=torch.float32), random_prompts(12, 3)
    tokens = generate(model, prompts, **FULL)
    assert [output.token_ids for output in Engine(model).generate(prompts, greedy(ignore_eos=True))] == tokens
    if "experts" not in name:
        assert generate(model, prompts, use_cache=False, **FULL) == tokens


def changed(name, tmp_path, settings=None, change=None):
    folder = shutil.copytree(FOLDER / name, tmp_path / name)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= settings or {}
    (folder / "config.json").write_text(json.dumps(config))
    if change is not None:
        tensors = load_file(FOLDER / name / "model.safetensors")
        change(tensors)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_a_modules_tensors_may_lie_in_different_files(tmp_path):
    folder = changed("gptq-act-order", tmp_path)
    tensors = load_file(FOLDER / "gptq-act-order" / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {key: f"part-{number % 3}.safetensors" for number, key in enumerate(tensors)}
    for file in set(files.values()):
        save_file({key: tensors[key] for key in files if files[key] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert error_of(load_model(folder, dtype="float32"), "gptq-act-order") < 1e-5
    (folder / "part-1.safetensors").write_bytes((folder / "part-1.safetensors").read_bytes()[:-9])
    with pytest.raises(OSError, match=r"part-1\.safetensors is damaged or incomplete"):
        load_model(folder)
    (folder / "model.safetensors.index.json").write_text("")
    with pytest.raises(OSError, match=r"index\.json is not JSON"):
        load_model(folder)


INT8 = {"config_groups": {"all": {"weights": {"type": "int", "num_bits": 8}}}}


@pytest.mark.parametrize(
    ("name", "settings", "change", "cause"),
    [
        ("gptq", {"bits": 3}, None, "`bits` of 3"),
        ("gptq", {"checkpoint_format": "marlin"}, None, "'marlin'"),
        ("gptq", {"dynamic": {"+:.*down_proj": {"bits": 8}}}, None, "`bits` of 8"),
        ("gptq", {"quant_method": "bitsandbytes"}, None, "'bitsandbytes' is not supported"),
        ("awq", {"version": "GEMV"}, None, "'GEMV'"),
        ("awq", {"group_size": 16}, None, "do not fit each other and the config"),
        ("ct-w4a16", INT8, None, "`num_bits` of 8"),
        ("ct-w4a16", {"transform_config": {"config_groups": {"u": {}}}}, None, "`transform_config`"),
        ("fp8-block", {"weight_block_size": [32, 16]}, None, "fit neither"),
        ("gptq", None, lambda tensors: tensors.pop(f"{UP}.qzeros"), f"lacks `{UP}.qzeros`"),
        ("gptq", None, lambda tensors: tensors.pop("model.norm.weight"), "lacks `model.norm.weight`"),
        ("ct-fp8-channel", None, lambda tensors: tensors.pop(f"{UP}.weight_scale"), "weight_scale`"),
        (
            "awq",
            None,
            lambda tensors: tensors.update({"model.layers.0.mlp.act.scales": torch.ones(4)}),
            "act",
        ),
    ],
)
def test_what_we_would_misread_is_refused_by_name(name, settings, change, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        load_model(changed(name, tmp_path, settings, change))


def test_a_last_group_may_be_short(tmp_path):
    """Two groups of 48 over 64 inputs, and three over 128. The scales' shapes alone would say 32 and 64."""

    def regroup(tensors):
        for key in [key for key in tensors if key.endswith("weight_scale")]:
            tensors[key] = torch.tensor([1.0, 0.0, 1.0][: 3 if "down" in key else 2]).repeat(
                len(tensors[key]), 1
            )

    groups = {"config_groups": {"all": {"weights": {"type": "int", "num_bits": 4, "group_size": 48}}}}
    mlp = load_model(changed("ct-w4a16", tmp_path, groups, regroup)).model.layers[0].mlp
    assert mlp.up_proj.weight.cpu().any(0).tolist() == [True] * 48 + [False] * 16
    assert mlp.down_proj.weight.cpu().any(0).tolist() == [True] * 48 + [False] * 48 + [True] * 32


def test_4_bits_are_not_quantized_again():
    with pytest.raises(ValueError, match="4 bits already"):
        load_model(FOLDER / "awq", quantization="fp8")
    with pytest.raises(ValueError, match="4-bit weights already"):
        quantize(load_model(FOLDER / "awq"), "fp8")


@pytest.mark.depends_on("stack")
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gpt2", {}),
        ("mixtral", {}),
        ("gpt_oss", {}),
        ("llava", {}),
        ("t5", {}),
        ("whisper", {}),
    ],
)
def test_a_plain_checkpoint_loads_as_from_pretrained_loads_it(family, changes, stock, tmp_path):
    folder = Path(stock.tiny(family, **changes))
    wanted = load(folder)
    if family == "gpt2":  # the older kind of file
        folder = shutil.copytree(folder, tmp_path / "pickled")
        torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
    model = load_model(folder, dtype="auto")
    assert (model.name_or_path, model.training) == (str(folder), False)
    assert model.generation_config.to_diff_dict() == wanted.generation_config.to_diff_dict()
    for tensors in ("named_parameters", "named_buffers"):
        found = {name: tensor.cpu() for name, tensor in getattr(model, tensors)()}
        torch.testing.assert_close(found, dict(getattr(wanted, tensors)()), rtol=0, atol=0)
