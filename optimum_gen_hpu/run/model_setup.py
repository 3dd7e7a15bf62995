"""The models of a run: the main one, whole or sharded or with an adapter, and its assistant."""

from __future__ import annotations

import argparse
import functools
from typing import TYPE_CHECKING

from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.loading import LoadedModel, load, load_plain
from optimum_gen_hpu.run.adapter import with_adapter
from optimum_gen_hpu.run.parallel import check_plan, keeping_streams

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def load_main(args: argparse.Namespace) -> LoadedModel:
    if args.parallel_strategy == "tp":
        with keeping_streams():
            return load(args, check_plan, sharded=True)
    if args.peft_model:
        return load(args, adapt=functools.partial(with_adapter, args), tokenizer_from=args.peft_model)
    return load(args)


def load_assistant(args: argparse.Namespace, loaded: LoadedModel) -> PreTrainedModel | None:
    if args.assistant_model is None:
        return None
    # --model_revision names a commit of the main model.
    source = {"model_name_or_path": args.assistant_model, "model_revision": "main"}
    assistant = load_plain(argparse.Namespace(**vars(args) | source), loaded.classes)
    # transformers may run a mixed pair, and the text is then not the main model's.
    if assistant.config.is_encoder_decoder != loaded.model.config.is_encoder_decoder:
        raise UsageError("--assistant_model and the model must both be decoder-only or both encoder-decoder")
    ours = loaded.model.config.get_text_config().vocab_size
    theirs = assistant.config.get_text_config().vocab_size
    if ours != theirs:
        raise UsageError(f"--assistant_model needs the model's vocabulary of {ours} tokens, but has {theirs}")
    return assistant.to(loaded.runtime.device)


def is_prompt_tuned(model: PreTrainedModel) -> bool:
    return bool(getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False))
