"""Random LoRAs, and what PEFT generates with each of them alone. The oracle's process runs these."""

import os

import peft
import torch

from .models import PAD, load

BASE = "__base__"
# For a Llama of two layers. Together they differ in everything that a plain LoRA can.
VARIED = {
    "small": {"r": 2, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]},
    "wide": {"r": 20, "lora_alpha": 8, "use_rslora": True, "target_modules": "all-linear"},
    "uneven": {
        "r": 4,
        "lora_dropout": 0.1,
        "target_modules": ["v_proj", "o_proj", "down_proj"],
        "rank_pattern": {"layers.1.self_attn.o_proj": 7, "v_proj": 3, "^model.layers.0.*down_proj": 1},
        "alpha_pattern": {"v_proj": 20},
    },
}


def save_loras(base, folder, configs):
    """Each goes to a folder of its name."""
    for seed, (name, options) in enumerate(configs.items()):
        torch.manual_seed(seed)
        config = peft.LoraConfig(**{"init_lora_weights": False, **options})
        peft.get_peft_model(load(base), config).save_pretrained(os.path.join(folder, name))


def with_loras(base, folder, names, **options):
    """A PEFT model on the host, with the first of them active."""
    first, *others = names
    model = peft.PeftModel.from_pretrained(
        load(base, **options), os.path.join(folder, first), adapter_name=first, torch_device="cpu"
    )
    for name in others:
        model.load_adapter(os.path.join(folder, name), adapter_name=name, torch_device="cpu")
    return model.eval()


def alone(base, folder, names, prompts, **options):
    """By name, and for `BASE`: each prompt's new tokens, from a model that has no other adapter."""
    tokens = {}
    for name in [*names, BASE]:
        model = load(base) if name == BASE else with_loras(base, folder, [name])
        tokens[name] = [_new_tokens(model, prompt, options) for prompt in prompts]
    return tokens


def _new_tokens(model, prompt, options):
    ids = torch.tensor([prompt])
    output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), pad_token_id=PAD, **options)
    return output[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()


def prepare(stock, base, folder, configs, prompts, **options):
    """Saves the LoRAs, and returns what `alone` does. Every one must change the tokens in its own way."""
    folder = str(folder)
    stock.run(save_loras, base, folder, configs)
    tokens = stock.run(alone, base, folder, list(configs), prompts, **options)
    assert len(set(map(str, tokens.values()))) == len(tokens)
    return tokens
