"""Games that only the default solver takes have a reference and can be swept, and the paper's theory refuses them."""

import numpy as np
import pytest
from scipy.optimize import LinearConstraint

import mpfl


def game(scale, kind):
    def loss(own, others, _):
        return ((own - 4 + others / 2) * own).sum()

    extra = {"constraint": LinearConstraint([scale], ub=1), "contribution": lambda own: scale * own}
    return mpfl.Game([mpfl.Player(loss, np.zeros(1), **{kind: extra[kind]})] * 2, mpfl.Sum())


@pytest.mark.parametrize(("kind", "answer"), [("constraint", 1 / 2), ("contribution", 4 / 3)])
def test_the_reference_and_the_sweep_honour_the_game(kind, answer, tmp_path):
    np.testing.assert_allclose(mpfl.theory.equilibrium(game(2.0, kind)), answer, rtol=1e-8)
    for scale in (2.0, 3.0):
        runs = mpfl.sweep(game(scale, kind), mpfl.auto(), seeds=1, max_rounds=50, checkpoint=tmp_path)
        assert (runs.resumed, runs.table["error"].max() < 1e-15) == (0, True)
    with pytest.raises(mpfl.InputError, match="do not cover this game"):
        mpfl.theory.constants(game(2.0, kind))
    with pytest.raises(mpfl.InputError, match="no guarantee"):
        mpfl.solve(game(2.0, kind), mpfl.pearl_sgd("theory", 1))
