"""Games on networks. Each has a convex potential, which Clarabel minimises with all the data in one place."""

import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from scipy.linalg import block_diag
from scipy.optimize import LinearConstraint

import mpfl
from benchmarks.generated.case import Generated, NoAnswer, Shared, pick, relative_error


def minimise(hessian, linear, matrix, lower, upper):
    """The minimiser of x·hessian·x / 2 + linear·x where lower ≤ matrix·x ≤ upper."""
    import clarabel

    equal = lower == upper
    above, below = ~equal & np.isfinite(upper), ~equal & np.isfinite(lower)
    rows = sp.csc_matrix(np.vstack([matrix[equal], matrix[above], -matrix[below]]))
    bounds = np.r_[upper[equal], upper[above], -lower[below]]
    cones = [clarabel.ZeroConeT(equal.sum()), clarabel.NonnegativeConeT(above.sum() + below.sum())]
    settings = clarabel.DefaultSettings()
    settings.verbose, settings.max_threads = False, 1
    settings.tol_gap_abs = settings.tol_gap_rel = 1e-14
    settings.tol_feas = settings.reduced_tol_feas = settings.reduced_tol_gap_abs = settings.reduced_tol_gap_rel = 1e-12
    solution = clarabel.DefaultSolver(sp.csc_matrix(np.triu(hessian)), linear, rows, bounds, cones, settings).solve()
    if "Solved" not in str(solution.status):
        raise NoAnswer(f"Clarabel ended with {solution.status}")
    return np.array(solution.x)


def _stacked(*parts):
    """One (matrix, lower, upper) from several, whose bounds may be numbers."""
    lower, upper = (np.concatenate([np.broadcast_to(each[k], len(each[0])) for each in parts]) for k in (1, 2))
    return np.vstack([each[0] for each in parts]), lower, upper


def _fleet_loss(own, others, sample, free_time, capacity):
    """A fleet's own travel time, where a link's time grows in line with its flow."""
    return own @ (free_time * (1 + (own + others) / capacity))


def _beckmann_loss(own, others, sample, free_time, capacity):
    """The potential of selfish drivers, under the link times of the US Bureau of Public Roads."""
    flow = own + others
    return free_time @ (flow + 0.03 * capacity * (flow / capacity) ** 5)


def _grid(height, width):
    """The incidence matrix of a grid of two-way streets: +1 where a link leaves a node."""
    nodes = np.arange(height * width).reshape(height, width)
    tails, heads = np.r_[nodes[:, :-1].ravel(), nodes[:-1].ravel()], np.r_[nodes[:, 1:].ravel(), nodes[1:].ravel()]
    one_way = np.eye(nodes.size)[:, tails] - np.eye(nodes.size)[:, heads]
    return np.hstack([one_way, -one_way])


def roads(rng):
    """A player for each origin. Flow is conserved at every node, so one row of each player is redundant."""
    (height, width, origins), drivers = pick(rng, [(2, 3, 2), (3, 4, 4), (4, 4, 3)]), pick(rng, ["fleets", "selfish"])
    traits = {"layout": f"{height}x{width}", "drivers": drivers, "limits": bool(rng.random() < 0.3)}
    incidence, unit = _grid(height, width), pick(rng, [1.0, 1000.0])
    nodes, links = incidence.shape
    supplies = -rng.uniform(0.2, 2, (origins, nodes)) * (
        rng.permuted(np.tile(np.arange(nodes), (origins, 1)), axis=1) < 4
    )
    starts = np.arange(origins), rng.permutation(nodes)[:origins]
    supplies[starts] -= supplies.sum(1)
    free_time, capacity = rng.uniform(1, 10, links), rng.uniform(0.8, 3, links)

    adding, identity = np.tile(np.eye(links), origins), np.eye(origins * links)
    independent = supplies[:, 1:].ravel()
    rows = [(np.kron(np.eye(origins), incidence[1:]), independent, independent), (identity, 0.0, np.inf)]
    answer, shared = minimise(adding.T @ adding + identity, free_time @ adding / 10, *_stacked(*rows)), []
    if traits["limits"]:  # which the evenly spread flow meets
        limits = adding @ answer * rng.uniform(1.1, 2, links) + 0.1
        rows.append((adding, -np.inf, limits))
        shared.append(Shared(LinearConstraint(sp.eye_array(links), ub=limits * unit), on_total=True))

    if drivers == "fleets":
        hessian = np.kron(1 + np.eye(origins), np.diag(free_time / capacity))
        answer = minimise(hessian, free_time @ adding, *_stacked(*rows))
    else:
        for _ in range(50):  # Newton's method, a quadratic program a step
            flow = adding @ answer
            times, slopes = free_time * (1 + 0.15 * (flow / capacity) ** 4), 0.6 * free_time * flow**3 / capacity**4
            answer = minimise(adding.T * slopes @ adding, (times - slopes * flow) @ adding, *_stacked(*rows))
            if relative_error(adding @ answer, flow) < 1e-8:
                break
        else:
            raise NoAnswer("the flows did not settle")

    def total_error(x):
        """Selfish drivers fix only each link's total, and any split that conserves flow will do."""
        imbalance = relative_error(x.reshape(origins, links) @ incidence.T, supplies * unit)
        return max(relative_error(adding @ x, adding @ answer * unit), imbalance, -x.min() / unit)

    players = [
        {
            "loss": _fleet_loss if drivers == "fleets" else _beckmann_loss,
            "x0": np.zeros(links),
            "params": {"free_time": free_time, "capacity": capacity * unit},
            "constraint": [mpfl.Box(0.0, np.inf), LinearConstraint(sp.csr_array(incidence), supply, supply)],
        }
        for supply in supplies * unit
    ]
    return Generated(players, mpfl.Sum(), shared, traits, answer * unit, None if drivers == "fleets" else total_error)


def _firm_loss(own, others, sample, cost, cost_slope, intercept, slope):
    prices = intercept - slope * (own["sales"] + others[0])
    return own["output"] @ (cost + cost_slope * own["output"] / 2) - prices @ own["sales"]


def _sales_and_injections(at_bus):
    return lambda own: jnp.stack([own["sales"], at_bus @ own["output"] - own["sales"]])


def _transfer_factors(rng, buses):
    """How an injection at each bus loads each line of a ring with chords."""
    tails = np.r_[np.arange(buses), rng.permutation(buses)[: buses // 2]]
    heads = (tails + np.r_[np.ones(buses, int), rng.integers(2, buses - 1, buses // 2)]) % buses
    incidence = np.eye(buses)[tails] - np.eye(buses)[heads]
    weighted = rng.uniform(2, 20, (len(tails), 1)) * incidence
    return weighted @ np.linalg.pinv(incidence.T @ weighted)


def market(rng):
    """Firms produce at their own buses and sell at all of them, and the lines limit the sum of their injections."""
    buses, fleets = pick(rng, [(5, [2, 2]), (5, [2, 4, 2]), (14, [4, 4, 4]), (30, [4, 8, 4, 8])])
    traits = {"layout": f"{buses} buses, {len(fleets)} firms", "costs": pick(rng, ["rising", "constant"])}
    intercept, load = rng.uniform(80, 160, buses), rng.uniform(20, 200, buses)
    slope, factors = (intercept - 40) / load, _transfer_factors(rng, buses)
    players, maps, curvatures, linear, rows = [], [], [], [], []
    for units in fleets:
        at_bus, cost = np.eye(buses)[:, rng.integers(buses, size=units)], rng.uniform(10, 60, units)
        capacity = rng.uniform(0.3, 2, units) * load.sum() / sum(fleets)
        cost_slope = rng.uniform(2, 20, units) / capacity * (traits["costs"] == "rising")
        balance = np.r_[np.ones(units), -np.ones(buses)]
        limits = mpfl.Box(0.0, {"output": capacity, "sales": np.full(buses, np.inf)})
        players.append(
            {
                "loss": _firm_loss,
                "x0": {"output": np.zeros(units), "sales": np.zeros(buses)},
                "params": {"cost": cost, "cost_slope": cost_slope, "intercept": intercept, "slope": slope},
                "constraint": [limits, LinearConstraint(balance, 0.0, 0.0)],
                "contribution": _sales_and_injections(at_bus),
            }
        )
        maps.append(np.block([[0 * at_bus, np.eye(buses)], [at_bus, -np.eye(buses)]]))
        curvatures.append(np.r_[cost_slope, slope])
        linear.append(np.r_[cost, -intercept])
        rows.append((balance, np.r_[capacity, np.full(buses, np.inf)]))

    sales, injections = np.split(np.hstack(maps), 2)
    hessian, linear = np.diag(np.concatenate(curvatures)) + sales.T * slope @ sales, np.concatenate(linear)
    balances, capacities = zip(*rows, strict=True)
    private = (block_diag(*balances), 0.0, 0.0), (np.eye(len(linear)), 0.0, np.concatenate(capacities))
    unlimited = np.abs(factors @ injections @ minimise(hessian, linear, *_stacked(*private)))
    ratings = unlimited * rng.uniform(0.5, 2.5, len(factors)) + 0.05 * unlimited.mean()
    answer = minimise(hessian, linear, *_stacked(*private, (factors @ injections, -ratings, ratings)))
    lines = LinearConstraint(np.hstack([0 * factors, factors]), -ratings, ratings)

    def sales_error(x):
        """At constant costs, firms may trade output between buses at no cost to the potential. Its value is unique."""
        sold = sales.any(0)
        return max(
            relative_error(x[sold], answer[sold]),
            relative_error(linear[~sold] @ x[~sold], linear[~sold] @ answer[~sold]),
        )

    distance = sales_error if traits["costs"] == "constant" else None
    return Generated(players, mpfl.Sum(), [Shared(lines, on_total=True)], traits, answer, distance)
