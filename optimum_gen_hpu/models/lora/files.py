"""Reads a LoRA that PEFT has saved, onto the host. PEFT itself is not needed.

One checkpoint's layers are `model.layers` in its text class, and `model.language_model.layers` or
`language_model.model.layers` in its multimodal one, depending on the version of transformers.
"""

import itertools
import json
import math
import os
import pickle
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load as load_safetensors
from torch import Tensor
from transformers import PreTrainedModel

from optimum_gen_hpu import checks
from optimum_gen_hpu.errors import first_line

from .bank import Factors

_WRAPPERS = {"model", "language_model", "text_model", "thinker"}
_TOWER = re.compile(r"vis(ion|ual)|image|audio|projector|connector")


def paths_in(model: PreTrainedModel, paths: Collection[str]) -> dict[str, str]:
    """The model's own path for each. One that it has no single module for stays as it is.

    Those in a tower that the model lacks altogether are left out, since no text passes through them.
    """
    wrappers = _WRAPPERS | {model.base_model_prefix}

    def inner(path: str) -> str:
        names = itertools.dropwhile(wrappers.__contains__, path.split("."))
        # Version 5 has removed this level from CLIP and SigLIP.
        return ".".join(name for depth, name in enumerate(names) if not depth or name != "vision_model")

    modules = dict(model.named_modules(remove_duplicate=False))
    by_inner = defaultdict(list)
    for path in modules:
        by_inner[inner(path)].append(path)
    found: dict[str, str] = {}
    for path in paths:
        matches = [path] if path in modules else by_inner[inner(path)]
        part = inner(path).partition(".")[0]
        if by_inner[part] or not _TOWER.search(part):
            found[path] = matches[0] if len(matches) == 1 else path
    if not found:
        raise ValueError(f"it changes only `{min(paths)}` and its like, which this model does not have")
    if len(set(found.values())) < len(found):
        raise ValueError("it has weights for one module under two names")
    return found


_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
# PEFT turns each variant on with a `use_...` or a `..._config`, so those that it adds later are refused too.
_VARIANT = re.compile(
    r"use_.*|.*_config|modules_to_save|trainable_token_indices|target_parameters|layer_replication"
    r"|alora_invocation_tokens|lora_bias"
)
# These serve the first weights or the training, and `init_lora_weights` says whether that matters.
_NO_VARIANT = re.compile(r"use_rslora|(loftq|eva|corda|astra|lora_ga|megatron)_config")
# The others change the model's own weights as the adapter is loaded.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")


def read_lora(source: str | os.PathLike[str]) -> dict[str, Factors]:
    """By module path, in float32, from a folder or a Hub id. Raises ValueError with the reason."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise ValueError(f"its path must be a folder or a Hub id, but is {source!r}")
    name = os.fspath(source)
    config = _read_config(name)
    _check_is_plain(config)
    halves: dict[str, dict[str, Tensor]] = {}
    for key, weight in _read_weights(name).items():
        match = _FACTOR.fullmatch(key)
        if match is None or not isinstance(weight, Tensor) or weight.dim() != 2:
            raise ValueError(f"it holds `{key}`, which is not a LoRA matrix of a linear layer")
        halves.setdefault(match[1], {})[match[2]] = weight.float()
    if not halves:
        raise ValueError("it holds no weights")
    return {path: _factors(path, pair, config) for path, pair in halves.items()}


def rank_of(weights: Mapping[str, Factors]) -> int:
    """The largest of any module."""
    return max(len(factors.down) for factors in weights.values())


def _read_config(name: str) -> dict[str, Any]:
    file = _find(name, _CONFIG)
    if file is None:
        raise ValueError(f"it has no {_CONFIG}")
    try:
        config = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"its {_CONFIG} cannot be read ({first_line(error)})") from None
    if not isinstance(config, dict):
        raise ValueError(f"its {_CONFIG} is not a JSON object")
    return config


def _read_weights(name: str) -> dict[str, Tensor]:
    file = next(filter(None, (_find(name, file) for file in _WEIGHTS)), None)
    if file is None:
        raise ValueError(f"it has no {_WEIGHTS[0]}")
    try:
        if file.name == _WEIGHTS[0]:
            return load_safetensors(file.read_bytes())  # not mapped: training may write the file again
        return dict(torch.load(file, map_location="cpu", weights_only=True))
    except (OSError, EOFError, RuntimeError, TypeError, SafetensorError, pickle.UnpicklingError) as error:
        raise ValueError(f"its {file.name} cannot be read ({first_line(error)})") from None


def _find(name: str, file: str) -> Path | None:
    if os.path.isdir(name):
        return Path(name, file) if os.path.isfile(os.path.join(name, file)) else None
    if os.path.exists(name) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise ValueError("there is no such folder")
    from transformers.utils import cached_file

    try:
        found = cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    except OSError as error:
        raise ValueError(f"there is no such folder, and no such Hub id ({first_line(error)})") from None
    return Path(found) if found else None


def _check_is_plain(config: Mapping[str, Any]) -> None:
    if config.get("peft_type") != "LORA":
        raise ValueError(f"its `peft_type` is {config.get('peft_type')}, and only LORA can differ by request")
    for key, value in config.items():
        if value and _VARIANT.fullmatch(key) and not _NO_VARIANT.fullmatch(key):
            raise ValueError(f"it sets `{key}`, and only plain LoRA can differ by request")
    start = config.get("init_lora_weights", True)
    if start not in _PLAIN_STARTS:
        raise ValueError(
            f"with `init_lora_weights={start!r}` it changes the model's own weights. PEFT's "
            "`path_initial_model_for_weight_conversion` saves it as a plain LoRA"
        )


def _factors(path: str, pair: Mapping[str, Tensor], config: Mapping[str, Any]) -> Factors:
    if len(pair) != 2:
        raise ValueError(f"it has only one of the two matrices for `{path}`")
    rank = checks.integer("r", setting_for(config, "r", "rank_pattern", path), 1)
    if (pair["A"].shape[0], pair["B"].shape[1]) != (rank, rank):
        raise ValueError(f"its matrices for `{path}` are not of the rank {rank} that its config states")
    alpha = setting_for(config, "lora_alpha", "alpha_pattern", path)
    checks.number("lora_alpha", alpha, -1e30, 1e30)
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    return Factors(pair["A"], pair["B"].T * scale)


def setting_for(config: Mapping[str, Any], name: str, exceptions: str, path: str) -> Any:
    """The first exception counts whose pattern matches the whole path, or all of it after some dot."""
    parts = path.split(".")
    starts = [len(".".join([*parts[:count], ""])) for count in range(len(parts))]
    try:
        for pattern, value in (config.get(exceptions) or {}).items():
            if any(re.compile(pattern).fullmatch(path, start) for start in starts):
                return value
    except (re.error, AttributeError):
        raise ValueError(f"its `{exceptions}` does not map regular expressions to numbers") from None
    return config.get(name, 8)  # PEFT's default for both
