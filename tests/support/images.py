"""Tiny vision-language models, and inputs as their processors make them."""

import torch
import transformers

from .models import CONFIGS
from .prompts import batch
from .shrinking import shrunk_settings

IS_V5 = not transformers.__version__.startswith("4.")
IMAGE, VIDEO, START, END = 90, 91, 92, 93
TEXT = {**CONFIGS["llama"], "vocab_size": 96, "pad_token_id": 0}
_VISION = CONFIGS["gemma3"]["vision_config"]
_QWEN_IDS = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": START,
    "vision_end_token_id": END,
}
_QWEN_VISION = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 32,
    "patch_size": 2,
}
_SECTIONS = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
_QWEN_TEXT = {**TEXT, "head_dim": 8, "rope_scaling": _SECTIONS}

CHANGES = {
    "llava": {"image_token_index": IMAGE, "image_seq_length": 4},
    "gemma3": {"image_token_index": IMAGE, "text_config": {**TEXT, **CONFIGS["gemma3_text"]}},
    "idefics3": {
        "image_token_id": IMAGE,
        "scale_factor": 1,
        "text_config": {"model_type": "llama", **TEXT},
        "vision_config": _VISION,
    },
    "qwen2_5_vl": {
        **_QWEN_IDS,
        "text_config": _QWEN_TEXT,
        "vision_config": {**_QWEN_VISION, "window_size": 8, "fullatt_block_indexes": [1]},
    },
}
if IS_V5:
    CHANGES["gemma4"] = {
        "image_token_id": IMAGE,
        "video_token_id": VIDEO,
        "audio_token_id": 94,
        "text_config": shrunk_settings("gemma4_text")
        | {"enable_moe_block": False, "use_bidirectional_attention": "vision"},
        "vision_config": {
            **dict.fromkeys(["hidden_size", "intermediate_size"], 16),
            **dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 2),
            **dict.fromkeys(["patch_size", "pooling_kernel_size"], 2),
            "head_dim": 8,
            "position_embedding_size": 256,
            "standardize": True,
        },
    }
    CHANGES["qwen3_vl"] = {
        **_QWEN_IDS,
        "text_config": _QWEN_TEXT,
        "vision_config": {**_QWEN_VISION, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]},
    }


def processed(family, *rows):
    """Each row is a list of ids, in which `("image", seed)` stands for an image.

    `("image", seed, high, wide)` also gives its tokens along each side, where the tower allows a choice.
    """
    prompts, pixels, layouts = [], [], []
    for row in rows:
        prompts.append([])
        for part in row:
            if isinstance(part, int):
                prompts[-1].append(part)
                continue
            values, layout, tokens = _image(family, *part[1:])
            pixels.append(values)
            layouts.append(layout)
            prompts[-1] += [START, *[IMAGE] * tokens, END]
    inputs = batch(prompts)
    if not pixels:
        return inputs
    inputs["pixel_values"] = torch.cat(pixels)
    is_image = (inputs["input_ids"] == IMAGE).long()
    if family == "gemma3":
        inputs["token_type_ids"] = is_image
    if family == "gemma4":
        inputs |= {"image_position_ids": torch.stack(layouts), "mm_token_type_ids": is_image}
    if family == "idefics3":
        inputs["pixel_values"] = _by_row(
            pixels, [sum(not isinstance(part, int) for part in row) for row in rows]
        )
    if "qwen" in family:
        inputs |= {
            "image_grid_thw": torch.tensor(layouts),
            **({"mm_token_type_ids": is_image} if IS_V5 else {}),
        }
    return inputs


def _image(family, seed, high=2, wide=3):
    """Its pixels, its grid or its patches' places, and its number of tokens."""
    generator = torch.Generator().manual_seed(seed)
    if "qwen" in family:
        return torch.randn(4 * high * wide, 24, generator=generator), [1, 2 * high, 2 * wide], high * wide
    if family == "gemma4":
        places = torch.full((4 * 70, 2), -1)  # the smallest of its processor's budgets
        places[: 4 * high * wide] = torch.cartesian_prod(torch.arange(2 * wide), torch.arange(2 * high))
        return torch.rand(1, len(places), 12, generator=generator), places, high * wide
    return torch.randn(1, 3, 16, 16, generator=generator), None, 4


def _by_row(pixels, counts):
    """[rows, images, ...], padded with blank images."""
    rows = torch.cat(pixels).split(counts)
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def save_with_tower(path, family, settings):
    """In the multimodal class, also where `AutoModelForCausalLM` would give one for text alone."""
    config = transformers.AutoConfig.for_model(family, **settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.data.normal_(std=0.25)
    model.save_pretrained(path)


def settings_with_tower(family):
    """For `save_with_tower`. Qwen3.5 has no place in `CHANGES`, since `tiny` would leave its tower out."""
    if family == "qwen3_5":
        vision = {**_QWEN_VISION, "num_position_embeddings": 16}
        return shrunk_settings(family) | _QWEN_IDS | {"vision_config": vision}
    return (CONFIGS.get(family) or shrunk_settings(family)) | CHANGES[family]


def greedy_with_tower(path, inputs, count):
    """For `stock.run`: the new tokens of a model with its tower, and their log-probabilities."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(path)
    options = {
        "do_sample": False,
        "eos_token_id": None,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    output = model.generate(**inputs, max_new_tokens=count, **options)
    return output.sequences[0, -count:].tolist(), torch.cat(output.logits).log_softmax(1).amax(1).tolist()
