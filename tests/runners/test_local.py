import signal
import subprocess
import sys

import jax
import numpy as np
import pytest
from scipy.optimize import LinearConstraint

import mpfl
from benchmarks.known import quadratic_system, solve_system
from mpfl.rounds.compiled import CompiledEngine

METHOD = mpfl.c_pearl_svrg(0.02, 5, 6, mpfl.RandK(2))


def small_game(seed=0):
    return mpfl.games.quadratic(seed, players=3, dimension=4, samples=20, coupling=0.3)


@pytest.mark.parametrize("tol", [None, 1e-4])
def test_the_seed_fixes_the_run_whatever_the_chunk_size(tol):
    def run(chunk_size, seed=5):
        return mpfl.solve(
            small_game(), METHOD, tol=tol, max_rounds=4000, seed=seed, runner=mpfl.LocalRunner(chunk_size)
        )

    first = run(None)
    for other in map(run, (1, 7, 100_000)):
        np.testing.assert_array_equal(other.x, first.x)
        np.testing.assert_equal(other.history, first.history)
    assert not np.array_equal(run(None, seed=6).x, first.x)


@pytest.mark.parametrize("make", [lambda step: mpfl.c_pearl_svrg(step, 5, 6, mpfl.RandK(2)), lambda step: None])
def test_another_solve_of_the_same_form_compiles_nothing(make, caplog):
    mpfl.solve(small_game(0), make(0.02), seed=0)
    with jax.log_compiles():
        mpfl.solve(small_game(1), make(0.01), seed=1, max_rounds=50_000)
    assert "Compiling" not in caplog.text


def test_history_has_a_row_per_round_from_the_start():
    game = small_game()
    answer = solve_system(game, quadratic_system)
    result = mpfl.solve(game, METHOD, tol=None, max_rounds=25, reference=answer)
    assert (result.status, result.converged, result.rounds) == ("completed", False, 25)
    assert {name: len(column) for name, column in result.history.items()} == dict.fromkeys(
        ["round", "bits", "oracle_calls", "residual", "error"], 26
    )
    start = np.array([player.x0 for player in game.players])
    expected = ((np.array(result.x) - answer) ** 2).sum() / ((start - answer) ** 2).sum()
    assert result.history["error"][[0, -1]] == pytest.approx([1, expected])


@pytest.mark.parametrize("method", [METHOD, None], ids=["pearl", "auto"])
def test_budgets_are_kept(method):
    with pytest.raises(mpfl.NotConverged, match="budget is spent after 2 rounds") as failure:
        mpfl.solve(small_game(), method, max_rounds=2)
    assert failure.value.result.status == "budget_spent"
    for tol in (None, 1e-8):
        result = mpfl.solve(small_game(), method, tol=tol, max_bits=22_000, throw=False)
        assert 9000 < result.bits_up + result.bits_down == result.history["bits"][-1] <= 22_000
    for bits in (3000, 9000):
        assert mpfl.solve(small_game(), method, max_bits=bits, throw=False).history["bits"][-1] <= bits
    assert mpfl.solve(small_game(), method, max_rounds=0, throw=False).rounds == 0


def test_divergence_ends_early_and_says_what_to_try():
    with pytest.raises(mpfl.NotConverged, match=r"diverged at round \d+: .*smaller step size") as failure:
        mpfl.solve(small_game(), mpfl.pearl_sgd(100.0, 5), tol=None)
    assert failure.value.result.rounds < 20
    assert np.isfinite(failure.value.result.x).all()


def test_an_undefined_loss_never_gives_nan():
    game = mpfl.Game([mpfl.Player(lambda own, *_: jax.numpy.log(own[0]), np.ones(1))])
    for method in (mpfl.pearl_sgd(0.5, 1), None):
        result = mpfl.solve(game, method, throw=False, max_rounds=300)
        assert not result.converged
        assert np.isfinite(result.x).all()


def test_a_tiny_step_size_is_not_convergence():
    result = mpfl.solve(small_game(), mpfl.pearl_sgd(1e-17, 1), max_rounds=500, throw=False)
    assert not result.converged
    assert "not a best response" in result.message


def test_ctrl_c_keeps_the_result_so_far(monkeypatch):
    advance = CompiledEngine.advance

    def interrupted_in_the_third_chunk(engine, round, most):
        if round == 20:
            signal.raise_signal(signal.SIGINT)
        return advance(engine, round, most)

    expected = mpfl.solve(small_game(), METHOD, tol=None, max_rounds=30)
    monkeypatch.setattr(CompiledEngine, "advance", interrupted_in_the_third_chunk)
    with pytest.raises(mpfl.NotConverged, match="interrupted") as failure:
        mpfl.solve(small_game(), METHOD, tol=None, runner=mpfl.LocalRunner(10))
    np.testing.assert_array_equal(failure.value.result.x, expected.x)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_the_progress_bar_stays_off_standard_output(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    mpfl.solve(small_game(), METHOD, tol=None, max_rounds=30, progress=True)
    shown = capsys.readouterr()
    assert (shown.out, "round 30" in shown.err) == ("", True)


def test_a_warm_start_is_quick():
    cold = mpfl.solve(small_game(), tol=1e-12)
    assert mpfl.solve(small_game(), start=cold).rounds < cold.rounds


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": mpfl.c_pearl_sgd(0.1, 1, None, mpfl.RandK(5))}, r"player 'player-0': RandK\(5\) keeps more"),
        ({"method": mpfl.c_pearl_sgd(0.1, 1, None, [mpfl.RandK(1)])}, "1 compressors for 3 players"),
        ({"method": "auto"}, "the method must be"),
        ({"reference": [np.zeros(4)]}, "the reference has 1 strategies"),
        ({"start": [np.zeros(4), np.zeros(3), np.zeros(4)]}, "player 'player-1': the start has shape"),
        ({"tol": 0}, "tol must be"),
        ({"max_rounds": 1.5}, "max_rounds must be"),
        ({"seed": -1}, "seed must be"),
        ({"runner": "spark"}, "unknown runner"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(mpfl.InputError, match=message):
        mpfl.solve(small_game(), **settings)


@pytest.mark.parametrize("method", [METHOD, mpfl.accelerated(METHOD)], ids=["relayed", "accelerated"])
def test_a_method_that_cannot_honour_shared_constraints_refuses(method):
    game = mpfl.Game(small_game().players, shared=LinearConstraint(np.ones(12), ub=1))
    with pytest.raises(mpfl.InputError, match="cannot honour shared constraints"):
        mpfl.solve(game, method)


def test_importing_and_solving_leave_the_process_as_it_was():
    script = """
import sys, mpfl
assert "jax" not in sys.modules
game = mpfl.games.quadratic(players=2, dimension=2)
mpfl.solve(game, mpfl.pearl_sgd(1e-3, 1), tol=None, max_rounds=1)
assert "scipy" not in sys.modules
mpfl.solve(game)
import jax
assert not jax.config.jax_enable_x64
assert not {"ray", "grpc", "matplotlib", "pandas", "duckdb"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
