"""The results as Markdown tables, and as a chart."""

from pathlib import Path
from typing import cast

from .spec import Comparison, Standing

EMULATED = "Emulated on the CPU: timings and memory figures say nothing about a Gaudi."


def document(rows: list[Comparison]) -> str:
    return "\n".join(["# Benchmark\n", summary(rows), *map(section, rows)])


def summary(rows: list[Comparison]) -> str:
    header = ["Scenario", "Model", "Ran on", "Ours", "Times better", "Than", "Notes"]
    notice = f"{EMULATED}\n\n" if any(row["emulated"] for row in rows) else ""
    return notice + _table(header, [_summary_cells(row) for row in rows])


def section(row: Comparison) -> str:
    header = ["Contender", f"Median, {row['metric']}", "Range", "Rounds", "Times better", "Greedy tokens"]
    table = _table(header, [_cells(line) for line in row["contenders"]])
    heading = f"## {row['name']}: {row['title']} ({_model_name(row)}, {_place(row)})"
    return f"{heading}\n\n{table}\n{_modelled(row)}The scenario took {row['wall_s']} s.\n"


def _modelled(row: Comparison) -> str:
    estimate = row.get("estimate")
    if estimate is None:
        return ""
    if "error" in estimate:
        return f"No estimate: {estimate['error']}. "
    value, low, high = (number(estimate[name]) for name in ("value", "low", "high"))
    measured = row["contenders"][0].get("median")
    beside = "" if measured is None else f", against {number(measured)} measured"
    return f"Ours is modelled at {value} {row['metric']} ({low} to {high}){beside}. "


def _place(row: Comparison) -> str:
    if row["emulated"] is None:
        return "not run"
    ours = row["contenders"][0]
    # One table may hold rows of several runs, so each row names its settings.
    threads = f"{ours['threads']} threads" if row["emulated"] and "threads" in ours else None
    settings = [ours.get("dtype", "").removeprefix("torch."), ours.get("mode"), threads]
    return ", ".join(["emulated" if row["emulated"] else ours["device"], *filter(None, settings)])


def _model_name(row: Comparison) -> str:
    return Path(row["model"]).name


def _notes(row: Comparison) -> str:
    notes = ["ours did not run"] if "error" in row["contenders"][0] else []
    notes += [f"without {', '.join(row['absent'])}"] if row["absent"] else []
    notes += [f"tokens differ: {', '.join(row['tokens_differ'])}"] if row["tokens_differ"] else []
    return "; ".join(notes)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def _summary_cells(row: Comparison) -> list[str]:
    ours = row["contenders"][0]
    value = f"{number(ours['median'])} {row['metric']}".removesuffix(" count") if "median" in ours else ""
    return [
        row["title"],
        _model_name(row),
        _place(row),
        value,
        _ratio(ours),
        row["against"] or "",
        _notes(row),
    ]


def _cells(line: Standing) -> list[str]:
    if "error" in line:
        return [line["label"], f"did not run: {line['error']}".replace("|", "/"), "", "", "", ""]
    rounds = len(line["samples"])
    spread = f"{number(line['min'])} to {number(line['max'])}" if rounds > 1 else ""
    return [
        line["label"],
        number(line["median"]),
        spread,
        str(rounds),
        _ratio(line),
        line.get("tokens") or "",
    ]


def _ratio(line: Standing) -> str:
    return "" if line.get("ratio") is None else f"{line['ratio']:.2f}x"


def _table(header: list[str], lines: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [header, ["---"] * len(header), *lines])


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
        times = cast(float, ours["ratio"])
        power = 1 if row["more_is_better"] else -1
        ends = [times * (end / ours["median"]) ** power for end in (ours["min"], ours["max"])]
        # Bars start at parity, because a logarithmic axis has no zero.
        axes.barh(y, times - 1, left=1, height=0.6, color="#2a7f9e" if times >= 1 else "#d9822b")
        axes.plot(ends, [y, y], color="black", linewidth=1)
        axes.text(1.01, y, _ratio(ours), transform=axes.get_yaxis_transform(), va="center")
    axes.set_yticks(range(len(rows)), [_label(row) for row in rows], fontsize=8)
    axes.invert_yaxis()
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xlabel("Times better than the best rival. The thin line is the range of our rounds.")
    figure.suptitle(EMULATED if any(row["emulated"] for row in rows) else _place(rows[0]))
    figure.savefig(path, dpi=110)


def _label(row: Comparison) -> str:
    return f"{row['name']}, {_model_name(row)}, {_place(row)}\nagainst {row['against']}"
