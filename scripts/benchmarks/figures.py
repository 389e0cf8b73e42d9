#!/usr/bin/env python3
"""Draw the README's chart, and rewrite the tables of docs/performance.md, from the CSV files in results/.

    python scripts/benchmarks/figures.py

The page gives the command that wrote each file. Each table stands below a line `<!-- NAME -->`.
"""

import csv
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

RESULTS = Path(__file__).with_name("results")
PAGE = Path(__file__).parents[2] / "docs" / "performance.md"
MODES = {"infer": "inference", "train": "training"}
COLOURS = {
    "eager PyTorch": "#c4c8cc",
    "torch.compile": "#e69f00",
    "convtune": "#74b9e7",
    "convtune, fused": "#0b5c9c",
}

Row = dict[str, Any]


def read(name: str) -> list[Row]:
    with (RESULTS / f"{name}.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    if any(row.get("correct") == "False" for row in rows):
        raise ValueError(f"{name}.csv has a wrong result, whose time must not be shown")
    return rows


def ratio(row: Row, above: str, below: str) -> float:
    return float(row[above]) / float(row[below])


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) + "\n"


def pivoted(corner: str, columns: Sequence[str], cells: dict[str, dict[str, str]]) -> str:
    rows = ([name, *(row.get(column, "") for column in columns)] for name, row in cells.items())
    return markdown([corner, *columns], rows)


def step_name(row: Row) -> str:
    return f"{row['model']}, {MODES[row['mode'].removesuffix('-compiled')]}"


def large_model_times_ms() -> dict[str, dict[str, float]]:
    """For each model and mode, the time of each side that was measured."""
    sides = (
        ("eager PyTorch", "large-models", "pytorch_ms"),
        ("torch.compile", "large-models-compiled", "pytorch_ms"),
        ("convtune", "large-models-enable-only", "convtune_ms"),
        ("convtune, fused", "large-models", "convtune_ms"),
    )
    times_ms: dict[str, dict[str, float]] = defaultdict(dict)
    for side, name, column in sides:
        for row in read(name):
            times_ms[step_name(row)][side] = float(row[column])
    return times_ms


def speedup(row: Row) -> float:
    return ratio(row, "pytorch_ms", "convtune_ms")


def large_models_table() -> str:
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    for step, times_ms in large_model_times_ms().items():
        cells[step] = {side: f"{time_ms:.1f} ms" for side, time_ms in times_ms.items()}
    return pivoted("Step", list(COLOURS), cells)


def models_table() -> str:
    columns = defaultdict(list)
    for name, heading in (("models", "`{mode}`, fused"), ("models-enable-only", "`{mode}`, not fused")):
        for row in read(name):
            columns[heading.format(**row)].append(row)
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    for heading, rows in columns.items():
        for row in rows:
            cells[row["model"]][heading] = f"{speedup(row):.2f}"
    cells["Geomean"] = {name: f"{geometric_mean(map(speedup, rows)):.2f}" for name, rows in columns.items()}
    return pivoted("Speed-up", list(columns), cells)


def summary_table(groups: dict[str, list[Row]], heading: str) -> str:
    """A line for each group of layers."""
    rows = []
    for name, layers in groups.items():
        speedups = [ratio(layer, "pytorch_us", "convtune_us") for layer in layers]
        floors = geometric_mean(ratio(layer, "convtune_us", "floor_us") for layer in layers)
        figures = geometric_mean(speedups), min(speedups), floors
        rows.append([name, str(len(layers)), *(f"{figure:.2f}" for figure in figures)])
    return markdown([heading, "Cases", "Speed-up, geomean", "Worst", "Time over the floor"], rows)


def norms_table() -> str:
    kinds = defaultdict(list)
    for row in read("norms"):
        kinds[re.split(r"[\d ]", row["case"])[0]].append(row)
    return summary_table(kinds, "Norm")


def suites_table() -> str:
    suites = defaultdict(list)
    for card in ("H200", "H100"):
        for row in read(f"layers-{card.lower()}"):
            suites[f"`{row['suite']}`, {card}"].append(row | {"pytorch_us": row["cudnn_us"]})
    return summary_table(suites, "Suite")


TABLES = {
    "large-models": large_models_table,
    "models": models_table,
    "norms": norms_table,
    "suites": suites_table,
}


def with_tables(page: str) -> str:
    for name, table in TABLES.items():
        page, count = re.subn(rf"(<!-- {name} -->\n)(\|.*\n)*", rf"\g<1>{table()}", page)
        if count != 1:
            raise ValueError(f"the page must have one line <!-- {name} -->")
    return page


def draw(path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.hashsalt": "convtune", "svg.fonttype": "none", "font.size": 10})
    steps = {step: times for step, times in large_model_times_ms().items() if "eager PyTorch" in times}
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes, width = figure.subplots(), 0.21
    for place, (side, colour) in enumerate(COLOURS.items()):
        centres = [index + (place - 1.5) * width for index in range(len(steps))]
        heights = [times["eager PyTorch"] / times[side] if side in times else 0 for times in steps.values()]
        bars = axes.bar(centres, heights, width, color=colour, label=side)
        axes.bar_label(bars, [f"{height:.1f}" if height else "" for height in heights], fontsize=9)
        for centre in (centre for centre, height in zip(centres, heights, strict=True) if not height):
            axes.text(centre, 0.06, "not measured", rotation=90, ha="center", fontsize=7, color="#666666")
    axes.set_xticks(range(len(steps)), [step.replace(", ", "\n") for step in steps], fontsize=9)
    axes.set_ylabel("Speed-up over eager PyTorch")
    axes.tick_params(bottom=False)
    axes.margins(x=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(COLOURS), frameon=False)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text()))
    draw(RESULTS / "speedup.svg")
