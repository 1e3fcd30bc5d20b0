"""A seeded generator of monotone games whose equilibrium is known by construction.

The answer, its active constraints and its multipliers are drawn first. The linear terms are then set so that they
satisfy the KKT conditions with strict complementarity, and a draw is kept only if that point is the unique solution.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from scipy.linalg import block_diag, null_space
from scipy.optimize import LinearConstraint
from scipy.special import expit

import mpfl
from benchmarks.known import affine_loss

# A short menu of shapes, so that hundreds of games share their compilations.
LAYOUTS = {
    "2x1": [1, 1],
    "2x4": [4, 4],
    "2x12": [12, 12],
    "4x3": [3] * 4,
    "10x1": [1] * 10,
    "6x8": [8] * 6,
    "30x2": [2] * 30,
    "200x1": [1] * 200,
    "ragged-3": [2, 5, 1],
    "ragged-9": [3, 1, 7, 3, 1, 1, 7, 3, 2],
}
KINDS = ["potential", "rotating", "mixed", "bilinear", "aggregative"]
_FEATURES = 6


@dataclass(frozen=True)
class Generated:
    game: mpfl.Game
    answer: list
    multipliers: np.ndarray
    units: np.ndarray
    traits: dict

    def error(self, result):
        """The larger of the relative errors in the game's own units and with the units taken out."""
        x, answer = np.concatenate(result.x), np.concatenate(self.answer)
        return max(np.linalg.norm((x - answer) / units) / np.linalg.norm(answer / units) for units in (1, self.units))


def _nonlinear_loss(own, others, sample, own_block, cross, linear, own_features, other_features, shift, weights):
    features = own_features @ own + other_features @ others + shift
    potential = weights[0] * jnp.logaddexp(0.0, features).sum() + weights[1] * (features**4).sum() / 4
    return affine_loss(own, others, sample, own_block, cross, linear) + potential


def generate(seed):
    rng = np.random.default_rng([seed, 0x6D70666C])
    traits = {
        "layout": rng.choice(list(LAYOUTS)),
        "kind": rng.choice(KINDS),
        "nonlinear": rng.random() < 0.35,
        "sets": rng.choice(["none", "box", "total"], p=[0.4, 0.45, 0.15]),
        "shared": rng.random() < 0.3,
        "units": rng.choice(["same", "by coordinate", "by player"], p=[0.5, 0.35, 0.15]),
        "far": rng.random() < 0.15,
    }
    sizes = LAYOUTS[traits["layout"]]
    if traits["kind"] == "bilinear":
        traits["nonlinear"] = False
    if traits["sets"] == "total" and (min(sizes) < 3 or traits["units"] == "by coordinate"):
        traits["sets"] = "box"
    for _ in range(200):
        if (generated := _draw(rng, traits, sizes)) is not None:
            return generated
    return generate(int(rng.integers(2**62)))  # no game of these traits has a unique answer


def _jacobian(rng, kind, owners):
    dimension = len(owners)
    rotation = np.linalg.qr(rng.standard_normal((dimension, dimension))).Q
    symmetric = rotation * 10 ** rng.uniform(rng.uniform(-3, -0.3), 0, dimension) @ rotation.T
    skew = rng.standard_normal((dimension, dimension)) * (owners[:, None] != owners) / np.sqrt(2 * dimension)
    skew -= skew.T
    match kind:
        case "potential":
            return symmetric
        case "mixed":
            return symmetric + 10 ** rng.uniform(-1, 0.5) * skew
        case "rotating":
            return symmetric * (owners[:, None] == owners) * 10 ** rng.uniform(-1.5, 0) + skew
        case "bilinear":
            return skew
    return 1.0 + (owners[:, None] == owners) + np.diag(10 ** rng.uniform(-1.5, 0.5, dimension))


def _draw(rng, traits, sizes):
    owners = np.repeat(np.arange(len(sizes)), sizes)
    dimension = len(owners)
    jacobian, answer = _jacobian(rng, traits["kind"], owners), rng.standard_normal(dimension)

    lower, upper = answer - rng.uniform(0.1, 3, dimension), answer + rng.uniform(0.1, 3, dimension)
    side = rng.choice([-1, 0, 1], dimension, p=[0.2, 0.65, 0.15]) * (traits["sets"] != "none")
    lower, upper = np.where(side < 0, answer, lower), np.where(side > 0, answer, upper)
    if traits["sets"] == "box":
        upper = np.where((side <= 0) & (rng.random(dimension) < 0.2), np.inf, upper)
    normals, prices = [np.eye(dimension)[side != 0]], [(side * rng.uniform(0.05, 1, dimension))[side != 0]]
    if traits["sets"] == "total":
        normals.append(block_diag(*[np.ones(size) for size in sizes]))
        prices.append(rng.standard_normal(len(sizes)))

    rows = int(rng.integers(1, min(6, dimension + 1))) * traits["shared"]
    matrix = rng.standard_normal((rows, dimension)) + rng.choice([0, 2], (rows, 1))
    relation = rng.choice(["slack", "at most", "at least", "equal"], rows, p=[0.25, 0.45, 0.1, 0.2])
    signs = np.select([relation == "at most", relation == "at least"], [1, -1], rng.choice([-1, 1], rows))
    multipliers = signs * rng.uniform(0.05, 1, rows) * (relation != "slack")
    normals.append(matrix[relation != "slack"])
    prices.append(multipliers[relation != "slack"])

    active = np.concatenate(normals)
    free = null_space(active) if len(active) else np.eye(dimension)
    independent = free.shape[1] == dimension - len(active) and (not len(active) or np.linalg.cond(active) < 1e3)
    singular_values = np.linalg.svd(free.T @ jacobian @ free, compute_uv=False)
    if not independent or not free.size or singular_values.min() < 1e-4 * np.linalg.norm(jacobian, 2):
        return None

    features = rng.standard_normal((_FEATURES, dimension)) / np.sqrt(dimension)
    shift, weights = rng.standard_normal(_FEATURES), 10 ** rng.uniform([-1, -3], [1, -0.5]) * traits["nonlinear"]
    at_answer = features @ answer + shift
    gradient = jacobian @ answer + features.T @ (weights[0] * expit(at_answer) + weights[1] * at_answer**3)
    linear = -gradient - active.T @ np.concatenate(prices)

    exponents = {"same": np.zeros(dimension), "by coordinate": rng.permutation(np.linspace(-2, 2, dimension))}
    units = 10 ** exponents.get(traits["units"], rng.permutation(np.linspace(-2, 2, len(sizes)))[owners])
    jacobian, linear, features = jacobian / units / units[:, None], linear / units, features / units
    start = rng.standard_normal(dimension) * (100 if traits["far"] else rng.choice([0, 1])) * units
    lower, upper, answer, matrix = lower * units, upper * units, answer * units, matrix / units

    def player(index):
        own = owners == index
        params = {"own_block": jacobian[own][:, own], "cross": jacobian[own][:, ~own], "linear": linear[own]}
        if traits["nonlinear"]:
            params |= {"own_features": features[:, own], "other_features": features[:, ~own]}
            params |= {"shift": shift, "weights": weights}
        constraint = {
            "box": mpfl.Box(lower[own], upper[own]),
            "total": mpfl.FixedTotal(lower[own], upper[own], answer[own].sum()),
        }.get(traits["sets"])
        loss = _nonlinear_loss if traits["nonlinear"] else affine_loss
        return mpfl.Player(loss, start[own], params=params, constraint=constraint)

    values = matrix @ answer
    at_least = np.where((relation == "at least") | (relation == "equal"), values, -np.inf)
    at_most = np.where(relation == "at least", np.inf, values + (relation == "slack") * rng.uniform(0.1, 2, rows))
    game = mpfl.Game(
        map(player, range(len(sizes))), shared=LinearConstraint(matrix, at_least, at_most) if rows else None
    )
    return Generated(game, np.split(answer, np.cumsum(sizes)[:-1]), multipliers, units, traits)
