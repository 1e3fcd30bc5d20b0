"""Timing, and the table of targets that every benchmark prints."""

import time
from dataclasses import dataclass

from rich.console import Console
from rich.table import Table


def best_seconds(action, repeats=3, clock=time.perf_counter):
    """The shortest of several timings, which is the one least disturbed by other work on the machine."""
    timings = []
    for _ in range(repeats):
        began = clock()
        action()
        timings.append(clock() - began)
    return min(timings)


@dataclass(frozen=True)
class Target:
    """A measured figure, and the bound that it should keep."""

    name: str
    measured: float
    at_least: float | None = None
    at_most: float | None = None
    detail: str = ""

    @property
    def met(self):
        return (self.at_least is None or self.measured >= self.at_least) and (
            self.at_most is None or self.measured <= self.at_most
        )


def print_table(title, columns, rows):
    table = Table(*columns, title=title, title_justify="left")
    for row in rows:
        table.add_row(*map(str, row))
    Console(width=150, markup=False).print(table)


def report(title, targets):
    """Print the targets. Returns the exit status: 0 if all are met."""

    def row(target):
        bound = f"≥ {target.at_least:g}" if target.at_most is None else f"≤ {target.at_most:g}"
        return target.name, f"{target.measured:.3g}", bound, "met" if target.met else "NOT MET", target.detail

    print_table(title, ["Figure", "Measured", "Target", "", "Detail"], map(row, targets))
    return int(not all(target.met for target in targets))
