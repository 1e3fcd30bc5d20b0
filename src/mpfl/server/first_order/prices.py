"""The shared constraints as one more player, at the server, whose strategy is their prices."""

import numpy as np

from mpfl.game.shared import SharedConstraints


class Prices:
    """It is given the usage and a `metric` with an entry for each row. Without constraints, all of these are empty."""

    def __init__(self, shared: SharedConstraints | None) -> None:
        self._shared = shared
        self.rows, self.entries = (0, 0) if shared is None else (len(shared.lower), shared.size)

    def values(self, usage: np.ndarray) -> np.ndarray:
        """Of the rows."""
        return usage if self._shared is None else self._shared.linearise(usage)[0]

    def on_usage(self, prices: np.ndarray, usage: np.ndarray) -> np.ndarray:
        """What these prices of the rows charge for each entry of the usage."""
        return prices if self._shared is None else prices @ self._shared.linearise(usage)[1]

    def compliance(self, of_usage: np.ndarray, usage: np.ndarray) -> np.ndarray:
        """How far each row would answer to its own price, from how far each entry of the usage would."""
        if self._shared is None:
            return of_usage
        compliance = self._shared.linearise(usage)[1].power(2) @ of_usage
        return np.where(compliance > 0, compliance, 1.0)

    def respond(self, prices: np.ndarray, values: np.ndarray, metric: np.ndarray) -> np.ndarray:
        """Raise each price by its row's excess over the metric, or to zero if it would charge for the wrong bound."""
        if self._shared is None:
            return prices
        return prices + np.clip(-prices, (values - self._shared.upper) / metric, (values - self._shared.lower) / metric)

    def violation(self, usage: np.ndarray) -> np.ndarray:
        return usage if self._shared is None else self._shared.violation(usage)
