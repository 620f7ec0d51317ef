"""What the benchmarks share: where muster and its peers are, and the tables of docs/performance.md."""

import math
import os
import statistics
from collections.abc import Iterable
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
MUSTER = str(REPOSITORY / "bin/muster")
BEDS = Path(os.environ.get("MUSTER_TESTBEDS") or Path.home() / ".cache/muster-testbeds")
ENV = os.environ | {
    "MUSTER_BIN": MUSTER,
    "PYTHONPATH": str(REPOSITORY / "python"),
    "PYTHONDONTWRITEBYTECODE": "",  # the peers' packages are compiled, as an installed muster is
    "RES_OPTIONS": "attempts:0",  # torch looks up every address, and must not wait for a name server
    "GLOO_SOCKET_IFNAME": "lo",
}

Times = dict[str, list[float]]  # each contender's seconds, round by round


def duration(seconds: float) -> str:
    if seconds == math.inf:
        return "not reached"
    scale, unit = next(
        (scale, unit)
        for scale, unit in ((1, "s"), (1e3, "ms"), (1e6, "µs"))
        if seconds * scale >= 0.9995 or unit == "µs"
    )
    return f"{digits(seconds * scale, 3)} {unit}"


def digits(number: float, count: int) -> str:
    return f"{number:.{max(0, count - 1 - math.floor(math.log10(number)))}f}"


def size(count: int) -> str:
    unit, name = next(
        (unit, name) for unit, name in ((1 << 20, "MiB"), (1 << 10, "KiB"), (1, "B")) if count % unit == 0
    )
    return f"{count // unit} {name}"


def line(cells: Iterable[object]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def head(title: str, *columns: str) -> None:
    print()
    line([title, *columns])
    line(["---", *["--:"] * len(columns)])


def ratio_and_range(ratios: list[float]) -> tuple[str, str]:
    ratio = statistics.median(ratios)
    low, high = (f"{end:.2g}" if end < 1 else f"{end:.2f}" for end in (min(ratios), max(ratios)))
    return f"{ratio:.2g}" if ratio < 0.1 else f"{ratio:.2f}", f"{low}-{high} ({len(ratios)})"


class Comparison:
    """A table of muster beside its peers, printed row by row."""

    def __init__(self, title: str, peers: Iterable[str]) -> None:
        self.names = ["muster", *peers]
        head(title, *self.names, "Ratio", "Range (rounds)", "Goal")

    def row(self, case: str, times: Times, goal: float | None = None) -> None:
        """The ratio is the median of muster's time over a peer's in the same round, for the peer that does best.

        The goal is the highest ratio that will do.
        """
        medians = {name: statistics.median(own) for name, own in times.items()}
        ratios = {
            name: [ours / theirs for ours, theirs in zip(times["muster"], own, strict=True)]
            for name, own in times.items()
            if name != "muster"
        }
        best = max(ratios, key=lambda name: statistics.median(ratios[name]))
        ratio = statistics.median(ratios[best])
        wish = "" if goal is None else f"{goal:g}"
        if goal is not None and ratio > goal:
            wish += ", missed"
        cells = [duration(medians[name]) if name in times else "" for name in self.names]
        line([case, *cells, *ratio_and_range(ratios[best]), wish])
