"""The estimate for a row that ran on a card, so that the model can be held against the measurement.

It needs the emulator, which cannot share a process with the bridge, so this module is also a program.
"""

import argparse
import json
import subprocess
import sys
from typing import NamedTuple

from optimum_gen_hpu.tools.estimate.cards import CARDS, start_emulator
from optimum_gen_hpu.tools.estimate.loads import ENGINE, GENERATE, Lengths, Load

from .spec import Comparison, Scenario

# For each metric: the estimate's figure, and its factor.
_FIGURES = {"tokens/s": ("tokens_per_s", 1), "ms/step": ("per_token_s", 1000), "ms": ("first_token_s", 1000)}


class _Question(NamedTuple):
    model: str
    card: str
    mode: str
    loop: str
    lengths: list[tuple[int, int]]
    sampler: str
    metric: str


def estimate_for(args: argparse.Namespace, scenario: Scenario, row: Comparison) -> dict[str, object] | None:
    """Return `value`, `low` and `high`, or an `error`. Only a card's plain loads have an estimate."""
    subject = scenario.entries[0]
    is_plain = subject.trial in (ENGINE, GENERATE)
    if row["emulated"] is not False or not is_plain or scenario.metric not in _FIGURES:
        return None
    card = row["contenders"][0]["device"].lower()
    if card not in CARDS or not args.bf16:
        return {"error": "it needs --bf16, and a Gaudi 2 or 3"}
    load = subject.arguments
    lengths = list(zip(map(len, load["prompts"]), load["lengths"], strict=True))
    sampler = "penalties" if load.get("sampling") else "greedy"
    mode = row["contenders"][0]["mode"]
    question = _Question(row["model"], card, mode, subject.trial, lengths, sampler, scenario.metric)
    done = subprocess.run(
        [sys.executable, "-m", __name__],
        input=json.dumps(question),
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        return {"error": done.stderr.strip().rpartition("\n")[2]}
    return json.loads(done.stdout)


def _answer(question: _Question) -> dict[str, float]:
    start_emulator(question.mode)
    from transformers import AutoConfig

    from optimum_gen_hpu.tools.estimate.report import price
    from optimum_gen_hpu.tools.estimate.setup import Setup, count_work

    from .worker.contender import SLOTS

    lengths = [Lengths(*each) for each in question.lengths]
    context = sum(map(max, zip(*lengths, strict=True)))
    load = Load(lengths, min(SLOTS, len(lengths)), context, sampler=question.sampler)
    setup = Setup(AutoConfig.from_pretrained(question.model), question.card, loop=question.loop)
    estimate = price(setup, count_work(setup, load))
    name, factor = _FIGURES[question.metric]
    low, high = estimate.ranges[name]
    return {"value": factor * getattr(estimate, name), "low": factor * low, "high": factor * high}


if __name__ == "__main__":
    print(json.dumps(_answer(_Question(*json.load(sys.stdin)))))
