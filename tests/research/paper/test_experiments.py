"""The claims that do not hold, worked out from the games' matrices without any of the solver."""

import numpy as np
import pytest
from scipy.linalg import block_diag

import mpfl
from benchmarks.known import quadratic_system, solve_system


def quadratic(**settings):
    """The Jacobian, its diagonal blocks, and x₀ − x*."""
    players = mpfl.games.quadratic(**settings).players
    blocks, couplings, offsets = ([player.data[name].mean(0) for player in players] for name in "ABa")
    jacobian = np.vstack([np.insert(couplings[i], [10 * i], blocks[i], axis=1) for i in range(5)])
    start = np.concatenate([player.x0 for player in players])
    return jacobian, block_diag(*blocks), start + np.linalg.solve(jacobian, np.concatenate(offsets))


def spectrum():
    players, ring = mpfl.games.spectrum().players, np.roll(np.eye(10), 1, axis=1)
    blocks = block_diag(*(player.data["gram"].mean(0) + 10 * np.eye(8) for player in players))
    jacobian = blocks - 5 * np.kron(ring + ring.T, np.eye(8))
    moments = np.concatenate([player.data["moment"].mean(0) for player in players])
    return jacobian, blocks, -np.linalg.solve(jacobian, moments)


def increments(jacobian, blocks, step_size, local_steps):
    """K, for which a round of full gradients sends −K(x − x*)."""
    step = np.eye(len(blocks)) - step_size * blocks
    return step_size * sum(np.linalg.matrix_power(step, k) for k in range(local_steps)) @ jacobian


def test_figure_2_has_the_expected_error_of_its_settings():
    *matrices, offset = quadratic(coupling=2.0)
    sent, offset = increments(*matrices, 1e-3, 5), offset / np.linalg.norm(offset)
    kept, moment, expected = np.eye(50) - sent, np.outer(offset, offset), []
    for _ in range(50_001):
        expected.append(np.trace(moment))
        moment = kept @ moment @ kept.T + np.diag((sent @ moment * sent).sum(1))  # Rand-5 of 10 has ω = 1
    uncompressed = np.linalg.norm(np.linalg.matrix_power(kept, 50_000) @ offset) ** 2
    assert (expected[-1], uncompressed) == pytest.approx((1.7e-6, 1.0e-8), rel=0.03)

    game, method = mpfl.games.quadratic(coupling=2.0), mpfl.c_pearl_sgd(1e-3, 5, None, mpfl.RandK(5))
    answer = solve_system(game, quadratic_system)
    runs = [mpfl.solve(game, method, tol=None, max_rounds=100, reference=answer, seed=seed) for seed in range(30)]
    assert 1 - np.mean([run.history["error"][100] for run in runs]) == pytest.approx(1 - expected[100], rel=0.2)


@pytest.mark.parametrize(
    ("game", "step_size", "local_steps", "error", "rounds"),
    [
        (quadratic, 1e-2, 1, 1e-2, 4307),
        (quadratic, 1e-2, 5, 1e-2, None),
        (quadratic, 1e-3, 5, 1e-2, 8453),
        (quadratic, 4e-3, 5, 1e-2, 2322),
        (quadratic, 1e-3, 20, 1e-2, 2323),
        (spectrum, 1e-3, 20, 1e-10, 3103),
    ],
)
def test_the_rounds_that_the_docs_give_for_exact_gradients(game, step_size, local_steps, error, rounds):
    *matrices, offset = game()
    sent, x, errors = increments(*matrices, step_size, local_steps), offset / np.linalg.norm(offset), []
    for _ in range(12_501):
        errors.append(x @ x)
        x = x - sent @ x
    assert next((round for round, left in enumerate(errors) if left <= error), None) == rounds
