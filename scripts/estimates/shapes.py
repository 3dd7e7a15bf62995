"""The shapes of published models, as their configs give them.

Gemma 4 31B's are from copies of its config in public repositories, and Qwen3-235B's from its model card and
the training arguments of the slime project.
"""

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


_MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}
_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
_GEMMA_4 = {
    "head_dim": 256,
    "global_head_dim": 512,
    "num_global_key_value_heads": 4,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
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
    "Qwen3-235B-A22B": (
        "qwen3_moe",
        _decoder(4096, 12288, 94, 64, 4, 151936, 40960) | {"head_dim": 128, "moe_intermediate_size": 1536},
    ),
    "Qwen3.5-35B-A3B": ("qwen3_5_moe_text", {}),
    "gemma-4-31B": ("gemma4_text", _decoder(5376, 21504, 60, 32, 16, 262144, 2**18) | _GEMMA_4),
    "gpt-oss-120b": ("gpt_oss", _MXFP4),
    "MiniMax-M2": ("minimax_m2", _FP8),
    "DeepSeek-V3": ("deepseek_v3", _FP8 | {"max_position_embeddings": 163840}),
    "DeepSeek-V3.2": ("deepseek_v32", _FP8),
    "GLM-5-FP8": ("glm_moe_dsa", _FP8),
}
_SHAPES["Llama-3.3-70B"] = _SHAPES["Llama-3.1-70B"]


def config_of(name: str, **changes: object) -> PretrainedConfig:
    """What a shape leaves out is the default of transformers, which is that model's."""
    model_type, settings = _SHAPES[name]
    return AutoConfig.for_model(model_type, **settings | changes)
