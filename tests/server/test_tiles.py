"""A total with many entries, which the Newton solver affords only if they fall into independent blocks."""

import numpy as np
import pytest

import mpfl

HOURS = 7_000
SLOPE = np.linspace(1, 2, HOURS)


def loss(own, others, sample, cost):
    return ((cost - 10 + SLOPE * (own + others)) * own).sum()


@pytest.mark.parametrize("is_tied", [False, True])
def test_independent_hours_are_solved_by_newton_and_tied_ones_handed_over(is_tied):
    exact = [(10 - 3 * cost + 1 + 4) / (3 * SLOPE) for cost in (1.0, 4.0)]
    sets = [mpfl.FixedTotal(0, 99, each.sum()) if is_tied else mpfl.Box(0, 99) for each in exact]
    players = [
        mpfl.Player(loss, np.zeros(HOURS), None, {"cost": c}, own) for c, own in zip((1.0, 4.0), sets, strict=True)
    ]
    result = mpfl.solve(mpfl.Game(players, mpfl.Sum()))
    np.testing.assert_allclose(result.x, exact, rtol=1e-6)
    assert (result.duals is None) == is_tied
    assert is_tied or result.bits_up < 64 * 2 * 200 * HOURS * result.rounds
