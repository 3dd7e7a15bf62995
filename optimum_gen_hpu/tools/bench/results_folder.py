"""The output folder, rewritten after each scenario so that an interrupted run loses only one."""

import argparse
import datetime
import json
import os
import platform
import re
from pathlib import Path

from optimum_gen_hpu.errors import Notices, UsageError
from optimum_gen_hpu.tools.loading import uses_card

from . import chart, markdown
from .comparison import Comparison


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
            "interleaved": not uses_card(args),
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
