"""The players' optimality conditions at an equilibrium, as equations, and their Jacobian.

The unknowns are the strategies, a multiplier for each binding item, the level of each kink, and the normal force of
each set that is known by its projection. The equations, in the same order, are

    gradient + prices·∇usage + Σ multiplier·∇item + normal = 0      item = 0 (or a piece = its level)
    Σ shares = 1                                                    x = Π(x + normal/γ)
"""

import numpy as np
from scipy import sparse

from mpfl.errors import NotDifferentiable
from mpfl.local.implicit.binding import RESOLUTION, Kinks, Model, Sides
from mpfl.local.implicit.multipliers import balance
from mpfl.oracles.sparsity import assemble

_MOST_STEPS = 20
"""The shares of nested kinks multiply each other, so it takes Newton's method to find them."""


class Conditions:
    """Linearises at once.

    Args:
        model: The players.
        x: Their strategies at the equilibrium.
        others: What they observe there.
        prices: Of the usage.
        duals: The multipliers of their SciPy constraints, joined, if the solver gave them.
        usual: The size of a coordinate in this game, for players whose own are all zero.
    """

    def __init__(
        self,
        model: Model,
        x: np.ndarray,
        others: np.ndarray,
        prices: np.ndarray,
        duals: np.ndarray | None,
        usual: float,
    ) -> None:
        sets, coupling, losses = self.model = model
        if not losses.affords_hessians:
            raise NotDifferentiable("it takes the losses' second derivatives, which are missing or too large to form")
        self.x, self.others, self.prices, owners = x, others, prices, sets.owners
        own = owners.mean(np.abs(x))
        self.length = np.abs(x) + owners.spread(np.where(own > 10 * RESOLUTION * usual, own, usual))

        jacobian = sets.jacobian(x)
        self.bounds = Sides.binding(x, sets.lower, sets.upper, self.length)
        self.rows = Sides.binding(sets.values(x), sets.row_lower, sets.row_upper, abs(jacobian) @ self.length)
        self.kinks = Kinks(losses, x, others, self.length)
        self._ends = np.cumsum([len(self.bounds.places), len(self.rows.places)])
        self._normals = sparse.vstack(
            [picking_of(self.bounds.places, len(x)), jacobian[self.rows.places]], format="csr"
        )
        self._projected = np.concatenate([np.zeros(0, int), *(each.coordinates.ravel() for each in sets.projections)])
        self._normal = np.zeros(len(self._projected))
        self.multipliers = np.r_[np.zeros(self._ends[1]), self.kinks.even_shares]

        hessian, cross = losses.hessians(x, others, self.kinks.smoothing(self._shares))
        self.sensitivity = coupling.sensitivity(x)
        terms = np.abs(self.kinks.evaluate(losses, others, self._shares)[0]) + abs(hessian) @ self.length
        terms += abs(cross) @ np.abs(others) + np.abs(prices) @ abs(self.sensitivity.usage)
        self.terms = np.where(
            terms > 0, terms + 1e-3 * owners.spread(owners.mean(terms * self.length)) / self.length, 1
        )
        """The size of what each coordinate's gradient is the balance of."""
        if not np.isfinite(self.terms).all():
            raise NotDifferentiable("a loss has no finite gradient at the equilibrium")
        self._stiffness = owners.spread(owners.mean(self.terms / self.length))[self._projected]
        self._linearise(*self._find_multipliers(duals))

    def residual(self, model: Model, others: np.ndarray) -> np.ndarray:
        """The equations of these players, or of slightly different ones, at the equilibrium's unknowns."""
        sets, x = model.sets, self.x
        stationarity, pieces, _ = self._stationarity(model, others)
        on_bounds, on_rows, _ = np.split(self.multipliers, self._ends)
        return np.concatenate(
            [
                stationarity,
                self.bounds.excess(x, sets.lower, sets.upper, on_bounds),
                self.rows.excess(sets.values(x), sets.row_lower, sets.row_upper, on_rows),
                pieces,
                np.zeros(self.kinks.sums.shape[0]),
                x[self._projected] - self._project(model)[0],
            ]
        )

    @property
    def _shares(self) -> np.ndarray:
        return self.multipliers[self._ends[1] :]

    @property
    def _row_multipliers(self) -> np.ndarray:
        every = np.zeros(len(self.model.sets.row_lower))
        every[self.rows.places] = self.multipliers[self._ends[0] : self._ends[1]]
        return every

    def _stationarity(self, model: Model, others: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        gradient, pieces, weights = self.kinks.evaluate(model.losses, others, self._shares)
        balance = gradient + self._row_multipliers @ model.sets.jacobian(self.x)
        balance += self.prices @ model.coupling.sensitivity(self.x).usage
        balance[self.bounds.places] += self.multipliers[: self._ends[0]]
        balance[self._projected] += self._normal
        return balance, pieces, weights

    def _find_multipliers(self, duals: np.ndarray | None) -> tuple[sparse.csr_array, ...]:
        """Sets them. Returns the items' gradients in the stationarity, and the pieces' two Jacobians."""
        sets, kinks, is_open = self.model.sets, self.kinks, np.ones(len(self.multipliers), bool)
        if duals is not None:  # the solver's lie well inside the range of those that would do
            given = np.full(len(sets.row_lower), np.nan)
            given[sets.duals(np.arange(len(given)))[0]] = duals
            rows = slice(*self._ends)
            self.multipliers[rows], is_open[rows] = (
                np.nan_to_num(given[self.rows.places]),
                np.isnan(given[self.rows.places]),
            )
        signs = np.r_[self.bounds.signs, self.rows.signs, np.ones(len(kinks.places))]
        scales = 1 / self.terms
        scales[self._projected] = 0.0  # their normal force balances anything
        sums = sparse.hstack([sparse.csr_array((kinks.sums.shape[0], self._ends[1])), kinks.sums])

        for _ in range(_MOST_STEPS if len(kinks.places) else 1):
            residual, _, weights = self._stationarity(self.model, self.others)
            in_own, in_others = kinks.jacobians(self.model.losses, self._shares)
            columns = sparse.vstack([self._normals, sparse.diags_array(weights) @ in_own], format="csr").T.tocsr()
            forces = np.sqrt((1 / self.terms**2) @ columns.power(2))
            equations = sparse.vstack([sparse.diags_array(scales) @ columns, sums], format="csr")
            units = np.r_[forces[: self._ends[1]], np.ones(len(kinks.places))]
            missing = np.r_[scales * residual, kinks.sums @ self._shares - 1]
            known = self.multipliers[is_open]
            self.multipliers[is_open] = balance(equations[:, is_open], missing, known, signs[is_open], units[is_open])
            if np.abs(self.multipliers[is_open] - known)[len(known) - len(kinks.places) :].max(initial=0.0) < 1e-10:
                break
        if len(self._projected):
            self._normal = -self._stationarity(self.model, self.others)[0][self._projected]
        forces[self._ends[1] :] = (
            kinks.sums @ forces[self._ends[1] :]
        ) @ kinks.sums  # a flat piece has none of its own
        # A multiplier is as exact as the point is.
        missed = np.abs(self.residual(self.model, self.others)[: len(self.x) + self._ends[1]])
        noise = (missed / np.r_[self.terms, abs(self._normals) @ self.length + 1e-300]).max()
        if noise > 1e3 * RESOLUTION:
            raise NotDifferentiable(f"its conditions hold only to {noise:.0e}. Solve with a smaller tol")
        self._is_weak = (signs != 0) & (signs * self.multipliers * forces <= np.clip(100 * noise, 1e-9, RESOLUTION))
        return columns, in_own, in_others

    def _project(self, model: Model, nudge: np.ndarray | float = 0.0) -> tuple[np.ndarray, sparse.csr_array]:
        """Π(x + normal/γ), and its Jacobian."""
        point, nearest, jacobians = self.x + nudge, [np.zeros(0)], list[np.ndarray]()
        point[self._projected] += self._normal / self._stiffness
        for stacked in model.sets.projections:
            found, blocks = model.sets.projection_derivatives(stacked, point[stacked.coordinates])
            nearest.append(found.ravel())
            jacobians.extend(np.where(np.isfinite(blocks).all((1, 2), keepdims=True), blocks, np.eye(blocks.shape[1])))
        parts = list(map(sparse.coo_array, jacobians))
        return np.concatenate(nearest), sparse.block_diag(parts, "csr") if parts else sparse.csr_array((0, 0))

    def _linearise(self, columns: sparse.csr_array, in_own: sparse.csr_array, in_others: sparse.csr_array) -> None:
        (sets, coupling, losses), x, kinks = self.model, self.x, self.kinks
        hessian, cross = losses.hessians(x, self.others, kinks.smoothing(self._shares))
        for more in (sets.hessian(x, self._row_multipliers), coupling.curvature(x, self.prices)):
            hessian = hessian if more is None else hessian + more
        picking, slope = picking_of(self._projected, len(x)), self._project(self.model)[1]
        items, levels = len(self.multipliers), kinks.sums.shape[0]
        sums = sparse.hstack([sparse.csr_array((levels, self._ends[1])), kinks.sums], format="csr")
        self.matrix = sparse.block_array(
            [
                [hessian, columns, None, picking.T],
                [sparse.vstack([self._normals, in_own]), None, -sums.T, None],
                [None, sums, sparse.csr_array((levels, levels)), None],
                [picking - slope @ picking, None, None, -slope @ sparse.diags_array(1 / self._stiffness)],
            ],
            format="csr",
        )
        """The Jacobian of the equations in the unknowns."""
        size, rest = self.matrix.shape[0], levels + len(self._projected)
        blank = [sparse.csr_array((count, len(self.others))) for count in (self._ends[1], rest)]
        self.cross = sparse.vstack([cross, blank[0], in_others, blank[1]], format="csr")
        """Their Jacobian in `others`."""
        self.strategies = sparse.eye_array(len(x), size, format="csr")
        """Picks the strategies from the unknowns."""
        self.is_weak = np.r_[np.zeros(len(x), bool), self._is_weak, np.zeros(rest, bool)]
        """For each equation, whether it is of an item that binds at no price."""
        self.sizes = abs(self.matrix[:, : len(x)]) @ self.length + abs(self.cross) @ np.abs(self.others)
        """Of each equation's terms."""
        self.sizes[: len(x)] = self.terms
        self.owners = np.r_[
            sets.owners.index,
            sets.owners.index[self.bounds.places],
            sets.row_owners.index[self.rows.places],
            losses.piece_owners[kinks.places],
        ][: len(x) + items]
        """The player of each strategy's and item's equation."""
        self.at_an_edge = np.zeros(0, int)
        """The players whose projection has no derivative here."""
        if len(self._projected):
            nudge = 10 * RESOLUTION * self.length * np.random.default_rng(0).choice([-1, 1], len(x))
            jump = abs(self._project(self.model, nudge)[1] - self._project(self.model, -nudge)[1]).sum(axis=1)
            self.at_an_edge = sets.owners.index[self._projected[jump > 0.1]]


def picking_of(places: np.ndarray, size: int) -> sparse.csr_array:
    return assemble([(np.ones(len(places)), np.arange(len(places)), places)], (len(places), size))
