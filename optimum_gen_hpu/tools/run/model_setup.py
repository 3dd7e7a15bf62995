"""The models of a run: the main one, whole or sharded or with an adapter, and its assistant."""

from __future__ import annotations

import argparse
import functools
from typing import TYPE_CHECKING

from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.tools.loading import LoadedModel, load, load_plain

from .adapter import with_adapter

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def load_main(args: argparse.Namespace) -> LoadedModel:
    if args.peft_model:
        return load(args, adapt=functools.partial(with_adapter, args), tokenizer_from=args.peft_model)
    return load(args)


def load_assistant(args: argparse.Namespace, loaded: LoadedModel) -> PreTrainedModel | None:
    if args.assistant_model is None:
        return None
    assistant = load_plain(args, args.assistant_model, loaded.classes)
    # transformers may run a mixed pair, and the text is then not the main model's.
    if assistant.config.is_encoder_decoder != loaded.model.config.is_encoder_decoder:
        raise UsageError("--assistant_model and the model must both be decoder-only or both encoder-decoder")
    ours = loaded.model.config.get_text_config().vocab_size
    theirs = assistant.config.get_text_config().vocab_size
    if ours != theirs:
        raise UsageError(f"--assistant_model needs the model's vocabulary of {ours} tokens, but has {theirs}")
    return loaded.runtime.place(assistant)


def is_prompt_tuned(model: PreTrainedModel) -> bool:
    return bool(getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False))
