"""Play seeds, and say which promises they broke. It needs root."""

import argparse
import collections
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import REPOSITORY

from .lane import Lane
from .trial import GANG, GANG_PACKAGE


def seed_list(text):
    spans = [part.partition("-") for part in text.split(",")]
    return [seed for first, _, last in spans for seed in range(int(first), int(last or first) + 1)]


def main():
    parser = argparse.ArgumentParser("python -m chaos", description=__doc__)
    parser.add_argument("--seeds", type=seed_list, default="0-999", help="such as 0-99,512; one alone is shown in full")
    parser.add_argument("--parallel", type=int, default=6 * os.cpu_count(), help="seeds at once")
    parser.add_argument("--keep", type=Path, help="a folder for the histories of seeds that fail or are played again")
    args = parser.parse_args()
    if os.geteuid() != 0:
        parser.error("namespaces need root")
    for build in (
        ["make", "--silent", "build"],
        ["env", "CGO_ENABLED=0", "go", "build", "-o", GANG, f"./{GANG_PACKAGE}"],
    ):
        subprocess.run(build, cwd=REPOSITORY, check=True)
    if args.keep:
        args.keep.mkdir(parents=True, exist_ok=True)

    waiting, outcomes = iter(args.seeds), []

    def play_some():
        with Lane() as lane:
            for seed in waiting:
                outcomes.append(outcome := lane.play(seed))
                tell(outcome, len(args.seeds) == 1, args.keep)

    with ThreadPoolExecutor(args.parallel) as threads:
        for lane in [threads.submit(play_some) for _ in args.seeds[: args.parallel]]:
            lane.result()
    summarise(outcomes)
    return any(outcome["broken"] for outcome in outcomes)


def tell(outcome, in_full, keep):
    seed, broken, excused = outcome["seed"], outcome["broken"], outcome["excused"]
    if in_full:
        print(outcome["history"])
    if broken or excused:
        lines = [*broken, *(f"(played again) {finding}" for finding in excused[:-1])]
        job = ", ".join([outcome["scenario"], *outcome["features"]])
        print(f"seed {seed}: {job}; {', '.join(outcome['faults'])}", *lines, sep="\n  ", flush=True)
        if keep:
            (keep / f"{seed}.txt").write_text("\n".join([*broken, outcome["history"], *excused, ""]))


def summarise(outcomes):
    tables = {
        "Scenarios": [outcome["scenario"] for outcome in outcomes],
        "Features": [feature for outcome in outcomes for feature in outcome["features"]],
        "Faults that struck": [fault for outcome in outcomes for fault in outcome["faults"] or ["none"]],
        "Exit statuses": [str(status) for outcome in outcomes for status in outcome["statuses"]],
        "The client with a wrong secret": [fate for outcome in outcomes for fate in outcome["stranger"]],
    }
    for title, rows in tables.items():
        print(title, *(f"{count:6} {row}" for row, count in sorted(collections.Counter(rows).items())), sep="\n")
    failed, again = (sorted(o["seed"] for o in outcomes if o[key]) for key in ("broken", "excused"))
    print(f"{len(outcomes)} seeds, {len(again)} played again with longer timeouts, {len(failed)} failed", *failed)


sys.exit(main())
