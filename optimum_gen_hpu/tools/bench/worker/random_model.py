"""A small Llama with random weights, for rows that time the host's work and not the model's."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def random_llama(
    device: torch.device, layers: int, positions: int, vocab_size: int, width: int = 32
) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=positions,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    return LlamaForCausalLM(config).eval().to(device)
