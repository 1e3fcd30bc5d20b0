"""Players who are drawn to each other so strongly that their residuals show nothing else."""

import numpy as np
import pytest

import mpfl

FIRST_ORDER = mpfl.Method(mpfl.ProximalResponse(), server=mpfl.Anderson())
WISHES = np.array([[4.0], [5.0], [9.0]])
either_strategy = pytest.mark.parametrize("method", [FIRST_ORDER, mpfl.auto()], ids=["first-order", "auto"])


def loss(own, others, sample=None, *, wish, pull, share, care):
    return care * ((own - wish) ** 2).sum() + pull * ((own - share * others) ** 2).sum()


def drawn(pull, share=1.0, care=1.0, x0=1.0, loss=loss, constraint=None):
    params = {"pull": pull, "share": share, "care": care}
    players = [mpfl.Player(loss, np.full(1, x0), None, params | {"wish": wish}, constraint) for wish in WISHES]
    return mpfl.Game(players, mpfl.Mean())


@either_strategy
@pytest.mark.parametrize(
    "game",
    [
        drawn(1e17),
        drawn(1e60),
        drawn(1e17, constraint=mpfl.Box(1, 9)),
        drawn(1e17, x0=9.0, constraint=mpfl.Box(1, 9)),
        drawn(1e20, x0=0.0, loss=mpfl.BlackBox(loss)),
    ],
)
def test_agreeing_on_a_wrong_point_is_a_stall(game, method):
    assert mpfl.solve(game, method, throw=False).status == "stalled"


def test_a_start_near_the_answer_is_not_taken_for_it():
    assert mpfl.solve(drawn(1e13, x0=6.0006), FIRST_ORDER, throw=False).status == "stalled"


@pytest.mark.parametrize("players", [3, 2001])
def test_the_barrier_does_not_hide_them(players):
    params = {"wish": np.resize(WISHES, (players, 1)), "pull": 1e9, "share": 1.0, "care": 1.0}
    everyone = mpfl.Population(loss, np.full((players, 1), 3.0), None, params, mpfl.Box(0, 10))
    np.testing.assert_allclose(mpfl.solve(mpfl.Game([everyone], mpfl.Mean())).x, 6, rtol=1e-7)


@either_strategy
def test_a_pull_that_decides_everything_converges(method):
    game = drawn(1e17, share=0.5, constraint=mpfl.Box(2, 9), x0=5.0)
    np.testing.assert_allclose(mpfl.solve(game, method).x, 2, rtol=1e-8)
    chain = [
        mpfl.Player(lambda own, others, _, a=a: (1e17 * (own - others / 2 - a) ** 2 + own**2).sum(), np.ones(1))
        for a in (3.0, 0.0)
    ]
    np.testing.assert_allclose(mpfl.solve(mpfl.Game(chain), method).x, [[4], [2]], rtol=1e-8)


@either_strategy
@pytest.mark.parametrize("constant", [0.0, 1e-12])
def test_a_continuum_converges(constant, method):
    game = drawn(1.0, care=0.0, loss=mpfl.BlackBox(lambda *arguments, **params: loss(*arguments, **params) + constant))
    assert np.ptp(mpfl.solve(game, method, start=list(WISHES)).x) < 1e-8


def test_a_run_resumes_between_pushes(tmp_path):
    whole = mpfl.solve(drawn(1e17), FIRST_ORDER, throw=False)
    for rounds in (3, 4, whole.rounds // 2):
        assert not mpfl.solve(drawn(1e17), FIRST_ORDER, max_rounds=rounds, checkpoint=tmp_path, throw=False).converged
    resumed = mpfl.solve(drawn(1e17), FIRST_ORDER, checkpoint=tmp_path, throw=False)
    assert (resumed.status, resumed.rounds) == ("stalled", whole.rounds)
    np.testing.assert_array_equal(resumed.x, whole.x)
