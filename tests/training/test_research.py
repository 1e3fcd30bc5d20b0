import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import mpfl
from mpfl.cli.app import app
from tests.training.games import game


def test_a_sweep_and_its_plots_go_by_a_metric(tmp_path):
    runs = mpfl.sweep(game(2), mpfl.train(), step_sizes=[1e-6, 1e-2], seeds=1, max_rounds=4, metric="accuracy")
    expected = mpfl.solve(game(2), mpfl.train(learning_rate=1e-2), max_rounds=4)
    assert runs.best[["step_size", "accuracy"]].to_numpy().tolist() == [[1e-2, expected.history["accuracy"][-1]]]
    runs.save(tmp_path)
    assert "accuracy_std" in pd.read_csv(tmp_path / "curves.csv")
    for ax in mpfl.plots.convergence(runs, x="bits"), mpfl.plots.convergence(expected, "bits", "accuracy"):
        assert (ax.get_ylabel(), ax.get_yscale()) == ("Accuracy", "linear")
        np.testing.assert_array_equal(ax.lines[0].get_ydata(), expected.history["accuracy"])
    assert mpfl.plots.step_sizes(runs).get_ylabel() == "Final accuracy"
    with pytest.raises(mpfl.InputError, match="one of loss, validation_loss, accuracy, not 'recall'"):
        mpfl.sweep(game(2), mpfl.train(), max_rounds=1, metric="recall")


STUDY = """
game = "personalized"
task = "linear"
target = "cost"
coupling = 0.1
levels = { ward = ["day", "night"] }
privacy = { epsilon = 8, delta = 1e-5 }
ranges = { age = [20, 80], cost = [0, 400] }
[sites]
a = "a.csv"
b = "b.csv"
"""


@pytest.fixture
def study(tmp_path):
    random = np.random.default_rng(0)
    for name in "ab":
        age, night = random.uniform(20, 80, 600), random.random(600) < 0.5
        columns = {"age": age, "ward": np.where(night, "night", "day"), "cost": 20 + 3 * age + 60 * night}
        pd.DataFrame(columns).to_csv(tmp_path / f"{name}.csv", index=False)
    (tmp_path / "game.toml").write_text(STUDY)
    return tmp_path / "game.toml"


def test_the_personalized_family_trains_in_private(study):
    run = CliRunner().invoke(app, ["solve", str(study), "--out", str(study.parent / "out")])
    assert run.exit_code == 0, run.output
    assert "Privacy spent" in run.output
    models = pd.read_csv(study.parent / "out" / "models.csv", index_col=0)
    np.testing.assert_allclose(models.loc[["age", "ward=night"], "a"], [3, 60], rtol=0.25)
    assert 7.9 < mpfl.load_result(study.parent / "out").privacy["b"].epsilon <= 8


def test_a_private_sites_rows_are_scaled_without_regard_to_each_other(study):
    before = mpfl.games.load(study).game.players[0].data["features"]
    rows = pd.read_csv(study.parent / "a.csv", dtype=str)
    rows.loc[0, "age"] = "1000000"
    rows.to_csv(study.parent / "a.csv", index=False)
    after = mpfl.games.load(study).game.players[0].data["features"]
    np.testing.assert_array_equal(after[1:], before[1:])
    assert after[0, 0] == 1
    with pytest.raises(mpfl.InputError, match="Give age a range"):
        mpfl.games.load(study, ranges={"cost": [0, 400]})


def test_a_private_study_is_split_for_a_federation(study, tmp_path):

    parts = mpfl.games.split(study, tmp_path / "parties")
    assert mpfl.games.load_roster(parts.coordinator).trains
    assert "privacy" in mpfl.games.load_terms(parts.coordinator)
    for whole in mpfl.games.load(study).game.players:
        player = mpfl.games.load_player(parts.players[whole.name], whole.name)
        assert player.privacy == whole.privacy
        np.testing.assert_equal(player.data, whole.data)


def test_the_tensorboard_example_logs_every_round(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tensorboard_logging.py"))
    [events] = (tmp_path / "runs").iterdir()
    assert events.read_bytes().count(b"validation_loss") > 10
