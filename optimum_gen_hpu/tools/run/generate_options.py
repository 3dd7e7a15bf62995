"""From flags to the keywords of `generate`."""

from __future__ import annotations

import argparse
from typing import Any

from optimum_gen_hpu.text.prompts import ids_after_space, spellings
from optimum_gen_hpu.tools.loading import LoadedModel

# These are passed even at their defaults, so that a checkpoint cannot turn a greedy run into a sampled one.
_ALWAYS = (
    "max_new_tokens",
    "do_sample",
    "num_beams",
    "num_return_sequences",
    "ignore_eos",
    "limit_hpu_graphs",
    "sample_in_graph",
    "trim_logits",
    "bucket_internal",
    "bucket_size",
    "attn_batch_split",
    "decode_attn_batch_split",
)
_WHEN_ON = (
    "clear_hpu_graphs_cache",
    "enable_latency_breakdown",
    "use_mtp",
    "attn_softmax_bf16",
    "use_flex_attention",
    "use_flash_attention",
    "flash_attention_recompute",
    "flash_attention_causal_mask",
    "flash_attention_fast_softmax",
)
_WHEN_GIVEN = (
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "no_repeat_ngram_size",
    "suppress_tokens",
    "min_new_tokens",
    "stop_strings",
    "torch_compile",
)
_WHEN_SAMPLING = ("temperature", "top_p", "min_p")


def generate_options(args: argparse.Namespace, loaded: LoadedModel) -> dict[str, Any]:
    flags = vars(args)
    optional = _WHEN_GIVEN + (_WHEN_SAMPLING if args.do_sample else ())
    options = {name: flags[name] for name in _ALWAYS}
    options |= {name: True for name in _WHEN_ON if flags[name]}
    options |= {name: flags[name] for name in optional if flags[name] is not None}
    options |= {"use_cache": args.use_kv_cache, "hpu_graphs": args.use_hpu_graphs}
    options["reuse_cache"] = args.reuse_cache and not args.clear_hpu_graphs_cache
    if args.ignore_eos and args.num_beams > 1:
        options["eos_token_id"] = None  # a beam ends at EOS whatever `ignore_eos` says
    if args.do_sample or args.penalty_alpha:
        # As in optimum-habana's script, no --top_k means no limit, rather than transformers' 50.
        options["top_k"] = args.top_k or 0
    if args.kv_cache_dtype != "auto":
        options["kv_cache_dtype"] = args.kv_cache_dtype
    if args.penalty_alpha:
        options["penalty_alpha"] = args.penalty_alpha
    if args.lookup_tokens:
        options["prompt_lookup_num_tokens"] = args.lookup_tokens
    if args.logit_bias:
        options["logit_bias"] = dict(args.logit_bias)
    if args.bad_words:
        options["bad_words_ids"] = [
            ids for word in args.bad_words for ids in spellings(loaded.tokenizer, word)
        ]
    if args.force_words:
        options["force_words_ids"] = [ids_after_space(loaded.tokenizer, word) for word in args.force_words]
    return options


def leaves_the_step(args: argparse.Namespace) -> bool:
    """Whether these flags send the call to the parent class's loop."""
    return bool(args.force_words or args.penalty_alpha or not args.use_kv_cache)
