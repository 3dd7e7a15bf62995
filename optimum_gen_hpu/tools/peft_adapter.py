"""Applies a PEFT adapter to our base model, with the result that PEFT's own loader would give."""

from __future__ import annotations

import os
import re
import tempfile
from typing import TYPE_CHECKING

from optimum_gen_hpu.errors import UsageError

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

# A saved weight's key, as the path of its module and the rest.
_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<path>.+?)"
    r"(?P<rest>\.(lora_|base_layer\.|modules_to_save\.|original_module\.|token_adapter\.).*|\.\w+)"
)


def attach(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    adapter: str,
    base_name: str,
    token: str | None,
) -> PeftModel:
    """Wrap `model` with the adapter in this folder or repository."""
    from peft import PeftModel

    with tempfile.TemporaryDirectory() as scratch:
        source = _with_own_paths(model, adapter, token, scratch)
        if tokenizer.name_or_path == adapter:
            _fit_embeddings(source, token, model, len(tokenizer))
        try:
            return PeftModel.from_pretrained(model, source, token=token, torch_device="cpu")
        except RuntimeError as error:
            if "size mismatch" not in str(error):
                raise
            raise ValueError(
                f"its shapes do not fit {base_name}. "
                "If it was trained with added tokens, save its tokenizer beside it"
            ) from error


def merge_if_possible(tuned: PeftModel, base: PreTrainedModel) -> PreTrainedModel:
    from optimum_gen_hpu.compat.unpatched import is_gaudi_class
    from optimum_gen_hpu.models.quant.weights import is_quantized

    if hasattr(tuned, "merge_and_unload"):
        if is_quantized(base):
            return tuned  # rounding a merged weight would lose most of the adapter
        _untie_adapted_embeddings(base)
        return tuned.merge_and_unload()
    # Prompt learning adds inputs, not weights, and PEFT feeds them in a way that only stock classes expect.
    if is_gaudi_class(base):
        raise UsageError("--peft_model: an adapter that cannot be merged needs --model_classes transformers")
    return tuned


def _with_own_paths(model: PreTrainedModel, adapter: str, token: str | None, scratch: str) -> str:
    """Return the adapter, or a renamed copy in `scratch` if it was trained on another class of the model.

    PEFT would pass over the weights whose paths it does not find, and give the base model's tokens.
    """
    from peft import PeftConfig, load_peft_weights
    from safetensors.torch import save_file
    from torch.nn import ModuleList

    from optimum_gen_hpu.models.lora.files import paths_in, setting_for
    from optimum_gen_hpu.models.quant.weights import is_quantized

    config = PeftConfig.from_pretrained(adapter, token=token)
    if config.peft_type != "LORA":
        return adapter
    weights = load_peft_weights(adapter, "cpu", token=token)
    keys = [match for key in weights if (match := _KEY.fullmatch(key))]
    own = paths_in(model, {key["path"] for key in keys}) if keys else {}
    modules = dict(model.named_modules(remove_duplicate=False))
    adapted = {key["path"] for key in keys if key["rest"].startswith(".lora_")} & own.keys()
    for path in sorted(own[path] for path in adapted):
        experts = modules.get(path.partition(".experts")[0] + ".experts")
        if experts is not None and not isinstance(experts, ModuleList) and is_quantized(experts):
            raise ValueError(f"it changes `{path}` among the experts, which are quantized")
        if path not in modules and not re.search("expert|moe", path):  # PEFT converts 4.55's experts itself
            raise ValueError(f"it changes `{path}`, which this model does not have")
    if all(key[0] == f"base_model.model.{own.get(key['path'])}{key['rest']}" for key in keys):
        return adapter
    keys = [key for key in keys if key["path"] in own]
    renamed = {f"base_model.model.{own[key['path']]}{key['rest']}": weights[key[0]] for key in keys}
    save_file(renamed, os.path.join(scratch, "adapter_model.safetensors"))
    for name, pattern in (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern")):
        setattr(
            config, pattern, {own[path]: setting_for(vars(config), name, pattern, path) for path in adapted}
        )
    config.target_modules = [
        own[path] for path in adapted if "experts" not in path or not config.target_parameters
    ]
    config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
    config.save_pretrained(scratch)
    return scratch


def _fit_embeddings(source: str, token: str | None, model: PreTrainedModel, tokens: int) -> None:
    """Resize the embeddings to the size that the adapter was trained with, if it added tokens.

    Only its saved embeddings can tell that size, since training may drop spare rows or round the size up.
    """
    from peft import load_peft_weights

    embeddings = model.get_input_embeddings()
    layers = (embeddings, model.get_output_embeddings())
    keys = {f"base_model.model.{name}.weight" for name, layer in model.named_modules() if layer in layers}
    weights = load_peft_weights(source, "cpu", token=token)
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
