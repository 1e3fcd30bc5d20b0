import math

import numpy as np
import optax
import pytest
import torch
from scipy.optimize import brentq
from scipy.stats import norm

import mpfl
from tests.training import games, test_torch

SIZE = 4000


def in_jax(privacy, data, pull=0.0):
    def loss(own, others, batch):
        return (batch @ own).mean() + pull * mpfl.distance(own, others)

    return mpfl.Learner(loss, np.zeros(data.shape[1], np.float32), data, privacy=privacy, optimizer=optax.sgd(1.0))


def in_torch(privacy, data, pull=0.0):
    def loss(model, others, batch):
        return model(batch).mean() + pull * mpfl.distance(model, others)

    model = torch.nn.Linear(data.shape[1], 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    return mpfl.Learner(loss, model, data, privacy=privacy, optimizer=lambda weights: torch.optim.SGD(weights, 1.0))


def solve(privacy, make=in_jax, data=None, steps=1, **settings):
    player = make(privacy, np.zeros((20, SIZE), np.float32) if data is None else data)
    return mpfl.solve(mpfl.Game([player] * 2, mpfl.Mean()), mpfl.train(local_steps=steps), **settings)


def vector(model):
    return model if isinstance(model, np.ndarray) else model.weight.detach().numpy()[0]


def gaussian_epsilon(noise, delta):
    """Exact, for one Gaussian mechanism (Balle and Wang)."""

    def excess(epsilon):
        half, shift = 1 / (2 * noise), epsilon * noise
        return norm.cdf(half - shift) - math.exp(epsilon) * norm.cdf(-half - shift) - delta

    return brentq(excess, 0, 100)


@pytest.mark.parametrize("make", [in_jax, in_torch])
def test_the_noise_is_what_the_reported_epsilon_needs(make):
    result = solve(mpfl.Privacy(2.0, 1e-5, clip=3.0, secret=0), make, steps=3, max_rounds=3)
    spent = result.privacy["player-0"]
    [(rate, noise, count)] = spent.steps
    assert (rate, count, spent.delta) == (1, 9, 1e-5)
    assert 1.97 < gaussian_epsilon(noise / 3, 1e-5) <= spent.epsilon <= 2
    first, second = map(vector, result.x)
    assert first.std() == pytest.approx(3.0 * noise * 3 / 20, rel=0.05)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1
    assert np.isnan(result.history["loss"]).all()


@pytest.mark.parametrize("make", [in_jax, in_torch])
def test_each_sample_is_clipped_by_itself(make):
    blank = np.zeros((20, SIZE), np.float32)
    data = blank.copy()
    data[0, :2], data[17, 2] = (3e4, 4e4), 0.5
    with_them, without = (solve(mpfl.Privacy(8, 1e-5, secret=1), make, each, max_rounds=1) for each in (data, blank))
    moved = 20 * (vector(without.x[0]) - vector(with_them.x[0]))
    np.testing.assert_allclose(moved[:4], [0.6, 0.8, 0.5, 0], atol=1e-5)


def test_the_seed_does_not_give_the_noise_away():
    first, second = (solve(mpfl.Privacy(8, 1e-5), max_rounds=1, seed=0).x[0] for _ in range(2))
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1


def test_the_budget_holds_across_resumes_starts_and_ledgers(tmp_path):
    privacy = mpfl.Privacy(2, 1e-5, rounds=5, secret=0)
    whole, begun = solve(privacy, max_rounds=5), solve(privacy, max_rounds=2, checkpoint=tmp_path / "run")
    assert begun.privacy["player-0"].epsilon < 1.3
    for settings in {"checkpoint": tmp_path / "run"}, {"start": begun}:
        result = solve(privacy, max_rounds=9, throw=False, **settings)
        assert "player 'player-0': its privacy budget of ε = 2 at δ = 1e-05 is spent" in result.message
        assert result.privacy == whole.privacy
        np.testing.assert_array_equal(result.x, whole.x)

    kept = mpfl.Privacy(2, 1e-5, ledger=tmp_path / "ledger.json")
    mpfl.save_result(first := solve(kept, max_rounds=2), tmp_path / "out")
    assert mpfl.load_result(tmp_path / "out").privacy == first.privacy
    with pytest.raises(mpfl.NotConverged, match="is spent"):
        solve(kept, max_rounds=2)


def test_private_learners_still_learn_from_each_other():
    def data(number):
        return games.samples(number, 600, {number, (number + 1) % 4})

    privacy = mpfl.Privacy(8, 1e-5, secret=0)
    players = [mpfl.Learner(games.loss, games.network(), data(number), privacy=privacy) for number in range(4)]
    result = mpfl.solve(mpfl.Game(players, mpfl.Mean()), max_rounds=25)
    assert np.mean([games.accuracy(model, games.samples(99, 400)) for model in result.x]) > 0.75
    assert all(7.9 < spent.epsilon <= 8 for spent in result.privacy.values())


def test_batch_normalisation_is_refused():
    model = test_torch.network(torch.nn.BatchNorm1d(32))
    player = mpfl.Learner(test_torch.loss, model, games.client(0), privacy=mpfl.Privacy(8, 1e-5))
    with pytest.raises(mpfl.InputError, match="privacy cannot cover '1'"):
        mpfl.solve(mpfl.Game([player] * 2, mpfl.Mean()))
