"""Games with an answer that was found without mpfl."""

import json
from pathlib import Path

import numpy as np
from scipy.optimize import LinearConstraint

import mpfl

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def quadratic_system(game):
    """J and q of the quadratic game's F(x) = J x + q."""
    rows, start = [], 0
    for player in game.players:
        cross = player.data["B"].mean(0)
        rows.append(np.hstack([cross[:, :start], player.data["A"].mean(0), cross[:, start:]]))
        start += len(cross)
    return np.vstack(rows), np.concatenate([player.data["a"].mean(0) for player in game.players])


def spectrum_system(game):
    """J and q of the spectrum game's F(x) = J x + q."""
    from scipy.linalg import block_diag

    pull, size = game.players[0].params["pull"], len(game.players[0].x0)
    laplacian = np.kron(np.eye(len(game.players)) - game.observe.weights, np.eye(size))
    jacobian = block_diag(*[player.data["gram"].mean(0) for player in game.players]) + pull * laplacian
    return jacobian, -np.concatenate([player.data["moment"].mean(0) for player in game.players])


def solve_system(game, system):
    jacobian, offset = system(game)
    return np.split(np.linalg.solve(jacobian, -offset), len(game.players))


def _affine_loss(own, others, sample, own_block, cross, linear):
    return own @ (0.5 * own_block @ own + cross @ others + linear)


def _isoelastic_loss(own, others, sample, c, K, beta, dbar, gamma):
    output = own[0]
    cost = c * output + beta / (beta + 1) * K ** (-1 / beta) * output ** ((beta + 1) / beta)
    return cost - output * (dbar / (output + others.sum())) ** (1 / gamma)


def published_games():
    """For each game from the literature, by name: the game, its equilibrium and its multipliers."""
    entries = json.loads((SHARED_DATA / "published_games.json").read_text())["games"]
    return {
        entry["name"]: (_published(entry), np.array(entry["x"]), np.array(entry["multipliers"])) for entry in entries
    }


def _published(entry):
    owners = np.repeat(np.arange(len(entry["sizes"])), entry["sizes"])
    given = {name: np.array(value) for name, value in entry["parameters"].items()}
    lower = np.array([-np.inf if bound is None else bound for bound in entry["bounds"]["lower"]], dtype=float)
    upper = np.array([np.inf if bound is None else bound for bound in entry["bounds"]["upper"]], dtype=float)

    def player(index):
        own = owners == index
        if entry["family"] == "affine":
            rows = given["M"][own].astype(float)
            loss, params = _affine_loss, {"own_block": rows[:, own], "cross": rows[:, ~own], "linear": given["q"][own]}
        else:
            loss, params = (
                _isoelastic_loss,
                {name: float(value[index] if value.ndim else value) for name, value in given.items()},
            )
        start = np.array(entry["x0"], dtype=float)[own]
        return mpfl.Player(loss, start, params=params, constraint=mpfl.Box(lower[own], upper[own]))

    shared = entry["shared"]
    return mpfl.Game(
        map(player, range(len(entry["sizes"]))),
        shared=LinearConstraint(shared["A"], ub=shared["b"]) if shared["b"] else None,
    )
