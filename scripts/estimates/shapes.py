"""The shapes of published models, as their configs give them."""

from transformers import AutoConfig, PretrainedConfig


def _decoder(
    hidden: int, inner: int, layers: int, heads: int, groups: int, vocabulary: int, positions: int
) -> dict[str, int]:
    return {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "vocab_size": vocabulary,
        "max_position_embeddings": positions,
    }


_SHAPES = {
    "gpt2-xl": ("gpt2", {"n_embd": 1600, "n_layer": 48, "n_head": 25}),
    "phi-2": ("phi", _decoder(2560, 10240, 32, 32, 32, 51200, 2048) | {"partial_rotary_factor": 0.4}),
    "Llama-2-7B": ("llama", _decoder(4096, 11008, 32, 32, 32, 32000, 4096)),
    "Llama-2-70B": ("llama", _decoder(8192, 28672, 80, 64, 8, 32000, 4096)),
    "Llama-3-8B": ("llama", _decoder(4096, 14336, 32, 32, 8, 128256, 8192)),
    "Llama-3.1-8B": ("llama", _decoder(4096, 14336, 32, 32, 8, 128256, 2**17)),
    "Llama-3.1-70B": ("llama", _decoder(8192, 28672, 80, 64, 8, 128256, 2**17)),
    "Qwen2.5-72B": ("qwen2", _decoder(8192, 29568, 80, 64, 8, 152064, 2**17)),
    "Qwen3-8B": ("qwen3", _decoder(4096, 12288, 36, 32, 8, 151936, 40960)),
    "gpt-neox-20b": ("gpt_neox", {}),
    "gemma-2-9b": ("gemma2", _decoder(3584, 14336, 42, 16, 8, 256000, 8192) | {"head_dim": 256}),
    "gemma-2-27b": ("gemma2", _decoder(4608, 36864, 46, 32, 16, 256000, 8192) | {"head_dim": 128}),
    "gemma-3-27b": (
        "gemma3_text",
        _decoder(5376, 21504, 62, 32, 16, 262208, 2**17) | {"head_dim": 128, "sliding_window": 1024},
    ),
    "Qwen3.5-27B": (
        "qwen3_5_text",
        _decoder(5120, 17408, 64, 24, 4, 248320, 2**18) | {"head_dim": 256, "linear_num_value_heads": 48},
    ),
    "Mixtral-8x7B": ("mixtral", _decoder(4096, 14336, 32, 32, 8, 32000, 2**15)),
    "Qwen3-30B-A3B": ("qwen3_moe", _decoder(2048, 6144, 48, 32, 4, 151936, 40960) | {"head_dim": 128}),
}


def config_of(name: str) -> PretrainedConfig:
    """What a shape leaves out is the default of transformers, which is that model's."""
    model_type, settings = _SHAPES[name]
    return AutoConfig.for_model(model_type, **settings)
