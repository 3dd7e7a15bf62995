"""optimum-habana's flags that parse here but are refused."""

import argparse
import os
from typing import Any

from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.runtime.process import has_several_processes
from optimum_gen_hpu.tools.loading import QUANT_CONFIG_ADVICE

_SWITCH: dict[str, Any] = {"action": "store_true", "default": False}
_TEXT: dict[str, Any] = {"default": None}

# Feature, then flag, then how it parses. A flag that is given its default asks for nothing, and passes.
UNSUPPORTED: dict[str, dict[str, dict[str, Any]]] = {
    "MLPerf's pickled prompts": {"--mlcommons_dataset": _TEXT},
    "downloaded books": {"--book_source": _SWITCH},
    "other libraries' quantization": {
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
    # Other scripts read the variable QUANT_CONFIG from here. Any other value of it is refused.
    parser.set_defaults(quant_config="")


def refuse_unsupported(args: argparse.Namespace) -> None:
    """Name everything unsupported at once, so that one edit fixes the command line."""
    found = [
        f"{flag} ({feature})"
        for feature, flags in UNSUPPORTED.items()
        for flag, parsing in flags.items()
        if getattr(args, flag.removeprefix("--")) != parsing["default"]
    ]
    if args.parallel_strategy == "ep":
        found.append("--parallel_strategy ep (expert parallelism)")
    if args.dataset_name in ("mlcommons", "openorca"):
        found.append(f"--dataset_name {args.dataset_name} (MLPerf's pickled prompts)")
    # optimum-habana's script takes these two requests from the environment.
    if os.environ.get("QUANT_CONFIG") and not args.quantization:
        found.append(f"the variable QUANT_CONFIG ({QUANT_CONFIG_ADVICE})")
    if has_several_processes() and args.parallel_strategy == "none":
        found.append("the variable WORLD_SIZE above 1 without --parallel_strategy tp (DeepSpeed)")
    if found:
        raise UsageError(f"not supported: {', '.join(found)}")
