"""The processor time of each kind of redraw: `python -m explorers.timing [profile]`."""

import sys
import time
from collections.abc import Iterable
from statistics import median
from typing import Any

from explorers.display import Explorer
from explorers.morphing import Morphing
from explorers.runs import Runs
from explorers.splitting import Splitting


def report(
    name: str, explorer: Explorer, control: Any, values: Iterable, click: Any = None
) -> None:
    """Time the redraw after each of a control's `values`, or else a `click` that follows it."""
    seconds = []
    for value in values:
        start = time.process_time()
        control.value = value
        if click:
            start = time.process_time()
            explorer.redraw(click)
        seconds.append(time.process_time() - start)
    print(f"{name}: median {median(seconds):.2f} s, longest {max(seconds):.2f} s")


def main(profile: str = "paper") -> None:
    shares = [0.1, 0.3, 0.7, 0.8, 0.9]
    morphing = Morphing(profile)
    report("A height", morphing, morphing.heights[0], shares)
    for name, array in morphing.array.options.items():
        morphing.array.value = array
        report(f"The draw, {name}", morphing, morphing.draw, range(1, 6))
        report(f"Optimise, {name}", morphing, morphing.draw, range(1, 6), morphing.optimise)
        morphing.draw.value = 0
    splitting = Splitting(profile)
    report("A split", splitting, splitting.splits[0], shares)
    report("The blockage", splitting, splitting.blockage, range(10, 35, 5))
    report("Optimise the RIS", splitting, splitting.blockage, range(10, 35, 5), splitting.optimise)
    start = time.process_time()
    runs = Runs(profile)
    print(f"Reading the runs, once: {time.process_time() - start:.0f} s")
    report("The figure", runs, runs.figure, reversed(runs.figures))
    report("The metric", runs, runs.metric, reversed(runs.metric.options.values()))


if __name__ == "__main__":
    main(*sys.argv[1:])
