"""A tiny gpt-oss in MXFP4, and the plain checkpoint that transformers dequantizes it to."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file


def _dequantized(path):
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    weights = transformers.AutoModelForCausalLM.from_pretrained(path, **options).state_dict()
    return {key: weight.float() for key, weight in weights.items() if key.endswith(("up_proj", "down_proj"))}


def write_as_deepseek_v4(stock, folder, expert_dtype, also_in_fp8=None):
    """Its scales are exponents, under a name of their own."""
    plain = stock.tiny("deepseek_v4", moe_intermediate_size=32)
    shutil.copytree(plain, folder)
    tensors = load_file(folder / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    for key, weight in list(tensors.items()):
        outputs, inputs = weight.shape if ".experts." in key else (0, 0)
        if outputs and expert_dtype == "fp4":
            tensors[key] = torch.randint(-128, 128, (outputs, inputs // 2), generator=generator).to(
                torch.int8
            )
            exponents = torch.randint(-6, -2, (outputs, inputs // 32), generator=generator)
        elif outputs or also_in_fp8 in key.split("."):
            tensors[key], exponents = (weight * 16).to(torch.float8_e4m3fn), torch.full((1, 1), -4)
        else:
            continue
        tensors[key.removesuffix("weight") + "scale"] = (2.0**exponents).to(torch.float8_e8m0fnu)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    settings = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    config |= {"quantization_config": settings, "expert_dtype": expert_dtype}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write(stock, folder, exponents=(120, 125), **changes):
    """The two folders. Every byte is as likely as any other."""
    source = stock.tiny("gpt_oss", **{"intermediate_size": 96} | changes)
    packed, plain = (shutil.copytree(source, folder / name) for name in ("packed", "plain"))
    tensors, generator = load_file(plain / "model.safetensors"), torch.Generator().manual_seed(0)
    others = {key: tensor for key, tensor in tensors.items() if not key.endswith(("up_proj", "down_proj"))}
    stacks = {}
    for key in sorted(tensors.keys() - others.keys()):
        experts, inputs, outputs = tensors[key].shape
        groups = experts, outputs, inputs // 32
        stacks[f"{key}_blocks"] = torch.randint(256, (*groups, 16), generator=generator, dtype=torch.uint8)
        stacks[f"{key}_scales"] = torch.randint(*exponents, groups, generator=generator, dtype=torch.uint8)
        others[f"{key}_bias"] = torch.randn(experts, outputs, generator=generator) / 4
    save_file(others | stacks, packed / "model.safetensors", {"format": "pt"})
    config = json.loads((packed / "config.json").read_text())
    (packed / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    widened = {key: weight.contiguous() for key, weight in stock.run(_dequantized, str(packed)).items()}
    assert 2 * len(widened) == len(stacks) > 0
    save_file(others | widened, plain / "model.safetensors", {"format": "pt"})
    return packed, plain
