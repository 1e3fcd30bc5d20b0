"""The matrices of a MATPOWER case, and its generators."""

import re
from itertools import islice

import numpy as np

from mpfl.errors import InputError
from mpfl.games.cournot.units import Grouping, Units
from mpfl.storage.inputs import read_text
from mpfl.storage.tables.grids import MAX_BYTES
from mpfl.storage.tables.spec import TableSpec
from mpfl.text import counted, some

# Counted from 1, as in MATPOWER's manual.
COLUMNS = {
    "bus": {"BUS_I": 1, "BUS_TYPE": 2, "PD": 3, "BUS_AREA": 7, "ZONE": 11},
    "gen": {"GEN_BUS": 1, "GEN_STATUS": 8, "PMAX": 9, "PMIN": 10, "RAMP_AGC": 17, "RAMP_10": 18, "RAMP_30": 19},
    "branch": {"F_BUS": 1, "T_BUS": 2, "BR_X": 4, "RATE_A": 6, "TAP": 9, "SHIFT": 10, "BR_STATUS": 11},
    "gencost": {"MODEL": 1, "STARTUP": 2, "SHUTDOWN": 3, "NCOST": 4},
}
ISOLATED = 4
_PIECEWISE, _POLYNOMIAL = 1, 2
_LIMITS = ("PMAX", "PMIN", "RATE_A")


class Case:
    """A case file. Only the values that are asked for need to be plain numbers."""

    def __init__(self, spec: TableSpec) -> None:
        self.path = spec.path
        self._text = _without_comments(read_text(spec.path, max_bytes=MAX_BYTES, encoding=spec.encoding))
        self._rows: dict[str, list[list[str]]] = {}

    def require_plain(self, *matrices: str) -> None:
        """Refuse a file that goes on to change these matrices, since its code is not run."""
        for matrix in matrices:
            if later := list(islice(re.finditer(rf"mpc\.{matrix}[ \t]*[(=]", self._text), 1, 2)):
                line = self._text.count("\n", 0, later[0].start()) + 1
                fix = "Write the case out with savecase."
                raise InputError(f"{self.path}, line {line} changes mpc.{matrix} with code. {fix}")

    def rows(self, matrix: str) -> list[list[str]]:
        """The matrix as words, with no rows if the case lacks it."""
        if matrix not in self._rows:
            found = re.search(rf"mpc\.{matrix}\s*=\s*\[([^][]*)\][ \t]*(;|$)", self._text, re.MULTILINE)
            lines = re.sub(r"\.\.\..*\n?|,", " ", found[1] if found else "").replace(" / ", "/")
            rows = [row for line in re.split("[;\n]", lines) if (row := line.split())]
            for number, row in enumerate(rows, start=1):
                if len(row) != len(rows[0]):
                    sizes = f"has {len(row)} values, and row 1 has {len(rows[0])}"
                    raise InputError(f"{self.path}, mpc.{matrix} row {number} {sizes}.")
            self._rows[matrix] = rows
        return self._rows[matrix]

    def column(self, matrix: str, name: str) -> np.ndarray:
        """One column, by its name in MATPOWER. Only a limit may be infinite."""
        rows, position = self.rows(matrix), COLUMNS[matrix][name]
        if not rows:
            raise InputError(f"{self.path} has no matrix mpc.{matrix}. It must be a MATPOWER case of version 2.")
        if len(rows[0]) < position:
            raise InputError(f"{self.path}, mpc.{matrix} lacks {name}, which is column {position}.")
        values = np.array([self.number(matrix, row, words[position - 1]) for row, words in enumerate(rows)])
        self.require(matrix, name, np.isfinite(values) | (np.isinf(values) & (name in _LIMITS)), "it is not finite")
        return values

    def number(self, matrix: str, row: int, word: str) -> float:
        """A number, `Inf`, or a fraction such as `50/3`."""
        top, slash, bottom = word.partition("/")
        try:
            return float(top) / (float(bottom) if slash else 1)
        except (ValueError, ZeroDivisionError):
            raise InputError(f"{self.path}, mpc.{matrix} row {row + 1}: {word[:60]!r} is not a number.") from None

    def require(self, matrix: str, name: str, holds: np.ndarray, problem: str) -> None:
        """Refuse the first row where `holds` is false."""
        if not holds.all():
            raise InputError(f"{self.path}, mpc.{matrix} row {holds.argmin() + 1}, column {name}: {problem}.")

    def bus_rows(self, matrix: str, name: str) -> np.ndarray:
        """The row of `mpc.bus` that each entry of a column of bus numbers names."""
        numbers, named = self.column("bus", "BUS_I"), self.column(matrix, name)
        row_of = {number: row for row, number in enumerate(numbers.tolist())}
        last = np.array([row_of[number] for number in numbers.tolist()])
        self.require("bus", "BUS_I", last == np.arange(len(numbers)), "a later row has the same number")
        rows = np.array([row_of.get(number, -1) for number in named.tolist()])
        self.require(matrix, name, rows >= 0, f"mpc.bus has no bus {named[rows.argmin()]:.0f}")
        return rows


def read_generators(case: Case, grouping: Grouping) -> tuple[Units, list[str]]:
    """The generators that can run, with one owner for each group, and the names of those that cannot.

    A generator is named after its row in `mpc.gen`: `gen-1`, `gen-2` and so on. If its cost is piecewise linear, each
    segment is a unit: `gen-1#1`, `gen-1#2`.
    """
    case.require_plain("gen", "gencost")
    buses, most = case.column("gen", "GEN_BUS"), case.column("gen", "PMAX")
    names = np.array([f"gen-{row}" for row in range(1, len(most) + 1)], dtype=object)
    costs = len(case.column("gencost", "NCOST"))
    if costs not in (len(names), 2 * len(names)):  # a second half prices reactive power
        raise InputError(f"{case.path} has {len(names)} rows in mpc.gen but {costs} in mpc.gencost.")

    in_service = (case.column("gen", "GEN_STATUS") > 0) & (most > 0)
    isolated = in_service & (_at_own_bus(case, "BUS_TYPE") == ISOLATED if case.rows("bus") else False)
    running = in_service & ~isolated
    if not running.any():
        raise InputError(f"{case.path} has no generator in service.")
    notes = [
        f"{case.path}: left out {counted(which.sum(), 'generator')} {why}: {some(names[which].tolist())}."
        for which, why in ((~in_service, "out of service or without capacity"), (isolated, "on isolated buses"))
        if which.any()
    ]

    segments = {row: _segments(case, row, most[row]) for row in np.flatnonzero(running).tolist()}
    rows = np.repeat(list(segments), [len(own) for own in segments.values()])
    parts = [f"#{part + 1}" * (len(own) > 1) for own in segments.values() for part in range(len(own))]
    capacity, cost, cost_slope = np.concatenate(list(segments.values())).T
    owners = names
    if grouping != "unit":
        groups = _at_own_bus(case, {"area": "BUS_AREA", "zone": "ZONE", "bus": "BUS_I"}[grouping])
        owners = np.array([f"{grouping}-{group:.0f}" for group in groups], dtype=object)
    units = Units(
        owner=owners[rows],
        unit=names[rows] + np.array(parts, dtype=object),
        bus=buses[rows].astype(int),
        capacity=capacity,
        cost=cost,
        cost_slope=cost_slope,
        part_of=names[rows] if any(parts) else None,
        measures={"power": "MW", "price": "$/MWh"},
        notes=notes + _unused(case, running),
    )
    return units, names[~running].tolist()


def _at_own_bus(case: Case, name: str) -> np.ndarray:
    return case.column("bus", name)[case.bus_rows("gen", "GEN_BUS")]


def _unused(case: Case, running: np.ndarray) -> list[str]:
    """Notes on what a case says of the running generators beyond their capacity and cost."""

    def having(matrix: str, *names: str) -> int:
        rows = [case.rows(matrix)[row] for row in np.flatnonzero(running)]
        words = [[word for name in names for word in row[COLUMNS[matrix][name] - 1 :][:1]] for row in rows]
        return sum(any(word.strip("+-0.") for word in own) for own in words)

    unused = {
        "the minimum output (PMIN) of {} is taken as zero": having("gen", "PMIN"),
        "the ramp rates of {} are not used": having("gen", "RAMP_AGC", "RAMP_10", "RAMP_30"),
        "the costs of starting and stopping {} are not used": having("gencost", "STARTUP", "SHUTDOWN"),
    }
    return [f"{case.path}: {note.format(counted(count, 'generator'))}." for note, count in unused.items() if count]


def _segments(case: Case, row: int, capacity: float) -> np.ndarray:
    """Rows of capacity, cost and cost slope. The cost of making nothing does not move the equilibrium."""
    place = f"{case.path}, mpc.gencost row {row + 1}"
    model, _, _, count, *listed = [case.number("gencost", row, word) for word in case.rows("gencost")[row]]
    if model not in (_PIECEWISE, _POLYNOMIAL):
        raise InputError(f"{place}, column MODEL: {model:g} is neither 1, piecewise linear, nor 2, a polynomial.")
    needed = 2 * count if model == _PIECEWISE else count
    if not 0 <= needed <= len(listed) or count % 1:
        raise InputError(f"{place}, column NCOST: {needed:g} numbers are announced and {len(listed)} follow.")
    numbers = np.array(listed[: int(needed)])

    if model == _POLYNOMIAL:
        *higher, quadratic, linear, _ = [0.0, 0.0, 0.0, *numbers]
        if any(higher) or quadratic < 0 or not np.isfinite([quadratic, linear]).all():
            raise InputError(f"{place}: the cost must be a finite, convex polynomial of degree 2 at most.")
        return np.array([[capacity, linear, 2 * quadratic]])

    outputs, costs = numbers.reshape(-1, 2).T
    if count < 2 or not np.isfinite(numbers).all() or (np.diff(outputs) <= 0).any():
        raise InputError(f"{place}: a piecewise-linear cost needs two or more finite points, with rising outputs.")
    slopes = np.diff(costs) / np.diff(outputs)
    # Points are printed to a few digits, so a straight line may seem to bend.
    if (falls := np.diff(slopes) < -1e-4 * np.abs(slopes[1:])).any():
        at = falls.argmax()
        fall = f"falls from {slopes[at]:g} to {slopes[at + 1]:g} at an output of {outputs[at + 1]:g}"
        raise InputError(f"{place}: the cost must be convex, but its slope {fall}.")
    # As in MATPOWER, the first and the last segment run on beyond their points.
    widths = np.diff(np.clip([0, *outputs[1:-1], np.inf], 0, capacity))
    return np.column_stack([widths, slopes, np.zeros_like(slopes)])[widths > 0]


def _without_comments(text: str) -> str:
    """The same lines, less what follows a `%` and what stands between lines of `%{` and `%}`."""
    lines, depth = [], 0
    for line in text.split("\n"):
        depth = max(0, depth + {"%{": 1, "%}": -1}.get(line.strip(), 0))
        lines.append("" if depth else line.partition("%")[0])
    return "\n".join(lines)
