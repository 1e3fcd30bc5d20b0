import json
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import mpfl
from mpfl.cli.app import app
from mpfl.games.sensitivity import Setting
from tests.runners.grpc.federation import Federation

GAME = """
import numpy as np
from scipy.optimize import LinearConstraint
import mpfl


def loss(own, others, _, cost):
    return ((cost - 100 + own + others) * own).sum()


def game(tax=0.0, cap=60.0, third=22.0):
    costs = {"a": 10.0, "b": 14.0, "c": third}
    players = [mpfl.Player(loss, np.zeros(1), None, {"cost": c + tax}, mpfl.Box(0, 50), n) for n, c in costs.items()]
    return mpfl.Game(players, mpfl.Sum(), mpfl.OnTotal(LinearConstraint([1.0], ub=cap)))


def summary(result):
    return {"price": 100 - np.sum(result.x), "permit": result.multipliers[0], "name": "firms"}
"""


@pytest.fixture(autouse=True)
def _game(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("game.py").write_text(GAME)


def run(arguments):
    return CliRunner().invoke(app, arguments.split(), catch_exceptions=False)


def test_a_summary_moves_as_the_formulas_say():
    found = json.loads(run("solve game.py --sensitivity tax --sensitivity cap --json --out out").stdout)["sensitivity"]
    assert found["tax"] == {"price": pytest.approx(0, abs=1e-7), "permit": pytest.approx(-1), "name": "firms"}
    assert found["cap"] == {"price": pytest.approx(-1), "permit": pytest.approx(-4 / 3), "name": "firms"}
    assert "permit,cap," in Path("out/sensitivity.csv").read_text()


def test_a_game_files_summary_agrees_with_solving_again():
    run("init charging fleet")
    found = json.loads(run("solve fleet/game.toml --sensitivity feeder_limit --json").stdout)["sensitivity"]
    below, above = (
        json.loads(run(f"solve fleet/game.toml --set feeder_limit={limit} --tol 1e-10 --json").stdout)["summary"]
        for limit in (111.999, 112.001)
    )
    for figure in ("bill", "peak_load", "price", "feeder_price"):
        expected = np.subtract(above[figure], below[figure]) / 0.002
        np.testing.assert_allclose(found["feeder_limit"][figure], expected, atol=1e-5 * np.abs(expected).max())


def test_a_derivative_that_does_not_exist_is_said_and_the_result_is_kept():
    finished = run("solve game.py --set cap=63.5 --sensitivity cap --json")
    printed = json.loads(finished.stdout)
    assert (finished.exit_code, printed["converged"], printed["sensitivity"]) == (1, True, {"cap": None})
    assert "on the point of binding" in finished.stderr


def test_a_key_that_is_no_number_is_refused():
    finished = run("solve game.py --sensitivity taxes")
    assert (finished.exit_code, "'tax'" in finished.stderr) == (2, True)


@pytest.mark.parametrize(("replaced", "exists"), [({}, True), ({"cap": 1e3, "third": 124 / 3}, False)])
def test_sums_give_the_derivative_in_two_rounds_or_none(replaced, exists):
    game = mpfl.games.load("game.py", **replaced).game
    result = mpfl.solve(game, Setting("game.py", "third", replaced).method(mpfl.auto()))
    assert result.rounds == mpfl.solve(game).rounds + 2
    if exists:
        assert result.sensitivity == {"total": pytest.approx([0], abs=1e-8), "multipliers": pytest.approx([-1 / 3])}
    else:
        assert result.sensitivity is None


def test_a_masked_coordinator_gets_it_from_players_who_agree(tmp_path):
    setting, federation = Setting("game.py", "cap"), Federation(tmp_path, mpfl.games.load("game.py").game)
    method = setting.method(mpfl.auto())
    try:
        with federation.coordinator(method) as coordinator:
            with pytest.raises(mpfl.InputError, match="--sensitivity"):
                federation.join("a", method=mpfl.auto()).result(60)
            outcomes = [federation.join(name, method=method) for name in federation.names]
            result = coordinator.run()
        assert all(each.result(60).converged for each in outcomes)
    finally:
        federation.over = True
    assert result.x is None
    found = setting.of_federation(result).derivatives
    assert found == {"total": pytest.approx([1]), "multipliers": pytest.approx([-4 / 3])}


def test_a_whole_number_is_refused_before_any_solve():
    game = Path(mpfl.__file__).parent / "cli" / "templates" / "personalized" / "game.toml"
    with pytest.raises(mpfl.InputError, match="'holdout_seed' is a whole number"):
        Setting(game, "holdout_seed")
