"""Games with an answer that was found without mpfl."""

import json
from pathlib import Path

import numpy as np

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


def affine_loss(own, others, sample, own_block, cross, linear):
    return own @ (0.5 * own_block @ own + cross @ others + linear)


def _isoelastic_loss(own, others, sample, c, K, beta, dbar, gamma):
    output = own[0]
    cost = c * output + beta / (beta + 1) * K ** (-1 / beta) * output ** ((beta + 1) / beta)
    return cost - output * (dbar / (output + others.sum())) ** (1 / gamma)


def published_entries():
    """The games from the literature by name."""
    path = Path(__file__).with_name("published_games.json")
    return {entry["name"]: entry for entry in json.loads(path.read_text())["games"]}


def published_games():
    """For each of them: the game, its equilibrium and its multipliers."""
    entries = published_entries().items()
    return {name: (published_game(each), np.array(each["x"]), np.array(each["multipliers"])) for name, each in entries}


def published_bounds(entry):
    return [
        np.array([sign * np.inf if bound is None else bound for bound in entry["bounds"][side]], dtype=float)
        for side, sign in (("lower", -1), ("upper", 1))
    ]


def published_losses(entry):
    """Each player's loss and params."""
    given = {name: np.array(value, dtype=float) for name, value in entry["parameters"].items()}
    owners = np.repeat(np.arange(len(entry["sizes"])), entry["sizes"])
    for index in range(len(entry["sizes"])):
        own = owners == index
        if entry["family"] == "affine":
            rows = given["M"][own]
            yield affine_loss, {"own_block": rows[:, own], "cross": rows[:, ~own], "linear": given["q"][own]}
        else:
            yield (
                _isoelastic_loss,
                {name: float(value[index] if value.ndim else value) for name, value in given.items()},
            )


def published_game(entry):
    vectors = np.array(entry["x0"], dtype=float), *published_bounds(entry)
    blocks = (np.split(vector, np.cumsum(entry["sizes"])[:-1]) for vector in vectors)
    players = [
        mpfl.Player(loss, start, params=params, constraint=mpfl.Box(lower, upper))
        for (loss, params), start, lower, upper in zip(published_losses(entry), *blocks, strict=True)
    ]
    if not entry["shared"]["b"]:
        return mpfl.Game(players)
    from scipy.optimize import LinearConstraint

    return mpfl.Game(players, shared=LinearConstraint(entry["shared"]["A"], ub=entry["shared"]["b"]))
