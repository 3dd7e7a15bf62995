"""Tiny vision-language models, and inputs as their processors make them."""

import torch
import transformers

from .models import CONFIGS
from .prompts import batch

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
    CHANGES["qwen3_vl"] = {
        **_QWEN_IDS,
        "text_config": _QWEN_TEXT,
        "vision_config": {**_QWEN_VISION, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]},
    }


def processed(family, *rows):
    """Each row is a list of ids, in which `("image", seed)` stands for an image."""
    prompts, pixels, grids = [], [], []
    for row in rows:
        prompts.append([])
        for part in row:
            if isinstance(part, int):
                prompts[-1].append(part)
                continue
            generator = torch.Generator().manual_seed(part[1])
            if "qwen" in family:
                grids.append([1, 4, 6])
                pixels.append(torch.randn(24, 24, generator=generator))
            else:
                pixels.append(torch.randn(1, 3, 16, 16, generator=generator))
            prompts[-1] += [START, *[IMAGE] * (6 if "qwen" in family else 4), END]
    inputs = batch(prompts)
    if not pixels:
        return inputs
    inputs["pixel_values"] = torch.cat(pixels)
    is_image = (inputs["input_ids"] == IMAGE).long()
    if family == "gemma3":
        inputs["token_type_ids"] = is_image
    if family == "idefics3":
        inputs["pixel_values"] = _by_row(
            pixels, [sum(not isinstance(part, int) for part in row) for row in rows]
        )
    if "qwen" in family:
        inputs |= {
            "image_grid_thw": torch.tensor(grids),
            **({"mm_token_type_ids": is_image} if IS_V5 else {}),
        }
    return inputs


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
