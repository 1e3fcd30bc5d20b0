"""The record of a run, with a row for each round."""

import numpy as np

from mpfl.rounds.engine import Rows

COSTS = "bits_up", "bits_down", "oracle_calls"


class History:
    """Its first row is the start's. A reading that some rounds lack is NaN there."""

    def __init__(self, rows: Rows) -> None:
        self._stretches: list[Rows] = []
        self.rounds, self.bits, self.most_bits_down = -1, 0, 0
        self.first_distance = float(rows.get("squared_distance", [np.nan])[0])
        self.add(rows)

    @staticmethod
    def at_start(readings: dict[str, float]) -> "History":
        first = dict.fromkeys(COSTS, 0) | {"residual": 1.0} | readings
        return History({name: np.array([value]) for name, value in first.items()})

    def add(self, rows: Rows) -> None:
        self._stretches.append(rows)
        up, down = rows["bits_up"].tolist(), rows["bits_down"].tolist()  # NumPy is slow to add up a single row
        self.rounds += len(up)
        self.bits += int(sum(up) + sum(down))
        self.most_bits_down = max(self.most_bits_down, int(max(down)))

    def latest(self) -> dict[str, float]:
        """The last round's row."""
        return {name: column[-1].item() for name, column in self._stretches[-1].items()}

    def rows(self) -> Rows:
        names = dict.fromkeys(name for rows in self._stretches for name in rows)
        columns = {
            name: [rows[name] if name in rows else np.full(len(rows["bits_up"]), np.nan) for rows in self._stretches]
            for name in names
        }
        self._stretches = [{name: np.concatenate(pieces) for name, pieces in columns.items()}]
        return self._stretches[0]

    def columns(self) -> dict[str, np.ndarray]:
        """As `Result.history` has them."""
        rows = {name: column.copy() for name, column in self.rows().items()}
        rows["residual"][0] = rows["residual"][min(1, self.rounds)]  # the first increments were made at the start
        if (distances := rows.pop("squared_distance", None)) is not None:
            rows["error"] = distances / (distances[0] or 1.0)
        up, down, calls = map(rows.pop, COSTS)
        costs = {"round": np.arange(self.rounds + 1), "bits": np.cumsum(up + down), "oracle_calls": np.cumsum(calls)}
        return costs | rows
