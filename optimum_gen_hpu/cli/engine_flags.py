"""The flags that size an engine, for the commands that run one."""

import argparse
from typing import TYPE_CHECKING, Any

import optimum_gen_hpu
from optimum_gen_hpu.cli import values
from optimum_gen_hpu.cli.errors import UsageError
from optimum_gen_hpu.cli.loading import Loaded

if TYPE_CHECKING:
    from optimum_gen_hpu.engine.engine import Engine

_two_or_more = values.ranged(int, "an integer of 2 or more", lambda value: value >= 2)


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("engine").add_argument
    add("--max_batch_size", type=values.positive_int, default=8, help="samples run at once (default: 8)")
    add(
        "--max_model_len",
        type=_two_or_more,
        help="prompt plus new tokens (default: the model's, at most 2048)",
    )
    add("--prefill_chunk_size", type=_two_or_more, default=256, help="prompt tokens a pass (default: 256)")
    add("--use_hpu_graphs", action=argparse.BooleanOptionalAction, help="default: on in lazy mode")
    add("--use_flash_attention", action="store_true", help="use Gaudi's fused attention kernel")


def check_engine_fits(args: argparse.Namespace, config: Any) -> None:
    from optimum_gen_hpu.models.positions import static_limit

    name = args.model_name_or_path
    if config.is_encoder_decoder:
        raise UsageError(f"{name} is an encoder-decoder model, and the engine runs decoder-only ones")
    limit = static_limit(config)
    if limit and (args.max_model_len or 0) > limit:
        raise UsageError(f"--max_model_len {args.max_model_len} is more than the {limit} that {name} allows")


def make_engine(args: argparse.Namespace, loaded: Loaded) -> "Engine":
    return optimum_gen_hpu.Engine(
        loaded.model,
        loaded.tokenizer,
        max_batch_size=args.max_batch_size,
        max_model_len=args.max_model_len,
        prefill_chunk_size=args.prefill_chunk_size,
        hpu_graphs=loaded.runtime.mode == "lazy" if args.use_hpu_graphs is None else args.use_hpu_graphs,
        use_flash_attention=args.use_flash_attention,
    )
