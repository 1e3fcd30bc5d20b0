import numpy as np
import pytest

import mpfl
from mpfl.research.paper import claims
from mpfl.research.paper.minimisation import minimise
from mpfl.research.sweep import Curve, Sweep
from mpfl.research.sweep.grid import Setting
from mpfl.research.sweep.outcome import Series
from mpfl.research.sweep.trial import Outcome

ROUNDS = np.arange(2001)


def history(digits_per_round, floor=0.0, bits=10, calls=1):
    error = 10.0 ** (-digits_per_round * ROUNDS) + floor
    return {"round": ROUNDS, "bits": bits * ROUNDS, "oracle_calls": calls * ROUNDS, "error": error, "residual": error}


def made_up(histories):
    def series(name, tau, rows):
        return Series(Setting(name, mpfl.pearl_sgd(1.0, tau)), {0: Outcome("completed", rows)})

    return Sweep([series(*key, rows) for key, rows in histories.items()])


@pytest.mark.parametrize(
    ("rows", "stalls", "converges"),
    [
        (history(0.01, floor=1e-4), True, False),
        (history(0.004), False, True),
        (history(0.1, floor=1e-30), False, True),
        (history(1e-5), False, False),
        (history(-0.001), False, False),
    ],
)
def test_a_stall_is_told_from_convergence_rounding_and_no_progress(rows, stalls, converges):
    curve = Curve.of("method", [rows])
    assert (claims.stalls("", curve).held, claims.converges("", curve).held) == (stalls, converges)


def test_a_cost_claim_states_its_figures_and_fails_if_nobody_arrives():
    quick, slow = (Curve.of("method", [history(digits)]) for digits in (0.0101, 0.001))
    assert claims.cheaper("", quick, [slow], 1e-1, "bits") == ("", "bits to 1e-01: 1,000 against 10,000", True, "")
    assert not claims.cheaper("", slow, [quick], 1e-1, "bits").held
    assert not claims.cheaper("", slow, [slow], 1e-9, "bits").held


@pytest.mark.parametrize(("judge", "svrg_speed"), [(claims.of_figure_3, 0.004), (claims.of_figure_4, 0.02)])
def test_claims_follow_the_curves(judge, svrg_speed):
    as_the_paper_says = {
        ("pearl-sgd", 1): history(0.002, 1e-4),
        ("pearl-sgd", 20): history(0.02, 1e-4),
        ("pearl-svrg", 1): history(0.002, calls=2),
        ("pearl-svrg", 20): history(svrg_speed, calls=3),
        ("c-pearl-sgd", 20): history(0.02, 2e-4, bits=5),
        ("c-pearl-svrg", 20): history(1.1 * svrg_speed, bits=5, calls=3),
    }
    assert all(claim.held for claim in judge(made_up(as_the_paper_says)))
    assert not any(claim.held for claim in judge(made_up(dict.fromkeys(as_the_paper_says, history(1e-5)))))


def test_a_failure_that_our_own_choices_cause_is_not_laid_at_the_papers_door():
    names = "pearl-sgd", "pearl-svrg", "c-pearl-sgd", "c-pearl-svrg"
    speeds = {1: 0.002, 5: 0.001, 20: 0.004}  # our τ = 5 is the slowest
    runs = made_up({(name, tau): history(speed) for name in names for tau, speed in speeds.items()})
    assert [claim.verdict for claim in claims.of_figure_3(runs) if "τ" in claim.statement] == ["yes", "yes"]
    assert claims.of_figure_4(runs)[0].verdict.startswith("cannot be judged")


def test_qsgd_stalls_and_diana_converges_and_both_are_gradient_descent_uncompressed():
    rng = np.random.default_rng(0)
    hessians, offsets = rng.uniform(1, 2, (4, 3, 1)) * np.eye(3), rng.standard_normal((4, 3))
    qsgd, diana = (minimise(hessians, offsets, 7, mpfl.RandK(1), 0.1, 1000, 3, memory=on) for on in (False, True))
    assert qsgd.mean()[-100:].min() > 1e-4
    assert diana.mean()[-1] < 1e-20
    assert diana.mean("oracle_calls")[1] == 4 * 7

    curvatures = hessians.mean(0).diagonal()
    optimum = offsets.mean(0) / curvatures
    descent = [(((1 - 0.1 * curvatures) ** k * optimum) ** 2).sum() / (optimum @ optimum) for k in range(21)]
    for on in (False, True):
        plain = minimise(hessians, offsets, 7, mpfl.Uncompressed(), 0.1, 20, 1, memory=on)
        np.testing.assert_allclose(plain.mean(), descent, rtol=1e-4)
