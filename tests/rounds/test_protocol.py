"""Server strategies and transforms written outside the package."""

import runpy
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

import mpfl
from tests.rounds.strategies import OnSums, on_sums
from tests.rounds.test_checkpoint import Crash, saving_each_round
from tests.runners.grpc.federation import Federation
from tests.runners.grpc.games import NAMES, assert_same_run, chain, trio

EXAMPLES = Path(__file__).parents[2] / "examples"
Momentum = runpy.run_path(EXAMPLES / "momentum_server.py")["Momentum"]
ClipAndNoise = runpy.run_path(EXAMPLES / "clip_and_noise.py")["ClipAndNoise"]
PLAIN = mpfl.pearl_sgd(0.01, 2)
WITH_MOMENTUM = replace(PLAIN, server=Momentum())
NOISY = replace(PLAIN, transforms=[ClipAndNoise(0.01, 0.1)])
FEW = {"tol": None, "max_rounds": 8}


def federated(folder, game, method, **settings):
    players = {name: {"method": method} for name in NAMES}
    return Federation(folder, game).run(method, players=players, reveal=True, **settings)[0]


@pytest.mark.parametrize("observe", [None, mpfl.Sum(), chain()], ids=["everything", "sum", "neighbours"])
def test_momentum_reaches_the_same_equilibrium_sooner(observe):
    plain, quick = (mpfl.solve(trio(observe), method, tol=1e-6) for method in (PLAIN, WITH_MOMENTUM))
    np.testing.assert_allclose(quick.x, plain.x, atol=1e-5)
    assert quick.check.passed
    assert quick.rounds < plain.rounds / 2


def test_a_strategy_that_claims_too_much_is_overruled_by_the_players():
    class Hasty(Momentum):
        def terminate(self, state):
            return mpfl.Status.CONVERGED

    assert mpfl.solve(trio(), replace(PLAIN, server=Hasty()), throw=False).status == "not_best_response"


def test_a_strategy_on_sums_hands_over_checks_itself_and_is_charged_by_the_byte():
    game = trio(mpfl.Sum())
    answer = mpfl.solve(game, PLAIN, tol=1e-9).x
    result = mpfl.solve(game, on_sums(step_size=0.1, then=0.3), reference=answer)
    np.testing.assert_allclose(result.x, answer, atol=1e-7)
    assert result.check.passed
    assert result.history["step_size"][1:6].tolist() == [0.1, 0.1, 0.1, 0.3, 0.3]
    start = np.clip([player.x0 for player in game.players], -2.0, 0.9)
    error = ((np.array(result.x) - answer) ** 2).sum() / ((start - answer) ** 2).sum()
    assert result.history["error"][[0, -1]] == pytest.approx([1, error], rel=1e-6, abs=0)
    assert result.bits_up == 3 * ((result.rounds - 1) * 6 * 64 + 32)
    assert result.bits_down == 3 * 64 * ((result.rounds - 2) * 5 + 6)
    assert result.oracle_calls >= 60 * (result.rounds - 1)


def test_a_spent_budget_still_gets_a_last_check():
    whole = mpfl.solve(trio(mpfl.Sum()), on_sums())
    early, late = (
        mpfl.solve(trio(mpfl.Sum()), on_sums(), max_rounds=rounds, throw=False) for rounds in (2, whole.rounds - 2)
    )
    assert (early.status, early.rounds, early.check.passed) == ("budget_spent", 2, False)
    assert (late.status, late.rounds, late.check.passed) == ("converged", whole.rounds - 2, True)


@pytest.mark.parametrize(
    ("method", "settings"),
    [(on_sums(step_size=0.1, then=0.4), {"tol": 1e-3}), (WITH_MOMENTUM, FEW), (NOISY, FEW)],
    ids=["sums", "momentum", "noise"],
)
def test_crashes_and_a_federation_change_nothing(method, settings, tmp_path):
    game = trio(mpfl.Sum())
    undisturbed = mpfl.solve(game, method, **settings)
    for crash_at in range(1, 7):
        with pytest.raises(Crash):
            saving_each_round(game, method, tmp_path / "run", crash_at, **settings)
    assert_same_run(saving_each_round(game, method, tmp_path / "run", **settings), undisturbed)
    assert_same_run(federated(tmp_path, game, method, **settings), undisturbed, 1e-9)


def test_a_checkpoint_of_another_version_of_a_strategy_is_refused(tmp_path, monkeypatch):
    mpfl.solve(trio(mpfl.Sum()), on_sums(), checkpoint=tmp_path, **FEW)
    monkeypatch.setattr(OnSums, "version", 2)
    with pytest.raises(mpfl.InputError, match="holds version 1 of OnSums, not 2"):
        mpfl.solve(trio(mpfl.Sum()), on_sums(), checkpoint=tmp_path, **FEW)


def test_clipping_bounds_each_players_step_and_the_noise_is_the_players_own(tmp_path):
    game, once = trio(), {"tol": None, "max_rounds": 1, "start": [np.zeros(4)] * 3}
    clipped = mpfl.solve(game, replace(PLAIN, transforms=[ClipAndNoise(0.001, 0.0)]), **once)
    assert np.linalg.norm(clipped.x, axis=1) == pytest.approx([0.001] * 3)
    secret = {name: {"method": NOISY, "private_seed": None} for name in NAMES}
    private = Federation(tmp_path, game).run(NOISY, players=secret, **once)[0]
    assert (np.array(private.x) != mpfl.solve(game, NOISY, **once).x).all()


@dataclass
class Recorder(mpfl.Transform):
    def __post_init__(self):
        self.seen = {}

    def apply(self, name, value, random):
        self.seen.setdefault(name, []).append(random.integers(2**62))
        return value


def test_every_value_passes_through_the_transforms_with_random_numbers_of_its_own():
    recorder = Recorder()
    result = mpfl.solve(trio(), replace(PLAIN, transforms=[recorder]), max_rounds=4, throw=False)
    assert_same_run(result, mpfl.solve(trio(), PLAIN, max_rounds=4, throw=False), 1e-12)
    counts = {name: len(draws) / 3 for name, draws in recorder.seen.items()}
    assert counts.items() >= {"x": 2, "increment": 4, "oracle_calls": 4, "discontent": 1, "gains": 1}.items()
    draws = [draw for each in recorder.seen.values() for draw in each]
    assert len(set(draws)) == len(draws)


@pytest.mark.parametrize(
    ("message", "fault"),
    [({"increment": mpfl.Summed((3,))}, r"declared with shape \(3,\)"), ({"guess": mpfl.Summed()}, "players offer")],
)
def test_a_message_that_the_players_do_not_send_is_named(message, fault):
    class Mistaken(Momentum):
        def messages(self, state):
            return message

    with pytest.raises(mpfl.InputError, match=fault):
        mpfl.solve(trio(), replace(PLAIN, server=Mistaken()))


def test_a_run_from_a_result_goes_on_with_its_random_numbers(tmp_path):
    game, method = mpfl.games.quadratic(players=2, dimension=6), mpfl.c_pearl_sgd(1e-3, 2, 3, mpfl.RandK(2))
    result = None
    for rounds in (1, 2, 3):
        mpfl.save_result(mpfl.solve(game, method, tol=None, max_rounds=rounds, start=result), tmp_path)
        result = mpfl.load_result(tmp_path)
    np.testing.assert_array_equal(result.x, mpfl.solve(game, method, tol=None, max_rounds=6).x)
