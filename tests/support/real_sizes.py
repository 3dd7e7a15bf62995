"""Llama-3.1-8B on meta tensors, which have shapes and no values."""

import functools

import torch
import transformers

from optimum_gen_hpu.execution.plans import Chunk, Prefill

HEADS, HEAD_SIZE, KV_BYTES = 32, 128, 2 * 8 * 128 * 2  # the last per token and layer
LONG = {"max_position_embeddings": 2**17}


@functools.cache
def llama_8b(layers=2, window=None):
    config = transformers.AutoConfig.for_model(
        "llama" if window is None else "mistral",
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=layers,
        num_attention_heads=HEADS,
        num_key_value_heads=8,
        vocab_size=128256,
        sliding_window=window,
        **LONG,
    )
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config).to(torch.bfloat16).eval()


def llama_70b(layers=2):
    config = llama_8b().config.to_dict()
    config |= {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
    return transformers.LlamaConfig(**config | {"num_hidden_layers": layers})


def projection_flops(model, rows):
    return 2 * rows * sum(m.weight.numel() for m in model.modules() if isinstance(m, torch.nn.Linear))


def later_chunk(sizes, width, context):
    """A plan for the shape that an engine gives the last chunk of so long a prompt."""
    chunk = Chunk(0, range(sizes.blocks), [0] * width, context - width)
    return Prefill([chunk], sizes.prefill_shapes.shape([chunk]), is_last=True)
