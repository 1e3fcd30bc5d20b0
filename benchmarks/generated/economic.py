"""Textbook games whose answer is a formula, a root in one variable, or a condition that is easy to test."""

import jax.numpy as jnp
import numpy as np
from scipy.optimize import brentq, minimize_scalar

import mpfl
from benchmarks.generated.case import Generated, pick, relative_error

_NONNEGATIVE = mpfl.Box(0.0, np.inf)


def _alike(loss, starts, constraint, contribution=None, **params):
    """Players of one loss. `starts` and each parameter have a row for each player, or are one number for all."""
    players = [
        {
            "loss": loss,
            "x0": np.atleast_1d(np.array(start, float)),
            "params": {name: value[index] if np.ndim(value) else value for name, value in params.items()},
            "constraint": constraint[index] if isinstance(constraint, list) else constraint,
        }
        for index, start in enumerate(starts)
    ]
    if contribution is not None:
        players = [each | {"contribution": contribution(index)} for index, each in enumerate(players)]
    return players


def _merit_order_loss(own, others, sample, cost, intercept, slope):
    output = own.sum(0)
    return cost @ own.sum(1) - output @ (intercept - slope * (output + others))


def merit_order(rng):
    """Cournot firms whose units have constant costs, a small gap apart."""
    (firms, units, hours), gap = pick(rng, [(3, 4, 2), (2, 10, 6), (5, 6, 24)]), 10 ** rng.uniform(-5, -1)
    cost = rng.uniform(15, 35, (firms, 1)) + gap * rng.uniform(0.5, 1.5, (firms, units)).cumsum(1)
    capacity, slope = rng.uniform(0.5, 1.5, (firms, units)) * 1800 / firms / units, 100 / rng.uniform(500, 1000, hours)

    def outputs(total, slope):
        return np.clip((150 - slope * total - cost) / slope - (capacity.cumsum(1) - capacity), 0, capacity)

    totals = [brentq(lambda total, b=b: outputs(total, b).sum() - total, 0, 1e4, xtol=1e-13) for b in slope]
    answer = np.stack(list(map(outputs, totals, slope)), axis=-1)
    boxes = [mpfl.Box(0.0, np.tile(each[:, None], hours)) for each in capacity]
    players = _alike(_merit_order_loss, 0 * answer, boxes, cost=cost, intercept=150.0, slope=[slope] * firms)
    return Generated(players, mpfl.Sum(axis=0), [], {"layout": (firms, units, hours), "gap": gap}, answer.ravel())


def _public_good_loss(own, others, sample, value):
    return (own - value * jnp.log(1 + own + others)).sum()


def public_good(rng):
    """Only the keenest player gives, however slightly keener it is."""
    count, gap, most = pick(rng, [2, 5]), 10 ** rng.uniform(-7, -1), rng.uniform(3, 30)
    ranks = rng.permutation(count)
    players = _alike(_public_good_loss, np.zeros(count), _NONNEGATIVE, value=most - gap * ranks)
    return Generated(players, mpfl.Sum(), [], {"layout": count, "gap": gap}, (most - 1) * (ranks == 0))


def _price_cap_loss(own, others, sample, cost, cap):
    return ((cost - jnp.minimum(cap, 100 - own - others)) * own).sum()


def price_cap(rng):
    """Where the cap binds there is a continuum of equilibria, so the error is the distance from the best responses."""
    count = pick(rng, [3, 6])
    cost = rng.uniform(8, 24, count)
    cap = rng.uniform(25, 45)

    def distance(x):
        room = 100 - (x.sum() - x)
        return relative_error(x, np.clip(np.maximum(room - cap, (room - cost) / 2), 0, 60))

    players = _alike(_price_cap_loss, rng.uniform(0, 60, count), mpfl.Box(0.0, 60.0), cost=cost, cap=cap)
    return Generated(players, mpfl.Sum(), [], {"layout": count}, None, distance)


def _matrix_loss(own, others, sample, payoff):
    return own @ payoff @ others


def matrix_game(rng):
    """Zero-sum, in mixed strategies. Whole payoffs have ties. The error is the duality gap."""
    size, whole = pick(rng, [4, 15, 50]), bool(rng.random() < 0.4)
    payoff = rng.integers(-2, 3, (size, size)) * 1.0 if whole else rng.standard_normal((size, size))
    players = _alike(_matrix_loss, np.full((2, size), 1 / size), mpfl.Simplex(), payoff=[payoff, -payoff.T])

    def gap(x):
        return (x[:size] @ payoff).max() - (payoff @ x[size:]).min()

    return Generated(players, None, [], {"layout": size, "whole": whole}, None, gap)


def _logit_loss(own, others, sample, cost, quality, sensitivity, rivals=None):
    appeal = jnp.exp(quality - sensitivity * own)
    theirs = others if rivals is None else jnp.exp(rivals - sensitivity * others)
    return (cost - own) @ appeal / (1 + appeal.sum() + theirs.sum())


def logit_pricing(rng):
    """Firms price several products. The prices are drawn, and the costs follow: the equilibrium is unique."""
    (firms, products), observation = pick(rng, [(2, 1), (3, 8), (10, 3)]), pick(rng, ["everything", "contribution"])
    shares = rng.dirichlet(np.full(firms * products, 2.0)).reshape(firms, products) * rng.uniform(0.1, 0.9)
    sensitivity, far = 10 ** rng.uniform(-1.5, 0.5), bool(rng.random() < 0.2)
    cost = rng.uniform(0.5, 8, shares.shape) / sensitivity
    prices = cost + 1 / (sensitivity * (1 - shares.sum(1, keepdims=True)))
    quality = np.log(shares / (1 - shares.sum())) + sensitivity * prices

    def appeal(firm):
        return lambda own: jnp.exp(quality[firm] - sensitivity * own).sum()

    params = {"cost": cost, "quality": quality, "sensitivity": sensitivity}
    if observation == "everything":
        params["rivals"] = [np.delete(quality, firm, 0).ravel() for firm in range(firms)]
    else:
        params["contribution"] = appeal
    players = _alike(_logit_loss, cost * (20 if far else rng.choice([0, 1, 2])), _NONNEGATIVE, **params)
    traits = {"layout": (firms, products), "observation": observation, "far": far}
    return Generated(players, None if observation == "everything" else mpfl.Sum(), [], traits, prices.ravel())


def _contest_loss(own, others, sample, prize, exponent=None):
    impact = own if exponent is None else own**exponent
    return (own - prize * impact / (impact + others)).sum()


def contest(rng):
    """Tullock's, with unequal prizes. Where impact is linear in effort, the least keen stay out."""
    count, scale, linear = pick(rng, [2, 5, 20]), 10 ** rng.uniform(-1, 5), bool(rng.random() < 0.6)
    exponent, least = 1.0 if linear else rng.uniform(0.4, 0.95), 1e-12 * scale
    out = (np.arange(count) >= 2) & (rng.random(count) < 0.3) & linear
    efforts = np.where(out, least, scale * rng.uniform(0.2, 1, count))
    impacts = efforts**exponent
    prizes = impacts.sum() ** 2 * efforts / (exponent * impacts * (impacts.sum() - impacts))
    prizes *= np.where(out, rng.uniform(0.3, 0.95, count), 1.0)
    power = {} if linear else {"exponent": exponent, "contribution": lambda _: lambda own: own**exponent}
    starts = prizes * pick(rng, [0.01, 0.5, 1.0])
    players = _alike(_contest_loss, starts, mpfl.Box(least, np.inf), prize=prizes, **power)
    return Generated(players, mpfl.Sum(), [], {"layout": count, "exponent": exponent}, efforts)


def _isoelastic_loss(own, others, sample, cost, size, elasticity):
    return ((cost - 40 * ((own + others) / size) ** (-1 / elasticity)) * own).sum()


def isoelastic(rng):
    """Cournot firms under a demand of constant elasticity above 1, which leaves one equilibrium."""
    count, elasticity, size = pick(rng, [2, 5]), rng.uniform(1.05, 3), 10 ** rng.uniform(0, 4)
    shares = rng.dirichlet(np.full(count, 3.0))
    params = {"cost": 40 * (1 - shares / elasticity), "size": size, "elasticity": elasticity}
    starts = np.full(count, size * pick(rng, [0.01, 0.3, 3.0]))
    players = _alike(_isoelastic_loss, starts, mpfl.Box(1e-9 * size, 5 * size), **params)
    return Generated(players, mpfl.Sum(), [], {"layout": count}, size * shares)


def _profit(output, others, scarcity, xp):
    return (xp.logaddexp(60 - 0.02 * (output + others), scarcity - 3 * (output + others)) - 20) * output


def _withholding_loss(own, others, sample, scarcity):
    return -_profit(own, others, scarcity, jnp).sum()


def withholding(rng):
    """Two firms whose profit has two peaks. There may be no equilibrium. The error is the share of profit forgone."""
    capacity, scarcity = rng.uniform(450, 900), rng.uniform(1800, 3200)
    grid = np.linspace(0, capacity, 20_001)

    def forgone(output, others):
        best = grid[_profit(grid, others, scarcity, np).argmax()]
        around = max(best - grid[1], 0), min(best + grid[1], capacity)
        peak = minimize_scalar(lambda q: -_profit(q, others, scarcity, np), bounds=around, method="bounded")
        return 1 - _profit(output, others, scarcity, np) / max(-peak.fun, _profit(best, others, scarcity, np))

    players = _alike(_withholding_loss, [capacity] * 2, mpfl.Box(0.0, capacity), scarcity=scarcity)
    return Generated(players, mpfl.Sum(), [], {}, None, lambda x: max(forgone(*x), forgone(*x[::-1])))
