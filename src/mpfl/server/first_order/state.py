"""What the first-order server carries from round to round."""

import math
from dataclasses import dataclass, is_dataclass
from typing import Any

import numpy as np

from mpfl.local.first_order.history import History
from mpfl.local.first_order.work import Order
from mpfl.messages.message import Values
from mpfl.server.first_order.accuracy import Accuracy
from mpfl.server.first_order.coefficients import LeastSquares
from mpfl.snapshot import nest, part

FIRST_PATIENCE = 20
_SAFE_STEP = 0.45
"""The most that coupling/damping may be in an optimistic step. The proof needs less than ½."""


@dataclass
class State:
    point: np.ndarray
    """The contributions as the server gets them, the usage of the shared constraints and their prices, joined."""
    last_point: np.ndarray
    anchor: np.ndarray
    history: History
    fit: LeastSquares
    accuracy: Accuracy
    limit: float
    """The size beyond which the strategies have run away."""
    compliance: np.ndarray
    mean_metric: float = 1.0
    coupling: float = 2.0
    """L: how much a move changes the others' gradients, in the metric."""
    coupling_is_stale: bool = True
    safe_coupling: float = 0.0
    """The most that optimistic steps have shown, with the prices' share."""
    order: int = 0
    round: int = 0
    next_measure: int = 0
    best: float = math.inf
    """The least residual that acceleration has reached with this metric and damping."""
    idle: int = 0
    patience: int = FIRST_PATIENCE
    left: int = FIRST_PATIENCE
    """The rounds until acceleration gives way to optimistic steps, or they to acceleration."""
    jitter: float = 0.0
    """Positive if successive residuals of the optimistic steps differ by half their size, as noise does."""
    tests_feasibility: bool = False
    restarts: int = 0
    pushes: int = 0
    failed_distance: float = math.inf
    is_restarting: bool = False
    verdict: str = ""
    """The status to end with, once one more round has confirmed the metric."""
    status: str = ""

    @property
    def is_safe(self) -> bool:
        return Order.OPTIMISTIC in Order(self.order)

    @property
    def damping(self) -> float:
        return self.safe_coupling / _SAFE_STEP if self.is_safe else self.coupling / 2

    @property
    def price_metric(self) -> np.ndarray:
        """With it, the prices are coupled to the players about as strongly as these are to each other."""
        return self.compliance / max(self.coupling, 1.0) ** 2


def flatten(state: Any) -> Values:
    """The fields of nested dataclasses, copied."""
    saved: Values = {}
    for name, value in vars(state).items():
        if is_dataclass(value):
            saved |= nest(name, value.save() if isinstance(value, History) else flatten(value))
        else:
            saved[name] = np.array(value)
    return saved


def fill(state: Any, saved: Values) -> None:
    """The inverse of `flatten`, on a state of the same form."""
    for name, value in vars(state).items():
        inner = part(saved, name)
        if isinstance(value, History):
            value.restore(inner)
        elif inner:
            fill(value, inner)
        else:
            setattr(state, name, np.array(saved[name]) if isinstance(value, np.ndarray) else saved[name].item())
