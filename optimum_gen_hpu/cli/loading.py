"""The flags that choose a model and a device, and the loading that every command shares."""

import argparse
import importlib.metadata
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import optimum_gen_hpu
from optimum_gen_hpu.cli import values
from optimum_gen_hpu.cli.errors import UsageError, first_line

_ATTENTION = ("eager", "sdpa")


@dataclass(frozen=True)
class Loaded:
    runtime: Any
    model: Any
    tokenizer: Any
    classes: str


def add_runtime_arguments(add: Callable[..., object]) -> None:
    add(
        "--device",
        "-d",
        choices=["auto", "hpu", "cpu"],
        default="auto",
        help="cpu is the emulator; auto (default) picks it only when Gaudi's software is not installed",
    )
    add(
        "--execution_mode",
        choices=["auto", "lazy", "eager"],
        default="auto",
        help="the Gaudi bridge's mode; HPU graphs need lazy (default: auto)",
    )


def add_model_arguments(parser: argparse.ArgumentParser, *, for_engine: bool = False) -> None:
    """The engine runs stock classes only, so its commands have no --model_classes."""
    add = parser.add_argument_group("model and device").add_argument
    names = ["--model_name_or_path", "--model"] if for_engine else ["--model_name_or_path"]
    add(*names, required=True, type=values.non_empty, metavar="MODEL", help="Hub id or folder (required)")
    add("--model_revision", default="main", help="Hub branch, tag or commit (default: main)")
    add("--token", help="Hub access token; HF_TOKEN keeps it out of the process list")
    add("--trust_remote_code", action="store_true", help="run the checkpoint's model and tokenizer code")
    add("--trust_remote_code_tokenizer", action="store_true", help="run its tokenizer code only")
    add("--bf16", action="store_true", help="load the weights as bfloat16, not float32")
    add("--attn_implementation", metavar="{eager,sdpa}", help="passed to from_pretrained")
    add_runtime_arguments(add)
    if for_engine:
        parser.set_defaults(model_classes="transformers")
        return
    add(
        "--model_classes",
        choices=["auto", "gaudi", "transformers"],
        default="auto",
        help="whose model code to run; auto (default) is gaudi when optimum-habana is installed",
    )


def load(
    args: argparse.Namespace,
    check: Callable[[Any, Any], None] | None = None,
    *,
    adapt: Callable[[Any], Any] | None = None,
    sharded: bool = False,
) -> Loaded:
    """Start the runtime, then load the tokenizer and the model, enabled and on the device.

    `check(config, tokenizer)` may refuse the checkpoint before its weights are fetched. `adapt(model)` may
    replace the model while it is on the host. `sharded` splits it over the launcher's processes.
    """
    check_model_arguments(args)
    classes = _choose_classes(args.model_classes)
    runtime = optimum_gen_hpu.init(args.device, mode=args.execution_mode)
    if classes == "gaudi":
        from optimum.habana.transformers.modeling_utils import adapt_transformers_to_gaudi

        adapt_transformers_to_gaudi()
    with naming(args.model_name_or_path):
        config = _load_config(args)
        tokenizer = _load_tokenizer(args, config)
    if check is not None:
        check(config, tokenizer)
    from optimum_gen_hpu.compat import sharding_options

    with naming(args.model_name_or_path):
        model = _load_model(args, config, classes, **(sharding_options() if sharded else {}))
    if model.generation_config.pad_token_id is None:
        model.generation_config.pad_token_id = tokenizer.pad_token_id
    if adapt is not None:
        model = adapt(model)
    if not sharded:  # transformers has put each shard on its own card
        model = model.to(runtime.device)
    return Loaded(runtime, optimum_gen_hpu.enable(model), tokenizer, classes)


def load_plain(args: argparse.Namespace, classes: str) -> Any:
    """A further model, after `load`: on the host, not enabled, and without a tokenizer."""
    with naming(args.model_name_or_path):
        return _load_model(args, _load_config(args), classes)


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
    check_folder("--model_name_or_path", args.model_name_or_path)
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


def _source(args: argparse.Namespace) -> dict[str, Any]:
    return {"revision": args.model_revision, "token": args.token, "trust_remote_code": args.trust_remote_code}


def _load_config(args: argparse.Namespace) -> Any:
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(args.model_name_or_path, **_source(args))


def _load_model(args: argparse.Namespace, config: Any, classes: str, **extra: Any) -> Any:
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

    auto_class = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    options: dict[str, Any] = {
        "torch_dtype" if has_transformers_4() else "dtype": torch.bfloat16 if args.bf16 else torch.float32,
        # optimum-habana's classes are written for eager, which is also its script's default.
        "attn_implementation": args.attn_implementation or ("eager" if classes == "gaudi" else None),
    }
    return auto_class.from_pretrained(args.model_name_or_path, **_source(args), **options, **extra)


def _load_tokenizer(args: argparse.Namespace, config: Any) -> Any:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(
        args.model_name_or_path,
        revision=args.model_revision,
        token=args.token,
        trust_remote_code=args.trust_remote_code or args.trust_remote_code_tokenizer,
    )
    if not config.is_encoder_decoder:
        tokenizer.padding_side = "left"
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer
