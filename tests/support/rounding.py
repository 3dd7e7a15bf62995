"""FP8 by plain rounding, on unpatched transformers. The oracle's process runs these."""

import torch
from transformers.pytorch_utils import Conv1D

from .models import PAD, load

_LEFT_WIDE = ("gate", "router", "shared_expert_gate", "kv_b_proj", "dt_proj", "layer")


def rounded(values, largest=240, dim=-1):
    mantissa, exponent = torch.frexp(values.abs().amax(dim, keepdim=True) / largest)
    scale = 2.0 ** (exponent - (mantissa == 0.5).int())
    return (values / scale).to(torch.float8_e4m3fn).float() * scale


@torch.no_grad()
def rounded_model(path, largest, rounds_inputs):
    model = load(path)
    for name, module in model.named_modules():
        parts = name.split(".")
        if not any(map(str.isdigit, parts)) or parts[-1] in _LEFT_WIDE:
            continue
        if isinstance(module, torch.nn.Linear | Conv1D):
            module.weight.copy_(rounded(module.weight, largest, 0 if isinstance(module, Conv1D) else 1))
            if rounds_inputs:
                module.register_forward_pre_hook(lambda _, args: rounded(args[0], largest))
        for key, stack in module.named_parameters(recurse=False):
            if stack.dim() == 3 and "conv" not in name:
                is_in_first = model.config.model_type in ("gpt_oss", "llama4_text") and key != "weight"
                stack.copy_(rounded(stack, largest, 1 if is_in_first else 2))
    return model


def solo(path, prompts, largest=240, rounds_inputs=True, **options):
    model = rounded_model(path, largest, rounds_inputs)
    outputs = (
        model.generate(ids := torch.tensor([prompt]), attention_mask=ids * 0 + 1, pad_token_id=PAD, **options)
        for prompt in prompts
    )
    return [output[0, len(prompt) :].tolist() for output, prompt in zip(outputs, prompts, strict=True)]
