"""The one loader of every tool: from plain settings to a runtime, a tokenizer, a model or an engine.

Loading has two stages, so that a tool can refuse a checkpoint before its weights are fetched:

    checkpoint = read_checkpoint(settings)  # starts the runtime; reads the config and the tokenizer
    loaded = load(checkpoint)

`read_for_engine` and `load_engine` are the same stages for an engine. The runtime must start before torch is
imported, so this module imports torch and transformers only inside its functions.
"""

from __future__ import annotations

import copy
import importlib.metadata
import importlib.util
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import optimum_gen_hpu
from optimum_gen_hpu.errors import Refusal, UsageError, first_line
from optimum_gen_hpu.runtime import process

from . import peft_adapter

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

    from optimum_gen_hpu.engine.defaults import Sizing
    from optimum_gen_hpu.engine.engine import Engine
    from optimum_gen_hpu.runtime.device import Offer, Runtime
    from optimum_gen_hpu.runtime.ranks import Ranks

TENSOR_PARALLEL = "--parallel_strategy tp"
QUANT_CONFIG_ADVICE = "it is Neural Compressor's; pass --quantization fp8, which needs no calibration"
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSettings:
    name: str  # a Hub id or a folder
    revision: str = "main"
    token: str | None = field(default=None, repr=False)
    trust_remote_code: bool = False
    trust_remote_code_tokenizer: bool = False
    dtype: str = "float32"  # a name in torch, or "auto" for the checkpoint's, which `read_for_engine` settles
    classes: str = "transformers"  # or "gaudi" for optimum-habana's, or "auto" for those if installed
    attn_implementation: str | None = None
    quantization: str | None = None
    tensor_parallel: bool = False
    peft_model: str | None = None
    device: str = "auto"
    execution_mode: str = "auto"
    recipe_cache: str | None = None
    config_overrides: Mapping[str, Any] = field(default_factory=dict)

    @property
    def hub_options(self) -> dict[str, Any]:
        return {"revision": self.revision, "token": self.token, "trust_remote_code": self.trust_remote_code}

    @property
    def is_follower(self) -> bool:
        """Whether this process is a rank after the first."""
        return self.tensor_parallel and not process.is_first_rank()


@dataclass(frozen=True)
class EngineSettings:
    model: ModelSettings
    # The keywords of `Engine`, without `draft_model`. `max_batch_size` and `max_model_len` are None unless
    # they were given, and `load_engine` then chooses them.
    options: Mapping[str, Any]
    adapters: Mapping[str, str]  # each LoRA's path, by its name
    draft_model: str | None
    memory_share: float | None = None  # these two as in `Sizing`
    reuses_prefixes: bool = True


@dataclass(frozen=True)
class Checkpoint:
    """What is known before the weights are read. `settings.classes` is no longer "auto"."""

    settings: ModelSettings
    runtime: Runtime
    config: PretrainedConfig
    tokenizer: PreTrainedTokenizerBase


@dataclass(frozen=True)
class LoadedModel(Checkpoint):
    model: PreTrainedModel


# The environment


def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _lists_many_experts(settings: ModelSettings, config: PretrainedConfig) -> bool:
    """transformers 4 keeps a module for each expert. `load_model` stacks them, so that a step can gather."""
    from optimum_gen_hpu.models.moe.forms import FEW_EXPERTS

    counts = (vars(config).get(name) for name in ("num_experts", "n_routed_experts", "moe_num_experts"))
    has_many = any(isinstance(count, int) and count > FEW_EXPERTS for count in counts)
    return has_transformers_4() and has_many and not settings.trust_remote_code


def has_transformers_4() -> bool:
    return importlib.metadata.version("transformers").startswith("4.")


def uses_card(device: str) -> bool:
    """Decide as `init` does, but without starting a runtime that would hold the card."""
    if device != "auto":
        return device == "hpu"
    try:
        return importlib.util.find_spec("habana_frameworks") is not None
    except ValueError:  # the emulator's stand-in has no spec
        return False


def start_runtime(settings: ModelSettings) -> Runtime:
    device, mode = settings.device, settings.execution_mode
    return optimum_gen_hpu.init(device, mode=mode, recipe_cache=settings.recipe_cache)


# The config and the tokenizer


def check_folder(flag: str, name: str) -> None:
    """Refuse a path that does not exist, which transformers would take for a malformed Hub id."""
    if name.startswith(("/", ".", "~")) and not os.path.isdir(name):
        raise UsageError(f"{flag}: there is no folder {name}")


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Shorten transformers' loading errors to one line, which says what could not be loaded."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise OSError(f"cannot load {name}: {first_line(error)}") from error
    except KeyError as error:  # as for an activation or a rope type
        raise OSError(f"cannot load {name}: transformers does not know or cannot find {error}") from error
    except Exception as error:
        if not type(error).__name__.startswith("StrictDataclass"):  # 4.55's Hub client may lack the class
            raise
        raise OSError(f"cannot load {name}: {' '.join(str(error).split())}") from error


def read_checkpoint(settings: ModelSettings, tokenizer: PreTrainedTokenizerBase | None = None) -> Checkpoint:
    """Start the runtime, and read the config and the tokenizer. A given `tokenizer` is used as it is."""
    settings = replace(settings, classes=_choose_classes(settings.classes))
    runtime = start_runtime(settings)
    if not sys.stderr.isatty():  # a log would keep every redraw of transformers' bars
        importlib.import_module("transformers.utils.logging").disable_progress_bar()
    if settings.classes == "gaudi":
        from optimum.habana.transformers.modeling_utils import adapt_transformers_to_gaudi

        adapt_transformers_to_gaudi()
    config = load_config(settings)
    if tokenizer is None:
        tokenizer = _choose_tokenizer(settings)
        if not config.is_encoder_decoder:
            tokenizer.padding_side = "left"
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
    return Checkpoint(settings, runtime, config, tokenizer)


def load_config(settings: ModelSettings) -> PretrainedConfig:
    from transformers import AutoConfig

    with naming(settings.name):
        config = AutoConfig.from_pretrained(settings.name, **settings.hub_options)
    if not settings.config_overrides:
        return config
    from optimum_gen_hpu.checkpoint.overrides import overridden

    with naming(f"{settings.name} with --hf_overrides"):
        return overridden(config, settings.config_overrides)


def load_tokenizer(settings: ModelSettings, **options: bool) -> PreTrainedTokenizerBase:
    from transformers import AutoTokenizer

    trusted = settings.trust_remote_code or settings.trust_remote_code_tokenizer
    hub_options = settings.hub_options | {"trust_remote_code": trusted}
    with naming(settings.name):
        return AutoTokenizer.from_pretrained(settings.name, **hub_options, **options)


def _choose_classes(wanted: str) -> str:
    available = installed_version("optimum-habana") is not None
    if wanted == "gaudi" and not available:
        raise UsageError("--model_classes gaudi needs optimum-habana: install the `optimum` extra")
    if wanted == "auto":
        return "gaudi" if available else "transformers"
    return wanted


def _choose_tokenizer(settings: ModelSettings) -> PreTrainedTokenizerBase:
    """A tokenizer that was saved beside the PEFT adapter replaces the checkpoint's."""
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    tokenizer = load_tokenizer(settings)
    if settings.peft_model is None:
        return tokenizer
    with naming(settings.peft_model):
        if not get_tokenizer_config(settings.peft_model, token=settings.token):
            return tokenizer
    replacement = load_tokenizer(replace(settings, name=settings.peft_model, revision="main"))
    replacement.chat_template = replacement.chat_template or tokenizer.chat_template
    return replacement


# The model


def load(checkpoint: Checkpoint) -> LoadedModel:
    """Load the model with its PEFT adapter, move it to the device and enable it."""
    settings, runtime, tokenizer = checkpoint.settings, checkpoint.runtime, checkpoint.tokenizer
    if settings.tensor_parallel:
        _check_plan(checkpoint.config)
    if os.environ.get("QUANT_CONFIG"):
        logger.warning("The variable QUANT_CONFIG is not read: %s.", QUANT_CONFIG_ADVICE)
    model = load_weights(settings, checkpoint.config)
    if model.generation_config.pad_token_id is None:
        model.generation_config.pad_token_id = tokenizer.pad_token_id
    if settings.peft_model:
        with naming(settings.peft_model):
            tuned = peft_adapter.attach(model, tokenizer, settings.peft_model, settings.name, settings.token)
        model = peft_adapter.merge_if_possible(tuned, model)
    model = optimum_gen_hpu.enable(runtime.place(model))
    return LoadedModel(settings, runtime, checkpoint.config, tokenizer, model)


def load_draft_model(main: Checkpoint, name: str) -> PreTrainedModel:
    """Load a second model on the device, in the main model's dtype, but neither quantized nor sharded."""
    settings = _for_draft_model(main.settings, name)
    return main.runtime.place(load_weights(settings, load_config(settings)))


def _for_draft_model(main: ModelSettings, name: str) -> ModelSettings:
    return replace(
        main, name=name, revision="main", quantization=None, tensor_parallel=False, config_overrides={}
    )


def load_weights(settings: ModelSettings, config: PretrainedConfig) -> PreTrainedModel:
    """Load the model alone. It stays on the host, unless `load_model` takes it."""
    import torch

    from optimum_gen_hpu.checkpoint.load import FOLDER, find_folder, load_named_class, quantization_settings
    from optimum_gen_hpu.checkpoint.schemes import UnknownScheme
    from optimum_gen_hpu.compat.versions import DTYPE_NAME
    from optimum_gen_hpu.generation.load import load_configured

    name, dtype = settings.name, settings.dtype
    # optimum-habana's classes are written for eager attention, which is also its script's default.
    attention = settings.attn_implementation or ("eager" if settings.classes == "gaudi" else None)
    options = {"attn_implementation": attention, **settings.hub_options}
    needs_our_loader = settings.quantization or settings.tensor_parallel
    with naming(name):
        if needs_our_loader or quantization_settings(config) or _lists_many_experts(settings, config):
            strategy = "tp" if settings.tensor_parallel else None
            try:
                return load_configured(
                    name,
                    copy.deepcopy(config),  # loading takes its quantization settings out
                    dtype=dtype,
                    quantization=settings.quantization,
                    parallel_strategy=strategy,
                    **options,
                )
            except UnknownScheme as error:
                if needs_our_loader:
                    raise
                logger.warning("transformers' own loader takes %s, since %s.", name, error)
        options[DTYPE_NAME] = dtype if dtype == "auto" else getattr(torch, dtype)
        if settings.config_overrides:
            options["config"] = config
        folder = find_folder(name, settings.revision, settings.token)
        model, _ = load_named_class(
            config, lambda auto: auto.from_pretrained(name, output_loading_info=True, **options)
        )
    vars(model)[FOLDER] = folder
    return model


def _check_plan(config: PretrainedConfig) -> None:
    from optimum_gen_hpu.models.parallel.plan import check_heads, plan_of

    try:
        plan_of(config)
        check_heads(config, int(os.environ["WORLD_SIZE"]))
    except ValueError as error:
        raise UsageError(
            f"the model cannot be sharded over {os.environ['WORLD_SIZE']} ranks: {error}"
        ) from None


# The engine


def read_for_engine(settings: EngineSettings) -> Checkpoint:
    """Let the other ranks start loading, read the checkpoint, and refuse one that no engine can run."""
    if ranks := join_ranks(settings.model):
        ranks.send(settings.model.dtype)  # a resumed job may have replaced the flag's
    checkpoint = _with_dtype(read_checkpoint(settings.model))
    from optimum_gen_hpu.engine.checked_model import check_generates_text
    from optimum_gen_hpu.models.families import static_limit

    name = settings.model.name
    try:
        check_generates_text(checkpoint.config)
    except Refusal as refusal:
        raise UsageError(f"cannot run {name}, because {refusal}") from None
    check_decoder_only(checkpoint)
    length = settings.options["max_model_len"]
    limit = static_limit(checkpoint.config)
    if limit and length and length > limit:
        raise UsageError(f"--max_model_len {length} is more than the {limit} that {name} allows")
    if settings.options.get("use_mtp"):
        check_has_head(checkpoint)
    return checkpoint


def _stated_dtype(config: PretrainedConfig) -> str | None:
    from optimum_gen_hpu.compat.versions import DTYPE_NAME

    dtype = getattr(config, DTYPE_NAME, None) or getattr(config.get_text_config(), DTYPE_NAME, None)
    return dtype and str(dtype).removeprefix("torch.")


def _with_dtype(checkpoint: Checkpoint) -> Checkpoint:
    """Settle "auto": the checkpoint's dtype, if the runtime offers it."""
    if checkpoint.settings.dtype != "auto":
        return checkpoint
    offered = checkpoint.runtime.offer.dtypes
    stated = _stated_dtype(checkpoint.config)
    dtype = stated if stated and stated in offered else offered[0]
    return replace(checkpoint, settings=replace(checkpoint.settings, dtype=dtype))


def check_has_head(checkpoint: Checkpoint) -> None:
    from optimum_gen_hpu.checkpoint.prediction_head import head_files

    settings = checkpoint.settings
    try:
        head_files(settings.name, checkpoint.config, {"revision": settings.revision, "token": settings.token})
    except ValueError as error:
        raise UsageError(str(error).replace("`use_mtp`", "--use_mtp").rstrip(".")) from None


def check_decoder_only(checkpoint: Checkpoint) -> None:
    if checkpoint.config.is_encoder_decoder:
        name = checkpoint.settings.name
        raise UsageError(f"{name} is an encoder-decoder model, and the engine runs decoder-only ones")


def load_engine(checkpoint: Checkpoint, settings: EngineSettings) -> tuple[LoadedModel, Engine]:
    """Make an engine with its draft model and its adapters. The caller must not change the model."""
    from optimum_gen_hpu.engine.defaults import Sizing
    from optimum_gen_hpu.engine.engine import PrivateEngine
    from optimum_gen_hpu.engine.lora import Lora
    from optimum_gen_hpu.models.families import static_limit

    draft = settings.draft_model
    if draft and load_config(_for_draft_model(settings.model, draft)).is_encoder_decoder:
        raise UsageError(f"--draft_model: {draft} is an encoder-decoder model")
    with _naming_lora_flag():
        needed = sum(Lora.read(name, path).rank for name, path in settings.adapters.items())
    # No adapter can be added later, so the engine needs no room to spare.
    capacity = max(settings.options["lora_capacity"] or 0, needed) or None
    dtype = _dtype_and_why(checkpoint, settings)  # loading writes the new one into the config
    loaded = load(checkpoint)
    options = {**settings.options, "lora_capacity": capacity}
    options["draft_model"] = load_draft_model(loaded, draft) if draft else None
    sizing = Sizing(
        picks_rows=options["max_batch_size"] is None,
        picks_context=options["max_model_len"] is None,
        reuses_prefixes=settings.reuses_prefixes,
    )
    if settings.memory_share is not None:
        sizing = replace(sizing, memory_share=settings.memory_share)
    offer, limit = checkpoint.runtime.offer, static_limit(checkpoint.config)
    if sizing.picks_rows:
        options["max_batch_size"] = offer.rows
    if sizing.picks_context and limit:
        options["max_model_len"] = min(limit, offer.context or limit)
    engine = PrivateEngine(loaded.model, loaded.tokenizer, sizing=sizing, **options)
    logger.info("Dtype (--dtype): %s", dtype)
    logger.info("Context (--max_model_len): %s", _context_and_why(engine, sizing, offer, limit))
    logger.info("Rows (--max_batch_size): %s", _rows_and_why(engine, sizing, offer))
    logger.info("KV cache (--kv_cache_bytes): %.3g GB", engine.stats.cache_bytes / 1e9)
    with _naming_lora_flag():
        for name, path in settings.adapters.items():
            engine.load_adapter(name, path)
    return loaded, engine


def _dtype_and_why(checkpoint: Checkpoint, settings: EngineSettings) -> str:
    dtype, stated = checkpoint.settings.dtype, _stated_dtype(checkpoint.config)
    if settings.model.dtype != "auto":
        return f"{dtype}, as given"
    if dtype == stated:
        return f"{dtype}, the checkpoint's"
    return (
        f"{dtype}, the default of {checkpoint.runtime.offer.device}; the checkpoint states {stated or 'none'}"
    )


def _context_and_why(engine: Engine, sizing: Sizing, offer: Offer, limit: int | None) -> str:
    if engine.max_sequence_len < engine.max_model_len:
        why = f"as many of {engine.max_model_len} as the KV cache holds"
    elif not sizing.picks_context:
        why = "as given"
    elif limit is None:
        why = "since the model states no limit"
    elif engine.max_model_len < limit:
        why = f"the default of {offer.device}; the model allows {limit}"
    else:
        why = "all that the model allows"
    return f"{engine.max_sequence_len} tokens, {why}"


def _rows_and_why(engine: Engine, sizing: Sizing, offer: Offer) -> str:
    if not sizing.picks_rows:
        why = "as given"
    elif engine.max_batch_size == offer.rows:
        why = f"the most that {offer.device} takes by default"
    else:
        why = "as many as the memory and the model allow"
    return f"{engine.max_batch_size}, {why}"


@contextmanager
def _naming_lora_flag() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UsageError(f"--lora: {error}") from None


# The other ranks


def join_ranks(settings: ModelSettings) -> Ranks | None:
    """Return the processes that share the model, or None if this one is alone."""
    if not (settings.tensor_parallel and process.has_several_processes()):
        return None
    runtime = start_runtime(settings)
    from optimum_gen_hpu.runtime import ranks

    return ranks.join(runtime)


def follow(settings: ModelSettings, on_ready: Callable[[Ranks], None] | None = None) -> None:
    """Run a rank after the first: if rank 0 says that there is work, load the model and follow its passes."""
    with process.silenced():
        ranks = join_ranks(settings)
        if ranks is None or not (dtype := ranks.receive()):
            return
        model = load(_with_dtype(read_checkpoint(replace(settings, dtype=dtype)))).model
        engine = optimum_gen_hpu.Engine(model)
        if on_ready is not None:
            on_ready(ranks)
        engine.follow()


def release_followers(settings: ModelSettings) -> None:
    """Let the other ranks exit. Rank 0 calls this in place of `read_for_engine` when it has no work."""
    if ranks := join_ranks(settings):
        ranks.send(None)
