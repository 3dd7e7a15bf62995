"""From parsed flags to a model or an engine, for every tool. Nothing imports torch until one is loaded."""

from __future__ import annotations

import argparse
import functools
import importlib.metadata
import importlib.util
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import optimum_gen_hpu
from optimum_gen_hpu.errors import UsageError, first_line
from optimum_gen_hpu.params import DEFAULT_ASSISTANT_TOKENS
from optimum_gen_hpu.runtime import process

from .modes import settle_mode
from .peft_adapter import with_adapter

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

    from optimum_gen_hpu.runtime.device import Runtime
if TYPE_CHECKING:
    from transformers import PreTrainedModel
if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

    from optimum_gen_hpu.engine.engine import Engine
    from optimum_gen_hpu.runtime.ranks import Ranks

    Check = Callable[[PretrainedConfig, PreTrainedTokenizerBase], None]


TENSOR_PARALLEL = "--parallel_strategy tp"
QUANT_CONFIG_ADVICE = "it is Neural Compressor's; pass --quantization fp8, which needs no calibration"
_ATTENTION = ("eager", "sdpa")
# optimum-habana's flags. Here a checkpoint's own config says how it is quantized.
_METHOD_FLAGS = {"load_quantized_model_with_autogptq": "gptq", "load_quantized_model_with_autoawq": "awq"}
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    runtime: Runtime
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    classes: str


def start_runtime(args: argparse.Namespace) -> Runtime:
    # Another script may have built `args` itself, without this flag.
    recipe_cache = getattr(args, "recipe_cache", None)
    return optimum_gen_hpu.init(args.device, mode=args.execution_mode, recipe_cache=recipe_cache)


def load(
    args: argparse.Namespace,
    check: Callable[[PretrainedConfig, PreTrainedTokenizerBase], None] | None = None,
    *,
    adapt: Callable[[PreTrainedModel, PreTrainedTokenizerBase], PreTrainedModel] | None = None,
    tokenizer_from: str | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    dtype: str | None = None,
) -> LoadedModel:
    """Start the runtime, then load the tokenizer and the model, enabled and on the device.

    `check(config, tokenizer)` may refuse the checkpoint before its weights are fetched. `adapt(model,
    tokenizer)` may replace the model before it is moved. A tokenizer in the folder or repository
    `tokenizer_from` replaces the checkpoint's. A given `tokenizer` is used as it is. `dtype`, a name in
    torch or "auto", stands in for --bf16.
    """
    check_model_arguments(args)
    classes = _choose_classes(args.model_classes)
    runtime = start_runtime(args)
    if not sys.stderr.isatty():  # a log would keep every redraw of transformers' bars
        importlib.import_module("transformers.utils.logging").disable_progress_bar()
    if classes == "gaudi":
        from optimum.habana.transformers.modeling_utils import adapt_transformers_to_gaudi

        adapt_transformers_to_gaudi()
    with naming(args.model_name_or_path):
        config = _load_config(args)
    if tokenizer is None:
        tokenizer = _choose_tokenizer(args, config, tokenizer_from)
    if check is not None:
        check(config, tokenizer)
    _check_plan(args, config)
    _check_quantization(args, config)
    with naming(args.model_name_or_path):
        model = _load_model(args, config, classes, dtype)
    if model.generation_config.pad_token_id is None:
        model.generation_config.pad_token_id = tokenizer.pad_token_id
    if adapt is not None:
        model = adapt(model, tokenizer)
    return LoadedModel(runtime, optimum_gen_hpu.enable(runtime.place(model)), tokenizer, classes)


def load_plain(args: argparse.Namespace, name: str, classes: str) -> PreTrainedModel:
    """A further model, after `load`: in the same dtype, whole, and without a tokenizer.

    --model_revision and --quantization are the main model's alone.
    """
    own = {
        "model_name_or_path": name,
        "model_revision": "main",
        "quantization": None,
        "parallel_strategy": None,
    }
    args = argparse.Namespace(**vars(args) | own)
    with naming(name):
        return _load_model(args, _load_config(args), classes)


def is_tensor_parallel(args: argparse.Namespace) -> bool:
    # Another script may have built `args` itself, without this flag.
    return getattr(args, "parallel_strategy", None) == "tp"


def check_engine_fits(args: argparse.Namespace, config: PretrainedConfig) -> None:
    from optimum_gen_hpu.models.families import static_limit

    name = args.model_name_or_path
    if config.is_encoder_decoder:
        raise UsageError(f"{name} is an encoder-decoder model, and the engine runs decoder-only ones")
    limit = static_limit(config)
    if limit and (args.max_model_len or 0) > limit:
        raise UsageError(f"--max_model_len {args.max_model_len} is more than the {limit} that {name} allows")


def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def has_transformers_4() -> bool:
    return importlib.metadata.version("transformers").startswith("4.")


def check_folder(flag: str, name: str) -> None:
    """transformers would take a missing folder for a malformed Hub id."""
    if name.startswith(("/", ".", "~")) and not os.path.isdir(name):
        raise UsageError(f"{flag}: there is no folder {name}")


def check_model_arguments(args: argparse.Namespace) -> None:
    """Also writes the mode that the flags imply into `args`."""
    check_folder("--model_name_or_path", args.model_name_or_path)
    settle_mode(args)
    if args.attn_implementation not in (None, *_ATTENTION):
        raise UsageError(
            f"--attn_implementation {args.attn_implementation} is not supported: choose eager or sdpa, "
            "or pass --use_flash_attention for Gaudi's fused kernel"
        )


def _choose_classes(wanted: str) -> str:
    available = installed_version("optimum-habana") is not None
    if wanted == "gaudi" and not available:
        raise UsageError("--model_classes gaudi needs optimum-habana: install the `optimum` extra")
    if wanted == "auto":
        return "gaudi" if available else "transformers"
    return wanted


@contextmanager
def naming(name: str) -> Iterator[None]:
    """transformers' loading errors run to several lines and often leave out which model they are about."""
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


def hub_options(args: argparse.Namespace) -> dict[str, Any]:
    return {"revision": args.model_revision, "token": args.token, "trust_remote_code": args.trust_remote_code}


def _load_config(args: argparse.Namespace) -> PretrainedConfig:
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(args.model_name_or_path, **hub_options(args))


def _check_plan(args: argparse.Namespace, config: PretrainedConfig) -> None:
    from optimum_gen_hpu.models.parallel.plan import check_heads, plan_of

    if is_tensor_parallel(args):
        try:
            plan_of(config)
            check_heads(config, int(os.environ["WORLD_SIZE"]))
        except ValueError as error:
            raise UsageError(f"{TENSOR_PARALLEL}: {error}") from None


def _check_quantization(args: argparse.Namespace, config: PretrainedConfig) -> None:
    from optimum_gen_hpu.checkpoint.load import quantization_settings

    method = (quantization_settings(config) or {}).get("quant_method")
    for flag, expected in _METHOD_FLAGS.items():
        if getattr(args, flag, False) and method != expected:
            found = f"says {method!r}" if method else "has no quantization_config"
            raise UsageError(f"--{flag}: the config of {args.model_name_or_path} {found}, not {expected!r}")
    if os.environ.get("QUANT_CONFIG"):
        logger.warning("The variable QUANT_CONFIG is not read: %s.", QUANT_CONFIG_ADVICE)


def _load_model(
    args: argparse.Namespace, config: PretrainedConfig, classes: str, dtype: str | None = None
) -> PreTrainedModel:
    """On the host, unless it is quantized or sharded."""
    import torch

    from optimum_gen_hpu.checkpoint.load import load_model, load_named_class, quantization_settings
    from optimum_gen_hpu.checkpoint.schemes import UnknownScheme
    from optimum_gen_hpu.compat.versions import DTYPE_NAME

    name = args.model_name_or_path
    dtype = dtype or ("bfloat16" if args.bf16 else "float32")
    # optimum-habana's classes are written for eager, which is also its script's default.
    attention = args.attn_implementation or ("eager" if classes == "gaudi" else None)
    options = {"attn_implementation": attention, **hub_options(args)}
    ours: dict[str, Any] = {flag: getattr(args, flag, None) for flag in ("quantization", "parallel_strategy")}
    is_asked = ours["quantization"] or is_tensor_parallel(args)
    if is_asked or quantization_settings(config):
        try:
            return load_model(name, dtype=dtype, **ours, **options)
        except UnknownScheme as error:
            if is_asked:
                raise
            logger.warning("transformers' own loader takes %s, since %s.", name, error)
    options[DTYPE_NAME] = dtype if dtype == "auto" else getattr(torch, dtype)
    return load_named_class(
        config, lambda auto: auto.from_pretrained(name, output_loading_info=True, **options)
    )[0]


def _choose_tokenizer(
    args: argparse.Namespace, config: PretrainedConfig, other: str | None
) -> PreTrainedTokenizerBase:
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    with naming(args.model_name_or_path):
        tokenizer = _load_tokenizer(args, config, args.model_name_or_path, args.model_revision)
    if other is None:
        return tokenizer
    with naming(other):
        if not get_tokenizer_config(other, token=args.token):
            return tokenizer
        replacement = _load_tokenizer(args, config, other, "main")
    replacement.chat_template = replacement.chat_template or tokenizer.chat_template
    return replacement


def _load_tokenizer(
    args: argparse.Namespace, config: PretrainedConfig, name: str, revision: str
) -> PreTrainedTokenizerBase:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(
        name,
        revision=revision,
        token=args.token,
        trust_remote_code=args.trust_remote_code or args.trust_remote_code_tokenizer,
    )
    if not config.is_encoder_decoder:
        tokenizer.padding_side = "left"
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def uses_card(args: argparse.Namespace) -> bool:
    """As `init` decides, but without starting a runtime that would hold the card."""
    if args.device != "auto":
        return bool(args.device == "hpu")
    try:
        return importlib.util.find_spec("habana_frameworks") is not None
    except ValueError:  # the emulator's stand-in has no spec
        return False


def load_main(args: argparse.Namespace) -> LoadedModel:
    if args.peft_model:
        return load(args, adapt=functools.partial(with_adapter, args), tokenizer_from=args.peft_model)
    return load(args)


def load_assistant(args: argparse.Namespace, loaded: LoadedModel) -> PreTrainedModel | None:
    if args.assistant_model is None:
        return None
    assistant = load_plain(args, args.assistant_model, loaded.classes)
    # transformers may run a mixed pair, and the text is then not the main model's.
    if assistant.config.is_encoder_decoder != loaded.model.config.is_encoder_decoder:
        raise UsageError("--assistant_model and the model must both be decoder-only or both encoder-decoder")
    ours = loaded.model.config.get_text_config().vocab_size
    theirs = assistant.config.get_text_config().vocab_size
    if ours != theirs:
        raise UsageError(f"--assistant_model needs the model's vocabulary of {ours} tokens, but has {theirs}")
    return loaded.runtime.place(assistant)


def is_prompt_tuned(model: PreTrainedModel) -> bool:
    return bool(getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False))


def lora_paths(args: argparse.Namespace) -> dict[str, str]:
    """By name. A folder's is absolute."""
    given = getattr(args, "lora", ())  # another script may have built `args` itself, without this flag
    return {name: os.path.realpath(path) if os.path.isdir(path) else path for name, path in given}


def check_engine_arguments(args: argparse.Namespace) -> None:
    if is_tensor_parallel(args):
        process.check_launched(TENSOR_PARALLEL)
        process.rank_timeout()
    elif process.has_several_processes():
        raise UsageError(
            f"WORLD_SIZE is above 1, as under torchrun, but {TENSOR_PARALLEL} is not given, so every "
            "process would do the same work. Pass it, or unset WORLD_SIZE"
        )
    names = [name for name, _ in args.lora]
    for name, path in args.lora:
        if names.count(name) > 1:
            raise UsageError(f"--lora: the name {name} is given twice")
        check_folder("--lora", path)
    if args.draft_model:
        check_folder("--draft_model", args.draft_model)
        if args.prompt_lookup_num_tokens:
            raise UsageError("give either --draft_model or --prompt_lookup_num_tokens, not both")
    elif args.num_assistant_tokens != DEFAULT_ASSISTANT_TOKENS:
        raise UsageError("--num_assistant_tokens needs --draft_model")


def load_for_engine(args: argparse.Namespace, check: Check) -> LoadedModel:
    """What the small files rule out is refused before the model's weights are fetched."""
    if ranks := join_ranks(args):
        ranks.send(True)
    return load(args, functools.partial(_check_checkpoint, args, check))


def join_ranks(args: argparse.Namespace) -> Ranks | None:
    """None unless several processes share the model."""
    if not (is_tensor_parallel(args) and process.has_several_processes()):
        return None
    runtime = start_runtime(args)
    from optimum_gen_hpu.runtime import ranks

    return ranks.join(runtime)


def is_follower(args: argparse.Namespace) -> bool:
    return is_tensor_parallel(args) and not process.is_first_rank()


def follow(args: argparse.Namespace, on_ready: Callable[[Ranks], None] | None = None) -> None:
    """All that a rank after the first does. Rank 0 first says whether there is work."""
    with process.silenced():
        ranks = join_ranks(args)
        if ranks is None or not ranks.receive():
            return
        engine = optimum_gen_hpu.Engine(load(args).model)
        if on_ready is not None:
            on_ready(ranks)
        engine.follow()


def release_followers(args: argparse.Namespace) -> None:
    """In place of `load_for_engine`, when no engine is needed."""
    if ranks := join_ranks(args):
        ranks.send(False)


def make_engine(args: argparse.Namespace, loaded: LoadedModel) -> Engine:
    engine = optimum_gen_hpu.Engine(
        loaded.model,
        loaded.tokenizer,
        max_batch_size=args.max_batch_size,
        max_model_len=args.max_model_len,
        prefill_chunk_size=args.prefill_chunk_size,
        hpu_graphs=args.use_hpu_graphs,
        torch_compile=args.torch_compile,
        sample_in_graph=args.sample_in_graph,
        prompt_lookup_num_tokens=args.prompt_lookup_num_tokens,
        use_flash_attention=args.use_flash_attention,
        kv_cache_bytes=args.kv_cache_bytes,
        block_size=args.block_size,
        use_fused_rope=args.use_fused_rope,
        use_fused_rms_norm=args.use_fused_rms_norm,
        attn_softmax_bf16=args.attn_softmax_bf16,
        lora_capacity=args.lora_capacity,
        draft_model=_load_draft_model(args, loaded) if args.draft_model else None,
        num_assistant_tokens=args.num_assistant_tokens,
        kv_cache_dtype=args.kv_cache_dtype,
    )
    for name, path in args.lora:
        try:
            engine.load_adapter(name, path)
        except ValueError as error:
            raise UsageError(f"--lora: {error}") from None
    return engine


def _load_draft_model(args: argparse.Namespace, loaded: LoadedModel) -> PreTrainedModel:
    return loaded.runtime.place(load_plain(args, args.draft_model, loaded.classes))


def _check_draft_config(args: argparse.Namespace) -> None:
    from transformers import AutoConfig

    name = args.draft_model
    with naming(name):
        config = AutoConfig.from_pretrained(name, token=args.token, trust_remote_code=args.trust_remote_code)
    if config.is_encoder_decoder:
        raise UsageError(f"--draft_model: {name} is an encoder-decoder model")


def _check_checkpoint(
    args: argparse.Namespace, check: Check, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> None:
    """Also writes the room that the adapters need into `args`. No more can come, so none is to spare."""
    from optimum_gen_hpu.engine.checked_model import why_no_text
    from optimum_gen_hpu.engine.lora import Lora

    if reason := why_no_text(config):
        raise UsageError(f"cannot run {args.model_name_or_path}, because {reason}")
    check_engine_fits(args, config)
    check(config, tokenizer)
    if args.draft_model:
        _check_draft_config(args)
    try:
        needed = sum(Lora.read(name, path).rank for name, path in args.lora)
    except ValueError as error:
        raise UsageError(f"--lora: {error}") from None
    args.lora_capacity = max(args.lora_capacity or 0, needed) or None
