"""The flags that size an engine, for the commands that run one."""

import argparse

from optimum_gen_hpu.cli import values

_two_or_more = values.ranged(int, "an integer of 2 or more", lambda value: value >= 2)


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("engine").add_argument
    add("--max_batch_size", type=values.positive_int, default=8, help="samples run at once (default: 8)")
    add(
        "--max_model_len",
        type=_two_or_more,
        help="prompt plus new tokens (default: the model's, at most 2048)",
    )
    add("--prefill_chunk_size", type=_two_or_more, default=2048, help="prompt tokens a pass (default: 2048)")
    add(
        "--kv_cache_bytes",
        type=values.byte_size,
        metavar="SIZE",
        help="the KV cache's memory, such as 40GB or 512MiB (default: a full batch's, as far as it fits)",
    )
    add("--block_size", type=values.positive_int, default=128, help="tokens a block of it (default: 128)")
    add("--use_hpu_graphs", action=argparse.BooleanOptionalAction, help="default: on in lazy mode")
    add("--use_flash_attention", action="store_true", help="use Gaudi's fused attention kernel")
