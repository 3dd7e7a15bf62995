"""`optimum-gen-hpu estimate`: will a model fit, and about how fast? See docs/estimate.md."""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from optimum_gen_hpu.cache.groups import DEFAULT_BLOCK_SIZE
from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.execution.buckets import DEFAULT_CHUNK_SIZE
from optimum_gen_hpu.params import KV_CACHE_DTYPES, QUANTIZATIONS
from optimum_gen_hpu.tools.estimate import loads
from optimum_gen_hpu.tools.estimate.cards import CARDS, MOST_CARDS, start_emulator
from optimum_gen_hpu.tools.loading import ModelSettings, installed_version, load_config

from . import values

if TYPE_CHECKING:
    from optimum_gen_hpu.tools.estimate.report import Estimate

_MOST_REQUESTS = 100_000
_REQUESTS_PER_CLIENT = 6  # with uneven lengths, so that the batch's ragged end is not most of the run
_SHARES_SHOWN = 8
_MOST_TURNS = 1000
_ENGINE_ONLY = {
    "cards": 1,
    "block_size": DEFAULT_BLOCK_SIZE,
    "prefill_chunk_size": DEFAULT_CHUNK_SIZE,
    "turns": 1,
    "kv_cache_bytes": None,
    "kv_offload_bytes": 0,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(name: str, *aliases: str, help: str, **options: object) -> None:
        suffix = " (default: %(default)s)" if options.get("default") is not None else ""
        parser.add_argument(name, *aliases, help=help + suffix, **options)  # type: ignore[arg-type]

    def up_to(most: int) -> object:
        return values.ranged(int, f"an integer from 1 to {most}", lambda value: 1 <= value <= most)

    parser.usage = "%(prog)s MODEL [options]"
    length = up_to(2**24)
    spread = values.ranged(float, "a number from 0 to 3", lambda value: 0 <= value <= 3)
    add("model", type=values.non_empty, metavar="MODEL", help="Hub id, folder or config.json")
    add("--card", type=str.lower, choices=list(CARDS), default="gaudi2", help="the kind of card")
    add(
        "--cards",
        type=up_to(MOST_CARDS),
        default=1,
        help="that share the model, as with --parallel_strategy",
    )
    add("--quantization", choices=QUANTIZATIONS, help="of the layers' weights, which are otherwise bfloat16")
    add("--kv_cache_dtype", choices=KV_CACHE_DTYPES, default="auto", help="auto is bfloat16")
    add("--loop", choices=loads.LOOPS, default=loads.ENGINE, help="what runs the load")
    add("--execution_mode", choices=("lazy", "eager"), default="lazy", help="the bridge's mode")
    add("--batch_size", "--max_batch_size", type=up_to(_MOST_REQUESTS), default=1, help="requests at once")
    add("--input_tokens", type=length, default=300, help="of a prompt; with --spread, the median")
    add("--output_tokens", type=length, default=180, help="of a reply; with --spread, the median")
    add("--spread", type=spread, default=0, help="log-normal lengths: the deviation of their logarithms")
    add(
        "--requests",
        "--sessions",
        type=up_to(_MOST_REQUESTS),
        help="in all, each with its later turns "
        f"(default: the batch size, or with --spread {_REQUESTS_PER_CLIENT} times that)",
    )
    add(
        "--shared_tokens",
        type=values.count,
        default=0,
        help="that begin every prompt, as a system prompt does",
    )
    add("--turns", type=up_to(_MOST_TURNS), default=1, help="of each session; each continues the one before")
    add("--message_tokens", type=length, default=300, help="that each later turn adds to the prompt")
    add("--sampler", choices=list(loads.SAMPLERS), default="greedy", help="each includes those before it")
    add(
        "--max_model_len",
        type=values.option("max_model_len"),
        help="the context (default: what the load needs)",
    )
    add("--block_size", type=values.option("block_size"), default=DEFAULT_BLOCK_SIZE, help="as for serve")
    chunk = values.option("prefill_chunk_size")
    add("--prefill_chunk_size", type=chunk, default=DEFAULT_CHUNK_SIZE, help="as for serve")
    add("--kv_cache_bytes", type=values.byte_size, metavar="SIZE", help="as for serve")
    offload = functools.partial(values.byte_size, fewest=0)
    add("--kv_offload_bytes", type=offload, default=0, metavar="SIZE", help="as for serve")
    add("--model_revision", default="main", help="Hub branch, tag or commit")
    add("--token", help="Hub access token; HF_TOKEN keeps it out of the process list")
    add("--trust_remote_code", action="store_true", help="run the checkpoint's own model code")
    add("--json", action="store_true", help="print JSON")


def execute(args: argparse.Namespace) -> None:
    _check_flags(args)
    start_emulator(args.execution_mode)
    from optimum_gen_hpu.models.families import static_limit
    from optimum_gen_hpu.tools.estimate.remedies import cheapest_fit, faster_in_fp8
    from optimum_gen_hpu.tools.estimate.report import price
    from optimum_gen_hpu.tools.estimate.setup import Setup, count_work

    config = load_config(ModelSettings(args.model, args.model_revision, args.token, args.trust_remote_code))
    load = _load(args, static_limit(config))
    setup = Setup(
        config,
        args.card,
        args.cards,
        args.quantization,
        args.kv_cache_dtype,
        args.loop,
        args.block_size,
        args.prefill_chunk_size,
        args.trust_remote_code,
        kv_cache_bytes=args.kv_cache_bytes,
        kv_offload_bytes=args.kv_offload_bytes,
    )
    with contextlib.redirect_stdout(sys.stderr):  # optimum-habana prints as it is imported
        run = count_work(setup, load, with_warmup=True)
        estimate = price(setup, run)
        if not estimate.fits:
            estimate.fits_with = cheapest_fit(setup, run)
        estimate.tokens_per_s_in_fp8 = faster_in_fp8(setup, run, estimate)
    print(json.dumps(estimate.as_json(), indent=2) if args.json else "\n".join(_lines(args, load, estimate)))


def _check_flags(args: argparse.Namespace) -> None:
    if args.shared_tokens >= args.input_tokens:
        raise UsageError("--shared_tokens must be less than --input_tokens, which include them")
    if args.max_model_len and args.input_tokens + args.output_tokens > args.max_model_len:
        raise UsageError("--input_tokens plus --output_tokens exceed --max_model_len")
    for name, default in _ENGINE_ONLY.items():
        if args.loop != loads.ENGINE and getattr(args, name) != default:
            raise UsageError(f"--{name} needs --loop {loads.ENGINE}")
    if args.loop == loads.HABANA and (args.kv_cache_dtype == "fp8") != (args.quantization == "fp8"):
        raise UsageError(
            "for optimum-habana, give both --quantization fp8 and --kv_cache_dtype fp8, or neither"
        )
    if args.loop == loads.HABANA and args.execution_mode != "lazy":
        raise UsageError("--loop optimum-habana is modelled in lazy mode only")
    if args.loop == loads.HABANA and installed_version(loads.HABANA) is None:
        raise UsageError("--loop optimum-habana needs the `optimum` extra")


def _load(args: argparse.Namespace, limit: int | None) -> loads.Load:
    median = loads.Lengths(args.input_tokens, args.output_tokens)
    wanted = args.max_model_len or sum(median)
    if limit is not None and wanted > limit:
        raise UsageError(f"the model takes sequences of {limit:,} tokens at most, not {wanted:,}")
    requests = args.requests or args.batch_size * (_REQUESTS_PER_CLIENT if args.spread else 1)
    longest = args.max_model_len or limit or sys.maxsize
    lengths = loads.draw_lengths(median, args.spread, requests, longest, args.shared_tokens)
    if requests * args.turns > _MOST_REQUESTS * (_REQUESTS_PER_CLIENT if args.turns == 1 else 1):
        raise UsageError(f"--sessions times --turns must be {_MOST_REQUESTS:,} at most")
    later = loads.Lengths(args.message_tokens, args.output_tokens)
    lengths = loads.with_later_turns(lengths, later, args.spread, args.turns)
    if (needed := max(map(sum, lengths))) > longest:
        raise UsageError(
            f"a session grows to {needed:,} tokens, and the context has {longest:,}. Lower --turns."
        )
    context = args.max_model_len or needed
    load = loads.Load(lengths, args.batch_size, context, args.shared_tokens, args.sampler, args.turns)
    if args.loop != loads.ENGINE and limit is not None and load.widest_batch > limit:
        raise UsageError(
            f"one batch's longest prompt and longest reply add up to {load.widest_batch:,} tokens, and the "
            f"model takes {limit:,}. Lower --spread or --max_model_len."
        )
    return load


def _lines(args: argparse.Namespace, load: loads.Load, estimate: Estimate) -> Iterator[str]:
    kind = ", as the medians of log-normal lengths" if args.spread else ""
    cards = f"{args.cards} x {CARDS[args.card].title}"
    yield f"{args.model} on {cards} in {args.execution_mode} mode, through {args.loop}"
    yield f"Requests: {len(load.lengths):,}, up to {load.batch_size:,} at once; context: {load.context:,}"
    yield f"Tokens: {args.input_tokens:,} in and {args.output_tokens:,} out{kind}"
    if args.turns > 1:
        yield f"Sessions: {load.sessions:,} of {args.turns:,} turns; messages: {args.message_tokens:,}"
    yield "Every time is modelled from counted work. Nothing here was measured on a card."
    shortage = f"It does not fit: {estimate.shortage}. {_remedy(args, estimate)}"
    yield "\nIt fits." if estimate.fits else f"\n{shortage}"
    yield from _memory_lines(estimate)
    if estimate.tokens_per_s is not None:
        yield from _time_lines(estimate)
    if warmup := estimate.warmup:
        yield "\nWarm-up"
        yield f"  graphs          {warmup.step_graphs} of the model, {warmup.other_graphs} of the rest"
        yield f"  prefill shapes  {warmup.prefill_shapes}, of which {warmup.prefill_graphs} get a graph"
        yield f"  recipes         about {warmup.recipes:,}, of {warmup.ops:,} ops in all"
    for caveat in estimate.caveats:
        yield f"\nNote: {caveat}"


def _remedy(args: argparse.Namespace, estimate: Estimate) -> str:
    if estimate.fits_with is None:
        others = "neither would more cards" if args.loop == loads.ENGINE else "this loop has only one card"
        return f"FP8 would not be enough, and {others}. Lower --batch_size or the lengths."
    flags = " ".join(f"--{name} {value}" for name, value in estimate.fits_with.items() if value is not None)
    changes = [f"with {flags}"] if flags else []
    changes += [f"without --{name}" for name, value in estimate.fits_with.items() if value is None]
    return f"It would {' and '.join(changes)}."


def _memory_lines(estimate: Estimate) -> Iterator[str]:
    memory = estimate.memory_bytes
    uses = {"weights": memory.weights, "cache": memory.kv_cache, "passes": memory.passes}
    yield f"\nMemory on each card, of {memory.total / 1e9:.0f} GB"
    for use, size in uses.items():
        if size:
            yield f"  {use:<12}{size / 1e9:8.2f} GB"
    if estimate.kv_cache_tokens is not None:
        yield f"  The cache holds {estimate.kv_cache_tokens:,} tokens."
    if estimate.snapshots:
        yield f"  It has room for {estimate.snapshots:,} snapshots of recurrent states."
    if estimate.sequences_that_fit is not None:
        yield f"  The largest batch of such sequences that fits is {estimate.sequences_that_fit:,}."
    if estimate.preemptions:
        yield f"  Sequences are preempted {estimate.preemptions:,} times."
    if estimate.history_recomputed is not None:
        yield f"  Of the sessions' history, {estimate.history_recomputed:.1%} is computed again."


def _time_lines(estimate: Estimate) -> Iterator[str]:
    yield "\nModelled, with the range from no fusion by Intel's compiler to the most"
    for name, title, unit, scale in (
        ("tokens_per_s", "throughput", "new tokens/s", 1),
        ("first_token_s", "first token", "ms", 1000),
        ("per_token_s", "each later one", "ms", 1000),
    ):
        if name in estimate.ranges:
            value, low, high = (scale * each for each in (getattr(estimate, name), *estimate.ranges[name]))
            figure = f"{_rounded(value)} {unit} ({_rounded(low)} to {_rounded(high)})"
            yield f"  {title:<16}{figure}, bound by {estimate.bounds[name]}"
    if estimate.limit_tokens_per_s is not None:
        yield f"  {'the limit':<16}{_rounded(estimate.limit_tokens_per_s)} new tokens/s"
    if rate := estimate.tokens_per_s_in_fp8:
        yield f"  It also fits with --quantization fp8, which is modelled at {_rounded(rate)} new tokens/s."
    yield "\nWhere the modelled time goes"
    for share in estimate.profile[:_SHARES_SHOWN]:
        yield f"  {share.share:6.1%}  {share.stage}: {share.use} ({share.bound})"


def _rounded(value: float) -> str:
    """To three digits, which is more than the model deserves."""
    return f"{float(f'{value:.3g}'):,.10g}"
