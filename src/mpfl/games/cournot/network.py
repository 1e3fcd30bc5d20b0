"""The transmission network of a MATPOWER case, in the DC approximation."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from mpfl.errors import InputError
from mpfl.games.cournot.matpower import COLUMNS, ISOLATED, Case
from mpfl.text import counted, some

if TYPE_CHECKING:
    from scipy.sparse import csc_array
    from scipy.sparse.linalg import SuperLU


@dataclass(frozen=True)
class Network:
    """The buses that some load can be reached from, and the lines in service between them."""

    buses: np.ndarray
    """Their numbers."""
    load: np.ndarray
    """Each bus's PD, or 0 if that is negative."""
    island: np.ndarray
    """A label that buses share if lines join them."""
    ends: np.ndarray
    """For each line, the positions of the bus that it runs from and of the one that it runs to."""
    reactance: np.ndarray
    """Times the tap ratio."""
    limit: np.ndarray
    cut_off: np.ndarray
    """The numbers of the case's other buses."""
    notes: list[str] = field(default_factory=list)

    def __getstate__(self) -> dict[str, object]:
        """Without the factors, which cannot be pickled."""
        return {name: value for name, value in vars(self).items() if name != "_factors"}

    @property
    def share(self) -> np.ndarray:
        """Each bus's share of the load."""
        return self.load / self.load.sum()

    @cached_property
    def lines(self) -> list[str]:
        """Names such as `101-102`, and `101-102 (2)` for a second line between the same buses."""
        names, seen = [], Counter[str]()
        for first, second in self.buses[self.ends].tolist():
            seen[name := f"{first}-{second}"] += 1
            names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
        return names

    @cached_property
    def references(self) -> np.ndarray:
        """The position of each island's bus with the most load."""
        order = np.argsort(-self.load, kind="stable")
        return order[np.unique(self.island[order], return_index=True)[1]]

    def flows(self, fed: np.ndarray) -> np.ndarray:
        """By day, line and hour, from what is fed in by day, bus and hour. A reference bus takes what is left over."""
        sides = np.zeros((self._system.shape[0], len(fed), fed.shape[2]))
        sides[len(self.ends) :] = np.delete(fed, self.references, axis=1).swapaxes(0, 1)
        return (
            self._solve(sides.reshape(len(sides), fed[:, 0].size))[: len(self.ends)]
            .reshape(-1, *sides.shape[1:])
            .swapaxes(0, 1)
        )

    def rows(self, lines: np.ndarray) -> np.ndarray:
        """For each unit that a bus feeds in: each island's surplus, and then the flow on each of these lines."""
        factors = self._by_bus(np.arange(len(self.ends))[:, None] == lines).T
        factors[np.abs(factors) < 1e-13] = 0  # rounding, where no power flows
        return np.vstack([self.island[self.references, None] == self.island, factors])

    def charges(self, lines: np.ndarray, prices: np.ndarray) -> np.ndarray:
        """By day, bus and hour, from the prices of `rows(lines)` by day, row and hour."""
        islands, by_line = len(self.references), np.zeros((len(self.ends), len(prices), prices.shape[2]))
        by_line[lines] = prices[:, islands:].swapaxes(0, 1)
        charges = self._by_bus(by_line.reshape(len(by_line), prices[:, 0].size)).reshape(-1, *by_line.shape[1:])
        return charges.swapaxes(0, 1) + prices[:, np.unique(self.island, return_inverse=True)[1]]

    def _by_bus(self, weights: np.ndarray) -> np.ndarray:
        """For each column of weights on the lines, their weighted flow for each unit that a bus feeds in."""
        solved = self._solve(np.pad(weights.astype(float), ((0, self._system.shape[0] - len(weights)), (0, 0))))
        by_bus = np.zeros((len(self.buses), weights.shape[1]))
        by_bus[np.delete(np.arange(len(self.buses)), self.references)] = solved[len(weights) :]
        return by_bus

    def _solve(self, sides: np.ndarray) -> np.ndarray:
        return self._factors.solve(sides) if sides.size else sides

    @cached_property
    def _system(self) -> "csc_array":
        """Kirchhoff's laws, in flows and then angles. In this form a line may have no reactance."""
        from scipy import sparse

        count = len(self.ends)
        entries = np.tile([1.0, -1.0], count), (np.arange(count).repeat(2), self.ends.ravel())
        incidence = sparse.csc_array(entries, shape=(count, len(self.buses)))
        incidence = incidence[:, np.delete(np.arange(len(self.buses)), self.references)]
        drops = sparse.diags_array(-self.reactance / (np.abs(self.reactance).max(initial=0) or 1))
        return sparse.block_array([[drops, incidence], [incidence.T, None]], format="csc")

    @cached_property
    def _factors(self) -> "SuperLU":
        from scipy.sparse.linalg import splu

        try:
            return splu(self._system)
        except RuntimeError:
            raise InputError("The network has a loop without reactance, so its flows are not determined.") from None

    def positions(self, numbers: np.ndarray) -> np.ndarray:
        """Where the buses of these numbers stand."""
        order = np.argsort(self.buses)
        return order[np.searchsorted(self.buses, numbers, sorter=order)]

    def as_case(self) -> str:
        """A case that reads back as this network, and holds nothing else: no generator and no cost."""
        kinds = np.repeat([1, ISOLATED], [len(self.buses), len(self.cut_off)])
        numbers, load = np.append(self.buses, self.cut_off), np.append(self.load, 0 * self.cut_off)
        first, second = self.buses[self.ends].T
        bus = {"BUS_I": numbers, "BUS_TYPE": kinds, "PD": load}
        branch = {"F_BUS": first, "T_BUS": second, "BR_X": self.reactance, "BR_STATUS": np.ones_like(first)}
        branch["RATE_A"] = np.where(np.isinf(self.limit), 0, self.limit)
        return "function mpc = network\nmpc.version = '2';\n" + _matrix("bus", bus) + _matrix("branch", branch)


def _matrix(name: str, columns: dict[str, np.ndarray]) -> str:
    values = np.zeros((len(next(iter(columns.values()))), 13))
    for column, entries in columns.items():
        values[:, COLUMNS[name][column] - 1] = entries
    rows = (" ".join(repr(value).removesuffix(".0") for value in row) + ";\n" for row in values.tolist())
    return f"mpc.{name} = [\n{''.join(rows)}];\n"


def read_network(case: Case) -> Network:
    """The case's `mpc.bus` and `mpc.branch`."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    case.require_plain("bus", "branch")
    numbers, demand = case.column("bus", "BUS_I"), case.column("bus", "PD")
    case.require("bus", "BUS_I", (numbers % 1 == 0) & (np.abs(numbers) < 1e15), "it is not a whole number")
    connected = case.column("bus", "BUS_TYPE") != ISOLATED
    ends = np.column_stack([case.bus_rows("branch", "F_BUS"), case.bus_rows("branch", "T_BUS")])
    in_service = (case.column("branch", "BR_STATUS") > 0) & connected[ends].all(axis=1) & (ends[:, 0] != ends[:, 1])
    tap, rating = case.column("branch", "TAP"), case.column("branch", "RATE_A")
    reactance = case.column("branch", "BR_X") * np.where(tap == 0, 1, tap)
    case.require("branch", "RATE_A", rating >= 0, "a limit must not be negative")

    links = coo_array((np.ones(in_service.sum()), tuple(ends[in_service].T)), shape=(len(numbers),) * 2)
    island = connected_components(links, directed=False)[1]
    load = np.maximum(demand, 0) * connected
    kept = np.isin(island, island[load > 0])
    if not kept.any():
        raise InputError(f"{case.path} has no bus with PD above 0, so the load has no place.")
    used = in_service & kept[ends[:, 0]]

    cut_off, shifts = numbers[~kept].astype(int), np.count_nonzero(case.column("branch", "SHIFT")[used])
    remarks: list[tuple[Any, str, str]] = [
        (len(cut_off), "bus", "left out {} isolated or cut off from all load: " + some(cut_off.tolist())),
        (np.count_nonzero(~in_service), "line", "left out {} out of service"),
        (len(case.rows("dcline")), "DC link", "left out {}"),
        (shifts, "transformer", "the phase shift of {} is taken as zero"),
        (np.count_nonzero(demand[kept] < 0), "bus", "the negative PD of {} is taken as zero"),
    ]
    return Network(
        numbers[kept].astype(int),
        load[kept],
        island[kept],
        (np.cumsum(kept) - 1)[ends[used]],
        reactance[used],
        np.where(rating == 0, np.inf, rating)[used],
        cut_off,
        [f"{case.path}: {remark.format(counted(int(count), noun))}." for count, noun, remark in remarks if count],
    )
