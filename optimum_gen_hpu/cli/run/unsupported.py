"""optimum-habana's flags that parse here but are refused. docs/run-generation.md mirrors this table."""

import argparse
import os
from typing import Any

from optimum_gen_hpu.cli.errors import UsageError

_SWITCH: dict[str, Any] = {"action": "store_true", "default": False}
_TEXT: dict[str, Any] = {"default": None}


def _integer(default: int | None) -> dict[str, Any]:
    return {"type": int, "default": default}


# Feature, then flag, then how it parses. A flag that is given its default asks for nothing, and passes.
UNSUPPORTED: dict[str, dict[str, dict[str, Any]]] = {
    "torch.compile": {
        "--torch_compile": _SWITCH,
        "--regional_compile": _SWITCH,
        "--force_static_compile": _SWITCH,
        "--cache_size_limit": _integer(None),
        "--dynamo_specialize_float": _SWITCH,
        "--dynamo_allow_unspec_int_on_nn_module": _SWITCH,
        "--use_flex_attention": _SWITCH,
    },
    "several cards": {
        "--parallel_strategy": {"choices": ["tp", "ep", "none"], "default": "none"},
        "--attn_batch_split": _integer(1),
        "--decode_attn_batch_split": _integer(1),
    },
    "datasets": {
        "--dataset_name": _TEXT,
        "--column_name": _TEXT,
        "--dataset_max_samples": _integer(-1),
        "--run_partial_dataset": _SWITCH,
        "--mlcommons_dataset": _TEXT,
        "--book_source": _SWITCH,
    },
    "PEFT adapters": {"--peft_model": _TEXT},
    "assisted decoding": {"--assistant_model": _TEXT},
    "embeddings as input": {"--input_embeds": _SWITCH},
    "dynamic prompts": {"--simulate_dyn_prompt": {"type": int, "nargs": "*", "default": None}},
    "profiling": {
        "--profiling_warmup_steps": _integer(0),
        "--profiling_steps": _integer(0),
        "--profiling_record_shapes": _SWITCH,
        "--profile_whole_sequences": _SWITCH,
    },
    "quantization": {
        "--load_quantized_model_with_autogptq": _SWITCH,
        "--load_quantized_model_with_autoawq": _SWITCH,
        "--load_quantized_model_with_inc": _SWITCH,
        "--local_quantized_inc_model_path": _TEXT,
        "--save_quantized_model_with_inc": _SWITCH,
        "--saved_model_path": {"default": "inc_quantized_model"},
        "--quantize_with_bnb": _SWITCH,
        "--pt2e_save": _SWITCH,
        "--pt2e_path": _TEXT,
        "--pt2e_quant_dtype": {"choices": ["int8", "fp8_143", "fp8_152"], "default": "fp8_143"},
    },
    "offloading to disk": {"--disk_offload": _SWITCH, "--const_serialization_path": _TEXT},
}
_ALIASES = {"--const_serialization_path": ["--csp"]}


def add_unsupported_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument_group("refused", f"optimum-habana's flags for {', '.join(UNSUPPORTED)}.")
    for flags in UNSUPPORTED.values():
        for flag, parsing in flags.items():
            parser.add_argument(flag, *_ALIASES.get(flag, []), help=argparse.SUPPRESS, **parsing)


def refuse_unsupported(args: argparse.Namespace) -> None:
    """Name everything unsupported at once, so that one edit fixes the command line."""
    found = [
        f"{flag} ({feature})"
        for feature, flags in UNSUPPORTED.items()
        for flag, parsing in flags.items()
        if getattr(args, flag.removeprefix("--")) != parsing["default"]
    ]
    # optimum-habana's script takes these two requests from the environment.
    if os.environ.get("QUANT_CONFIG"):
        found.append("the variable QUANT_CONFIG (quantization)")
    if os.environ.get("WORLD_SIZE", "") not in ("", "0", "1"):
        found.append("the variable WORLD_SIZE above 1 (several cards)")
    if found:
        raise UsageError(f"not supported: {', '.join(found)}")
