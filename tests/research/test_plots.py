import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from matplotlib import pyplot

import mpfl
from mpfl.research import plots
from tests.research.affine import affine, scalar_game

MADE = affine()
EXAMPLE = Path(__file__).parents[2] / "examples/new_compressor.py"


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def runs():
    methods = [mpfl.pearl_sgd(1.0, 3, 2), mpfl.c_pearl_svrg(1.0, 3, 2, mpfl.RandK(1))]
    return mpfl.sweep(MADE.game, methods, step_sizes=[30, 3e-3], max_rounds=200, reference=MADE.reference)


def solve(seed=0, step_size=1e-2, rounds=60, reference=MADE.reference):
    method = mpfl.pearl_sgd(step_size, 3, 2)
    return mpfl.solve(MADE.game, method, tol=None, max_rounds=rounds, seed=seed, reference=reference, throw=False)


@pytest.mark.parametrize(("x", "y"), [("round", "error"), ("bits", "residual"), ("oracle_calls", "error")])
def test_seeds_are_drawn_as_a_mean_in_a_band(x, y):
    results = [solve(seed) for seed in range(4)]
    values = np.array([result.history[y] for result in results])
    _, (given,) = plots.canvas()
    assert plots.convergence(results, x, y, ax=given) is given
    (line,), (band,) = given.lines, given.collections
    np.testing.assert_allclose(line.get_data(), [results[0].history[x], values.mean(0)])
    corners = band.get_paths()[0].vertices
    last = corners[corners[:, 0] == results[0].history[x][-1], 1]
    assert last.max() == pytest.approx(values[:, -1].mean() + values[:, -1].std())
    assert corners[:, 1].min() > 0


def test_a_method_looks_the_same_in_any_company(runs):
    def looks(drawn):
        return {line.get_label(): (line.get_color(), line.get_marker()) for line in plots.convergence(drawn).lines}

    together = looks(runs)
    assert together == looks(runs.curves[::-1]) == looks(runs.curves[1]) | looks(solve())
    assert len(set(looks([*runs.curves, solve(), solve(), solve(step_size=2e-2)]).values())) == 5


def test_the_bound_is_drawn_against_the_curves_own_costs(runs):
    promises = runs.guarantees(MADE.game)
    line, bound = plots.convergence(runs, "bits", bounds=promises).lines[:2]
    np.testing.assert_allclose(bound.get_data(), [line.get_xdata(), promises[runs.curves[0]].bound(np.arange(201))])


def test_divergence_long_runs_and_odd_names_still_draw(tmp_path):
    named = {"_$\\bad{$": solve(step_size=30), "long": solve(rounds=20_000), "unrun": solve(rounds=0)}
    axes = plots.panels(named, log_x=True)
    plots.save(axes[0], tmp_path / "odd.png")
    assert axes[0].get_ylim()[1] < 1e4
    assert len(axes[0].lines[1].get_xdata()) <= 4096
    assert (axes[0].lines[1].get_xdata()[-1], len(axes[-1].get_legend().texts)) == (20_000, 3)


@pytest.mark.parametrize("order", [1, -1])
def test_axes_show_all_that_was_drawn_on_them(order):
    _, (ax,) = plots.canvas()
    for result in [solve(step_size=1e-4, rounds=5), solve(rounds=300)][::order]:
        plots.convergence(result, ax=ax)
    assert ax.get_xlim() == (0, pytest.approx(315))
    assert ax.get_ylim()[0] < min(line.get_ydata().min() for line in ax.lines) < 0.01


def test_curves_are_renamed_and_panels_saved_into_a_new_folder(runs, tmp_path):
    axes = plots.panels({"mine": runs.curves[0]})
    assert [line.get_label() for line in axes[0].lines] == ["mine"]
    plots.save(axes, tmp_path / "new/panels.svg")
    assert (tmp_path / "new/panels.svg").read_text().count('id="axes_') == 3


@pytest.mark.filterwarnings("error")
def test_a_run_from_the_equilibrium_draws_without_a_warning():
    runs = mpfl.sweep(scalar_game(lambda x, _: x * x, x0=0.0), mpfl.pearl_sgd(0.1, 1), max_rounds=3)
    assert set(plots.convergence(runs).lines[0].get_ydata()) == {0}


def test_final_errors_by_step_size(runs, tmp_path):
    ax = plots.step_sizes(runs)
    np.testing.assert_allclose(ax.lines[0].get_data(), [[3e-3, 30], [runs.best["error"][0], np.inf]])
    plots.save(ax, tmp_path / "steps.pdf")
    assert b"/Type3" not in (tmp_path / "steps.pdf").read_bytes()


def test_what_cannot_be_drawn_is_refused(runs):
    for draw, message in [
        (lambda: plots.convergence(runs, "time"), "x is one of"),
        (lambda: plots.convergence([]), "no runs"),
        (lambda: plots.convergence(3), "results, not this int"),
        (lambda: plots.convergence(runs.table), "not this DataFrame"),
        (lambda: plots.convergence({"a": runs}), "'a' must name a curve"),
        (lambda: plots.convergence(runs, bounds=True), "bounds takes"),
        (lambda: plots.panels(runs, "bits"), "y is one of error, residual, not 'bits'"),
        (lambda: plots.panels(runs, axes=plots.canvas(2)[1]), "3 axes, not 2"),
        (lambda: plots.step_sizes(solve()), "a sweep, not a Result"),
        (lambda: plots.convergence(solve(reference=None)), "solve with reference"),
        (lambda: plots.convergence(runs, y="residual", bounds=runs.guarantees(MADE.game)), "not the residual"),
        (lambda: plots.save(plots.canvas()[0], "figure.doc"), "png, .pdf or .svg"),
    ]:
        with pytest.raises(mpfl.InputError, match=message):
            draw()


def test_the_example_compares_a_new_unbiased_compressor_in_under_40_lines(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert len(EXAMPLE.read_text().splitlines()) < 40
    assert (tmp_path / "new_compressor.png").stat().st_size > 10_000
    # Five players' messages each reach the server and four others: 20 bytes against 4 + 9.
    assert [curve.mean("bits")[1] for curve in example["runs"].curves] == [25 * 8 * 20, 25 * 8 * 13]

    compressor, vector = example["Importance"](9), np.array([1.0, -2, 0, 3, -1])
    keys = jax.random.split(jax.random.key(0), 20_000)
    draws = jax.jit(jax.vmap(lambda key: compressor.decode(compressor.encode(jax.numpy.array(vector), key), key, 5)))(
        keys
    )
    np.testing.assert_allclose(draws.mean(0), vector, atol=0.03)
    assert draws.var(0).sum() <= compressor.omega(5) * vector @ vector
