"""Fits the estimate's constants to half of optimum-habana's published baselines, and tests them on the rest.

The figures are those of its CI, from tests/baselines/fixture/tests/test_text_generation_example.json at
commit 1d8504c6, and the flags those of tests/test_text_generation_example.py there.
"""

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from scipy.optimize import least_squares
from shapes import config_of

import optimum_gen_hpu
from optimum_gen_hpu.emulator.weightless.fusion import Fusion
from optimum_gen_hpu.tools.estimate.cards import CARDS, CardSpec
from optimum_gen_hpu.tools.estimate.loads import HABANA, Lengths, Load
from optimum_gen_hpu.tools.estimate.run import Run
from optimum_gen_hpu.tools.estimate.setup import Setup, count_work
from optimum_gen_hpu.tools.estimate.timeline import Prices

FITTED = ("memory_efficiency", "matrix_efficiency", "kernel_seconds", "launch_seconds")
_SHORT = Lengths(8, 100)  # the script's own prompts have about so many tokens
_LLAMA = {"trim_logits": True, "attn_softmax_bf16": True}
_REUSING = _LLAMA | {"reuse_cache": True}
_FP8 = _LLAMA | {
    "use_flash_attention": True,
    "flash_attention_recompute": True,
    "bucket_size": 128,
    "bucket_internal": True,
    "limit_hpu_graphs": True,
}
_MIXTRAL_FP8 = {"trim_logits": True, "reuse_cache": True, "bucket_size": 128, "bucket_internal": True}
_ASU = {"trim_logits": True, "reuse_cache": True}


class Baseline(NamedTuple):
    model: str
    quantization: str | None
    batch_size: int
    lengths: Lengths
    flags: Mapping[str, int]
    gaudi2: float  # new tokens a second, prefill included
    gaudi3: float | None
    cards: int = 1


# Every second row, from the first on, is fitted. The others are held out.
BASELINES = [
    Baseline("gpt2-xl", None, 1, _SHORT, {}, 282, 287),
    Baseline("phi-2", None, 1, _SHORT, {}, 225, 237),
    Baseline("Llama-2-7B", None, 1, _SHORT, _REUSING, 141, 174),
    Baseline("Llama-2-7B", None, 512, _SHORT, _REUSING, 12_808, 23_363),
    Baseline("Llama-3-8B", None, 1, _SHORT, _REUSING, 129, 162),
    Baseline("Qwen3-8B", None, 1, _SHORT, {}, 102, 116),
    Baseline("gpt-neox-20b", None, 1, _SHORT, {}, 51, 62),
    Baseline("gemma-2-27b", None, 1, _SHORT, {"use_flash_attention": True}, 38, 49),
    Baseline("Mixtral-8x7B", None, 1, _SHORT, {}, 71, 82),
    Baseline("Qwen3-30B-A3B", None, 1, _SHORT, {}, 23, 34),
    Baseline("Llama-2-7B", "fp8", 1230, Lengths(128, 128), _FP8, 13_153, 19_132),
    Baseline("Llama-2-7B", "fp8", 163, Lengths(128, 2048), _FP8, 4775, 7241),
    Baseline("Llama-2-7B", "fp8", 94, Lengths(2048, 128), _FP8, 1293, 1853),
    Baseline("Llama-2-7B", "fp8", 81, Lengths(2048, 2048), _FP8, 1943, 2868),
    Baseline("Llama-2-70B", "fp8", 3042, Lengths(128, 128), _FP8, 5375, 9106, cards=4),
    Baseline("Llama-2-70B", "fp8", 750, Lengths(128, 2048), _FP8, 7422, 12_966, cards=4),
    Baseline("Llama-2-70B", "fp8", 207, Lengths(2048, 128), _FP8, 569, 918, cards=4),
    Baseline("Llama-2-70B", "fp8", 172, Lengths(2048, 2048), _FP8, 4656, 6059, cards=8),
    Baseline("Mixtral-8x7B", "fp8", 48, Lengths(2048, 2048), _MIXTRAL_FP8, 1148, 2632, cards=2),
    Baseline("Llama-2-70B", None, 1, _SHORT, _LLAMA, 64.1, 64.1, cards=8),
    Baseline("gemma-2-9b", None, 1, _SHORT, {"use_flash_attention": True}, 110, 69.0, cards=8),
    Baseline("Qwen2.5-72B", None, 1, _SHORT, {}, 26.6, 30.4, cards=2),
]
# Arizona State University's, from ASU-KE/pearc-asu-gaudi2 at commit 0aae31b. None is fitted. Its larger
# batches in bfloat16 are left out: they are far slower than optimum-habana's own baselines suggest.
OTHERS = [
    Baseline("Llama-3.1-8B", quantization, rows, Lengths(512, 256), _ASU, rate, None)
    for quantization, rows, rate in [
        (None, 1, 118),
        *(("fp8", 1, 214), ("fp8", 8, 1529), ("fp8", 64, 6327), ("fp8", 128, 8163)),
    ]
]

Counted = tuple[Baseline, Run]


def count(baseline: Baseline) -> Counted:
    """The work is the same on both cards, and the larger has room for it."""
    config = config_of(baseline.model)
    setup = Setup(
        config, "gaudi3", baseline.cards, baseline.quantization, loop=HABANA, habana_flags=baseline.flags
    )
    load = Load([baseline.lengths] * baseline.batch_size, baseline.batch_size, sum(baseline.lengths))
    return baseline, count_work(setup, load)


def modelled(counted: Counted, spec: CardSpec, fusion: Fusion = Fusion.ELEMENTWISE) -> float:
    row, run = counted
    return run.load.new_tokens / run.timeline.play(Prices(spec, fusion, row.cards)).total


def fit(rows: Sequence[Counted], card: str) -> CardSpec:
    """By least squares on the logarithms, so that each figure counts alike."""

    def spec_of(values: Sequence[float]) -> CardSpec:
        scaled = (float(value) * unit for value, unit in zip(values, (1, 1, 1e-6, 1e-6), strict=True))
        return dataclasses.replace(CARDS[card], **dict(zip(FITTED, scaled, strict=True)))

    def errors(values: Sequence[float]) -> list[float]:
        return [math.log(modelled(each, spec_of(values)) / getattr(each[0], card)) for each in rows]

    # A launch is reported to take from 22 to 105 microseconds.
    return spec_of(least_squares(errors, [0.5, 0.5, 1, 60], bounds=([0.1, 0.1, 0, 22], [1, 1, 100, 105])).x)


def ratios(rows: Sequence[Counted]) -> list[float]:
    """Modelled against published, over both cards."""
    pairs = ((each, spec, getattr(each[0], card)) for each in rows for card, spec in CARDS.items())
    return [modelled(each, spec) / published for each, spec, published in pairs if published]


def table(rows: Sequence[Counted]) -> str:
    titles = ["Model", "Cards", "Batch", "Tokens in", "Tokens out"]
    for spec in CARDS.values():
        titles += [f"{spec.title}, published", "Modelled", "Error"]
    lines = [titles, ["---"] * len(titles)]
    for each in rows:
        row, _ = each
        cells = [row.model + (", FP8" if row.quantization else "")]
        cells += [f"{size:,}" for size in (row.cards, row.batch_size, *row.lengths)]
        for card, spec in CARDS.items():
            published, rate = getattr(row, card), modelled(each, spec)
            cells += (
                [f"{published:,.0f}", f"{rate:,.0f}", f"{rate / published - 1:+.0%}"]
                if published
                else [""] * 3
            )
        lines.append(cells)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def main() -> None:
    optimum_gen_hpu.init("cpu", "lazy")
    counted = list(map(count, BASELINES))
    fitted = counted[::2]
    for card, spec in CARDS.items():
        best = fit(fitted, card)
        for name in FITTED:
            print(f"{card}, {name}: fitted {getattr(best, name):.3g}, in use {getattr(spec, name):.3g}")
    for title, rows in (("Fitted", fitted), ("Held out", [*counted[1::2], *map(count, OTHERS)])):
        found = ratios(rows)
        median = statistics.median(abs(ratio - 1) for ratio in found)
        worst = max(max(found), 1 / min(found))
        print(f"\n{title}: the median error is {median:.1%}, and the worst row is off by {worst:.2f}x\n")
        print(table(rows))


if __name__ == "__main__":
    main()
