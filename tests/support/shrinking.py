"""A tiny config for any architecture, from the names of its settings."""

import inspect

import transformers

POSITIONS = 400
_SIZES = {
    32: "hidden_size d_model n_embd embedding_size emb_dim word_embed_proj_dim input_embedding_size "
    "output_embedding_size lru_width attention_hidden_size out_hidden_size mamba_d_ssm",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
    "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim "
    "linear_num_value_heads mamba_chunk_size chunk_size state_size mamba_d_state ssm_state_size "
    "swa_num_attention_heads linear_num_heads",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts num_experts_per_token "
    "linear_num_key_heads max_window_layers zero_expert_num swa_num_key_value_heads attn_layer_period "
    "full_attention_interval sliding_window_pattern no_rope_layer_interval",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers n_shared_experts "
    "num_shared_experts attn_layer_offset",
    8: "head_dim kv_lora_rank q_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim linear_key_head_dim "
    "linear_value_head_dim linear_head_dim mamba_n_heads mamba_num_heads mamba_d_head mamba_head_dim "
    "hidden_size_per_layer_input global_head_dim swa_head_dim swa_v_head_dim kv_channels "
    "index_head_dim indexer_head_dim o_lora_rank laurel_rank adapter_rank query_pre_attn_scalar floor_scale",
    48: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner dff d_inner ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size block_ff_dim",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size expert_intermediate_size",
    6: "sliding_window attention_chunk_size window_size attention_window_size local_attention "
    "sliding_window_size",
    12: "keep_window_size indexer_budget",
    7: "index_topk",
    96: "vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size",
    POSITIONS: "max_position_embeddings n_positions max_seq_len max_target_positions "
    "original_max_position_embeddings",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_SMALL |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "tie_word_embeddings": False}
_HYBRID = ["linear_attention", "full_attention"] * 2
_SLIDING = ["sliding_attention", "full_attention"] * 2
_COMPRESSED = "compressed_sparse_attention"
_SHARING = {"num_kv_shared_layers": 2, "layer_types": _SLIDING}
# What the names alone do not give.
_ADJUSTMENTS = {
    "bailing_hybrid": {"layer_types": _HYBRID},
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
        }
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v4": {
        "layer_types": ["sliding_attention", _COMPRESSED, "heavily_compressed_attention", _COMPRESSED],
        "compress_rates": {_COMPRESSED: 2, "heavily_compressed_attention": 4},
        "num_key_value_heads": 1,
        "o_groups": 2,
        "partial_rotary_factor": 0.5,
    },
    "dots3_note_text": {
        **{f"swa_{name}": 8 for name in ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim")},
        **{"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_head_dim": 16},
    },
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "gemma2": {"attn_logit_softcapping": 2.0},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    # It loops over its layers, so four would make 32 steps. Random weights then magnify rounding so much that
    # in bfloat16 even transformers' own eager attention and SDPA differ by 15% of the logits' spread.
    "hrm_text": {"num_hidden_layers": 2, "L_cycles": 2},
    "jamba": {"use_mamba_kernels": False},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": _SHARING | {"activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0]},
    "gemma4_text": _SHARING | {"enable_moe_block": True, "global_head_dim": 16},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "kimi_linear": {"layer_types": _HYBRID},
    "kolibri1_1": {
        "layer_types": ["sliding_attention", "indexed_attention"] * 2,
        **{"head_dim": 16, "mlp_only_intermediate_size": 48, "index_topk": 8, "index_pool_size": 16},
        **{
            "index_compression": 2,
            "index_num_heads": 2,
            "index_num_local_tokens": 2,
            "index_num_sink_tokens": 1,
        },
    },
    "lfm2": {"full_attn_idxs": [1, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_compress_ratio": 4},
    "reformer": {
        **{"axial_pos_embds": False, "attn_layers": ["local"] * 2, "attention_head_size": 8},
        **{"feed_forward_size": 48, "local_attn_chunk_length": 4},
    },
    "xlstm": {"hidden_size": 128, "num_heads": 2},
    "zamba": {
        **{"use_mamba_kernels": False, "attention_hidden_size": 64, "num_key_value_heads": 4},
        **{"layers_block_type": ["linear_attention", "hybrid"] * 2, "tie_word_embeddings": True},
    },
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
}
# The same for encoder-decoder models. T5's distances share buckets from 4 on.
_BY_DISTANCE = {"d_kv": 8, "d_ff": 48, "relative_attention_num_buckets": 8}
_SEQ2SEQ_ADJUSTMENTS = {
    **dict.fromkeys(["longt5", "mt5", "switch_transformers", "t5", "umt5"], _BY_DISTANCE),
    "blenderbot": {"encoder_no_repeat_ngram_size": 0},
    "fsmt": {"src_vocab_size": 96, "tgt_vocab_size": 96},
    "pop2piano": _BY_DISTANCE | {"composer_vocab_size": 1},
    "whisper": {"num_mel_bins": 8, "max_source_positions": 20, "begin_suppress_tokens": None},
}


def shrunk_seq2seq_settings(family):
    settings = _shrink(transformers.CONFIG_MAPPING[family])
    settings.pop("is_decoder", None)
    if family.endswith("encoder-decoder"):
        parts = {"encoder": "wav2vec2" if family.startswith("speech") else "bert", "decoder": "bert"}
        for part, kind in parts.items():
            settings[part] = _shrink(transformers.CONFIG_MAPPING[kind]) | {"model_type": kind}
    settings |= {"is_encoder_decoder": True, "decoder_start_token_id": 1}
    return settings | _SEQ2SEQ_ADJUSTMENTS.get(family, {})


def shrunk_settings(family):
    settings = _shrink(transformers.CONFIG_MAPPING[family])
    if "text_config" in settings:
        settings["text_config"] |= _ADJUSTMENTS.get(settings["text_config"].get("model_type"), {})
    return settings | _ADJUSTMENTS.get(family, {})


def _shrink(cls):
    names = inspect.signature(cls.__init__).parameters
    settings = {name: size for name, size in _SMALL.items() if name in names}
    if "kv_lora_rank" in settings:
        settings.pop("head_dim", None)
        settings["num_key_value_heads"] = 4
    if "is_encoder_decoder" in names or "decoder_layers" in names:
        settings["is_encoder_decoder"] = False
    if "decoder_start_token_id" in names:
        settings["decoder_start_token_id"] = 1
    if "decoder_start_token_id" in names or "forced_eos_token_id" in names:
        settings["forced_eos_token_id"] = None  # the engine, which has no such option, is compared too
    if "add_cross_attention" in names or "classifier_dropout" in names or "is_decoder" in names:
        settings["is_decoder"] = True
    if cls.sub_configs and not cls.model_type.endswith("encoder-decoder"):
        default = cls()
        for name in cls.sub_configs:
            part = getattr(default, name, None)
            if part is not None:
                kind = {"model_type": part.model_type} if part.model_type else {}
                settings[name] = kind | _shrink(type(part))
    return settings
