"""Generators from a MATPOWER case. The network plays no part."""

import re
from itertools import islice
from pathlib import Path

import numpy as np
from matpowercaseframes.constants import COLUMNS
from matpowercaseframes.reader import parse_file

from mpfl.errors import InputError
from mpfl.games.cournot.units import Grouping, Units
from mpfl.storage.inputs import read_text
from mpfl.storage.tables.grids import MAX_BYTES
from mpfl.storage.tables.spec import TableSpec
from mpfl.text import counted, some

_POLYNOMIAL = 2


def read_case(spec: TableSpec, grouping: Grouping) -> tuple[Units, list[str]]:
    """The generators that can run, with one owner for each group, and the names of those that cannot.

    A unit is named after its row in `mpc.gen`: `gen-1`, `gen-2` and so on.
    """
    path = spec.path
    text = _without_comments(read_text(path, max_bytes=MAX_BYTES, encoding=spec.encoding))
    for matrix in ("gen", "gencost"):
        if later := list(islice(re.finditer(rf"mpc\.{matrix}[ \t]*[(=]", text), 1, 2)):
            line = text.count("\n", 0, later[0].start()) + 1
            raise InputError(f"{path}, line {line} changes mpc.{matrix} with code. Write the case out with savecase.")

    gen = _named(path, text, "gen", "GEN_BUS", "GEN_STATUS", "PMAX", "PMIN")
    names = np.array([f"gen-{row}" for row in range(1, len(gen["PMAX"]) + 1)], dtype=object)
    running = np.flatnonzero((gen["GEN_STATUS"] > 0) & (gen["PMAX"] > 0))
    costs = _matrix(path, text, "gencost", len(COLUMNS["gencost"]))
    if len(costs) not in (len(names), 2 * len(names)):  # a second half prices reactive power
        raise InputError(f"{path} has {len(names)} rows in mpc.gen but {len(costs)} in mpc.gencost.")
    if not len(running):
        raise InputError(f"{path} has no generator in service.")
    quadratic, linear = np.array([_coefficients(path, row, costs[row]) for row in running.tolist()]).T

    idle, notes = np.delete(names, running).tolist(), []
    if idle:
        notes.append(
            f"{path}: left out {counted(len(idle), 'generator')} out of service or without capacity: {some(idle)}."
        )
    if minimums := int(np.count_nonzero(gen["PMIN"][running])):
        notes.append(f"{path}: the minimum output (PMIN) of {counted(minimums, 'generator')} is taken as zero.")
    owners = names if grouping == "unit" else _groups(path, text, gen["GEN_BUS"], grouping)
    units = Units(owners[running], names[running], None, gen["PMAX"][running], linear, 2 * quadratic, notes=notes)
    return units, idle


def _without_comments(text: str) -> str:
    """The same lines, less what follows a `%` and what stands between lines of `%{` and `%}`."""
    lines, depth = [], 0
    for line in text.split("\n"):
        depth = max(0, depth + {"%{": 1, "%}": -1}.get(line.strip(), 0))
        lines.append("" if depth else line.partition("%")[0])
    return "\n".join(lines)


def _groups(path: Path, text: str, buses: np.ndarray, grouping: Grouping) -> np.ndarray:
    column = {"area": "BUS_AREA", "zone": "ZONE", "bus": "BUS_I"}[grouping]
    bus = _named(path, text, "bus", "BUS_I", column)
    group_of = dict(zip(bus["BUS_I"], bus[column], strict=True))
    for row, number in enumerate(buses, start=1):
        if number not in group_of:
            raise InputError(f"{path}, mpc.gen row {row}, column GEN_BUS: mpc.bus has no bus {number:.0f}.")
    return np.array([f"{grouping}-{group_of[number]:.0f}" for number in buses], dtype=object)


def _coefficients(path: Path, row: int, cost: list[float]) -> tuple[float, float]:
    """The quadratic and the linear coefficient. The constant does not move the equilibrium."""
    place = f"{path}, mpc.gencost row {row + 1}"
    model, _, _, count, *listed = cost
    if model != _POLYNOMIAL:
        raise InputError(f"{place}, column MODEL: the cost is not a polynomial. Fit a quadratic, and use a table.")
    if not 0 <= count <= len(listed):
        raise InputError(f"{place}, column NCOST: {count:g} coefficients are announced and {len(listed)} follow.")
    *higher, quadratic, linear, _ = [0.0, 0.0, 0.0, *listed[: int(count)]]
    if any(higher) or quadratic < 0 or not np.isfinite([quadratic, linear]).all():
        raise InputError(f"{place}: the cost must be a finite, convex polynomial of degree 2 at most.")
    return quadratic, linear


def _named(path: Path, text: str, matrix: str, *names: str) -> dict[str, np.ndarray]:
    positions = {name: COLUMNS[matrix].index(name) for name in names}
    rows = _matrix(path, text, matrix, max(positions.values()) + 1)
    columns = {name: np.array([row[position] for row in rows], dtype=float) for name, position in positions.items()}
    for name, column in columns.items():
        if not (finite := np.isfinite(column)).all():
            raise InputError(f"{path}, mpc.{matrix} row {finite.argmin() + 1}, column {name}: the value is not finite.")
    return columns


def _matrix(path: Path, text: str, matrix: str, width: int) -> list[list[float]]:
    found = re.search(rf"mpc\.{matrix}\s*=\s*\[([^][]*)\][ \t]*(;|$)", text, re.MULTILINE)
    # The parser takes each line for one row of values between spaces. MATLAB also has `;`, `,` and `...`.
    lines = re.sub(r"\.\.\..*\n?|,", " ", found[1] if found else "").replace(";", "\n")
    rows = parse_file(matrix, f"mpc.{matrix} = [{lines}];")
    if not rows:
        raise InputError(f"{path} has no matrix mpc.{matrix}. It must be a MATPOWER case of version 2, with costs.")
    for number, row in enumerate(rows, start=1):
        if words := [value for value in row if isinstance(value, str)]:
            raise InputError(f"{path}, mpc.{matrix} row {number}: {words[0]!r} is not a number.")
        if len(row) < width:
            raise InputError(f"{path}, mpc.{matrix} row {number} has {len(row)} values, and needs {width} or more.")
        if len(row) != len(rows[0]):
            raise InputError(f"{path}, mpc.{matrix} row {number} has {len(row)} values, and row 1 has {len(rows[0])}.")
    return rows
