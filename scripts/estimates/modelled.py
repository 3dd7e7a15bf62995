"""Prints the modelled figures of docs/performance.md, and draws its chart. It takes about ten minutes.

Each figure comes from a process of its own: a process has one mode, and optimum-habana patches transformers.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from optimum_gen_hpu.tools.estimate.cards import start_emulator
from optimum_gen_hpu.tools.estimate.loads import GENERATE, HABANA, Lengths, Load, draw_lengths

CHATS = Load(draw_lengths(Lengths(300, 180), spread=1, requests=1500, context=8192), 256, context=8192)
_8B, _70B, _QWEN = "Llama-3.1-8B", "Llama-3.1-70B", "Qwen3-30B-A3B"
_WEIGHTS = {"quantization": "fp8"}
_FP8 = _WEIGHTS | {"kv_cache_dtype": "fp8"}


class Case(NamedTuple):
    title: str
    model: str
    load: Load
    settings: dict[str, Any]  # of `Setup`
    peer: str = ""
    measured: int = 0  # by others, on a card


def even(rows: int, prompt: int, output: int, sampler: str = "greedy") -> Load:
    return Load([Lengths(prompt, output)] * rows, rows, prompt + output, sampler=sampler)


_ONE, _MANY = even(1, 512, 256), even(128, 512, 256)
AGAINST_PEERS = [
    Case("8B, FP8 weights, batch 1", _8B, _ONE, _WEIGHTS, HABANA, 214),
    Case("8B, FP8 weights, batch 1, generate()", _8B, _ONE, _WEIGHTS | {"loop": GENERATE}, HABANA, 214),
    Case("8B, FP8, batch 128", _8B, _MANY, _FP8, HABANA, 8163),
    Case("8B, FP8, batch 128, generate()", _8B, _MANY, _FP8 | {"loop": GENERATE}, HABANA, 8163),
    Case("8B, Gaudi 3, 64 clients", _8B, even(64, 1868, 2048), {"card": "gaudi3"}, "vLLM", 3645),
    Case(
        "70B, FP8, two Gaudi 3, 192 clients",
        _70B,
        even(192, 4096, 1024),
        _FP8 | {"card": "gaudi3", "cards": 2},
        "vllm-gaudi",
        1074,
    ),
    Case("Qwen3-30B-A3B, 1 stream", _QWEN, even(1, 400, 1500), {}, "vllm-gaudi", 82),
    Case("Qwen3-30B-A3B, 8 streams", _QWEN, even(8, 400, 1500), {}, "vllm-gaudi", 261),
]
OTHERS = [
    Case("Chats", _8B, CHATS, {}),
    Case("Chats, FP8", _8B, CHATS, _FP8),
    Case("8B, FP8, batch 1", _8B, _ONE, _FP8),
    Case("8B, top-p with penalties, batch 128", _8B, even(128, 300, 180, "penalties"), {}),
    *(
        Case(f"Chats in batches of {rows}, {HABANA}", _8B, Load(CHATS.lengths, rows, 8192), {"loop": HABANA})
        for rows in (16, 32, 64)
    ),
    Case(f"8B, FP8, batch 1, {HABANA}", _8B, _ONE, _FP8 | {"loop": HABANA}),
    Case(f"8B, FP8, batch 128, {HABANA}", _8B, _MANY, _FP8 | {"loop": HABANA}),
]
CASES = {case.title: case for case in (*AGAINST_PEERS, *OTHERS)}


def estimate_here(case: Case, mode: str) -> dict[str, Any]:
    start_emulator(mode)
    from shapes import config_of

    from optimum_gen_hpu.tools.estimate.report import price
    from optimum_gen_hpu.tools.estimate.setup import Setup, count_work

    setup = Setup(config_of(case.model), **case.settings)
    return price(setup, count_work(setup, case.load)).as_json()


def estimate(case: Case, mode: str, latest_python: str) -> dict[str, Any]:
    """Ours run on transformers 5, whose experts are stacked. Prints the figure, and its largest costs."""
    python = sys.executable if case.settings.get("loop") == HABANA else latest_python
    words = [python, __file__, "--case", case.title, "--mode", mode]
    result = json.loads(subprocess.run(words, capture_output=True, check=True).stdout.splitlines()[-1])
    low, high = result["ranges"]["tokens_per_s"]
    print(f"\n{case.title}, {mode}: {result['tokens_per_s']:,.0f} tokens/s ({low:,.0f} to {high:,.0f})")
    if limit := result["limit_tokens_per_s"]:
        print(f"  the limit is {limit / result['tokens_per_s']:.2f}x that")
    if not result["fits"]:
        print(f"  it does not fit: {result['shortage']}")
    for share in result["profile"][: 12 if mode == "lazy" else 0]:
        print("  {share:6.1%} {stage}: {use} ({bound})".format(**share), flush=True)
    return result


def draw_chart(results: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.5, 5), layout="constrained")
    axes = figure.subplots()
    for place, (case, result) in enumerate(zip(AGAINST_PEERS, results, strict=True)):
        rate = result["tokens_per_s"]
        low, high = (end / case.measured for end in result["ranges"]["tokens_per_s"])
        ratio = rate / case.measured
        ours = axes.barh(place - 0.19, ratio, 0.36, color="white", edgecolor="#4c78a8", hatch="///")
        axes.errorbar(ratio, place - 0.19, xerr=[[ratio - low], [high - ratio]], capsize=3, color="black")
        theirs = axes.barh(place + 0.19, 1, 0.36, color="#999999")
        for text, at in (
            (f"{rate:,.0f} ({ratio:.2f}x)", (high, place - 0.19)),
            (f"{case.measured:,}, {case.peer}", (1, place + 0.19)),
        ):
            axes.annotate(text, at, (6, -3), textcoords="offset points", fontsize=8)
    axes.set_yticks(range(len(results)), [case.title for case in AGAINST_PEERS])
    axes.invert_yaxis()
    axes.margins(x=0.17)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("new tokens a second, against the peer's;\nwhiskers go from no fusion to the most")
    titles = ["Ours: modelled, never run on a card", "The peer: measured by others"]
    figure.legend([ours, theirs], titles, loc="outside upper center", ncols=2)
    figure.savefig(path, dpi=110)


def print_host_time() -> None:
    start_emulator("lazy")
    from host_time import host_seconds_per_step

    seconds = host_seconds_per_step(CHATS)
    print(f"\nThe host's part of a step of 256 chats, measured here: {1000 * seconds:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--latest_python", default=sys.executable, help="one that has transformers 5")
    parser.add_argument("--chart", type=Path, help="where to save it")
    parser.add_argument("--case", choices=CASES, help="print only this one's estimate, as JSON")
    parser.add_argument("--mode", choices=("lazy", "eager"), default="lazy", help="of that one")
    args = parser.parse_args()
    if args.case:
        print(json.dumps(estimate_here(CASES[args.case], args.mode)))
        return
    lazy = {title: estimate(case, "lazy", args.latest_python) for title, case in CASES.items()}
    for case in CASES.values():
        if case.settings.get("loop") != HABANA:
            estimate(case, "eager", args.latest_python)
    print_host_time()
    if args.chart:
        draw_chart([lazy[case.title] for case in AGAINST_PEERS], args.chart)


if __name__ == "__main__":
    main()
