"""The flags that choose a model and a device."""

import argparse
from collections.abc import Callable

from optimum_gen_hpu.params import KV_CACHE_DTYPES, QUANTIZATIONS

from . import values


def add_runtime_arguments(add: Callable[..., object]) -> None:
    add(
        "--device",
        "-d",
        choices=["auto", "hpu", "cpu"],
        default="auto",
        help="cpu is the emulator; auto (default) picks it only when Gaudi's software is not installed",
    )
    add(
        "--execution_mode",
        choices=["auto", "lazy", "eager"],
        default="auto",
        help="the Gaudi bridge's mode; HPU graphs need lazy (default: auto)",
    )


def add_model_arguments(parser: argparse.ArgumentParser, *, for_engine: bool = False) -> None:
    """The engine runs stock classes only, so its commands have no --model_classes."""
    add = parser.add_argument_group("model and device").add_argument
    names = ["--model_name_or_path", "--model"] if for_engine else ["--model_name_or_path"]
    add(*names, required=True, type=values.non_empty, metavar="MODEL", help="Hub id or folder (required)")
    add("--model_revision", default="main", help="Hub branch, tag or commit (default: main)")
    add("--token", help="Hub access token; HF_TOKEN keeps it out of the process list")
    add("--trust_remote_code", action="store_true", help="run the checkpoint's model and tokenizer code")
    add("--trust_remote_code_tokenizer", action="store_true", help="run its tokenizer code only")
    add("--bf16", action="store_true", help="load the weights as bfloat16, not float32")
    add("--quantization", choices=QUANTIZATIONS, help="round the layers' weights as they load")
    add(
        "--kv_cache_dtype",
        choices=KV_CACHE_DTYPES,
        default="auto",
        help="auto (default) is the weights' dtype",
    )
    add("--attn_implementation", metavar="{eager,sdpa}", help="passed to from_pretrained")
    add_runtime_arguments(add)
    add(
        "--recipe_cache",
        type=values.recipe_folder,
        metavar="DIR",
        help="keep compiled recipes in this folder, so that the next start on a card is quicker",
    )
    if for_engine:
        parser.set_defaults(model_classes="transformers")
        return
    add(
        "--model_classes",
        choices=["auto", "gaudi", "transformers"],
        default="auto",
        help="whose model code to run; auto (default) is gaudi when optimum-habana is installed",
    )
