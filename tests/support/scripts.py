"""Calls as people write them for optimum-habana, with what they cost on the emulator."""

import optimum_gen_hpu
from optimum_gen_hpu import emulator
from optimum_gen_hpu.emulator.machine.emulated_device import device as emulated_device

from .prompts import batch, random_prompts

INPUTS = batch(random_prompts(7, 4))
MANY_EOS = list(range(2, 30))
SCRIPTS = {
    "eos": {"eos_token_id": MANY_EOS},
    "no-eos": {"eos_token_id": None},
    "sampling": {
        "do_sample": True,
        "top_k": 1,
        "temperature": 0.7,
        "repetition_penalty": 1.1,
        "ignore_eos": True,
    },
    "bans": {"bad_words_ids": [[5], [6]], "suppress_tokens": [7], "ignore_eos": True},
    "fixed-length": {"min_new_tokens": 8, "max_time": 1000.0},
    "processor": {"logits_processor": [lambda ids, scores: scores - ids.shape[0]], "ignore_eos": True},
    "growing-buckets": {"bucket_size": 8, "ignore_eos": True},
    "kept-cache": {"reuse_cache": True, "bucket_size": 8, "bucket_internal": True, "limit_hpu_graphs": True},
    "kernels": {"use_flash_attention": True, "trim_logits": True, "attn_batch_split": 2},
    "dynamic": {"static_shapes": False},
    "scores": {"return_dict_in_generate": True, "output_scores": True, "num_return_sequences": 1},
}


def script(model, inputs=INPUTS, **options):
    """As people write them for optimum-habana. Returns the rows, and the counts from a cold start."""
    lazy = optimum_gen_hpu.init().mode == "lazy"
    inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    options = {"max_new_tokens": 8, "lazy_mode": lazy, "hpu_graphs": "clear_cache" in vars(model), **options}
    emulated_device.flush()
    emulated_device._recipes.clear()
    before = emulator.counters()
    output = model.generate(**inputs, **options)
    rows = getattr(output, "sequences", output).tolist()
    return rows, emulator.counters() - before
