"""From the flags of `serve` and `batch` to an engine, with its adapters and its draft model."""

from __future__ import annotations

import argparse
import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

import optimum_gen_hpu
from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.params import DEFAULT_ASSISTANT_TOKENS
from optimum_gen_hpu.runtime import process

from . import loading

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

    from optimum_gen_hpu.engine.engine import Engine
    from optimum_gen_hpu.runtime.ranks import Ranks

    Check = Callable[[PretrainedConfig, PreTrainedTokenizerBase], None]


def lora_paths(args: argparse.Namespace) -> dict[str, str]:
    """By name. A folder's is absolute."""
    given = getattr(args, "lora", ())  # another script may have built `args` itself, without this flag
    return {name: os.path.realpath(path) if os.path.isdir(path) else path for name, path in given}


def check_engine_arguments(args: argparse.Namespace) -> None:
    if loading.is_tensor_parallel(args):
        process.check_launched(loading.TENSOR_PARALLEL)
        process.rank_timeout()
    elif process.has_several_processes():
        raise UsageError(
            f"WORLD_SIZE is above 1, as under torchrun, but {loading.TENSOR_PARALLEL} is not given, so every "
            "process would do the same work. Pass it, or unset WORLD_SIZE"
        )
    names = [name for name, _ in args.lora]
    for name, path in args.lora:
        if names.count(name) > 1:
            raise UsageError(f"--lora: the name {name} is given twice")
        loading.check_folder("--lora", path)
    if args.draft_model:
        loading.check_folder("--draft_model", args.draft_model)
        if args.prompt_lookup_num_tokens:
            raise UsageError("give either --draft_model or --prompt_lookup_num_tokens, not both")
    elif args.num_assistant_tokens != DEFAULT_ASSISTANT_TOKENS:
        raise UsageError("--num_assistant_tokens needs --draft_model")


def load_for_engine(args: argparse.Namespace, check: Check) -> loading.LoadedModel:
    """What the small files rule out is refused before the model's weights are fetched."""
    if ranks := join_ranks(args):
        ranks.send(True)
    return loading.load(args, functools.partial(_check_checkpoint, args, check))


def join_ranks(args: argparse.Namespace) -> Ranks | None:
    """None unless several processes share the model."""
    if not (loading.is_tensor_parallel(args) and process.has_several_processes()):
        return None
    runtime = loading.start_runtime(args)
    from optimum_gen_hpu.runtime import ranks

    return ranks.join(runtime)


def is_follower(args: argparse.Namespace) -> bool:
    return loading.is_tensor_parallel(args) and not process.is_first_rank()


def follow(args: argparse.Namespace, on_ready: Callable[[Ranks], None] | None = None) -> None:
    """All that a rank after the first does. Rank 0 first says whether there is work."""
    with process.silenced():
        ranks = join_ranks(args)
        if ranks is None or not ranks.receive():
            return
        engine = optimum_gen_hpu.Engine(loading.load(args).model)
        if on_ready is not None:
            on_ready(ranks)
        engine.follow()


def release_followers(args: argparse.Namespace) -> None:
    """In place of `load_for_engine`, when no engine is needed."""
    if ranks := join_ranks(args):
        ranks.send(False)


def make_engine(args: argparse.Namespace, loaded: loading.LoadedModel) -> Engine:
    from optimum_gen_hpu.engine.engine import PrivateEngine

    engine = PrivateEngine(
        loaded.model,
        loaded.tokenizer,
        max_batch_size=args.max_batch_size,
        max_model_len=args.max_model_len,
        prefill_chunk_size=args.prefill_chunk_size,
        hpu_graphs=args.use_hpu_graphs,
        torch_compile=args.torch_compile,
        sample_in_graph=args.sample_in_graph,
        prompt_lookup_num_tokens=args.prompt_lookup_num_tokens,
        use_flash_attention=args.use_flash_attention,
        kv_cache_bytes=args.kv_cache_bytes,
        block_size=args.block_size,
        use_fused_rope=args.use_fused_rope,
        use_fused_rms_norm=args.use_fused_rms_norm,
        attn_softmax_bf16=args.attn_softmax_bf16,
        lora_capacity=args.lora_capacity,
        draft_model=_load_draft_model(args, loaded) if args.draft_model else None,
        num_assistant_tokens=args.num_assistant_tokens,
        kv_cache_dtype=args.kv_cache_dtype,
    )
    for name, path in args.lora:
        try:
            engine.load_adapter(name, path)
        except ValueError as error:
            raise UsageError(f"--lora: {error}") from None
    return engine


def _load_draft_model(args: argparse.Namespace, loaded: loading.LoadedModel) -> PreTrainedModel:
    return loaded.runtime.place(loading.load_plain(args, args.draft_model, loaded.classes))


def _check_draft_config(args: argparse.Namespace) -> None:
    from transformers import AutoConfig

    name = args.draft_model
    with loading.naming(name):
        config = AutoConfig.from_pretrained(name, token=args.token, trust_remote_code=args.trust_remote_code)
    if config.is_encoder_decoder:
        raise UsageError(f"--draft_model: {name} is an encoder-decoder model")


def _check_checkpoint(
    args: argparse.Namespace, check: Check, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> None:
    """Also writes the room that the adapters need into `args`. No more can come, so none is to spare."""
    from optimum_gen_hpu.engine.checked_model import why_no_text
    from optimum_gen_hpu.engine.lora import Lora

    if reason := why_no_text(config):
        raise UsageError(f"cannot run {args.model_name_or_path}, because {reason}")
    loading.check_engine_fits(args, config)
    check(config, tokenizer)
    if args.draft_model:
        _check_draft_config(args)
    try:
        needed = sum(Lora.read(name, path).rank for name, path in args.lora)
    except ValueError as error:
        raise UsageError(f"--lora: {error}") from None
    args.lora_capacity = max(args.lora_capacity or 0, needed) or None
