"""The models of a run: the main one, whole or sharded or with an adapter, and its assistant."""

from __future__ import annotations

import argparse
import functools
from typing import TYPE_CHECKING

from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.loading import LoadedModel, load, load_plain, naming
from optimum_gen_hpu.run.parallel import check_plan, keeping_streams

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def load_main(args: argparse.Namespace) -> LoadedModel:
    if args.parallel_strategy == "tp":
        with keeping_streams():
            return load(args, check_plan, sharded=True)
    return load(args, adapt=functools.partial(_with_adapter, args) if args.peft_model else None)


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


def _with_adapter(args: argparse.Namespace, model: PreTrainedModel) -> PreTrainedModel:
    from peft import PeftModel

    from optimum_gen_hpu.models.families import is_gaudi_class

    with naming(args.peft_model):
        try:
            tuned = PeftModel.from_pretrained(model, args.peft_model, token=args.token, torch_device="cpu")
        except RuntimeError as error:
            if "size mismatch" not in str(error):
                raise
            raise ValueError(f"its shapes do not fit {args.model_name_or_path}") from error
    if hasattr(tuned, "merge_and_unload"):
        return tuned.merge_and_unload()
    # Prompt learning adds inputs, not weights, and PEFT feeds them in a way that only stock classes expect.
    if is_gaudi_class(model):
        raise UsageError("--peft_model: an adapter that cannot be merged needs --model_classes transformers")
    # PEFT feeds one new token per step, from ids, so it loses drafts and cannot take embeddings.
    for name in ("assistant_model", "lookup_tokens", "input_embeds"):
        if getattr(args, name):
            raise UsageError(f"--peft_model: an adapter that cannot be merged does not work with --{name}")
    return tuned
