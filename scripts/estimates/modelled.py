"""Prints the modelled figures of docs/performance.md, and draws its chart. It takes about ten minutes."""

import argparse
import dataclasses
from pathlib import Path

from host_time import host_seconds_per_step
from shapes import config_of

import optimum_gen_hpu
from optimum_gen_hpu.emulator.weightless.fusion import Fusion
from optimum_gen_hpu.tools.estimate.cards import CARDS
from optimum_gen_hpu.tools.estimate.loads import ENGINE, GENERATE, HABANA, Lengths, Load, draw_lengths
from optimum_gen_hpu.tools.estimate.report import Estimate, price
from optimum_gen_hpu.tools.estimate.run import Run
from optimum_gen_hpu.tools.estimate.setup import Setup, count_work
from optimum_gen_hpu.tools.estimate.timeline import SAMPLER, STEP, Prices, Work

MEDIAN = Lengths(300, 180)
CHAT = Load(draw_lengths(MEDIAN, spread=1, requests=1500, context=8192), batch_size=256, context=8192)
HABANA_BATCHES = (16, 32, 64)
# Its makers' figure, less the embedding, of which a step reads one line.
ACTIVE_QWEN_WEIGHTS = 3.3e9 - 151_936 * 2048


def even(rows: int, sampler: str = "greedy") -> Load:
    return Load([MEDIAN] * rows, rows, sum(MEDIAN), sampler=sampler)


def estimate(title: str, load: Load, model: str = "Llama-3.1-8B", **settings: str) -> tuple[Estimate, Run]:
    setup = Setup(config_of(model), **settings)
    run = count_work(setup, load)
    result = price(setup, run)
    low, high = result.ranges["tokens_per_s"]
    limit = result.limit_tokens_per_s
    print(f"\n{title}: {result.tokens_per_s:,.1f} tokens/s ({low:,.1f} to {high:,.1f})", flush=True)
    if limit:
        print(f"  the limit is {limit:,.1f}, {limit / result.tokens_per_s:.2f}x")
    if not result.fits:
        print(f"  it does not fit: {result.shortage}")
    for share in result.profile[:10]:
        print(f"  {share.share:6.1%} {share.stage}: {share.use} ({share.bound})")
    return result, run


def seconds(works: list[Work], fusion: Fusion) -> float:
    prices = Prices(CARDS["gaudi2"], fusion)
    return sum(prices.seconds(recipe for work in works for recipe in work.recipes).values())


def launches(run: Run, stage: str) -> list[Work]:
    return [work for work in run.timeline.launches if work.stage == stage]


def print_sampler_share() -> None:
    _, run = estimate("Engine, 128 rows, top-p with penalties", even(128, "penalties"))
    for fusion in Fusion:
        sampler, forward = (seconds(launches(run, stage), fusion) for stage in (SAMPLER, STEP))
        print(f"  the sampler's share of a step, fusing {fusion.name}: {sampler / (sampler + forward):.1%}")


def print_expert_bytes() -> None:
    _, run = estimate("Qwen3-30B-A3B, batch 1", even(1), "Qwen3-30B-A3B")
    steps = launches(run, STEP)
    recipes = [recipe for work in steps + launches(run, SAMPLER) for recipe in work.recipes]
    moved = sum(kernel.bytes for recipe in recipes for kernel in recipe.kernels[Fusion.NONE].elements())
    ratio = moved / len(steps) / (2 * ACTIVE_QWEN_WEIGHTS)
    print(f"  a step's unfused bytes against the active weights: {ratio:.2f}x")


def print_host_time(chat: Run) -> None:
    full = [need.work for need in chat.needs if need.work.stage == STEP and need.shape.rows == 256]
    print(f"\nA modelled step at 256 rows: {1000 * seconds(full, Fusion.ELEMENTWISE) / len(full):.1f} ms")
    print(f"The host's part of one, measured here: {1000 * host_seconds_per_step(CHAT):.1f} ms")


def draw_chart(estimates: dict[str, Estimate], path: Path) -> None:
    from matplotlib.figure import Figure

    rates = [each.tokens_per_s for each in estimates.values()]
    ranges = [each.ranges["tokens_per_s"] for each in estimates.values()]
    errors = [[abs(bounds[end] - rate) for rate, bounds in zip(rates, ranges, strict=True)] for end in (0, 1)]
    figure = Figure(figsize=(8, 2.6), layout="constrained")
    axes = figure.subplots()
    axes.barh(list(estimates), rates, 0.6, xerr=errors, capsize=3, color="#4c78a8")
    for place, (rate, (_, high)) in enumerate(zip(rates, ranges, strict=True)):
        axes.annotate(f"{rate:,.0f}", (high, place), (6, -3), textcoords="offset points")
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("new tokens a second; whiskers go from no fusion to the most")
    axes.set_title("Modelled, not measured: Llama-3.1-8B chats on a Gaudi 2")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, help="where to save it")
    args = parser.parse_args()
    optimum_gen_hpu.init("cpu", "lazy")

    ours, chat = estimate("Engine, chats", CHAT)
    in_fp8, _ = estimate("Engine, chats, FP8", CHAT, quantization="fp8", kv_cache_dtype="fp8")
    for loop in (GENERATE, ENGINE):
        for rows in (1, 128):
            estimate(f"{loop}, even batch of {rows}", even(rows), loop=loop)
    print_sampler_share()
    print_expert_bytes()
    print_host_time(chat)

    # These come last, since optimum-habana patches transformers.
    for rows in (1, 128):
        estimate(f"{HABANA}, even batch of {rows}", even(rows), loop=HABANA)
    by_rows = {
        rows: estimate(f"{HABANA}, chats in batches of {rows}", load, loop=HABANA)[0]
        for rows in HABANA_BATCHES
        for load in [dataclasses.replace(CHAT, batch_size=rows)]
    }
    best = max(
        (rows for rows, each in by_rows.items() if each.fits), key=lambda rows: by_rows[rows].tokens_per_s
    )
    if args.chart:
        bars = {f"{HABANA}, batches of {best}": by_rows[best], "Engine": ours, "Engine, FP8": in_fp8}
        draw_chart(bars, args.chart)


if __name__ == "__main__":
    main()
