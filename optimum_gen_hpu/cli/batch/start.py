"""From flags to an engine. What the config and the tokenizer rule out is refused before the weights load."""

import argparse
import functools
import logging
from typing import TYPE_CHECKING, Any

import optimum_gen_hpu
from optimum_gen_hpu import checks
from optimum_gen_hpu.cli.batch.flags import sampling_defaults
from optimum_gen_hpu.cli.errors import UsageError
from optimum_gen_hpu.cli.loading import load
from optimum_gen_hpu.params import SamplingParams

if TYPE_CHECKING:
    from optimum_gen_hpu.engine.engine import Engine

_SUGGESTIBLE = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "no_repeat_ngram_size")
logger = logging.getLogger(__name__)


def start_engine(args: argparse.Namespace) -> "Engine":
    logger.info("Loading %s", args.model_name_or_path)
    loaded = load(args, functools.partial(_check_checkpoint, args))
    _mention_unused_settings(args, loaded.model.generation_config)
    return optimum_gen_hpu.Engine(
        loaded.model,
        loaded.tokenizer,
        max_batch_size=args.max_batch_size,
        max_model_len=args.max_model_len,
        prefill_chunk_size=args.prefill_chunk_size,
        hpu_graphs=loaded.runtime.mode == "lazy" if args.use_hpu_graphs is None else args.use_hpu_graphs,
        use_flash_attention=args.use_flash_attention,
    )


def _check_checkpoint(args: argparse.Namespace, config: Any, tokenizer: Any) -> None:
    from optimum_gen_hpu.models.positions import static_limit

    name = args.model_name_or_path
    if config.is_encoder_decoder:
        raise UsageError(f"{name} is an encoder-decoder model, and the engine runs decoder-only ones")
    if args.use_chat_template and not tokenizer.chat_template:
        raise UsageError(f"--use_chat_template: the tokenizer of {name} has no chat template")
    limit = static_limit(config)
    if limit and (args.max_model_len or 0) > limit:
        raise UsageError(f"--max_model_len {args.max_model_len} is more than the {limit} that {name} allows")
    try:
        for flag in ("logit_bias", "stop_token_ids"):
            ids = list(sampling_defaults(args).get(flag, ()))
            checks.token_ids(flag, ids, config.get_text_config().vocab_size)
    except ValueError as error:
        raise UsageError(str(error)) from None


def _mention_unused_settings(args: argparse.Namespace, generation_config: Any) -> None:
    stated, plain = generation_config.to_diff_dict(), SamplingParams()
    unused = [
        f"--{name} {stated[name]}"
        for name in _SUGGESTIBLE
        if name not in args and stated.get(name) not in (None, getattr(plain, name))
    ]
    if unused:
        logger.info("The checkpoint's generation config is not applied. It suggests %s", " ".join(unused))
