import math
from dataclasses import replace

import jax
import numpy as np
import pytest

import mpfl
from mpfl.research.theory import Constants, Guarantee, constants, guarantee, with_theory_step
from tests.research.affine import affine, scalar_game

# κ = 12, so √(κ/3) = 2 and √(ℓμ/3) = 1. With batches of 2, σ² = 4.
KNOWN = Constants(mu=0.5, ell=6.0, smoothness=2.0, sample_smoothness=3.0, variance=8.0, distance=2.0)
SGD = Guarantee(KNOWN, step_size=0.01, local_steps=2, batch_size=2, bits_per_round=100)
SVRG = replace(SGD, variance_reduced=True)


@pytest.mark.parametrize(
    ("promise", "a", "b", "limit"),
    [
        # A = 6 + 2·½·2·2.  B = (4/2)·[1 + 2·(0.08 + 1.32/4)].
        (SGD, 10, 3.64, 1 / (12 + 4 * math.sqrt(12))),
        # A gains 3·6.  B gains 3·U, with U = (4/2)·(1 + 2·3·0.01·2) = 2.24.
        (replace(SGD, omega=3.0), 28, 10.36, 1 / 28),
        # A = 4·6 + 4·½·3·2.
        (SVRG, 36, 0, 1 / 36),
        # A gains 4·3·6.
        (replace(SVRG, omega=3.0), 108, 0, 1 / 108),
        (replace(SGD, local_steps=1), 6, 4, 1 / 6),
        (replace(SGD, batch_size=None, omega=3.0), 28, 0, 1 / 28),
        (replace(SVRG, local_steps=1, constants=replace(KNOWN, sample_smoothness=30.0)), 24, 0, 1 / 60),
    ],
)
def test_formulas_match_values_worked_by_hand(promise, a, b, limit):
    assert (promise.A, promise.B, promise.step_limit) == pytest.approx((a, b, limit))


def test_the_bound_matches_values_worked_by_hand():
    # ζ = 2 − 0.02·10 = 1.8, the rate is 1 − 0.02·0.5·1.8, and the neighbourhood is 0.02·3.64/(0.5·1.8) over 2².
    assert (SGD.rate, SGD.neighbourhood) == pytest.approx((0.982, 0.0728 / 3.6))
    np.testing.assert_allclose(SGD.bound([0, 2]), np.array([1, 0.964324]) + 0.0728 / 3.6)
    # ζ = 1.28 and the rate is 0.9872, whose 536th power is 1.002e-3.
    assert (SVRG.rounds_to(1e-3), SVRG.bits_to(1e-3)) == (537, 53_700)
    assert SGD.rounds_to(0.02) == math.inf


def test_nothing_is_promised_past_the_limit():
    beyond = replace(SGD, step_size=1.001 * SGD.step_limit)
    assert replace(SGD, step_size=0.999 * SGD.step_limit).applies
    assert (beyond.applies, beyond.bound([5])[0], beyond.rounds_to(0.5)) == (False, math.inf, math.inf)


@pytest.mark.parametrize("promise", [SGD, replace(SGD, omega=3.0), SVRG])
def test_no_step_size_beats_the_fastest_or_the_tuned(promise):
    rivals = [replace(promise, step_size=step) for step in np.geomspace(1e-8, 1, 3001)]
    assert promise.fastest().rate <= min(rival.rate for rival in rivals)
    assert promise.tuned(1e-4).rounds_to(1e-4) <= 1.005 * min(rival.rounds_to(1e-4) for rival in rivals) < math.inf


@pytest.fixture(scope="module")
def measured():
    made = affine()
    return made, constants(made.game)


@pytest.mark.parametrize("local_steps", [1, 3, 10])
@pytest.mark.parametrize("recipe", ["pearl_sgd", "pearl_svrg", "c_pearl_sgd", "c_pearl_svrg"])
def test_the_mean_error_stays_under_the_bound(measured, recipe, local_steps):
    made, known = measured
    compressor = [mpfl.RandK(1)] if recipe.startswith("c_") else []
    method = getattr(mpfl, recipe)("theory", local_steps, 8, *compressor)
    promise = guarantee(made.game, method, known)
    # Long enough for the bound to say something: down to its neighbourhood, or by twelve digits.
    rounds = int(promise.rounds_to(max(1.01 * promise.neighbourhood, 1e-12)))
    method = with_theory_step(made.game, method, known)
    (curve,) = mpfl.sweep(made.game, method, seeds=40, max_rounds=rounds, reference=made.reference).curves
    bound = promise.bound(curve.column("round")[0])
    assert bound[-1] < 0.1
    assert (curve.mean() <= bound).all()
    assert curve.mean("bits")[1] == promise.bits_per_round


def test_the_bound_is_attained_on_a_rotation():
    # F(x) = (x₀ + 2x₁, x₁ − 2x₀) has μ = 1 and ℓ = 5, and a step of 1/5 shrinks the error by exactly 0.8.
    game = scalar_game(lambda x, y: x * x / 2 + 2 * x * y[0], lambda x, y: x * x / 2 - 2 * x * y[0])
    method = with_theory_step(game, mpfl.pearl_sgd("theory", 1))
    result = mpfl.solve(game, method, tol=None, max_rounds=30, reference=[np.zeros(1)] * 2)
    assert float(method.local.step_size) == pytest.approx(0.2)
    np.testing.assert_allclose(result.history["error"], 0.8 ** np.arange(31), rtol=1e-5)
    np.testing.assert_allclose(guarantee(game, method).bound(np.arange(31)), 0.8 ** np.arange(31))


@pytest.mark.parametrize(
    ("method", "reason"),
    [
        (mpfl.auto(), "only relays"),
        (mpfl.pearl_prox("theory", 2, proximal=1.0), "proximal"),
        (mpfl.pearl_sgd(lambda step: 1 / (step + 1), 2), "constant step size"),
        (mpfl.c_pearl_sgd("theory", 2, None, mpfl.TopK(1)), "biased"),
        (mpfl.naive_pearl_sgd("theory", 2, None, mpfl.RandK(1)), "compresses strategies"),
    ],
)
def test_methods_outside_the_theorem_get_no_guarantee(measured, method, reason):
    with pytest.raises(mpfl.InputError, match=reason):
        guarantee(measured[0].game, method, measured[1])


def test_the_worst_compressor_sets_omega(measured):
    method = mpfl.c_pearl_svrg("theory", 2, 2, [mpfl.Natural(), mpfl.RandK(1), mpfl.RandK(2)])
    assert guarantee(measured[0].game, method, measured[1]).omega == 1


def test_only_a_theory_step_is_replaced_and_it_needs_strong_monotonicity():
    bilinear = scalar_game(lambda x, y: x * y[0], lambda x, y: -x * y[0])
    for method in (mpfl.pearl_sgd(0.1, 2), mpfl.auto()):
        assert with_theory_step(bilinear, method) is method
    with pytest.raises(mpfl.InputError, match="not strongly monotone"):
        with_theory_step(bilinear, mpfl.pearl_sgd("theory", 2))


@pytest.mark.parametrize("method", [mpfl.pearl_svrg("theory", 2, 2), mpfl.pearl_sgd("theory", 2)])
def test_a_method_that_cannot_run_on_a_sampler_gets_no_guarantee(method):
    game = scalar_game(lambda x, _: x * x, data=jax.random.normal)
    assert guarantee(game, mpfl.pearl_sgd("theory", 2, 2), KNOWN).B > 0
    with pytest.raises(mpfl.InputError, match="sampler"):
        guarantee(game, method, KNOWN)


def test_arguments_of_another_kind_are_refused(measured):
    made, _ = measured
    with pytest.raises(mpfl.InputError, match="a method such as"):
        with_theory_step(made.game, mpfl.pearl_sgd)
    with pytest.raises(mpfl.InputError, match="not a list"):
        guarantee(made.game, mpfl.pearl_sgd(0.1, 2), made.reference)
