"""The rows of results.json: how one is made from measurements, and the folder that keeps them."""

import argparse
import datetime
import json
import os
import platform
import re
import statistics
from pathlib import Path

from optimum_gen_hpu.errors import Notices, UsageError
from optimum_gen_hpu.tools.loading import uses_card

from . import chart, markdown
from .spec import Comparison, Entry, EntryOutcome, Measurement, Scenario, Standing, Target


def summarize(scenario: Scenario, outcomes: dict[str, EntryOutcome]) -> Comparison:
    lines = [_line(scenario, entry, outcomes[entry.label]) for entry in scenario.entries]
    target = scenario.target
    subject = lines[0]
    measured = [line for line in lines if "median" in line]
    rivals = [line for line in measured if line["role"] == "rival"]
    choose = max if scenario.more_is_better else min
    best = choose(rivals, key=lambda line: line["median"], default=None)
    for line in measured:
        if best is not None:
            line["ratio"] = _ratio(line["median"], best["median"], scenario.more_is_better)
        if target and target.kind == "growth" and line.get("ratio"):
            line["growth"] = 1 / line["ratio"]
        if scenario.same_tokens and "median" in subject:
            line["tokens"] = _agreement(
                outcomes[line["label"]].samples, outcomes[subject["label"]].samples[0]
            )
    return {
        "title": scenario.title,
        "metric": scenario.metric,
        "more_is_better": scenario.more_is_better,
        "emulated": subject.get("emulated"),
        "against": best and best["label"],
        "absent": [line["label"] for line in lines if line["role"] == "rival" and "error" in line],
        "tokens_differ": [line["label"] for line in lines if line.get("tokens") not in (None, "same")],
        "target": target and str(target),
        "target_ratio": target and target.least_ratio,
        "verdict": _verdict(target, subject),
        "contenders": lines,
    }


def _line(scenario: Scenario, entry: Entry, outcome: EntryOutcome) -> Standing:
    line = {"label": entry.label, "role": entry.role, **outcome.about}
    if outcome.error is not None:
        return {**line, "error": outcome.error}
    values = [sample[scenario.metric] for sample in outcome.samples]
    samples = [{key: value for key, value in s.items() if key != "tokens"} for s in outcome.samples]
    spread = {"median": statistics.median(values), "min": min(values), "max": max(values)}
    return {**line, **spread, "samples": samples}


def _ratio(value: float, rival: float, more_is_better: bool) -> float | None:
    above, below = (value, rival) if more_is_better else (rival, value)
    return above / below if below > 0 else None


def _agreement(samples: list[Measurement], reference: Measurement) -> str | None:
    """Every round is held against the subject's first."""
    if "tokens" not in reference or "tokens" not in samples[0]:
        return None
    for sample in samples:
        pairs = list(zip(sample["tokens"], reference["tokens"], strict=True))
        if places := [_first_difference(*pair) for pair in pairs if pair[0] != pair[1]]:
            return f"{len(places)} of {len(pairs)} differ, from token {min(places) + 1}"
    return "same"


def _first_difference(one: list[int], other: list[int]) -> int:
    shared = min(len(one), len(other))
    return next((i for i in range(shared) if one[i] != other[i]), shared)


def _verdict(target: Target | None, subject: Standing) -> str:
    if "error" in subject:
        return "not measured"
    if target is None:
        return "no target"
    if target.least_ratio is not None:
        if subject.get("ratio") is None:
            return "not measured"
        return "met" if subject["ratio"] >= target.least_ratio else "missed"
    value = subject["median"]
    met = value <= target.bound if target.kind == "at most" else value < target.bound
    return "met" if met else "missed"


class ResultsFolder:
    def __init__(self, args: argparse.Namespace) -> None:
        self._folder: Path = args.output_dir
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(
                f"--output_dir: cannot make the folder {self._folder}: {error.strerror}"
            ) from None
        self._file = self._folder / "results.json"
        self._notices = Notices()
        self.rows = self._earlier_rows()
        self.faults: list[str] = []
        self._bf16: bool = args.bf16
        self._run = {
            "started": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
            "processor": _processor(),
            "cores": len(os.sched_getaffinity(0)),
            "interleaved": not uses_card(args.device),
            "flags": {name: value for name, value in vars(args).items() if name != "output_dir"},
        }

    def add(self, row: Comparison) -> None:
        """Unless it failed, it replaces the row of its name and model whole: no ratio spans two runs."""
        failed = "error" in row["contenders"][0]
        kept = [old for old in self.rows if (old["name"], old["model"]) != (row["name"], row["model"])]
        if not failed or len(kept) == len(self.rows):
            self.rows = [*kept, {**row, "run": self._run}]
        # In 16 bits, close logits round differently from one implementation to the next.
        if failed or (row["tokens_differ"] and not self._bf16):
            self.faults.append(row["name"] + (" (tokens differ)" if row["tokens_differ"] else ""))
        partial = self._file.with_suffix(".partial")
        partial.write_text(json.dumps({"rows": self.rows}, indent=2) + "\n")
        partial.replace(self._file)
        (self._folder / "results.md").write_text(markdown.document(self.rows), "utf-8", "surrogateescape")
        try:
            chart.draw(self.rows, self._folder / "chart.png")
        except ImportError:
            self._notices.say("there is no chart without matplotlib: install the `bench` extra.")

    def _earlier_rows(self) -> list[Comparison]:
        if not self._file.exists():
            return []
        try:
            return list(json.loads(self._file.read_bytes())["rows"])
        except (ValueError, KeyError, TypeError):
            raise UsageError(f"--output_dir: {self._file} was not written by this command") from None


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.machine()
