import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

import mpfl
from mpfl.oracles.jax.stacking import build_groups

EXAMPLE = runpy.run_path(Path(__file__).parents[2] / "examples" / "numpy_oracle.py")
Firm, market = EXAMPLE["Firm"], EXAMPLE["market"]
COSTS = np.array([1.0, 2.0, 4.0])


def equilibrium():
    return np.linalg.solve(np.diag(COSTS + 1) + 1, np.tile(market().players[0].data.mean(0), (3, 1)))


def in_jax(own, others, demand, cost):
    return cost * own @ own / 2 - (demand - own - others) @ own


class FirstOrder(mpfl.Oracle):
    value_and_gradient = Firm.value_and_gradient


def with_losses(*losses):
    players = zip(losses, market().players, strict=True)
    return mpfl.Game([mpfl.Player(loss, p.x0, p.data, p.params, p.constraint) for loss, p in players], mpfl.Sum())


def test_oracles_and_jax_losses_play_one_game():
    result = mpfl.solve(with_losses(Firm(), FirstOrder(), in_jax))
    np.testing.assert_allclose(result.x, equilibrium(), atol=1e-6)


@pytest.mark.parametrize("method", [mpfl.pearl_sgd(0.02, 5, 4), mpfl.c_pearl_svrg(0.02, 5, 4, mpfl.RandK(2))])
def test_the_papers_methods_take_the_same_steps_as_in_jax(method):
    ours, theirs = (mpfl.solve(with_losses(*[loss] * 3), method, tol=None, max_rounds=9) for loss in (Firm(), in_jax))
    np.testing.assert_allclose(ours.x, theirs.x, rtol=1e-6)
    assert ours.oracle_calls == theirs.oracle_calls


def test_the_example_runs_in_a_federation():
    np.testing.assert_allclose(mpfl.solve(market(), runner="grpc").x, equilibrium(), atol=1e-6)


@pytest.mark.parametrize(("loss", "exact"), [(Firm(), True), (FirstOrder(), False), (in_jax, True)])
def test_every_kind_of_group_gives_the_same_derivatives(loss, exact):
    game = with_losses(*[loss] * 3)
    x, others = np.random.default_rng(0).normal(size=(2, 3, 4))
    with jax.enable_x64(True):
        [group], _ = build_groups(game.roster, range(3), game.players)
        gradients, (own, seen) = group.evaluate(x, others)[1], group.second_derivatives(x, others)
        assert group.has_second_derivatives == exact
    np.testing.assert_allclose(gradients, (COSTS[:, None] + 2) * x + others - game.players[0].data.mean(0))
    np.testing.assert_allclose(own, (COSTS[:, None, None] + 2) * np.eye(4), atol=1e-8)
    np.testing.assert_allclose(seen, np.ones((3, 1, 1)) * np.eye(4), atol=1e-8)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda own: 1 / 0, "ZeroDivisionError"),
        (lambda own: (own, own), r"value must be a scalar, but has shape \(4,\)"),
        (lambda own: (0.0, own[:2]), r"gradient has shape \(2,\)"),
    ],
)
def test_a_faulty_oracle_is_named(answer, message):
    class Faulty(mpfl.Oracle):
        def value_and_gradient(self, own, others, batch, cost):
            return answer(own)

    with pytest.raises(mpfl.MpflError, match=f"player 'player-1': .*Faulty.value_and_gradient.*{message}"):
        mpfl.solve(with_losses(Firm(), Faulty(), Firm()), mpfl.pearl_sgd(0.02, 5))
