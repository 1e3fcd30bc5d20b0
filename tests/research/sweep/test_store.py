import signal

import jax
import numpy as np
import pandas as pd
import pytest

import mpfl
from mpfl.research.sweep.fingerprint import fingerprints
from mpfl.research.sweep.grid import Setting
from mpfl.research.sweep.trial import Terms
from mpfl.rounds.compiled import CompiledEngine
from tests.research.affine import affine, scalar_game


def sweep(folder, **settings):
    made = affine()
    settings = {"step_sizes": [30, 1e-2], "seeds": 3, "max_rounds": 40, "reference": made.reference} | settings
    return mpfl.sweep(made.game, mpfl.pearl_sgd(1.0, 3, 2), checkpoint=folder, **settings)


def test_ctrl_c_keeps_the_finished_runs_and_only_those(tmp_path, monkeypatch):
    advance, starts = CompiledEngine.advance, []

    def interrupt_the_fifth_run(engine, round, most):
        starts.extend([round] if round == 0 else [])
        if (round, len(starts)) == (0, 5):
            signal.raise_signal(signal.SIGINT)
        return advance(engine, round, most)

    monkeypatch.setattr(CompiledEngine, "advance", interrupt_the_fifth_run)
    with pytest.raises(KeyboardInterrupt):
        sweep(tmp_path)
    resumed = sweep(tmp_path)
    assert (resumed.resumed, len(starts)) == (4, 5 + 2)
    pd.testing.assert_frame_equal(resumed.history, sweep(None).history, check_exact=True)
    pd.testing.assert_frame_equal(resumed.table, sweep(None).table, check_exact=True)


def test_a_wider_grid_reuses_the_runs_it_shares(tmp_path):
    sweep(tmp_path)
    assert sweep(tmp_path, step_sizes=[1e-3, 1e-2], seeds=4).resumed == 3


def test_damaged_foreign_and_pickled_files_are_run_again(tmp_path):
    whole = sweep(tmp_path).history
    cut, empty, newer, pickled, renamed, intact = sorted(tmp_path.iterdir())
    cut.write_bytes(cut.read_bytes()[:-40])
    empty.write_bytes(b"")
    np.savez(newer, **dict(np.load(newer)) | {"version": 2})
    np.savez(pickled, **dict(np.load(pickled)) | {"error": np.array([{}])})
    renamed.write_bytes(intact.read_bytes())
    again = sweep(tmp_path)
    assert again.resumed == 1
    pd.testing.assert_frame_equal(again.history, whole, check_exact=True)


def test_a_checkpoint_that_is_a_file_is_refused(tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(mpfl.InputError, match="cannot keep finished runs"):
        sweep(tmp_path / "taken")


def test_a_loss_whose_value_alone_was_edited_runs_again(tmp_path):
    def error(pole):
        game = scalar_game(lambda x, _: (x - 5) ** 2 + jax.numpy.where(x > pole, np.inf, 0.0))
        runs = mpfl.sweep(game, mpfl.auto(), seeds=1, max_rounds=20, reference=[np.full(1, 5.0)], checkpoint=tmp_path)
        return runs.resumed, runs.best["error"][0] < 1e-6

    assert [error(4.0), error(8.0), error(8.0)] == [(0, False), (0, True), (1, True)]


def name(
    *, power=2, data=1.0, weight=1.0, x0=1.0, upper=9.0, link=1.0, gain=1.0, decay=None, step=0.1, method=None, **terms
):
    """The fingerprint of a run whose functions are all made anew, under the same names."""

    def loss(own, others, sample, weight):
        return (weight * (own - sample) ** power + own * others).sum()

    class Scaled(mpfl.Compressor):
        def encode(self, vector, key):
            return vector

        def decode(self, message, key, dimension):
            return gain * message

        def omega(self, dimension):
            return 0.0

    players = [mpfl.Player(loss, np.full(2, x0), np.array([0, data]), {"weight": weight}, mpfl.Box(0, upper))] * 2
    game = mpfl.Game(players, mpfl.Neighbors(np.full((2, 2), link)))
    method = method or mpfl.c_pearl_sgd(step if decay is None else lambda k: 1 / (k + decay), 2, 1, Scaled())
    terms = Terms(game, [np.zeros(2)] * 2, 10, None, True)._replace(**terms)
    return fingerprints(terms, [Setting("method", method)])[0]


def test_whatever_changes_a_run_changes_its_name():
    changes = [{}, {"power": 4}, {"data": 2.0}, {"weight": 2.0}, {"x0": 2.0}, {"upper": 8.0}, {"link": 0.5}]
    changes += [{"gain": 0.5}, {"decay": 1.0}, {"decay": 2.0}, {"step": 0.2}, {"max_rounds": 11}, {"max_bits": 1e3}]
    changes += [{"thin": False}, {"reference": [np.ones(2)] * 2}]
    changes += [{"method": mpfl.auto()}, {"method": mpfl.auto(memory=5)}, {"method": mpfl.auto(), "power": 4}]
    names = [name(**change) for change in changes]
    assert len(set(names) - {None}) == len(changes)
    assert name() == names[0]


def test_code_that_cannot_be_seen_into_is_never_stored():
    def calls_back(step):
        return jax.pure_callback(np.float64, jax.ShapeDtypeStruct((), np.float64), step, vmap_method="sequential")

    assert name(method=mpfl.pearl_sgd(calls_back, 2)) is None
    assert name(method=mpfl.accelerated(mpfl.pearl_sgd(lambda step: 0.1, 2))) is None
