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

FITTED = ("memory_efficiency", "matrix_efficiency", "kernel_seconds")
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


class Baseline(NamedTuple):
    model: str
    quantization: str | None
    batch_size: int
    lengths: Lengths
    flags: Mapping[str, int]
    gaudi2: float  # new tokens a second, prefill included
    gaudi3: float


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
]

Counted = tuple[Baseline, Run]


def count(baseline: Baseline) -> Counted:
    """The work is the same on both cards, and the larger has room for it."""
    config = config_of(baseline.model)
    setup = Setup(
        config, "gaudi3", quantization=baseline.quantization, loop=HABANA, habana_flags=baseline.flags
    )
    load = Load([baseline.lengths] * baseline.batch_size, baseline.batch_size, sum(baseline.lengths))
    return baseline, count_work(setup, load)


def modelled(run: Run, spec: CardSpec, fusion: Fusion = Fusion.ELEMENTWISE) -> float:
    return run.load.new_tokens / run.timeline.play(Prices(spec, fusion)).total


def fit(rows: Sequence[Counted], card: str) -> CardSpec:
    """By least squares on the logarithms, so that each figure counts alike."""

    def spec_of(values: Sequence[float]) -> CardSpec:
        memory, matrix, microseconds = map(float, values)
        return dataclasses.replace(
            CARDS[card], memory_efficiency=memory, matrix_efficiency=matrix, kernel_seconds=microseconds / 1e6
        )

    def errors(values: Sequence[float]) -> list[float]:
        return [math.log(modelled(run, spec_of(values)) / getattr(row, card)) for row, run in rows]

    return spec_of(least_squares(errors, [0.5, 0.5, 1], bounds=([0.1, 0.1, 0], [1, 1, 100])).x)


def dense_error(rows: Sequence[Counted]) -> float:
    """The median, over both cards."""
    return statistics.median(
        abs(modelled(run, spec) / getattr(row, card) - 1)
        for row, run in rows
        for card, spec in CARDS.items()
        if not hasattr(config_of(row.model), "num_experts_per_tok")
    )


def table(rows: Sequence[Counted]) -> str:
    titles = ["Model", "Batch", "Tokens in", "Tokens out"]
    for spec in CARDS.values():
        titles += [f"{spec.title}, published", "Modelled", "Low", "High", "Error"]
    lines = [titles, ["---"] * len(titles)]
    for row, run in rows:
        name = row.model + (", FP8" if row.quantization else "")
        cells = [name, f"{row.batch_size:,}", f"{row.lengths.prompt:,}", f"{row.lengths.output:,}"]
        for card, spec in CARDS.items():
            high, middle, low = (modelled(run, spec, fusion) for fusion in Fusion)
            published = getattr(row, card)
            cells += [f"{rate:,.0f}" for rate in (published, middle, low, high)]
            cells.append(f"{middle / published - 1:+.0%}")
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
    for title, rows in (("Fitted", fitted), ("Held out", counted[1::2])):
        print(f"\n{title}: the median error of dense models is {dense_error(rows):.1%}.\n")
        print(table(rows))


if __name__ == "__main__":
    main()
