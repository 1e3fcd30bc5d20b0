"""How the hosted players act on the others and the others on them, on flat vectors."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mpfl.game.observation import Sum
from mpfl.game.population import count_of, entries_of
from mpfl.game.shape import Shape
from mpfl.local.hosted import Hosted
from mpfl.local.owners import Owners
from mpfl.oracles.jax.functions import Function, Functions


class Sensitivity(NamedTuple):
    """The derivatives of what the players give out, with a column for each of their coordinates."""

    seen: sparse.csr_array
    """Of what the others observe of them, joined in player order."""
    usage: sparse.csr_array
    """Of their usage of the shared constraints, added up."""


class Coupling:
    """What the server announces is the *observation*: the total for `Sum` and `Mean`, these players' own weighted sums
    for `Neighbors`, and otherwise the joint strategy.
    """

    def __init__(self, hosted: Hosted) -> None:
        roster, indices = hosted.roster, hosted.indices
        self.roster, self._indices, count = roster, indices, len(indices)
        sizes = roster.sizes[indices]
        self._size = int(sizes.sum())
        self.is_summed = isinstance(roster.observe, Sum)
        self.divisor = roster.observe.divisor(len(roster)) if isinstance(roster.observe, Sum) else 1
        width = 0 if roster.total is None else roster.total.size
        self.seen_owners = Owners.of(sizes if roster.view.complete else np.full(count, width))
        self.others_owners = Owners.of(roster.dimension - sizes) if roster.view.complete else self.seen_owners

        self._functions = None
        if roster.contributions is not None:
            starts = np.cumsum(sizes) - sizes
            listed = [
                Function(int(indices[place]), int(starts[place]), each.contribution or _itself, count_of(each))
                for place, each in entries_of(hosted.players)
            ]
            self._functions = Functions(roster, listed, self._size, "its contribution")
        self.is_linear = self._functions is None or self._functions.is_linear
        self._sensitivity: Sensitivity | None = None

    def contributions(self, x: np.ndarray) -> np.ndarray:
        """Joined in player order."""
        values = x if self._functions is None else self._functions.values(x)
        return values if self.roster.axis is None else self.over_axis @ values

    def total(self, x: np.ndarray) -> np.ndarray:
        """The sum of these players' contributions."""
        return self.contributions(x).reshape(len(self._indices), -1).sum(0)

    def seen(self, x: np.ndarray) -> np.ndarray:
        """What the others observe of each player, joined in player order."""
        return x if self.roster.view.complete else self.contributions(x)

    def usage(self, x: np.ndarray) -> np.ndarray:
        """These players' usage of the shared constraints, added up."""
        shared = self.roster.shared
        if shared is None:
            return np.zeros(0)
        return self._on_own @ x + (shared.on_total @ self.total(x) if shared.on_total.nnz else 0.0)

    def others(self, observation: np.ndarray, seen: np.ndarray | float) -> np.ndarray:
        """Each player's `others`, joined. It is linear, so it also turns changes of its arguments into their change."""
        if self.is_summed:
            return (np.tile(observation, len(self._indices)) - seen) / self.divisor
        return observation[self._not_own] if self.roster.view.complete else observation

    def sensitivity(self, x: np.ndarray) -> Sensitivity:
        if self._sensitivity is None or not self.is_linear:
            identity, shared = sparse.eye_array(self._size, format="csr"), self.roster.shared
            jacobian = identity if self._functions is None else self._functions.jacobian(x)
            jacobian = jacobian if self.roster.axis is None else self.over_axis @ jacobian
            usage = self._on_own
            if shared is not None and shared.on_total.nnz:
                usage = usage + sparse.kron(np.ones((1, len(self._indices))), shared.on_total, "csr") @ jacobian
            self._sensitivity = Sensitivity(identity if self.roster.view.complete else jacobian, usage)
        return self._sensitivity

    def charges(self, x: np.ndarray, prices: np.ndarray, owners: Owners) -> np.ndarray:
        """What each player pays for its usage at these prices."""
        paid = owners.sum(x * (prices @ self._on_own))
        if self.roster.shared is None or not self.roster.shared.on_total.nnz:
            return paid
        return paid + self.contributions(x).reshape(len(paid), -1) @ (prices @ self.roster.shared.on_total)

    def curvature(self, x: np.ndarray, prices: np.ndarray) -> sparse.csr_array | None:
        """The Hessian of those charges, or `None` if they are linear."""
        shared = self.roster.shared
        if self._functions is None or shared is None or not shared.on_total.nnz:
            return None
        weights = np.tile(prices @ shared.on_total, len(self._indices))
        return self._functions.hessian(x, weights if self.roster.axis is None else weights @ self.over_axis)

    @cached_property
    def _on_own(self) -> sparse.csr_array:
        shared, first = self.roster.shared, self.roster.starts[self._indices[0]]
        return sparse.csr_array((0, self._size)) if shared is None else shared.on_joint[:, first : first + self._size]

    @cached_property
    def _not_own(self) -> np.ndarray:
        owners, indices = self.others_owners, self._indices
        places = owners.places()
        return places + owners.spread(self.roster.sizes[indices]) * (
            places >= owners.spread(self.roster.starts[indices])
        )

    @cached_property
    def over_axis(self) -> sparse.csr_array:
        """Sums each contribution over the observation's axis."""
        roster = self.roster
        assert roster.total is not None
        width, shapes = roster.total.size, [(roster.contributions or roster.shapes)[i] for i in self._indices]

        def targets(shape: Shape) -> np.ndarray:
            return shape.spread_rows(np.arange(width)[None], roster.axis)[0].astype(int)

        known = {shape: targets(shape) for shape in dict.fromkeys(shapes)}
        rows = np.concatenate([place * width + known[shape] for place, shape in enumerate(shapes)])
        return sparse.csr_array((np.ones(len(rows)), (rows, np.arange(len(rows)))), (len(shapes) * width, len(rows)))


def _itself(own: Any) -> Any:
    return own
