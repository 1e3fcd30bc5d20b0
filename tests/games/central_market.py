"""One day of a market as a central quadratic program for Clarabel, written without any of mpfl.

The equilibrium minimises the cost of production, plus slope/2 × each owner's squared sales, minus what consumers gain.
"""

from dataclasses import dataclass

import clarabel
import numpy as np
from scipy import sparse

HOURS = sparse.eye_array(24, format="csr")


@dataclass
class Grid:
    buses: list
    share: np.ndarray
    incidence: sparse.csr_array
    susceptance: np.ndarray
    limit: np.ndarray

    @classmethod
    def read(cls, path):
        from matpowercaseframes import CaseFrames

        case = CaseFrames(str(path), update_index=False)
        bus, branch = case.bus[case.bus.BUS_TYPE != 4], case.branch[case.branch.BR_STATUS > 0]
        buses = bus.BUS_I.astype(int).tolist()
        place, identity = {number: at for at, number in enumerate(buses)}, sparse.eye_array(len(buses), format="csr")
        incidence = identity[[place[each] for each in branch.F_BUS]] - identity[[place[each] for each in branch.T_BUS]]
        load, reactance = bus.PD.clip(lower=0).to_numpy(), branch.BR_X * branch.TAP.replace(0, 1)
        return cls(buses, load / load.sum(), incidence, 1 / reactance.to_numpy(), branch.RATE_A.to_numpy())


ONE_BUS = Grid([0], np.ones(1), sparse.csr_array((0, 1)), np.zeros(0), np.zeros(0))


def solve_day(
    units, load, reference_price, elasticity, *, stores=None, grid=ONE_BUS, available=1.0, cap=None, tax=0.0,
    competitive=False, tol=1e-11,
):  # fmt: skip
    """`units` and `stores` are dicts of columns, and `load` has 24 hours."""
    stores = dict.fromkeys(["owner", "bus", "power", "energy", "efficiency"], ()) if stores is None else stores
    units, stores = ({name: np.array(column) for name, column in table.items()} for table in (units, stores))
    intercept, slope = reference_price * (1 + 1 / elasticity), reference_price / (elasticity * np.asarray(load))
    owners, loaded = sorted({*units["owner"], *stores["owner"]}), np.flatnonzero(grid.share)
    count, buses, zeros = len(units["owner"]), len(grid.buses), np.zeros(len(units["owner"]))

    sizes = {"output": count, **dict.fromkeys(["draw", "deliver", "level"], len(stores["owner"]))}
    sizes |= {"sales": len(owners), "use": len(loaded), "angle": buses}
    pieces = np.split(np.arange(sum(sizes.values())), np.cumsum(list(sizes.values()))[:-1])
    pick = {
        name: sparse.eye_array(sum(sizes.values()), format="csr")[at] for name, at in zip(sizes, pieces, strict=True)
    }

    def summed(groups, column):
        def members(table):
            labels = table[column] if len(groups) > 1 else np.full(len(table["owner"]), groups[0])
            return sparse.csr_array(np.array([labels == group for group in groups], dtype=float))

        return members(units) @ pick["output"] + members(stores) @ (pick["deliver"] - pick["draw"])

    def hourly(matrix, hours=HOURS):
        return sparse.kron(matrix, hours, format="csr")

    surplus = summed(grid.buses, "bus") - sparse.eye_array(buses, format="csr")[:, loaded] @ pick["use"]
    flows = sparse.diags_array(grid.susceptance / 100) @ grid.incidence @ pick["angle"]
    gain = sparse.diags_array(stores["efficiency"].astype(float)) @ pick["draw"] - pick["deliver"]
    equal = [
        hourly(grid.incidence.T @ flows - surplus),
        hourly(pick["angle"][:1]),
        hourly(summed(owners, "owner") - pick["sales"]),
        hourly(pick["level"], HOURS[np.roll(np.arange(24), -1)] - HOURS) - hourly(gain),
    ]

    most = units["capacity"][:, None] * np.ones(24) * available
    ramp, limited = units.get("ramp", zeros + np.inf), grid.limit > 0
    ranges = [
        (hourly(pick["output"]), np.minimum(units.get("min_output", zeros)[:, None], most).ravel(), most.ravel()),
        (hourly(pick["output"], HOURS[1:] - HOURS[:-1]), -ramp.repeat(23), ramp.repeat(23)),
        *((hourly(pick[row]), 0, stores[size].repeat(24)) for row, size in _STORE_LIMITS.items()),
        (hourly(pick["use"]), 0, np.inf),
        (hourly(flows[limited]), -grid.limit[limited].repeat(24), grid.limit[limited].repeat(24)),
    ]
    rates = units.get("emissions", zeros)
    if cap is not None:
        ranges.append((hourly(sparse.csr_array(rates[None] @ pick["output"]), np.ones((1, 24))), -np.inf, cap))
    sides = [
        (sign * rows, sign * np.full(rows.shape[0], end))
        for rows, *ends in ranges
        for sign, end in zip((-1, 1), ends, strict=True)
    ]
    rows, bounds = sparse.vstack([rows for rows, _ in sides], format="csr"), np.concatenate([end for _, end in sides])
    rows, bounds = rows[np.isfinite(bounds)], bounds[np.isfinite(bounds)]

    def spread(name, values):
        return pick[name].T @ np.broadcast_to(values, (sizes[name], 24))

    curvature = spread("output", units.get("cost_slope", zeros)[:, None]) + spread(
        "use", slope / grid.share[loaded, None]
    )
    linear = spread("output", (units["cost"] + tax * rates)[:, None]) - spread("use", intercept)
    hessian = curvature + spread("sales", slope * (not competitive))

    settings = clarabel.DefaultSettings()
    settings.verbose, settings.max_threads = False, 1
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = tol
    matrix = sparse.vstack([*equal, rows], format="csc")
    matrix.eliminate_zeros()
    cones = [clarabel.ZeroConeT(matrix.shape[0] - len(bounds)), clarabel.NonnegativeConeT(len(bounds))]
    limits = np.append(np.zeros(matrix.shape[0] - len(bounds)), bounds)
    found = clarabel.DefaultSolver(
        sparse.diags_array(hessian.ravel(), format="csc"), linear.ravel(), matrix, limits, cones, settings
    ).solve()
    assert str(found.status) in ("Solved", "AlmostSolved"), found.status

    x, prices = np.reshape(found.x, (-1, 24)), np.reshape(found.z[: 24 * buses], (-1, 24))
    return {
        "price_by_bus": dict(zip(map(str, grid.buses), prices, strict=True)),
        "price": grid.share @ prices,
        "output_by_owner": dict(zip(owners, pick["sales"] @ x, strict=True)),
        "flows": flows @ x,
        "welfare": -((linear + 0.5 * curvature * x) * x).sum() + tax * rates @ (pick["output"] @ x).sum(axis=1),
        "congestion_rent": -(prices * (surplus @ x)).sum(),
        "carbon_price": found.z[-1] if cap is not None else None,
    }


_STORE_LIMITS = {"draw": "power", "deliver": "power", "level": "energy"}
