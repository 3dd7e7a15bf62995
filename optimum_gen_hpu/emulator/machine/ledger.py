"""Where in a script the counted events happened."""

import os
import sys
from collections import Counter, defaultdict

_SHOWN = 10
_SECTIONS = {
    "captures": "Graph captures",
    "recompilations": "Recompilations (each compilation after a line's first)",
    "syncs": "Host syncs",
    "fallbacks": "CPU fallbacks, going by the emulator's op table",
    "float64": "float64, which a Gaudi computes as float32",
    "unreliable": "Ops that are sometimes wrong on a Gaudi",
}


class Ledger:
    """Counts by "file:line". The kinds are the fields of `Counters` and the sections of the summary."""

    def __init__(self, tolerant: bool = True) -> None:
        # Whether fallbacks, float64 and unreliable ops are noted here, and not refused.
        self.tolerant = tolerant
        self._lines: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def note(self, kind: str, line: str, amount: int = 1) -> None:
        self._lines[kind][line] += amount

    def by_line(self, kind: str) -> dict[str, int]:
        """Most frequent first. "recompilations" is derived from "compilations"."""
        if kind == "recompilations":
            return {line: count - 1 for line, count in self.by_line("compilations").items() if count > 1}
        if kind not in {*_SECTIONS, "replays", "blocking_syncs", "compilations", "ops_compiled"}:
            raise ValueError(f"the emulator counts nothing named {kind!r}")
        return dict(self._lines[kind].most_common())

    def total(self, kind: str) -> int:
        return sum(self.by_line(kind).values())

    def summary(self) -> str:
        total = self.total
        lines = [
            "Emulated on the CPU: timings and memory figures say nothing about a Gaudi.",
            f"captures: {total('captures')}, replays: {total('replays')}, "
            f"compilations: {total('compilations')}, recompilations: {total('recompilations')}, "
            f"host syncs: {total('syncs')} ({total('blocking_syncs')} blocking)",
        ]
        for kind, title in _SECTIONS.items():
            lines += _section(title, self.by_line(kind))
        return "\n".join(lines)


def _section(title: str, counts: dict[str, int]) -> list[str]:
    rows = [f"{count:>8}  {_shorten(line)}" for line, count in list(counts.items())[:_SHOWN]]
    if rest := list(counts.values())[_SHOWN:]:
        rows.append(f"{sum(rest):>8}  on {len(rest)} other lines")
    return ["", f"{title}:", *rows] if rows else []


def _shorten(line: str) -> str:
    """Relative to the folder that the file is imported from."""
    folders = [folder + os.sep for folder in sys.path if folder and line.startswith(folder + os.sep)]
    return line.removeprefix(max(folders, key=len, default=""))
