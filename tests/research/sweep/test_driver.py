import csv
import math

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import NonlinearConstraint

import mpfl
from mpfl.research.sweep import rerun
from mpfl.research.sweep.trial import thinned
from mpfl.rounds.compiled import CompiledSite
from tests.research.affine import affine, scalar_game

MADE = affine()
SGD, C_SVRG = mpfl.pearl_sgd(1.0, 3, 2), mpfl.c_pearl_svrg(1.0, 3, 2, mpfl.RandK(1))


def sweep(methods=SGD, **settings):
    return mpfl.sweep(MADE.game, methods, **{"max_rounds": 50, "reference": MADE.reference} | settings)


@pytest.fixture(scope="module")
def runs():
    return mpfl.sweep(MADE.game, [SGD, C_SVRG], step_sizes=[30, 3e-2, 3e-3, 1e-5], seeds=[4, 7], max_bits=5e5)


def test_each_row_is_the_solve_with_its_settings(runs):
    table = runs.table
    assert len(table) == 16
    for row in table[table["status"] == "completed"].itertuples():
        recipe, compressor = (mpfl.pearl_sgd, []) if row.method == "pearl-sgd" else (mpfl.c_pearl_svrg, [mpfl.RandK(1)])
        method = recipe(row.step_size, row.local_steps, 2, *compressor)
        alone = mpfl.solve(MADE.game, method, tol=None, max_bits=5e5, seed=row.seed, reference=MADE.reference)
        assert (row.rounds, row.bits, row.oracle_calls) == (alone.rounds, alone.history["bits"][-1], alone.oracle_calls)
        assert row.error == pytest.approx(alone.history["error"][-1], rel=1e-6, abs=1e-25)


def test_divergence_is_a_row_and_the_lowest_mean_final_error_is_best(runs):
    table = runs.table
    assert list(table["status"] == "diverged") == list(table["step_size"] == 30) == list(np.isinf(table["error"]))
    means = table.groupby(["method", "step_size"])["error"].mean()
    for row in runs.best.itertuples():
        assert (row.step_size, row.error) == (means[row.method].idxmin(), pytest.approx(means[row.method].min()))
        assert float(runs.method(row.method).local.step_size) == runs.curve(row.method).step_size == row.step_size
    # Noise makes the smaller step size the better one for SGD only.
    assert list(runs.best["step_size"]) == [3e-3, 3e-2] == list(table[table["best"]]["step_size"].unique())


def test_of_step_sizes_that_all_reach_rounding_the_quickest_is_best():
    # The error falls by (1 − γ)² a round.
    runs = mpfl.sweep(
        scalar_game(lambda x, _: (x - 3) ** 2 / 2), mpfl.pearl_sgd(1, 1), step_sizes=[0.5, 0.9, 1.3], max_rounds=99
    )
    (curve,) = runs.curves
    assert (curve.step_size, curve.cost_to(2e-10), curve.cost_to(-1)) == (0.9, 5, math.inf)


def test_curves_are_the_mean_and_deviation_of_the_history(runs):
    curve = runs.curve("pearl-sgd")
    by_round = runs.history.query("method == 'pearl-sgd' and step_size == @curve.step_size").groupby("round")["error"]
    np.testing.assert_allclose([curve.mean(), curve.deviation()], [by_round.mean(), by_round.std(ddof=0)], atol=1e-15)


def test_step_sizes_and_seeds_share_one_compilation(runs, caplog):
    with jax.log_compiles():
        sweep(step_sizes=[1e-3, 2e-3, 3e-3], seeds=[11, 12])
        assert "Compiling" not in caplog.text
        sweep(step_sizes=[1e-3, 2e-3, 3e-3], local_steps=7)
    assert sum("Compiling" in record.message and "_run_chunk" in record.message for record in caplog.records) == 1


def test_runs_that_share_their_preparation_are_exactly_their_solves(monkeypatch):
    built = []
    monkeypatch.setattr(
        rerun, "CompiledSite", lambda *given, **seeds: built.append(given) or CompiledSite(*given, **seeds)
    )
    methods = {"one": C_SVRG, "two": mpfl.c_pearl_svrg(1.0, 3, 2, mpfl.RandK(2))}
    history = sweep(methods, step_sizes=[1e-2, 1e-3], seeds=[5, 2**40]).history
    assert len(built) == 3  # for each method, and for the check of the second before any run
    for (name, step_size, seed), rows in history.groupby(["method", "step_size", "seed"]):
        method = mpfl.c_pearl_svrg(step_size, 3, 2, methods[name].compressor)
        alone = mpfl.solve(MADE.game, method, tol=None, max_rounds=50, seed=seed, reference=MADE.reference).history
        np.testing.assert_array_equal(rows[list(alone)].T, list(alone.values()))


def test_a_methods_own_step_size_and_a_result_are_taken_as_settings():
    runs = sweep(step_sizes=mpfl.pearl_sgd(0.01, 1).local.step_size, reference=mpfl.solve(MADE.game))
    assert runs.best["error"][0] == pytest.approx(sweep(step_sizes=0.01).best["error"][0], rel=1e-3)
    with pytest.raises(mpfl.InputError, match="no 'rounds'"):
        runs.curves[0].cost_to(1e-30, "rounds")


def test_threads_give_the_same_history():
    settings = {"step_sizes": [30, 1e-2], "seeds": 3}
    pd.testing.assert_frame_equal(sweep(**settings, workers=3).history, sweep(**settings).history, check_exact=True)


def test_theory_steps_and_a_method_without_steps():
    runs = sweep([mpfl.auto(), SGD], step_sizes=["theory", 1e-5, 1e-5], local_steps=[1, 3], seeds=1, max_rounds=200)
    assert list(runs.table["method"]) == ["auto", *["pearl-sgd"] * 4]
    assert runs.curve("auto").mean()[-1] < 1e-16
    promises = runs.guarantees(MADE.game)
    assert list(promises) == runs.curves[1:]
    assert all(curve.step_size == promise.fastest().step_size for curve, promise in promises.items())
    with pytest.raises(mpfl.InputError, match="does not name one curve"):
        runs.curve("pearl-sgd")


def test_a_game_beyond_the_paper_has_no_guarantees():
    game = scalar_game(lambda x, _: x**2, constraint=NonlinearConstraint(lambda own: own**3, 0.5, 2))
    assert mpfl.sweep(game, mpfl.auto(), seeds=1, max_rounds=1, reference=[np.zeros(1)]).guarantees(game) == {}


def test_methods_that_differ_in_their_compressor_are_named_after_it():
    methods = [C_SVRG, mpfl.c_pearl_svrg(1.0, 3, 2, mpfl.Natural()), SGD]
    assert list(sweep(methods, max_rounds=0).best["method"]) == [
        "c-pearl-svrg RandK(1)",
        "c-pearl-svrg Natural()",
        "pearl-sgd",
    ]


def test_thinning_keeps_a_logarithm_of_the_rounds():
    rounds = np.arange(1_000_004)
    kept = thinned(dict.fromkeys(["round", "bits", "oracle_calls", "error", "residual"], rounds))["round"]
    assert (list(kept[:257]), kept[-1]) == (list(range(257)), 1_000_003)
    assert len(kept) < 1800
    assert (np.diff(kept[128:]) <= kept[128:-1] / 128).all()
    assert len(sweep(step_sizes=1e-3, seeds=1, max_rounds=300, thin=False).history) == 301


def test_saved_names_stay_text(tmp_path):
    runs = sweep({"=1+1": SGD}, step_sizes=1e-2)
    runs.save(tmp_path)
    for name in ("runs", "best", "curves"):
        rows = list(csv.DictReader((tmp_path / f"{name}.csv").read_text().splitlines()))
        assert {row["method"] for row in rows} == {"'=1+1"}
    assert float(rows[-1]["error"]) == pytest.approx(runs.table["error"].mean())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_rounds": None}, "needs a budget"),
        ({"max_bits": -1}, "max_bits"),
        ({"methods": []}, "at least one of methods"),
        ({"methods": ["pearl-sgd"]}, "takes methods such as"),
        ({"methods": [SGD, mpfl.pearl_sgd(1.0, 3, 4)]}, "two methods are called"),
        (
            {"methods": [SGD, mpfl.c_pearl_sgd(1.0, 3, 2, mpfl.RandK(9))], "max_rounds": 10**12},
            "keeps more coordinates",
        ),
        ({"step_sizes": [0.1, -1]}, "step_size must be a positive number"),
        ({"step_sizes": [np.sin, np.cos]}, "schedules"),
        ({"local_steps": [2.5]}, "local_steps must be a whole number"),
        ({"seeds": 0}, "at least one of seeds"),
        ({"seeds": [-1]}, "a seed must be"),
        ({"seeds": 10**12}, "limit of 100,000"),
        ({"seeds": 1000, "step_sizes": np.linspace(1, 2, 1000)}, "1,000,000 runs"),
        ({"runner": "grpc"}, "'local' or 'ray'"),
        ({"ray_address": "127.0.0.1:1"}, "needs the runner 'ray'"),
        ({"reference": [np.zeros(2)]}, "1 strategies for 3 players"),
    ],
)
def test_bad_settings_are_refused_before_any_run(settings, message):
    with pytest.raises(mpfl.InputError, match=message):
        sweep(**settings)


def test_a_game_without_an_equilibrium_needs_a_reference():
    with pytest.raises(mpfl.InputError, match="give one as the reference"):
        mpfl.sweep(scalar_game(lambda x, _: -x * x), mpfl.pearl_sgd(0.1, 1), max_rounds=5)
