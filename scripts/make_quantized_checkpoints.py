"""Writes tests/quantization/checkpoints with each format's own library, on a CPU.

The libraries pin versions that exclude one another, so they go into an environment of their own without
their dependencies:

    pip install torch==2.13.0 transformers==4.55.4 accelerate==1.10.1 datasets zstandard pydantic \\
        frozendict loguru pynvml pillow wheel setuptools device-smi logbar==0.0.4 tokenicer==0.0.4 \\
        threadpoolctl random_word protobuf
    BUILD_CUDA_EXT=0 pip install --no-deps --no-build-isolation gptqmodel==4.2.5
    pip install --no-deps autoawq==0.2.9 llmcompressor==0.7.1 compressed-tensors==0.11.0 triton==3.4.0
    python scripts/make_quantized_checkpoints.py --transformers_5 .venv-latest/bin/python [FOLDER ...]

transformers 4 saves FP8 experts one by one, as published checkpoints have them, but only transformers 5
(5.27.1 here) can dequantize FP8 on a CPU. `--transformers_5` is an interpreter that has it.

The libraries patch transformers, so each runs in a child process and the expected outputs are computed here.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

CHECKPOINTS = Path(__file__).resolve().parents[1] / "tests" / "quantization" / "checkpoints"
VOCAB, HIDDEN, GROUP = 96, 64, 32
BLOCK = [16, 32]  # not square, so that a reader that swaps the axes fails
SIZES = {
    "vocab_size": VOCAB,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "hidden_size": HIDDEN,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_hidden_layers": 2,
    "max_position_embeddings": 400,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
EXPERTS = {"num_hidden_layers": 1, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def plain_config(family):
    return transformers.AutoConfig.for_model(family, **SIZES | (EXPERTS if family == "qwen3_moe" else {}))


def random_model(family, dtype):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(plain_config(family))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() > 1:
                weight.normal_(std=1.5 * HIDDEN**-0.5)
            else:
                weight.add_(torch.randn_like(weight) * 0.1)
    return model.to(dtype).eval()


def save_base(model, path):
    """With a tokenizer, which the pipelines insist on."""
    import tokenizers

    words = tokenizers.models.WordLevel({f"t{i}": i for i in range(VOCAB)}, unk_token="t3")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="t0", bos_token="t1", eos_token="t2"
    )
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return tokenizer


def calibration_ids():
    return torch.randint(3, VOCAB, (32, 64), generator=torch.Generator().manual_seed(1)).tolist()


def calibration_rows():
    return [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in calibration_ids()]


def stored_layers(saved, marker):
    """Each saved module that has a tensor called `marker`, with its tensors, the 16-bit ones widened."""
    tensors = {
        key: value.float() if value.dtype in (torch.float16, torch.bfloat16) else value
        for key, value in load_file(saved / "model.safetensors").items()
    }
    for name in [key.removesuffix(f".{marker}") for key in tensors if key.endswith(f".{marker}")]:
        yield name, {key.rpartition(".")[2]: tensors[key] for key in tensors if key.startswith(f"{name}.")}


# Each writer saves a checkpoint in `saved` and returns its quantized weights as the library reads them back.


def gptq(family, base, saved, zero_points_of_zero=False, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchQuantLinear

    model = random_model(family, torch.float16)
    if zero_points_of_zero:
        # A row with no negative weight has zero points of 0, which the first format cannot store less one.
        model.model.layers[0].self_attn.o_proj.weight.data[3].abs_()
    save_base(model, base)
    config = QuantizeConfig(bits=4, group_size=GROUP, device="cpu", **settings)
    quantizing = GPTQModel.load(str(base), config, torch_dtype=torch.float16)
    quantizing.quantize(calibration_rows(), backend=BACKEND.TORCH)
    quantizing.save(str(saved))

    loaded = GPTQModel.load(str(saved), device="cpu", backend=BACKEND.TORCH, torch_dtype=torch.float16)
    weights = {}
    for name, layer in loaded.model.named_modules():
        if isinstance(layer, TorchQuantLinear):
            layer.scales = layer.scales.float()
            weights[name] = layer.dequantize_weight().T
    return weights


def awq(family, base, saved):
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    tokenizer = save_base(random_model(family, torch.float16), base)
    model = AutoAWQForCausalLM.from_pretrained(str(base), device_map="cpu")
    settings = {"w_bit": 4, "q_group_size": GROUP, "zero_point": True, "version": "GEMM"}
    # Clipping needs multiples of 64 rows, and v_proj has 32.
    model.quantize(tokenizer, settings, calib_data=calibration_ids(), max_calib_seq_len=64, apply_clip=False)
    model.save_quantized(str(saved))
    return {
        name: dequantize_gemm(layer["qweight"], layer["qzeros"], layer["scales"], 4, GROUP).T
        for name, layer in stored_layers(saved, "qweight")
    }


def compressed(family, base, saved, weights, input_activations=None, **settings):
    import datasets
    from compressed_tensors.compressors.quantized_compressors.pack_quantized import unpack_from_int32
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, dequantize
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier

    tokenizer = save_base(random_model(family, torch.bfloat16), base)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, torch_dtype=torch.bfloat16)
    args = QuantizationArgs(**weights)
    scheme = QuantizationScheme(targets=["Linear"], weights=args, input_activations=input_activations)
    modifier = GPTQModifier if "actorder" in weights else QuantizationModifier
    recipe = modifier(config_groups={"group_0": scheme}, ignore=["lm_head", "re:.*mlp.gate$"], **settings)
    rows = datasets.Dataset.from_list(calibration_rows())
    oneshot(model=model, processor=tokenizer, recipe=recipe, dataset=rows, num_calibration_samples=len(rows))
    model.save_pretrained(str(saved), save_compressed=True)

    # This version's own `decompress_weight` refuses packed zero points, so call the functions beneath it.
    dequantized = {}
    for name, layer in stored_layers(saved, "weight_scale"):
        scale, zero = layer["weight_scale"], layer.get("weight_zero_point")
        if "weight_packed" in layer:
            codes = unpack_from_int32(layer["weight_packed"], 4, torch.Size(layer["weight_shape"]))
            zero = None if zero is None else unpack_from_int32(zero, 4, scale.shape, packed_dim=0)
        else:
            codes = layer["weight"].float()
        dequantized[name] = dequantize(codes, scale, zero, args, g_idx=layer.get("weight_g_idx"))
    return dequantized


def fp8(family, base, saved):
    """`from_pretrained` wants a GPU for this, so take the quantizer through its steps."""
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    model = random_model(family, torch.bfloat16)
    originals = model.state_dict()
    routers = [name for name, _ in model.named_modules() if name.endswith("mlp.gate")]
    config = transformers.FineGrainedFP8Config(
        weight_block_size=BLOCK, modules_to_not_convert=["lm_head", *routers]
    )
    quantizer = FineGrainedFP8HfQuantizer(config, pre_quantized=False)
    quantizer.preprocess_model(model)
    for name, weight in originals.items():
        if quantizer.check_quantized_param(model, weight, name, originals):
            quantizer.create_quantized_param(model, weight.float(), name, "cpu", originals)
    model.save_pretrained(saved)


def dequantize_fp8(saved):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return {
        name: Fp8Dequantize(None).convert(layer)["weight"]
        for name, layer in stored_layers(saved, "weight_scale_inv")
    }


INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}
FLOAT8 = {"num_bits": 8, "type": "float"}
PER_TENSOR = {**FLOAT8, "strategy": "tensor"}
PER_CHANNEL = {
    "weights": {**FLOAT8, "strategy": "channel"},
    "input_activations": {**FLOAT8, "strategy": "token", "dynamic": True},
}
CASES = {
    "gptq": (gptq, "llama", {"sym": True, "desc_act": False}),
    "gptq-act-order": (gptq, "qwen2", {"sym": False, "desc_act": True, "zero_points_of_zero": True}),
    "gptq-v2": (
        gptq,
        "llama",
        {"sym": False, "desc_act": False, "format": "gptq_v2", "zero_points_of_zero": True},
    ),
    # Left to itself this version quantizes the router too, and four rows are too few to pack.
    "gptq-experts": (gptq, "qwen3_moe", {"sym": True, "desc_act": False, "dynamic": {r"-:.*mlp\.gate$": {}}}),
    "awq": (awq, "llama", {}),
    "ct-w4a16": (compressed, "llama", {"weights": INT4}),
    "ct-w4a16-asymmetric": (
        compressed,
        "llama",
        {"weights": {**INT4, "symmetric": False, "actorder": "group"}},
    ),
    "ct-w4a16-channel": (
        compressed,
        "llama",
        {"weights": {**INT4, "strategy": "channel", "group_size": None}},
    ),
    "ct-fp8-channel": (compressed, "llama", PER_CHANNEL),
    "ct-fp8-tensor": (
        compressed,
        "llama",
        {"weights": PER_TENSOR, "input_activations": PER_TENSOR, "kv_cache_scheme": PER_TENSOR},
    ),
    "ct-fp8-block": (
        compressed,
        "llama",
        {
            "weights": {**FLOAT8, "strategy": "block", "block_structure": BLOCK},
            "input_activations": {**FLOAT8, "strategy": "group", "group_size": BLOCK[1], "dynamic": True},
        },
    ),
    "ct-fp8-experts": (compressed, "qwen3_moe", PER_CHANNEL),
    "fp8-block": (fp8, "llama", {}),
    "fp8-block-experts": (fp8, "qwen3_moe", {}),
}


def run_step(step, case, work):
    write, family, settings = CASES[case]
    saved = work / "saved"
    weights = write(family, work / "base", saved, **settings) if step == "write" else dequantize_fp8(saved)
    if weights:
        assert all(weight.dtype == torch.float32 for weight in weights.values())
        named = {f"{name}.weight": weight.contiguous() for name, weight in weights.items()}
        save_file(named, work / "dequantized.safetensors")


@torch.no_grad()
def expected_outputs(work):
    config = transformers.AutoConfig.from_pretrained(work / "saved")
    del config.quantization_config
    model = transformers.AutoModelForCausalLM.from_config(config, torch_dtype=torch.float32).eval()
    stored = load_file(work / "saved" / "model.safetensors")
    dequantized = load_file(work / "dequantized.safetensors")
    weights = {name: (stored | dequantized)[name] for name in model.state_dict()}
    assert all(weight.element_size() > 1 for weight in weights.values())
    model.load_state_dict(weights)

    ids = prompt = torch.randint(3, VOCAB, (12,), generator=torch.Generator().manual_seed(2))
    for _ in range(8):
        ids = torch.cat([ids, model(ids[None]).logits[0, -1:].argmax(-1)])
    return {"prompt": prompt, "logits": model(prompt[None]).logits[0], "tokens": ids[len(prompt) :].clone()}


def make(case, transformers_5):
    steps = {"write": sys.executable} | ({"dequantize": transformers_5} if CASES[case][0] is fp8 else {})
    with tempfile.TemporaryDirectory() as directory:
        work = Path(directory)
        for step, python in steps.items():
            command = [os.path.abspath(python), os.path.abspath(__file__), case, "--step", step]
            subprocess.run(command, cwd=work, env=os.environ | {"TORCHDYNAMO_DISABLE": "1"}, check=True)
        expected = expected_outputs(work)
        folder = CHECKPOINTS / case
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("config.json", "model.safetensors"):
            shutil.copyfile(work / "saved" / name, folder / name)
        save_file(expected, folder / "expected.safetensors")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="*", metavar="FOLDER", help=f"default: {' '.join(CASES)}")
    parser.add_argument("--transformers_5", metavar="PYTHON", default=".venv-latest/bin/python")
    parser.add_argument("--step", choices=["write", "dequantize"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.folders) - set(CASES):
        parser.error(f"no such folder: {', '.join(sorted(unknown))}")
    for case in args.folders or CASES:
        if args.step:
            run_step(args.step, case, Path())  # relative, so that no path of this machine is saved
        else:
            make(case, args.transformers_5)


if __name__ == "__main__":
    main()
