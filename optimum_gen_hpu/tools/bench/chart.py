"""One bar per comparison: our ratio to the best rival, with its range and its target."""

from pathlib import Path

from . import markdown
from .spec import Comparison

_COLOURS = {"met": "#2a7f9e", "missed": "#d9822b", "no target": "#a0a0a0"}


def draw(rows: list[Comparison], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in rows if row["contenders"][0].get("ratio")]
    if not rows:
        path.unlink(missing_ok=True)
        return
    figure = Figure(figsize=(11, 1.5 + 0.5 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for y, row in enumerate(rows):
        ours = row["contenders"][0]
        ratio = ours["ratio"]
        low, high = _range(row)
        # Bars start at parity, because a logarithmic axis has no zero.
        axes.barh(y, ratio - 1, left=1, height=0.6, color=_COLOURS[row["verdict"]])
        axes.plot([low, high], [y, y], color="black", linewidth=1)
        if row["target_ratio"]:
            axes.plot([row["target_ratio"]] * 2, [y - 0.4, y + 0.4], color="black", linewidth=2)
        text = f"{markdown.ratio(ours)}, {markdown.verdict(row)}"
        axes.text(1.01, y, text, transform=axes.get_yaxis_transform(), va="center")
    axes.set_yticks(range(len(rows)), [_label(row) for row in rows], fontsize=8)
    axes.invert_yaxis()
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xlabel("Times better. Upright mark: the target. Thin line: the range of our rounds.")
    figure.suptitle(markdown.EMULATED if any(row["emulated"] for row in rows) else markdown.place(rows[0]))
    figure.savefig(path, dpi=110)


def _range(row: Comparison) -> list[float]:
    ours = row["contenders"][0]
    power = 1 if row["more_is_better"] else -1
    return sorted(ours["ratio"] * (ours[end] / ours["median"]) ** power for end in ("min", "max"))


def _label(row: Comparison) -> str:
    return f"{row['name']}, {markdown.model_name(row)}, {markdown.place(row)}\nagainst {row['against']}"
