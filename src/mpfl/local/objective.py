"""What each hosted player minimises while the others stand still."""

from dataclasses import dataclass

import numpy as np

from mpfl.local.coupling import Coupling
from mpfl.local.losses import Losses
from mpfl.local.owners import Owners


@dataclass(frozen=True)
class OwnObjective:
    """loss(x; others) + prices·usage(x) + ½ Σ weight·(x − center)², on flat vectors. Any of the terms may be absent."""

    owners: Owners
    losses: Losses | None = None
    others: np.ndarray = None  # type: ignore[assignment]
    coupling: Coupling | None = None
    prices: np.ndarray = None  # type: ignore[assignment]
    weight: np.ndarray | None = None
    center: np.ndarray | float = 0.0

    @property
    def is_priced(self) -> bool:
        return self.coupling is not None and len(self.prices) > 0

    @property
    def is_quadratic(self) -> np.ndarray:
        """For each player."""
        is_linear = self.coupling is None or self.coupling.is_linear or not self.is_priced
        return (np.ones(self.owners.players, bool) if self.losses is None else self.losses.is_quadratic) & is_linear

    def evaluate(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each player's value, which is NaN unless its gradient is finite, and the gradients."""
        value, gradient = self.loss(x)
        if self.coupling is not None and self.is_priced:
            value = value + self.coupling.charges(x, self.prices, self.owners)
        if self.weight is not None:
            value = value + self.owners.sum(self.weight * (x - self.center) ** 2) / 2
        return value, gradient + self.force(x)

    def loss(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same for the first term alone."""
        if self.losses is None:
            return np.zeros(self.owners.players), np.zeros_like(x)
        value, gradient = self.losses.evaluate(x, self.others)
        return np.where(self.owners.any(~np.isfinite(gradient)) & (value > -np.inf), np.nan, value), gradient

    def force(self, x: np.ndarray) -> np.ndarray:
        """The gradient of the other terms."""
        force = np.zeros_like(x) if self.weight is None else self.weight * (x - self.center)
        if self.coupling is not None and self.is_priced:
            force += self.prices @ self.coupling.sensitivity(x).usage
        return force
