"""The settings that decide the answers. Each record stores them, and a resumed run goes on with them."""

import argparse
import json
import logging
import os
from dataclasses import dataclass, replace

from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.params import SamplingParams
from optimum_gen_hpu.tools.loading import EngineSettings

from .lines import SETTINGS, Json
from .records import Stored

# A record without a `dtype` was written when every line had these defaults, on any device.
_EARLIER_MAX_TOKENS = 16
_EARLIER_CONTEXT = 2048
logger = logging.getLogger(__name__)


def sampling_flags(args: argparse.Namespace) -> Json:
    """The fields of `SamplingParams` that flags set."""
    given = {name: getattr(args, name) for name in SETTINGS if name in args}
    if "logit_bias" in given:
        given["logit_bias"] = dict(given["logit_bias"])
    return given


@dataclass(frozen=True)
class JobSettings:
    engine: EngineSettings
    sampling: Json  # the defaults of a line
    context: int | None = None  # that the output was begun with; --max_model_len comes before it

    def resuming(self, first: Stored) -> "JobSettings":
        """Whatever the flags leave to default is as the output's first result had it."""
        begun = _spelt_out(first.settings)
        model, sampling = self.engine.model, self.sampling
        if model.dtype == "auto":
            model = replace(model, dtype=begun["dtype"])
        if begun.get("max_tokens") == _EARLIER_MAX_TOKENS:
            sampling = {"max_tokens": _EARLIER_MAX_TOKENS} | sampling
        context = first.max_model_len or _EARLIER_CONTEXT
        return JobSettings(replace(self.engine, model=model), sampling, context)

    def for_model(self, limit: int | None) -> EngineSettings:
        """`limit` is the longest context that the model allows."""
        if self.context is None:
            return self.engine
        length = self.engine.options["max_model_len"] or min(self.context, limit or self.context)
        flags = f"--dtype {self.engine.model.dtype} --max_model_len {length}"
        if "max_tokens" in self.sampling:
            flags += f" --max_tokens {self.sampling['max_tokens'] or 'none'}"
        logger.info("Resuming with %s. What the flags leave open is as the output was begun.", flags)
        return replace(self.engine, options={**self.engine.options, "max_model_len": length})

    def stored(self, args: argparse.Namespace, is_openai: bool) -> Json:
        """The model, its dtype, and the flags that affect the answers and differ from their defaults."""
        model = self.engine.model
        settings: Json = {"model": _absolute_if_folder(model.name), "dtype": model.dtype}
        optional = {
            "model_revision": model.revision != "main" and model.revision,
            "hf_overrides": model.config_overrides,
            "column_name": args.column_name,
            "lora": {name: _absolute_if_folder(path) for name, path in self.engine.adapters.items()},
            "quantization": args.quantization,
            "kv_cache_dtype": args.kv_cache_dtype != "auto" and args.kv_cache_dtype,
            "use_chat_template": args.use_chat_template,
        }
        settings |= {name: value for name, value in optional.items() if value}
        # A chat has no default length, and OpenAI's requests take their defaults from the checkpoint.
        plain = SamplingParams()
        return settings | {
            name: value
            for name, value in self.sampling.items()
            if is_openai or name == "max_tokens" or value != getattr(plain, name)
        }


def check_unchanged(path: str, stored: Json, wanted: Json) -> None:
    """`wanted` must have been through JSON, as `stored` has, so that its keys are strings."""
    stored = _spelt_out(stored)
    # A --lora that was added later had no effect on this record, so it is not a change.
    had = stored.get("lora", {})
    if "lora" in wanted and isinstance(had, dict) and had.items() <= wanted["lora"].items():
        stored = stored | {"lora": wanted["lora"]}
    if stored == wanted:
        return
    name = next(key for key in (*wanted, *stored) if _shown(stored, key) != _shown(wanted, key))
    raise UsageError(
        f"cannot resume {path}: --{name} was {_shown(stored, name)} and is now {_shown(wanted, name)}. "
        "Use the same flags, or pass --allow_changed_settings"
    )


def _spelt_out(stored: Json) -> Json:
    """A record's settings as this release would have written them."""
    if "dtype" in stored:
        return stored
    defaults = {"dtype": "bfloat16" if stored.get("bf16") else "float32", "max_tokens": _EARLIER_MAX_TOKENS}
    return defaults | {name: value for name, value in stored.items() if name != "bf16"}


def _shown(settings: Json, name: str) -> str:
    return json.dumps(settings[name]) if name in settings else "its default"


def _absolute_if_folder(name: str) -> str:
    return os.path.realpath(name) if os.path.isdir(name) else name
