"""The results as a chart."""

from pathlib import Path
from typing import cast

from . import markdown
from .spec import Comparison


def draw_chart(rows: list[Comparison], path: Path) -> None:
    """Draw one bar for each row: our ratio to the best rival."""
    from matplotlib.figure import Figure

    rows = [row for row in rows if row["contenders"][0].get("ratio")]
    if not rows:
        path.unlink(missing_ok=True)
        return
    figure = Figure(figsize=(11, 1.5 + 0.5 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for y, row in enumerate(rows):
        ours = row["contenders"][0]
        ratio = cast(float, ours["ratio"])
        power = 1 if row["more_is_better"] else -1
        ends = [ratio * (end / ours["median"]) ** power for end in (ours["min"], ours["max"])]
        # Bars start at parity, because a logarithmic axis has no zero.
        axes.barh(y, ratio - 1, left=1, height=0.6, color="#2a7f9e" if ratio >= 1 else "#d9822b")
        axes.plot(ends, [y, y], color="black", linewidth=1)
        axes.text(1.01, y, markdown.ratio(ours), transform=axes.get_yaxis_transform(), va="center")
    axes.set_yticks(range(len(rows)), [_label(row) for row in rows], fontsize=8)
    axes.invert_yaxis()
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xlabel("Times better than the best rival. The thin line is the range of our rounds.")
    figure.suptitle(markdown.EMULATED if any(row["emulated"] for row in rows) else markdown.place(rows[0]))
    figure.savefig(path, dpi=110)


def _label(row: Comparison) -> str:
    return f"{row['name']}, {markdown.model_name(row)}, {markdown.place(row)}\nagainst {row['against']}"
