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

from . import report
from .spec import Comparison, Entry, EntryOutcome, Measurement, Scenario, Standing


def summarize(
    name: str, model: str, scenario: Scenario, outcomes: dict[str, EntryOutcome], wall_s: float
) -> Comparison:
    lines = [_line(scenario, entry, outcomes[entry.label]) for entry in scenario.entries]
    subject = lines[0]
    measured = [line for line in lines if "median" in line]
    rivals = [line for line in measured if line["role"] == "rival"]
    choose = max if scenario.more_is_better else min
    best = choose(rivals, key=lambda line: line["median"], default=None)
    for line in measured:
        if best is not None:
            line["ratio"] = _ratio(line["median"], best["median"], scenario.more_is_better)
        if scenario.same_tokens and "median" in subject:
            line["tokens"] = _agreement(outcomes[line["label"]].rounds, outcomes[subject["label"]].rounds[0])
    return {
        "name": name,
        "model": model,
        "title": scenario.title,
        "metric": scenario.metric,
        "more_is_better": scenario.more_is_better,
        "emulated": subject.get("emulated"),
        "against": best["label"] if best else None,
        "absent": [line["label"] for line in lines if line["role"] == "rival" and "error" in line],
        "tokens_differ": [line["label"] for line in lines if line.get("tokens") not in (None, "same")],
        "contenders": lines,
        "wall_s": wall_s,
    }


def _line(scenario: Scenario, entry: Entry, outcome: EntryOutcome) -> Standing:
    line: Standing = {"label": entry.label, "role": entry.role, **outcome.about}
    if outcome.error is not None:
        return {**line, "error": outcome.error}
    values = [each[scenario.metric] for each in outcome.rounds]
    return {
        **line,
        "median": statistics.median(values),
        "min": min(values),
        "max": max(values),
        "samples": [
            {key: value for key, value in each.items() if key != "tokens"} for each in outcome.rounds
        ],
    }


def _ratio(value: float, rival: float, more_is_better: bool) -> float | None:
    above, below = (value, rival) if more_is_better else (rival, value)
    return above / below if below > 0 else None


def _agreement(rounds: list[Measurement], reference: Measurement) -> str | None:
    """Compare the tokens of every round with those of the subject's first round."""
    if "tokens" not in reference or "tokens" not in rounds[0]:
        return None
    for each in rounds:
        pairs = list(zip(each["tokens"], reference["tokens"], strict=True))
        if places := [_first_difference(*pair) for pair in pairs if pair[0] != pair[1]]:
            return f"{len(places)} of {len(pairs)} differ, from token {min(places) + 1}"
    return "same"


def _first_difference(one: list[int], other: list[int]) -> int:
    shared = min(len(one), len(other))
    return next((i for i in range(shared) if one[i] != other[i]), shared)


class ResultsFolder:
    """The output folder. It is rewritten after each scenario, so that an interrupted run loses only one."""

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
        self._run: dict[str, object] = {
            "started": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
            "processor": _processor(),
            "cores": len(os.sched_getaffinity(0)),
            "interleaved": not uses_card(args.device),
            "flags": {name: value for name, value in vars(args).items() if name != "output_dir"},
        }

    def add(self, row: Comparison) -> None:
        """Replace the whole row of this name and model, so that no ratio spans two runs.

        A row in which our side failed does not replace an earlier one.
        """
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
        (self._folder / "results.md").write_text(report.document(self.rows), "utf-8", "surrogateescape")
        try:
            report.draw_chart(self.rows, self._folder / "chart.png")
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
