"""--peft_model: the model and the tokenizer that PEFT's own loader would give, on our base model."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.loading import naming

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


def with_adapter(
    args: argparse.Namespace, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> PreTrainedModel:
    from peft import PeftModel

    from optimum_gen_hpu.models.families import is_gaudi_class
    from optimum_gen_hpu.models.quantized.weights import is_quantized

    with naming(args.peft_model):
        if tokenizer.name_or_path == args.peft_model:
            _fit_embeddings(args, model, len(tokenizer))
        try:
            tuned = PeftModel.from_pretrained(model, args.peft_model, token=args.token, torch_device="cpu")
        except RuntimeError as error:
            if "size mismatch" not in str(error):
                raise
            raise ValueError(
                f"its shapes do not fit {args.model_name_or_path}. "
                "If it was trained with added tokens, save its tokenizer beside it"
            ) from error
    if hasattr(tuned, "merge_and_unload"):
        if is_quantized(model):
            return tuned  # rounding a merged weight would lose most of the adapter
        _untie_adapted_embeddings(model)
        return tuned.merge_and_unload()
    # Prompt learning adds inputs, not weights, and PEFT feeds them in a way that only stock classes expect.
    if is_gaudi_class(model):
        raise UsageError("--peft_model: an adapter that cannot be merged needs --model_classes transformers")
    # PEFT feeds one new token per step, from ids, so it loses drafts and cannot take embeddings.
    for name in ("assistant_model", "lookup_tokens", "input_embeds"):
        if getattr(args, name, None):
            raise UsageError(f"--peft_model: an adapter that cannot be merged does not work with --{name}")
    return tuned


def _fit_embeddings(args: argparse.Namespace, model: PreTrainedModel, tokens: int) -> None:
    """To the size that the adapter was trained with, if it added tokens.

    Only the embeddings that it brings can tell: training may drop a base's spare rows, or round the size up.
    """
    from peft import load_peft_weights

    embeddings = model.get_input_embeddings()
    layers = (embeddings, model.get_output_embeddings())
    keys = {f"base_model.model.{name}.weight" for name, layer in model.named_modules() if layer in layers}
    weights = load_peft_weights(args.peft_model, "cpu", token=args.token)
    saved = (len(weight) for key, weight in weights.items() if key.replace(".base_layer.", ".") in keys)
    rows = next(saved, max(tokens, len(embeddings.weight)))
    if rows != len(embeddings.weight):
        model.resize_token_embeddings(rows)


def _untie_adapted_embeddings(model: PreTrainedModel) -> None:
    """Merging into a weight that the embeddings and the LM head share would change both."""
    import torch

    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    adapted = [layer.get_base_layer() for layer in layers if hasattr(layer, "get_base_layer")]
    if adapted and layers[0].weight is layers[1].weight:
        adapted[0].weight = torch.nn.Parameter(adapted[0].weight.detach().clone(), requires_grad=False)
        model.config.tie_word_embeddings = False
