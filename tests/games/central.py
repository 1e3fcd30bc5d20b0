"""Independent answers. Markets and fleets are potential games, so a QP solver finds their equilibria."""

from pathlib import Path

import clarabel
import numpy as np
import pytest
from scipy import sparse

SHARED = Path(__file__).parents[3] / "shared" / "data"


def needs_shared(name):
    return pytest.mark.skipif(not (SHARED / name).exists(), reason=f"../shared/data/{name} is absent")


def minimise(curvature, linear, totals, total_curvature, upper, *, equal=None, at_most=None):
    """min ½ Σ curvature·x² + linear·x + ½ Σ total_curvature·(totals @ x)² over 0 ≤ x ≤ upper, and `at_most`'s duals."""
    size, extra = len(linear), totals.shape[0]
    nothing = (sparse.csr_array((0, size)), np.zeros(0))
    equal, at_most = equal or nothing, at_most or nothing
    own = sparse.vstack([totals, equal[0], -sparse.eye_array(size), sparse.eye_array(size), at_most[0]])
    matrix = sparse.hstack([own, -sparse.eye_array(own.shape[0], extra)], format="csc")
    bounds = np.concatenate([np.zeros(extra), equal[1], np.zeros(size), upper, at_most[1]])
    cones = [clarabel.ZeroConeT(extra + len(equal[1])), clarabel.NonnegativeConeT(2 * size + len(at_most[1]))]
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = 1e-13
    hessian = sparse.diags_array(np.concatenate([curvature, total_curvature]), format="csc")
    found = clarabel.DefaultSolver(hessian, np.append(linear, np.zeros(extra)), matrix, bounds, cones, settings).solve()
    assert str(found.status) in ("Solved", "AlmostSolved")
    return np.array(found.x[:size]), np.array(found.z[len(bounds) - len(at_most[1]) :])


def market(units, load, reference_price, elasticity, cap=None, competitive=False):
    """Output by unit and hour, prices and the carbon price. `units` is a dict of columns, and `load` is days × 24."""
    by_hour = {name: np.repeat(np.asarray(column), 24) for name, column in units.items()}
    intercept = reference_price * (1 + 1 / elasticity)
    slope = np.mean(reference_price / (elasticity * np.asarray(load)), axis=0)
    owners = [] if competitive else [np.asarray(units["owner"]) == owner for owner in set(units["owner"])]
    groups = np.array([np.ones(len(units["owner"])), *owners], dtype=float)
    output, carbon = minimise(
        by_hour["cost_slope"],
        by_hour["cost"] - intercept,
        sparse.kron(sparse.csr_array(groups), sparse.eye_array(24)),
        np.tile(slope, len(groups)),
        by_hour["capacity"],
        at_most=None if cap is None else (sparse.csr_array(by_hour["emissions"][None]), [cap]),
    )
    output = output.reshape(-1, 24)
    return output, intercept - slope * output.sum(axis=0), carbon


def fleet(most, need, base_load, base_price, price_slope, wear, limit=None):
    """Charging by vehicle and hour, and the feeder's prices. `most` is vehicles × 24."""
    count = len(need)
    totals = sparse.kron(np.ones((1, count)), sparse.eye_array(24), format="csr")
    charge, prices = minimise(
        np.full(24 * count, price_slope + wear),
        np.tile(base_price + price_slope * base_load, count),
        totals,
        np.full(24, price_slope),
        most.ravel() + 1e-13,  # an interior-point method needs an interior
        equal=(sparse.kron(sparse.eye_array(count), np.ones((1, 24))), need),
        at_most=None if limit is None else (totals, limit - base_load),
    )
    return charge.reshape(count, 24), prices
