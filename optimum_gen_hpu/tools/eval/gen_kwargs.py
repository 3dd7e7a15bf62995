"""From a task's `generation_kwargs` to `SamplingParams`, with the meaning that they have for `hf`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lm_eval.models.utils import normalize_gen_kwargs

from optimum_gen_hpu import checks
from optimum_gen_hpu.params import MAX_STOP_LENGTH, MAX_STOP_STRINGS, SamplingParams

if TYPE_CHECKING:
    from transformers import GenerationConfig

_DEFAULT_NEW_TOKENS = 256
# The settings that the engine has, with transformers' defaults. A checkpoint's generation config overrides
# those, and a task overrides both.
_SETTINGS: dict[str, Any] = {
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "no_repeat_ngram_size": 0,
    "min_new_tokens": 0,
    "suppress_tokens": (),
}
_FILTERS = ("temperature", "top_k", "top_p", "min_p")
# transformers' settings that the engine lacks, each with the value at which it does nothing.
_LACKING: dict[str, Any] = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "length_penalty": 1.0,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "penalty_alpha": 0.0,
    "guidance_scale": 1.0,
    "min_length": 0,
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "sequence_bias": None,
    "stop_strings": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
}
_ONLY_WITH_BEAMS = ("length_penalty",)
_ONLY_WITH_SAMPLING = ("typical_p", "epsilon_cutoff", "eta_cutoff")


class GenerationSettings:
    """One request's settings, checked."""

    def __init__(self, gen_kwargs: Mapping[str, Any], config: GenerationConfig) -> None:
        given = {name: value for name, value in gen_kwargs.items() if value is not None}
        given = dict(normalize_gen_kwargs(given, _DEFAULT_NEW_TOKENS))
        self.until: list[str] = [text for text in given.pop("until") if text != ""]
        checks.strings("until", self.until)
        self.new_tokens = checks.integer("max_gen_toks", given.pop("max_gen_toks"), 1)
        self._total_length = given.pop("max_length", None)
        self._do_sample = checks.flag("do_sample", given.pop("do_sample"))
        _refuse_unknown(given)
        stored = {name: value for name, value in vars(config).items() if value is not None}
        unused = _ONLY_WITH_BEAMS if self._do_sample else (*_ONLY_WITH_BEAMS, *_ONLY_WITH_SAMPLING)
        for name, idle in _LACKING.items():
            if name not in gen_kwargs and name not in unused and stored.get(name, idle) != idle:
                raise ValueError(
                    f"The checkpoint sets `{name}`, which this back end does not have. To generate without "
                    f"it, pass --gen_kwargs {name}=None."
                )
        self._values = {name: given.get(name, stored.get(name, usual)) for name, usual in _SETTINGS.items()}

    def params(self, prompt_tokens: int, max_length: int) -> SamplingParams:
        values = dict(self._values)
        if not self._do_sample:
            values = {name: value for name, value in values.items() if name not in _FILTERS}
            values["temperature"] = 0
        most = self.new_tokens
        if self._total_length is not None:
            total = checks.integer("max_length", self._total_length, prompt_tokens + 1)
            most = min(total, max_length) - prompt_tokens
        fewest = checks.integer("min_new_tokens", values.pop("min_new_tokens"), 0)
        suppressed = checks.token_ids("suppress_tokens", values.pop("suppress_tokens"))
        return SamplingParams(
            max_tokens=most,
            min_tokens=min(fewest, most),
            logit_bias=dict.fromkeys(suppressed, -math.inf),
            stop=self._early_stops(),
            **values,
        )

    def _early_stops(self) -> list[str]:
        """The stop strings that the engine can watch for. The text is cut at all of them afterwards.

        The engine sees a reply's first space, which SentencePiece drops from the text that lm-eval gets.
        """
        fitting = [text for text in self.until if len(text) <= MAX_STOP_LENGTH and not text.startswith(" ")]
        return fitting[:MAX_STOP_STRINGS]


def _refuse_unknown(given: Mapping[str, Any]) -> None:
    asked = [name for name, value in given.items() if name not in _LACKING or value != _LACKING[name]]
    if unknown := [f"`{name}`" for name in asked if name not in _SETTINGS]:
        raise ValueError(f"Generation arguments that this back end does not have: {', '.join(unknown)}")
