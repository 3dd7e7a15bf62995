"""Prompts as lists of ids, and the way to and from padded batches."""

import random

import torch

from .models import PAD, VOCAB


def random_prompts(*lengths, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(3, VOCAB) for _ in range(length)] for length in lengths]


def batch(prompts, pad=PAD, side="left", width=0):
    """Host tensors, as a tokenizer gives them."""
    width = max(width, *map(len, prompts))

    def padded(row, filler):
        fill = [filler] * (width - len(row))
        return fill + row if side == "left" else row + fill

    return {
        "input_ids": torch.tensor([padded(row, pad) for row in prompts]),
        "attention_mask": torch.tensor([padded([1] * len(row), 0) for row in prompts]),
    }


def generate(model, prompts, pad=PAD, side="left", width=0, **options):
    """Each row's new tokens, after checking that the output has transformers' layout."""
    inputs = batch(prompts, pad, side, width)
    on_device = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    output = model.generate(**on_device, pad_token_id=pad, **options)
    rows = getattr(output, "sequences", output).tolist()
    counts = model.generation_stats.new_tokens
    start = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    if not model.config.is_encoder_decoder:
        copies = len(rows) // len(prompts)
        assert [row[:start] for row in rows[::copies]] == inputs["input_ids"].tolist()
    for row, count in zip(rows, counts, strict=True):
        assert row[start + count :] == [pad] * (max(counts) - count)
    return [row[start : start + count] for row, count in zip(rows, counts, strict=True)]


def verified(model):
    """Gets the passes of first use over with, and captures nothing."""
    model.generate(torch.tensor([[3]]), max_new_tokens=1, pad_token_id=PAD)
    return model
