import csv
import json
from collections import namedtuple
from dataclasses import replace

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import LinearConstraint

import mpfl
from mpfl.games import load
from mpfl.rounds.result import Status
from mpfl.storage.results import load_result, save_result, to_json
from tests.games.samples import result_at, template

NESTED = {"w": np.arange(6.0).reshape(2, 3), "b": (np.array(1 / 3), [np.ones(1), None]), "empty": {}}


def game_of(*starts, names=("a", "b")):
    return mpfl.Game([mpfl.Player(None, start, name=name) for start, name in zip(starts, names, strict=True)])


def test_a_result_comes_back_exactly(tmp_path):
    result = result_at([NESTED, np.array([0.1, 1e-300]), NESTED], ["=1+1", "Zoë", "c"], multipliers=np.array([0.5]))
    save_result(result, tmp_path / "new")
    loaded = load_result(tmp_path / "new")
    assert jax.tree.structure(loaded.x) == jax.tree.structure(result.x)
    np.testing.assert_equal(vars(loaded) | {"check": vars(loaded.check)}, vars(result) | {"check": vars(result.check)})
    assert loaded.converged


def test_other_programs_can_read_it_and_names_stay_text(tmp_path):
    save_result(result_at([NESTED, np.array([-2.5])], ["=1+1", "b"]), tmp_path)
    rows = list(csv.reader((tmp_path / "strategies.csv").read_text().splitlines()))
    assert rows[:2] == [["player", "entry", "value"], ["'=1+1", "x.b.0", repr(1 / 3)]]
    assert rows[-2:] == [["'=1+1", "x.w[1,2]", "5.0"], ["b", "x[0]", "-2.5"]]
    assert json.loads((tmp_path / "result.json").read_text())["settings"]["seed"] == 7
    assert (tmp_path / "history.csv").read_text().splitlines()[:2] == ["round,bits,oracle_calls,residual", "0,0,0,1.0"]


def test_a_failed_run_replaces_an_earlier_one_whole(tmp_path):
    save_result(result_at([np.ones(1)], ["a"]), tmp_path)
    history = {"round": np.arange(2), "residual": np.array([1.0, np.inf])}
    save_result(result_at([np.ones(1)], ["a"], status=Status.DIVERGED, check=None, history=history), tmp_path)
    assert (load_result(tmp_path).status, load_result(tmp_path).check) == (Status.DIVERGED, None)
    assert json.loads((tmp_path / "result.json").read_text())["residual"] is None
    assert not (tmp_path / "check.csv").exists()


def test_networks_come_back_as_fields_or_as_themselves(tmp_path):
    network = eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0))
    pair = namedtuple("Pair", "z a")(np.ones(1), np.zeros(2))
    game = game_of(network, pair)
    x = game.roster.unravel(np.arange(float(game.roster.dimension)))
    save_result(result_at(x, "ab"), tmp_path)

    plain = load_result(tmp_path)
    np.testing.assert_array_equal(plain.x[0]["layers"][1]["bias"], x[0].layers[1].bias)
    np.testing.assert_array_equal(game.roster.ravel(plain.x), np.arange(game.roster.dimension))
    swapped = load_result(tmp_path, like=game_of(pair, network, names="ba"))
    assert eqx.tree_equal(swapped.x, x[::-1])
    assert to_json(x[1]) == {"z": [13.0], "a": [14.0, 15.0]}


def test_keys_that_sort_differently_as_text_keep_their_values(tmp_path):
    flows = {(1, 2): np.array([12.0]), (1, 10): np.array([110.0])}
    save_result(result_at([flows], "a"), tmp_path)
    assert load_result(tmp_path / "result.npz", like=game_of(flows, names="a")).x == [flows]


def test_a_summarys_labelled_numbers_keep_their_labels():
    assert to_json(pd.DataFrame({"profit": [1.5, np.nan]}, index=["a", "b"])) == {"profit": {"a": 1.5, "b": None}}


def test_a_result_of_another_game_is_refused(tmp_path):
    save_result(result_at([np.ones(2), np.ones(2)], "ab"), tmp_path)
    with pytest.raises(mpfl.InputError, match="no strategy for c"):
        load_result(tmp_path, like=game_of(np.ones(2), np.ones(2), names="ac"))
    with pytest.raises(mpfl.InputError, match="player 'b'"):
        load_result(tmp_path, like=game_of(np.ones(2), np.ones(3)))


def test_a_damaged_pickled_or_newer_file_is_refused(tmp_path):
    save_result(result_at([np.ones(200)], ["a"]), tmp_path)
    path = tmp_path / "result.npz"
    whole, arrays = path.read_bytes(), dict(np.load(path))
    for length in range(0, len(whole), 397):
        path.write_bytes(whole[:length])
        with pytest.raises(mpfl.InputError, match="damaged"):
            load_result(tmp_path)
    np.savez(path, **arrays | {"x": np.array([{}], dtype=object)})
    with pytest.raises(mpfl.InputError, match="allow_pickle"):
        load_result(tmp_path)
    np.savez(path, **arrays | {"header": np.array(b'{"version": 3}')})
    with pytest.raises(mpfl.InputError, match="has version 3"):
        load_result(tmp_path)


def test_a_saved_result_warm_starts_a_solve(tmp_path):
    game = load(template("cournot")).game
    cold = mpfl.solve(game)
    save_result(cold, tmp_path)
    warm = mpfl.solve(game, start=load_result(tmp_path))
    assert warm.rounds < cold.rounds / 2
    np.testing.assert_allclose(np.concatenate(warm.x, axis=None), np.concatenate(cold.x, axis=None), atol=1e-3)


def test_the_total_duals_and_deviations_are_kept_and_strategies_may_be_absent(tmp_path):
    def player(name, rows):
        limits = LinearConstraint(np.eye(2)[:rows], ub=0.5)
        return mpfl.Player(
            lambda own, others, _: ((own - 2 + others / 4) ** 2).sum(), np.zeros(2), None, None, limits, name
        )

    players = [player("one", 1), player("two", 2)]
    result = mpfl.solve(mpfl.Game(players, mpfl.Sum()))
    mpfl.save_result(result, tmp_path)
    loaded = mpfl.load_result(tmp_path, like=mpfl.Game(players[::-1], mpfl.Sum()))
    np.testing.assert_array_equal(loaded.total, result.total)
    np.testing.assert_equal(loaded.duals, result.duals[::-1])
    np.testing.assert_equal(loaded.check.deviations, result.check.deviations[::-1])
    np.testing.assert_array_equal(loaded.check.searched, result.check.searched[::-1])
    assert list(map(len, loaded.duals)) == [2, 1]

    mpfl.save_result(replace(result, x=None, check=None, duals=None), tmp_path)
    loaded = mpfl.load_result(tmp_path)
    assert (loaded.x, loaded.names, (tmp_path / "strategies.csv").exists()) == (None, ["one", "two"], False)
    np.testing.assert_array_equal(loaded.total, result.total)
    with pytest.raises(mpfl.InputError, match="holds no strategies"):
        mpfl.solve(mpfl.Game(players, mpfl.Sum()), start=loaded)
