"""Puts the tables that `make bench` printed into docs/performance.md, and draws its chart from that page.

Usage: publish.py [OUTPUT...]. It needs matplotlib, which the `peers` test bed has.
"""

import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from figures import REPOSITORY

PAGE = REPOSITORY / "docs/performance.md"
TABLE = re.compile(r"^\| (.*?) \|.*\n(?:\|.*\n)+", re.MULTILINE)  # its first cell is its name
AHEAD, BEHIND = "#2b7bba", "#d9772b"


def update(page: str, output: str) -> str:
    tables = {table[1]: table[0] for table in TABLE.finditer(output)}
    page = TABLE.sub(lambda old: tables.pop(old[1], old[0]), page)
    if tables:
        sys.exit(f"{PAGE} has no place for: {', '.join(tables)}")
    return page


def ratios(page: str) -> list[tuple[str, float]]:
    """The rows that have a goal."""
    found = []
    for table in TABLE.finditer(page):
        head, _, *body = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table[0].splitlines())
        for row in (dict(zip(head, cells, strict=True)) for cells in body):
            if "Ratio" in row and row["Goal"] and "muster" in head:  # the hook has no peer
                case = row[head[0]]
                found.append((f"{head[0]}: {case[0].lower()}{case[1:]}", float(row["Ratio"])))
    return found


def draw(rows: list[tuple[str, float]], path: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "muster", "font.size": 9})
    figure, axes = plt.subplots(figsize=(9, 0.8 + 0.21 * len(rows)), layout="constrained")
    names, values = zip(*rows, strict=True)
    colours = [AHEAD if value <= 1 else BEHIND for value in values]
    bars = axes.barh(names, [value - 1 for value in values], left=1, color=colours)
    axes.bar_label(bars, [f"{value:g}" for value in values], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(min(values) / 2, max(values) * 2), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel("muster's time over the best peer's: left of 1 is faster")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    page = update(PAGE.read_text(), "\n".join(Path(name).read_text() for name in sys.argv[1:]))
    PAGE.write_text(page)
    draw(ratios(page), PAGE.with_suffix(".svg"))
