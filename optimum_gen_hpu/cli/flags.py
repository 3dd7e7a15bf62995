"""The flags that several commands share, and the loader's settings that they stand for."""

import argparse
import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Callable

from optimum_gen_hpu.cache.groups import DEFAULT_BLOCK_SIZE
from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.execution.buckets import DEFAULT_CHUNK_SIZE
from optimum_gen_hpu.params import (
    DEFAULT_ASSISTANT_TOKENS,
    KV_CACHE_DTYPES,
    PARALLEL_STRATEGIES,
    QUANTIZATIONS,
)
from optimum_gen_hpu.runtime import process
from optimum_gen_hpu.tools.loading import TENSOR_PARALLEL, EngineSettings, ModelSettings, check_folder
from optimum_gen_hpu.tools.prompt_file.reader import FORMATS

from . import values, vllm_flags

logger = logging.getLogger(__name__)
PAIR = argparse.BooleanOptionalAction  # --name and --no-name
# The keywords of `Engine` that a flag of the same name sets.
_ENGINE_OPTIONS = (
    "max_batch_size",
    "max_model_len",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "use_mtp",
    "torch_compile",
    "sample_in_graph",
    "use_flash_attention",
    "kv_cache_bytes",
    "kv_offload_bytes",
    "kv_cache_dtype",
    "block_size",
    "use_fused_rope",
    "use_fused_rms_norm",
    "attn_softmax_bf16",
    "lora_capacity",
    "num_assistant_tokens",
)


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
    """The commands that run an engine load transformers' own classes, so they have no --model_classes."""
    add = parser.add_argument_group("model and device").add_argument
    names = ["--model_name_or_path", "--model"] if for_engine else ["--model_name_or_path"]
    add(*names, required=True, type=values.non_empty, metavar="MODEL", help="Hub id or folder (required)")
    add("--model_revision", default="main", help="Hub branch, tag or commit (default: main)")
    add("--token", help="Hub access token; HF_TOKEN keeps it out of the process list")
    add("--trust_remote_code", action="store_true", help="run the checkpoint's model and tokenizer code")
    add("--trust_remote_code_tokenizer", action="store_true", help="run its tokenizer code only")
    if for_engine:
        add(
            "--dtype",
            choices=["auto", "bfloat16", "float16", "float32"],
            default="auto",
            help="auto (default): the checkpoint's, but bfloat16 for float16; float32 on the emulator",
        )
        add(
            "--hf_overrides",
            type=values.json_object,
            action="append",
            default=[],
            metavar="JSON",
            help="settings that replace those of config.json, such as rope_scaling",
        )
        add("--download_dir", type=values.non_empty, metavar="DIR", help="the Hub's cache, as HF_HUB_CACHE")
    add("--bf16", action="store_true", help="load the weights as bfloat16")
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
    """Add the flags that say how to read a prompt file."""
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


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each argument of `Engine`."""
    add = parser.add_argument_group("engine").add_argument

    def add_size(name: str, default: int | None, help: str, *aliases: str) -> None:
        suffix = "" if default is None else f" (default: {default})"
        add(f"--{name}", *aliases, type=values.option(name), default=default, metavar="N", help=help + suffix)

    add_size("max_batch_size", None, "sequences run at once (default: by memory; 8 on the emulator)")
    add(
        "--max_model_len",
        type=lambda text: None if text == "auto" else values.option("max_model_len")(text),
        metavar="N",
        help="prompt plus new tokens (default: the model's, as far as it fits; at most 2048 on the emulator)",
    )
    add_size("prefill_chunk_size", DEFAULT_CHUNK_SIZE, "prompt tokens in each pass")
    add(
        "--kv_cache_bytes",
        type=values.byte_size,
        metavar="SIZE",
        help="the KV cache's memory, such as 40GB or 512MiB (default: a full batch's, as far as it fits)",
    )
    add(
        "--gpu_memory_utilization",
        type=values.ranged(float, "a number above 0 and at most 1", lambda value: 0 < value <= 1),
        metavar="SHARE",
        help="of the memory that the weights leave, for the KV cache and the passes (default: 0.9)",
    )
    add(
        "--kv_offload_bytes",
        type=functools.partial(values.byte_size, fewest=0),
        default=0,
        metavar="SIZE",
        help="the host's memory, for each card, that keeps prefixes which leave the KV cache (default: none)",
    )
    add("--enable_prefix_caching", action=PAIR, default=True, help="reuse prompts' starts (default: on)")
    add_size("block_size", DEFAULT_BLOCK_SIZE, "tokens in each block of the KV cache")
    add_size(
        "prompt_lookup_num_tokens", 0, "drafts from the prompt to verify in each step", "--lookup_tokens"
    )
    add("--use_hpu_graphs", action=PAIR, help="capture the step (default: on in lazy mode)")
    add("--torch_compile", action=PAIR, help="select eager mode and compile the step (on in eager mode)")
    add("--sample_in_graph", action=PAIR, default=True, help="capture sampling too (default: on)")
    add("--use_flash_attention", action="store_true", help="use Gaudi's fused attention kernel")
    add("--use_fused_rope", action=PAIR, default=True, help="use Gaudi's rotary kernel (default: on)")
    add("--use_fused_rms_norm", action=PAIR, default=True, help="use Gaudi's norm kernel (default: on)")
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
    add_size("num_assistant_tokens", DEFAULT_ASSISTANT_TOKENS, "the most drafts of that model in each step")
    add("--use_mtp", action="store_true", help="draft with the checkpoint's own prediction head")
    add(
        "--parallel_strategy",
        choices=PARALLEL_STRATEGIES,
        default="none",
        help="tp shards the model over torchrun's processes",
    )
    add(
        "--tensor_parallel_size",
        type=values.positive_int,
        metavar="N",
        help="shard the model over N cards, and start their ranks unless torchrun has",
    )


def settle_mode(args: argparse.Namespace, regional_compile: bool = False) -> None:
    """Write the mode that the compile flags imply into `args`, and refuse what contradicts it."""
    if regional_compile and args.torch_compile is False:
        raise UsageError("--regional_compile contradicts --no-torch_compile")
    if args.torch_compile or regional_compile:
        flag = "--torch_compile" if args.torch_compile else "--regional_compile"
        if args.execution_mode == "lazy":
            raise UsageError(f"{flag} needs eager mode, not --execution_mode lazy")
        if os.environ.get("PT_HPU_LAZY_MODE") == "1":
            raise UsageError(f"{flag} needs eager mode: unset PT_HPU_LAZY_MODE=1")
        if args.use_hpu_graphs:
            logger.warning("%s turns --use_hpu_graphs off: eager mode has no HPU graphs", flag)
        args.execution_mode = "eager"
        args.torch_compile = True
        args.use_hpu_graphs = False
    if args.use_hpu_graphs and args.execution_mode == "eager":
        raise UsageError("--use_hpu_graphs needs lazy mode, not --execution_mode eager")


def model_settings(args: argparse.Namespace) -> ModelSettings:
    """Check the flags of `add_model_arguments`, and return what they say."""
    check_folder("--model_name_or_path", args.model_name_or_path)
    settle_mode(args)
    if args.attn_implementation not in (None, "eager", "sdpa"):
        raise UsageError(
            f"--attn_implementation {args.attn_implementation} is not supported: choose eager or sdpa, "
            "or pass --use_flash_attention for Gaudi's fused kernel"
        )
    return ModelSettings(
        name=args.model_name_or_path,
        revision=args.model_revision,
        token=args.token,
        trust_remote_code=args.trust_remote_code,
        trust_remote_code_tokenizer=args.trust_remote_code_tokenizer,
        dtype="bfloat16" if args.bf16 else "float32",
        classes=args.model_classes,
        attn_implementation=args.attn_implementation,
        quantization=args.quantization,
        tensor_parallel=args.parallel_strategy == "tp",
        device=args.device,
        execution_mode=args.execution_mode,
        recipe_cache=args.recipe_cache,
    )


def engine_settings(args: argparse.Namespace) -> EngineSettings:
    """Check the flags of `add_model_arguments` and `add_engine_arguments`, and return what they say."""
    if "model" in args:  # `serve` takes it either way
        if (args.model is None) == (args.model_name_or_path is None):
            raise UsageError("name the model once: serve MODEL")
        args.model_name_or_path = args.model or args.model_name_or_path
    if args.bf16 and args.dtype not in ("auto", "bfloat16"):
        raise UsageError(f"--bf16 contradicts --dtype {args.dtype}")
    size = args.tensor_parallel_size
    model = dataclasses.replace(
        model_settings(args),
        dtype="bfloat16" if args.bf16 else args.dtype,
        tensor_parallel=args.parallel_strategy == "tp" or (size or 1) > 1,
        config_overrides={name: value for each in args.hf_overrides for name, value in each.items()},
    )
    if args.download_dir:  # huggingface_hub reads it when it is imported
        os.environ["HF_HUB_CACHE"] = os.path.expanduser(args.download_dir)
    if size and process.is_launched() and str(size) != os.environ["WORLD_SIZE"]:
        raise UsageError(f"--tensor_parallel_size is {size}, but WORLD_SIZE is {os.environ['WORLD_SIZE']}")
    if model.tensor_parallel:
        if (size or 1) == 1:
            process.check_launched(TENSOR_PARALLEL)
        process.rank_timeout()  # raises if its variable is malformed
    elif process.has_several_processes():
        raise UsageError(
            f"WORLD_SIZE is above 1, as under torchrun, but {TENSOR_PARALLEL} is not given, so every "
            "process would do the same work. Pass it, or unset WORLD_SIZE"
        )
    names = [name for name, _ in args.lora]
    for name, path in args.lora:
        if names.count(name) > 1:
            raise UsageError(f"--lora: the name {name} is given twice")
        check_folder("--lora", path)
    if args.use_mtp and (args.draft_model or args.prompt_lookup_num_tokens):
        raise UsageError("--use_mtp cannot be combined with --draft_model or --prompt_lookup_num_tokens")
    if args.draft_model:
        check_folder("--draft_model", args.draft_model)
        if args.prompt_lookup_num_tokens:
            raise UsageError("give either --draft_model or --prompt_lookup_num_tokens, not both")
    elif args.num_assistant_tokens != DEFAULT_ASSISTANT_TOKENS:
        raise UsageError("--num_assistant_tokens needs --draft_model")
    options = {name: getattr(args, name) for name in _ENGINE_OPTIONS} | {"hpu_graphs": args.use_hpu_graphs}
    options["max_image_tokens"] = getattr(args, "max_image_tokens", 0)  # only `serve` takes images
    if process.is_first_rank() and (process.is_launched() or not model.tensor_parallel):
        vllm_flags.log_what_has_no_effect(args)
    return EngineSettings(
        model,
        options,
        dict(args.lora),
        args.draft_model,
        memory_share=args.gpu_memory_utilization,
        reuses_prefixes=args.enable_prefix_caching,
    )
