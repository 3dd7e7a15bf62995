"""lm-eval's `model_args`, checked, and the model that they name. Importing this does not import torch."""

from __future__ import annotations

import dataclasses
import inspect
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import optimum_gen_hpu
from optimum_gen_hpu import checks
from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.params import KV_CACHE_DTYPES, QUANTIZATIONS, RANGES, check_choice
from optimum_gen_hpu.runtime.process import has_several_processes
from optimum_gen_hpu.tools import loading

if TYPE_CHECKING:
    import torch
    from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase


# lm-eval passes "cuda" or "cuda:0" when no device was asked for.
_DEVICES = {"auto": "auto", "cuda": "auto", "cuda:0": "auto", "hpu": "hpu", "hpu:0": "hpu", "cpu": "cpu"}
_DTYPES = ("auto", "float32", "float", "bfloat16", "float16", "half")
_AUTO_BATCH_SIZE = 32
_FOR_LOADING = ("dtype", "peft", "attn_implementation", "quantization")


@dataclass
class ModelArgs:
    """The fields have the names and the defaults of lm-eval's `hf` back end, where that has them."""

    pretrained: str | PreTrainedModel
    revision: str = "main"
    dtype: str | torch.dtype = "auto"
    peft: str | None = None
    attn_implementation: str | None = None
    trust_remote_code: bool = False
    token: str | None = field(default=None, repr=False)
    tokenizer: str | PreTrainedTokenizerBase | None = None
    use_fast_tokenizer: bool = True
    add_bos_token: bool | None = None
    prefix_token_id: int | None = None
    chat_template_args: Mapping[str, Any] | None = None
    enable_thinking: bool | None = None
    think_end_token: str | int | None = None
    max_length: int | None = None
    batch_size: int | str = 1
    max_batch_size: int | None = None
    device: str = "auto"
    execution_mode: str = "auto"
    recipe_cache: str | None = None
    warmup: bool = True
    quantization: str | None = None
    engine_arguments: dict[str, Any] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.revision = str(self.revision)  # lm-eval reads a revision such as 3000 as a number
        self.dtype = str(self.dtype).removeprefix("torch.")
        if isinstance(self.think_end_token, str) and self.think_end_token.isdigit():
            self.think_end_token = int(self.think_end_token)
        self._check_values()
        self._check_sources()

    @property
    def slots(self) -> int:
        """The engine's `max_batch_size`. lm-eval passes a `batch_size` of 1 when none was asked for."""
        if str(self.batch_size).startswith("auto"):
            return self.max_batch_size or _AUTO_BATCH_SIZE
        return int(self.batch_size) if int(self.batch_size) > 1 else self.max_batch_size or 1

    def model_settings(self) -> loading.ModelSettings:
        compiles = self.engine_arguments.get("torch_compile")
        return loading.ModelSettings(
            name=getattr(self.pretrained, "name_or_path", self.pretrained),
            revision=self.revision,
            token=self.token,
            trust_remote_code=self.trust_remote_code,
            dtype=str(self.dtype),
            attn_implementation=self.attn_implementation,
            quantization=self.quantization,
            peft_model=self.peft or None,
            device=_DEVICES[str(self.device)],
            execution_mode="eager" if compiles and self.execution_mode == "auto" else self.execution_mode,
            recipe_cache=self.recipe_cache,
        )

    def _check_values(self) -> None:
        check_choice("dtype", self.dtype, _DTYPES)
        check_choice("attn_implementation", self.attn_implementation, (None, "eager", "sdpa"))
        check_choice("execution_mode", self.execution_mode, ("auto", "lazy", "eager"))
        check_choice("quantization", self.quantization, (None, *QUANTIZATIONS))
        if str(self.device) not in _DEVICES:
            raise ValueError(f"`device` must be auto, hpu or cpu, but is {self.device!r}.")
        if not re.fullmatch(r"auto(:[0-9.]+)?|0*[1-9][0-9]*", str(self.batch_size)):
            raise ValueError(f"`batch_size` must be a positive integer or auto, but is {self.batch_size!r}.")
        if self.max_batch_size is not None:
            RANGES["max_batch_size"].check("max_batch_size", self.max_batch_size)
        if self.max_length is not None:
            RANGES["max_model_len"].check("max_length", self.max_length)
        if self.prefix_token_id is not None:
            checks.integer("prefix_token_id", self.prefix_token_id, 0)
        for name in ("trust_remote_code", "use_fast_tokenizer", "add_bos_token", "enable_thinking", "warmup"):
            if getattr(self, name) is not None:
                checks.flag(name, getattr(self, name))
        if not isinstance(self.chat_template_args, Mapping | None):
            raise ValueError("`chat_template_args` must be a mapping: give `model_args` as JSON.")
        if self.enable_thinking and self.think_end_token is None:
            raise ValueError("`enable_thinking` needs `think_end_token`.")

    def _check_sources(self) -> None:
        for name in ("pretrained", "tokenizer", "peft"):
            if isinstance(getattr(self, name), os.PathLike):
                setattr(self, name, os.fspath(getattr(self, name)))
            if isinstance(getattr(self, name), str):
                loading.check_folder(f"`{name}`", getattr(self, name))
        if self.peft and loading.installed_version("peft") is None:
            raise ValueError("`peft` needs the `peft` extra.")
        if isinstance(self.pretrained, str):
            return
        if not hasattr(self.pretrained, "config"):
            raise ValueError(f"`pretrained` must be a name, a folder or a model, but is {self.pretrained!r}.")
        for name in _FOR_LOADING:
            if getattr(self, name) != getattr(ModelArgs, name):
                raise ValueError(f"`{name}` cannot be applied to a model that is already loaded.")


def start_with(given: Mapping[str, Any]) -> ModelArgs:
    """Check the arguments, and start the runtime that they ask for."""
    if has_several_processes():
        raise UsageError("Evaluation runs in one process, but WORLD_SIZE is above 1.")
    given = {name: value for name, value in given.items() if value is not None}
    if "pretrained" not in given:
        raise UsageError("`model_args` must name the model: pretrained=MODEL")
    if "max_model_len" in given:
        if "max_length" in given:
            raise UsageError("`max_length` and `max_model_len` are the same setting: give one.")
        given["max_length"] = given.pop("max_model_len")
    own = [entry.name for entry in dataclasses.fields(ModelArgs) if entry.init]
    try:
        args = ModelArgs(**{name: given.pop(name) for name in own if name in given})
    except ValueError as error:
        raise UsageError(str(error)) from None
    args.engine_arguments = given
    loading.start_runtime(args.model_settings())
    _check_engine_arguments(given)
    return args


def _check_engine_arguments(given: Mapping[str, Any]) -> None:
    parameters = inspect.signature(optimum_gen_hpu.Engine).parameters.values()
    known = {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}
    if unknown := [f"`{name}`" for name in given if name not in known]:
        raise UsageError(f"`model_args` that this back end does not have: {', '.join(unknown)}")
    try:
        for name in given.keys() & RANGES.keys():
            RANGES[name].check(name, given[name])
        check_choice("kv_cache_dtype", given.get("kv_cache_dtype", "auto"), KV_CACHE_DTYPES)
    except ValueError as error:
        raise UsageError(str(error)) from None


def load_as_hf_would(args: ModelArgs) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """The model and the tokenizer that lm-eval's `hf` back end would load for the same arguments."""
    settings = args.model_settings()
    tokenizer = args.tokenizer
    if isinstance(tokenizer, str | None):
        # Some tokenizers, GPT-2's among them, add a BOS token only if they are built to.
        bos = {} if args.add_bos_token is None else {"add_bos_token": args.add_bos_token}
        source = dataclasses.replace(settings, name=tokenizer or settings.name)
        tokenizer = loading.load_tokenizer(source, use_fast=args.use_fast_tokenizer, **bos)
    if not isinstance(args.pretrained, str):
        _check_config(args, args.pretrained.config)
        return args.pretrained, tokenizer
    checkpoint = loading.read_checkpoint(settings, tokenizer)
    loading.check_decoder_only(checkpoint)
    _check_config(args, checkpoint.config)
    return loading.load(checkpoint).model, tokenizer


def _check_config(args: ModelArgs, config: PretrainedConfig) -> None:
    from optimum_gen_hpu.models.families import static_limit

    limit = static_limit(config)
    if limit and (args.max_length or 0) > limit:
        raise UsageError(f"`max_length={args.max_length}` is more than the {limit} that the model allows.")
    checks.token_ids("prefix_token_id", args.prefix_token_id, config.get_text_config().vocab_size)
