"""What a run does before its first call: it loads its models, checks them against its flags, and seeds."""

from __future__ import annotations

import argparse
import logging
import time
from dataclasses import replace
from typing import TYPE_CHECKING

from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.tools.loading import (
    LoadedModel,
    ModelSettings,
    check_has_head,
    load,
    load_draft_model,
    read_checkpoint,
)

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel


def start(
    args: argparse.Namespace, settings: ModelSettings, logger: logging.Logger
) -> tuple[LoadedModel, PreTrainedModel | None]:
    """Return the model and its assistant. If `args.use_hpu_graphs` was left open, the mode now decides it."""
    started = time.perf_counter()
    logger.info("Loading %s", settings.name)
    checkpoint = read_checkpoint(replace(settings, peft_model=args.peft_model))
    _check_quant_method(args, checkpoint.config)
    if args.use_mtp:
        check_has_head(checkpoint)
    loaded = load(checkpoint)
    _check_unmerged_adapter(args, loaded.model)
    assistant = None
    if args.assistant_model is not None:
        assistant = load_draft_model(loaded, args.assistant_model)
        _check_assistant(assistant.config, loaded.model.config)

    import torch
    from transformers import set_seed

    set_seed(args.seed)
    if args.sdp_on_bf16:
        # Despite its module, this switch governs the math kernel on every device.
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    if args.use_hpu_graphs is None:
        args.use_hpu_graphs = loaded.runtime.mode == "lazy"
    logger.info("Model initialization took %.3fs", time.perf_counter() - started)
    return loaded, assistant


def _check_quant_method(args: argparse.Namespace, config: PretrainedConfig) -> None:
    """These are optimum-habana's flags. Here the checkpoint's config says how it is quantized."""
    from optimum_gen_hpu.checkpoint.load import quantization_settings

    method = (quantization_settings(config) or {}).get("quant_method")
    for expected in ("gptq", "awq"):
        flag = f"load_quantized_model_with_auto{expected}"
        if getattr(args, flag) and method != expected:
            found = f"says {method!r}" if method else "has no quantization_config"
            raise UsageError(f"--{flag}: the config of {args.model_name_or_path} {found}, not {expected!r}")


def _check_unmerged_adapter(args: argparse.Namespace, model: PreTrainedModel) -> None:
    """PEFT feeds such a model one new token per step, from ids, so it loses drafts and embeddings."""
    if hasattr(model, "active_peft_config") and not hasattr(model, "merge_and_unload"):
        for name in ("assistant_model", "lookup_tokens", "use_mtp", "input_embeds"):
            if getattr(args, name):
                raise UsageError(
                    f"--peft_model: an adapter that cannot be merged does not work with --{name}"
                )


def _check_assistant(assistant: PretrainedConfig, main: PretrainedConfig) -> None:
    # transformers may run a mixed pair, and the text is then not the main model's.
    if assistant.is_encoder_decoder != main.is_encoder_decoder:
        raise UsageError("--assistant_model and the model must both be decoder-only or both encoder-decoder")
    ours = main.get_text_config().vocab_size
    theirs = assistant.get_text_config().vocab_size
    if ours != theirs:
        raise UsageError(f"--assistant_model needs the model's vocabulary of {ours} tokens, but has {theirs}")
