"""The checkpoint's generation config, as defaults for requests."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from optimum_gen_hpu.errors import logger
from optimum_gen_hpu.params import SamplingParams

_NAMES = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p")},
    **{name: name for name in ("repetition_penalty", "no_repeat_ngram_size")},
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
}
# These would change transformers' answer, unless they have the value given here.
_NOT_APPLIED = {
    **dict.fromkeys(["num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"], 1),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "penalty_alpha", "min_length"], 0),
    **dict.fromkeys(["bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "stop_strings", "max_length"]),
    **dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config"]),
}


def checkpoint_defaults(stated: Mapping[str, Any]) -> dict[str, Any]:
    """SamplingParams fields, from what the checkpoint states. The rest keep OpenAI's defaults."""
    defaults = {ours: stated[theirs] for theirs, ours in _NAMES.items() if stated.get(theirs) is not None}
    if stated.get("do_sample") is False:
        defaults["temperature"] = 0.0
    try:
        dataclasses.replace(SamplingParams(max_tokens=None), **defaults)
    except ValueError as error:
        raise ValueError(f"the checkpoint's generation config cannot be used: {error}") from None
    left_out = [name for name, idle in _NOT_APPLIED.items() if stated.get(name) not in (None, idle, [])]
    if left_out:
        logger.warning("The server does not apply the checkpoint's %s.", ", ".join(left_out))
    return defaults
