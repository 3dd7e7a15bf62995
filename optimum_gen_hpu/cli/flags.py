"""The flags that several commands share."""

import argparse
import contextlib
from collections.abc import Callable, Collection
from typing import Any

from optimum_gen_hpu.cache.blocks import DEFAULT_BLOCK_SIZE
from optimum_gen_hpu.execution.buckets import DEFAULT_CHUNK_SIZE
from optimum_gen_hpu.params import (
    DEFAULT_ASSISTANT_TOKENS,
    KV_CACHE_DTYPES,
    PARALLEL_STRATEGIES,
    QUANTIZATIONS,
)
from optimum_gen_hpu.tools.prompt_file.reader import FORMATS

from . import values


def keep_abbreviations(parser: argparse.ArgumentParser, newer: Collection[str]) -> None:
    """A prefix of one older flag goes on meaning that flag, whichever newer ones begin with it too."""
    find_all = parser._get_option_tuples

    def find(prefix: str) -> list[Any]:
        matches = find_all(prefix)
        older = [match for match in matches if match[1] not in newer]
        return older if len(older) == 1 else matches

    # argparse has no public hook for this, and `setup_parser` is handed a parser that we cannot subclass.
    parser._get_option_tuples = find  # type: ignore[method-assign, assignment]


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


def add_file_arguments(add: Callable[..., object]) -> None:
    add("--column_name", type=values.words, help="the prompts' column or key (default: chosen, and logged)")
    # A script that hands its parser to `setup_parser` may have flags of its own by these names.
    with contextlib.suppress(argparse.ArgumentError):
        add("--input_format", choices=FORMATS, help="default: from the file's name and first line")
    with contextlib.suppress(argparse.ArgumentError):
        add(
            "--encoding",
            type=values.encoding,
            help="the file's, such as cp1252 (default: UTF-8, or its BOM's)",
        )


_PAIR = argparse.BooleanOptionalAction
# The flags of `serve` and `batch` that the first release did not have, in the groups that they came in.
_NEWER_FLAGS = (
    (
        "--attn_softmax_bf16",
        "--block_size",
        "--column_name",
        "--kv_cache_bytes",
        "--lookup_tokens",
        "--no-sample_in_graph",
        "--no-torch_compile",
        "--no-use_fused_rms_norm",
        "--no-use_fused_rope",
        "--prompt_lookup_num_tokens",
        "--recipe_cache",
        "--sample_in_graph",
        "--torch_compile",
        "--use_fused_rms_norm",
        "--use_fused_rope",
    ),
    (
        "--adapter",
        "--draft_model",
        "--lora",
        "--lora_capacity",
        "--num_assistant_tokens",
        "--prompt_logprobs",
        "--prompt_logprobs_start",
    ),
    ("--kv_cache_dtype", "--parallel_strategy", "--quantization"),
    (
        "--allowed_origins",
        "--chat-template",
        "--chat_template",
        "--no-separate_reasoning",
        "--separate_reasoning",
        "--structured_outputs",
    ),
    ("--stall_timeout",),
)


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("engine").add_argument

    def add_size(name: str, default: int | None, help: str, *aliases: str) -> None:
        suffix = "" if default is None else f" (default: {default})"
        add(f"--{name}", *aliases, type=values.option(name), default=default, metavar="N", help=help + suffix)

    add_size("max_batch_size", 8, "samples run at once")
    add_size("max_model_len", None, "prompt plus new tokens (default: the model's, at most 2048)")
    add_size("prefill_chunk_size", DEFAULT_CHUNK_SIZE, "prompt tokens a pass")
    add(
        "--kv_cache_bytes",
        type=values.byte_size,
        metavar="SIZE",
        help="the KV cache's memory, such as 40GB or 512MiB (default: a full batch's, as far as it fits)",
    )
    add_size("block_size", DEFAULT_BLOCK_SIZE, "tokens a block of it")
    add_size(
        "prompt_lookup_num_tokens", 0, "drafts from the prompt to verify in each step", "--lookup_tokens"
    )
    add("--use_hpu_graphs", action=_PAIR, help="capture the step (default: on in lazy mode)")
    add("--torch_compile", action=_PAIR, help="select eager mode and compile the step (on in eager mode)")
    add("--sample_in_graph", action=_PAIR, default=True, help="capture sampling too (default: on)")
    add("--use_flash_attention", action="store_true", help="use Gaudi's fused attention kernel")
    add("--use_fused_rope", action=_PAIR, default=True, help="use Gaudi's rotary kernel (default: on)")
    add("--use_fused_rms_norm", action=_PAIR, default=True, help="use Gaudi's norm kernel (default: on)")
    add("--attn_softmax_bf16", action="store_true", help="compute the attention softmax in bfloat16")
    add(
        "--lora",
        type=values.named_path,
        action="append",
        default=[],
        metavar="NAME=PATH",
        help="a LoRA that a request may pick by its name; repeat the flag for more",
    )
    add_size("lora_capacity", None, "room for LoRAs, as the sum of their ranks (default: what --lora needs)")
    add("--draft_model", type=values.non_empty, metavar="MODEL", help="a smaller model that drafts tokens")
    add_size("num_assistant_tokens", DEFAULT_ASSISTANT_TOKENS, "its drafts to verify in each step, at most")
    add(
        "--parallel_strategy",
        choices=PARALLEL_STRATEGIES,
        default="none",
        help="tp shards the model over torchrun's processes",
    )
    newer: tuple[str, ...] = ()
    for flags in reversed(_NEWER_FLAGS):
        newer += flags
        keep_abbreviations(parser, newer)
