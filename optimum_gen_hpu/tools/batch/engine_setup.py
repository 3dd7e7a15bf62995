"""From flags to an engine. What the config and the tokenizer rule out is refused before the weights load."""

from __future__ import annotations

import argparse
import functools
import logging
from typing import TYPE_CHECKING

from optimum_gen_hpu import checks
from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.params import SamplingParams, checked_constraint
from optimum_gen_hpu.tools.engine_loading import load_for_engine, make_engine

from .settings import sampling_defaults

if TYPE_CHECKING:
    from transformers import GenerationConfig, PretrainedConfig, PreTrainedTokenizerBase

    from optimum_gen_hpu.engine.engine import Engine

_SUGGESTIBLE = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "no_repeat_ngram_size")
logger = logging.getLogger(__name__)


def start_engine(args: argparse.Namespace) -> Engine:
    logger.info("Loading %s", args.model_name_or_path)
    loaded = load_for_engine(args, functools.partial(_check_checkpoint, args))
    _mention_unused_settings(args, loaded.model.generation_config)
    engine = make_engine(args, loaded)
    _check_room(args, engine)
    return engine


def _check_room(args: argparse.Namespace, engine: Engine) -> None:
    """Only the engine knows whether its cache holds less than --max_model_len."""
    room = engine.max_sequence_len
    max_tokens = sampling_defaults(args).get("max_tokens") or 0
    if room < engine.max_model_len and max_tokens >= room:
        raise UsageError(
            f"--max_tokens leaves no room for a prompt in the {room} tokens that the KV cache holds: "
            "lower it, or raise --kv_cache_bytes"
        )


def _check_checkpoint(
    args: argparse.Namespace, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> None:
    name = args.model_name_or_path
    if args.use_chat_template and not tokenizer.chat_template:
        raise UsageError(f"--use_chat_template: the tokenizer of {name} has no chat template")
    try:
        for flag in ("logit_bias", "stop_token_ids"):
            ids = list(sampling_defaults(args).get(flag, ()))
            checks.token_ids(flag, ids, config.get_text_config().vocab_size)
        if "structured_outputs" in args:
            _check_grammar(args.structured_outputs, tokenizer)
    except ValueError as error:
        raise UsageError(str(error)) from None


def _check_grammar(constraint: object, tokenizer: PreTrainedTokenizerBase) -> None:
    from optimum_gen_hpu.text.grammars.compiler import GrammarCompiler
    from optimum_gen_hpu.text.grammars.source import GrammarSource

    GrammarCompiler(tokenizer).compile(
        GrammarSource.of(checked_constraint(constraint), "--structured_outputs")
    )


def _mention_unused_settings(args: argparse.Namespace, generation_config: GenerationConfig) -> None:
    stated = generation_config.to_diff_dict()
    plain = SamplingParams()
    unused = [
        f"--{name} {stated[name]}"
        for name in _SUGGESTIBLE
        if name not in args and stated.get(name) not in (None, getattr(plain, name))
    ]
    if unused:
        logger.info("The checkpoint's generation config is not applied. It suggests %s", " ".join(unused))
