"""Loading real models, and making tiny ones whose output depends on context and position."""

import copy
import functools

import torch
import transformers

from .shrinking import shrunk_seq2seq_settings, shrunk_settings

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAN = "google/flan-t5-small"
WHISPER = "openai/whisper-tiny"
GRANITE = "ibm-granite/granite-4.0-350m"
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

VOCAB, EOS, PAD = 96, 2, 0

_IDS = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": EOS, "pad_token_id": PAD}
_SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "tie_word_embeddings": False}
_PLAIN = {**_SMALL, "max_position_embeddings": 400}
_LLAMA = {**_PLAIN, "num_key_value_heads": 2, "intermediate_size": 48}
_MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = {**_LLAMA, "head_dim": 8, "query_pre_attn_scalar": 8}
_QWEN = {**_LLAMA, **_MIXED, "use_sliding_window": True}
_BART = {
    "d_model": 32,
    **dict.fromkeys(["encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 48),
    "decoder_start_token_id": 1,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LATENT = {
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"], 8),
    "num_key_value_heads": 4,
}
_DEEPSEEK = {
    **_LLAMA,
    **_LATENT,
    **_EXPERTS,
    **dict.fromkeys(["n_shared_experts", "n_group", "topk_group", "first_k_dense_replace"], 1),
    "n_routed_experts": 4,
}
_MAMBA = {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4, "tie_word_embeddings": False}
_VISION = {
    **dict.fromkeys(["hidden_size", "intermediate_size", "image_size"], 16),
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 8,
}
_QWEN_VL = {
    **_LLAMA,
    "vision_start_token_id": VOCAB,
    "rope_scaling": {"type": "mrope", "mrope_section": [1, 1, 2]},
}


def _with_vision(text, vision=None, **changes):
    return {
        "text_config": {"model_type": text, **_IDS, **_LLAMA, **changes},
        "vision_config": {**_VISION, "model_type": vision} if vision else _VISION,
    }


CONFIGS = {
    "bloom": _SMALL,
    "cohere": {**_LLAMA, "logit_scale": 0.5},
    "cohere2": {**_LLAMA, **_MIXED, "logit_scale": 0.5},
    "falcon": _PLAIN,
    "gemma": {**_LLAMA, "head_dim": 8},
    "gemma2": {**_GEMMA, **_MIXED, "final_logit_softcapping": 3.0, "attn_logit_softcapping": 2.0},
    "gemma3_text": {**_GEMMA, **_MIXED},
    "glm": {**_LLAMA, "head_dim": 8},
    "glm4": {**_LLAMA, "head_dim": 8},
    "gpt2": _PLAIN,
    "gpt_bigcode": _PLAIN,
    "gpt_neox": {**_PLAIN, "intermediate_size": 48},
    "granite": {**_LLAMA, "logits_scaling": 0.5, "attention_multiplier": 0.4},
    "llama": _LLAMA,
    "mistral": {**_LLAMA, "sliding_window": 6},
    "mixtral": {**_LLAMA, "sliding_window": 6, "num_local_experts": 4},
    "olmo": _LLAMA,
    "olmo2": _LLAMA,
    "opt": {**_PLAIN, "ffn_dim": 48, "word_embed_proj_dim": 32},
    "phi": {**_LLAMA, "num_key_value_heads": 4},
    "phi3": {**_LLAMA, "sliding_window": 6},
    "qwen2": _QWEN,
    "qwen3": {**_QWEN, "head_dim": 8},
    "smollm3": {**_LLAMA, "no_rope_layer_interval": 2},
    "stablelm": _LLAMA,
    "starcoder2": {**_LLAMA, "sliding_window": 6},
    "bart": {**_BART, "max_position_embeddings": 400, "scale_embedding": True, "forced_eos_token_id": None},
    "t5": {
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 48,
        "num_layers": 2,
        "num_heads": 4,
        "decoder_start_token_id": 1,
    },
    "whisper": {
        **_BART,
        "num_mel_bins": 8,
        "max_source_positions": 20,
        "max_target_positions": 64,
        "begin_suppress_tokens": None,
    },
    "gpt_neo": {**_PLAIN, "num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 6},
    "qwen3_moe": {**_LLAMA, **_EXPERTS, "num_experts": 4},
    "qwen2_moe": {**_LLAMA, **_EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 16},
    "gpt_oss": {**_LLAMA, "head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v2": {
        **_DEEPSEEK,
        "topk_method": "greedy",
        "moe_layer_freq": 1,
        "scoring_func": "softmax",
        "ep_size": 1,
    },
    "deepseek_v3": _DEEPSEEK,
    "codegen": {**_PLAIN, "rotary_dim": 4},
    "gptj": {**_PLAIN, "rotary_dim": 4},
    "mpt": {**_SMALL, "max_seq_len": 400},
    "persimmon": {**_PLAIN, "intermediate_size": 48},
    "xglm": {**_PLAIN, "ffn_dim": 48},
    "mamba": _MAMBA,
    "falcon_mamba": _MAMBA,
    # These take images too.
    "gemma3": {"text_config": {**_IDS, **_GEMMA}, "vision_config": _VISION, "mm_tokens_per_image": 4},
    "idefics2": {
        **_with_vision("mistral"),
        "perceiver_config": {"hidden_size": 32, "resampler_depth": 1, "resampler_head_dim": 2},
    },
    "llava": _with_vision("llama", "clip_vision_model"),
    "llava_next": _with_vision("llama", "clip_vision_model"),
    "llava_onevision": _with_vision("qwen2", "siglip_vision_model"),
    "video_llava": _with_vision("llama", "clip_vision_model"),
    "paligemma": {**_with_vision("gemma", "siglip_vision_model", head_dim=8), "projection_dim": 32},
    "mllama": {
        "text_config": {
            **_IDS,
            **_LLAMA,
            "cross_attention_layers": [1],
            "rope_scaling": {"rope_type": "default"},
        },
        "vision_config": {
            **_VISION,
            "num_global_layers": 1,
            "intermediate_layers_indices": [0],
            "vision_output_dim": 32,
        },
    },
    "qwen2_vl": {
        **_QWEN_VL,
        "vision_config": {"depth": 1, "embed_dim": 16, "num_heads": 2, "hidden_size": 32},
    },
    "qwen2_5_vl": {
        **_QWEN_VL,
        "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2},
    },
    # Only optimum-habana has these.
    "arctic": {**_LLAMA, "num_local_experts": 4},
    "baichuan": {**_PLAIN, "intermediate_size": 48},
    "chatglm": {
        **_SMALL,
        "num_layers": 2,
        "padded_vocab_size": VOCAB,
        "ffn_hidden_size": 48,
        "kv_channels": 8,
        "seq_length": 400,
        "original_rope": True,
    },
    "deci": {**_LLAMA, "num_key_value_heads_per_layer": [2, 1]},
    "minicpm3": {**_LLAMA, **_LATENT},
}


# These run on both stacks and with either kind of classes, so most tests of a feature go through them all.
DECODERS = list(CONFIGS)[: list(CONFIGS).index("bart")]


def auto_class(config):
    takes_text = type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    takes_speech = type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
    if config.is_encoder_decoder and takes_speech and not takes_text:
        return transformers.AutoModelForSpeechSeq2Seq
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and config.model_type != "mllama"
    if hasattr(config, "vision_config") and not is_causal:
        is_video = config.model_type == "video_llava"
        return transformers.AutoModelForVision2Seq if is_video else transformers.AutoModelForImageTextToText
    return (
        transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    )


def load(path, dtype=torch.float32, **options):
    config = transformers.AutoConfig.from_pretrained(path)
    if getattr(config, "attn_logit_softcapping", None):
        options.setdefault("attn_implementation", "eager")  # SDPA cannot soft-cap
    dtype_keyword = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"
    return auto_class(config).from_pretrained(path, **{dtype_keyword: dtype}, **options).eval()


@functools.cache
def tokenizer(name):
    loaded = transformers.AutoTokenizer.from_pretrained(
        name, padding_side="right" if name == FLAN else "left"
    )
    loaded.pad_token = loaded.pad_token or loaded.eos_token
    return loaded


def chat(text):
    messages = [{"role": "user", "content": text}]
    return tokenizer(SMOL).apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


def save_tiny(path, family, changes):
    try:
        make_tiny(family, changes).save_pretrained(path)
    except Exception as error:  # some of a config's errors cannot be unpickled, which would end the oracle
        raise RuntimeError(f"No tiny {family}: {error!r}") from error


def make_tiny(family, changes):
    """transformers' own initialisation is so small that a model just repeats its last token.

    With `shrunk=True` among the changes, a family that has a config above gets the sweep's instead. With
    `shrunk="seq2seq"` it is an encoder-decoder model.
    """
    changes = dict(changes)
    is_shrunk = changes.pop("shrunk", family not in CONFIGS)
    shrink = shrunk_seq2seq_settings if is_shrunk == "seq2seq" else shrunk_settings
    settings = shrink(family) if is_shrunk else CONFIGS[family]
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(_IDS | settings | changes))
    if is_shrunk:
        with torch.device("meta"):
            size = auto_class(config).from_config(copy.deepcopy(config)).num_parameters()
        if size > 10**8:
            raise ValueError(f"The tiny config has {size:,} weights.")
    torch.manual_seed(0)
    model = auto_class(config).from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.dim() > 1:
                weight.normal_(std=(0.7 if family.endswith("t5") and ".q." in name else 1.5) * 32**-0.5)
            else:
                if family == "baichuan":
                    weight.fill_(1)  # it leaves its norms uninitialised
                weight.add_(torch.randn_like(weight) * 0.1)
    return model.eval()


def set_everywhere(model, name, value):
    """On each module, and on the config, that has such an attribute."""
    for owner in (model.config, *model.modules()):
        if name in vars(owner):
            setattr(owner, name, value)
    return model
