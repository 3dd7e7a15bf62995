"""An encoder-decoder model's cache as plain tensors. The oracle process imports this."""

import torch
from transformers import DynamicCache, EncoderDecoderCache


def tensors_of(cache):
    layers = [*cache.self_attention_cache.layers, *cache.cross_attention_cache.layers]
    return [(layer.keys.cpu(), layer.values.cpu()) for layer in layers]


@torch.no_grad()
def prefilled(model, sequences, **inputs):
    """What a forward pass stores for all but the last column of `sequences`."""
    cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
    model(**inputs, decoder_input_ids=sequences[:, :-1], use_cache=True, past_key_values=cache)
    return tensors_of(cache)
