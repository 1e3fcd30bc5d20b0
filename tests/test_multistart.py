import numpy as np
import pytest

import mpfl


def bimatrix(first, second):
    def loss(own, others, _, payoff):
        return -own @ payoff @ others

    players = [
        mpfl.Player(loss, np.full(len(payoff), 1 / len(payoff)), params={"payoff": payoff}, constraint=mpfl.Simplex())
        for payoff in (np.array(first, float), np.array(second, float).T)
    ]
    return mpfl.Game(players)


@pytest.mark.parametrize("seed", range(2))
def test_the_battle_of_the_sexes_has_three(seed):
    found = mpfl.equilibria(bimatrix([[3, 0], [0, 2]], [[2, 0], [0, 3]]), seed=seed)
    np.testing.assert_allclose(
        sorted([x[0] for x in each.x] for each in found), [[0, 0], [0.6, 0.4], [1, 1]], atol=1e-7
    )
    assert all(each.converged and each.check.passed for each in found)
    assert not found.continuum


def test_a_point_at_rest_where_a_player_can_gain_is_left_out():
    def loss(own, others, _):
        return ((own**2 - 1) ** 2 + 4 * (own - others) ** 2 * 0.1).sum()

    found = mpfl.equilibria(mpfl.Game([mpfl.Player(loss, np.zeros(1))] * 2), starts=8)
    np.testing.assert_allclose(sorted(np.ravel(each.x).tolist() for each in found), [[-1, -1], [1, 1]], atol=1e-7)


def test_one_equilibrium_is_found_once():
    assert len(mpfl.equilibria(mpfl.games.quadratic(players=2, dimension=2), starts=4)) == 1


def test_a_continuum_is_said():
    player = mpfl.Player(lambda own, others, _: ((own + others - 1) ** 2).sum(), np.zeros(1), constraint=mpfl.Box(0, 1))
    with pytest.warns(UserWarning, match="continuum"):
        found = mpfl.equilibria(mpfl.Game([player, player], mpfl.Sum()), starts=3)
    assert found.continuum
    assert all(np.sum(each.x) == pytest.approx(1) and "continuum" in each.message for each in found)
