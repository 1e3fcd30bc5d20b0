import json
import re

import numpy as np
import pandas as pd
import pytest

import mpfl
from mpfl.games import load, personalized
from mpfl.games.personalized.scores import fit_alone
from mpfl.games.personalized.sites import Samples
from tests.games import central
from tests.games.samples import result_at, template

LINEAR = {"task": "linear", "target": "y", "coupling": 0.7, "ridge": 0.05}


def made_up_sites(noise=1.0):
    random, sites = np.random.default_rng(0), {}
    for number, name in enumerate("abc", start=1):
        age, dose = random.normal(50 * number, 10, 40), random.normal(0, 0.01 * number, 40)
        sites[name] = {"age": age, "dose": dose, "y": 0.2 * age - 90 * dose + number + random.normal(0, noise, 40)}
    return sites


def standardised(site):
    return np.column_stack([*((site[c] - site[c].mean()) / site[c].std() for c in ("age", "dose")), np.ones(40)])


@central.needs_shared("heart_disease")
def test_the_hospitals_match_their_expected_models():
    expected = json.loads((central.SHARED / "heart_disease/expected.json").read_text())["x"]
    result = mpfl.solve(load(central.SHARED / "heart_disease/hospitals.toml").game)
    assert result.names == list(expected)
    np.testing.assert_allclose(result.x, list(expected.values()), rtol=0, atol=1e-6)


def test_linear_models_solve_the_normal_equations_and_predict_alike_in_their_own_units():
    sites = made_up_sites()
    study = load("personalized", sites=sites, **LINEAR)
    result = mpfl.solve(study.game)

    system = np.kron(np.eye(3) * (0.05 + 0.7) - 0.7 * (1 - np.eye(3)) / 2, np.eye(3))
    for block, site in zip(np.arange(9).reshape(3, 3), sites.values(), strict=True):
        system[np.ix_(block, block)] += standardised(site).T @ standardised(site) / 40
    moments = np.concatenate([standardised(site).T @ site["y"] / 40 for site in sites.values()])
    np.testing.assert_allclose(np.ravel(result.x), np.linalg.solve(system, moments), rtol=1e-6)

    for site, weights, model in zip(
        sites.values(), result.x, study.summarize(result).values["models"].values(), strict=True
    ):
        predicted = model["intercept"] + sum(value * site[name] for name, value in model["coefficients"].items())
        np.testing.assert_allclose(predicted, standardised(site) @ weights)


def test_a_constant_feature_is_only_centred_and_gets_no_coefficient():
    sites = made_up_sites()
    sites["b"]["dose"] = np.full(40, 0.1)
    study = load("personalized", sites=sites, **LINEAR)
    assert not study.game.players[1].data["features"][:, 1].any()
    assert "Site 'b' has one value only for dose" in study.notes[0]
    assert study.summarize(result_at(np.ones((3, 3)), "abc")).values["models"]["b"]["coefficients"]["dose"] == 0


def test_held_out_rows_are_not_trained_on_and_are_scored():
    study = load("personalized", sites=made_up_sites(noise=0), holdout=0.25, **LINEAR | {"ridge": 0})
    features = study.game.players[0].data["features"]
    assert len(features) == 30
    np.testing.assert_allclose(features[:, :2].mean(axis=0), 0, atol=1e-12)

    scores = study.summarize(result_at(np.zeros((3, 3)), "abc")).values["scores"]["a"]
    held_out = np.setdiff1d(made_up_sites(noise=0)["a"]["y"], study.game.players[0].data["target"])
    assert (scores["rows"], scores["rmse"]) == (10, pytest.approx(np.sqrt(np.mean(held_out**2))))
    assert scores["rmse_alone"] < 1e-10  # without noise, least squares alone is exact


def test_training_alone_is_the_game_without_coupling():
    study = load(template("personalized"), coupling=0)
    result = mpfl.solve(study.game)
    for player, weights in zip(study.game.players, result.x, strict=True):
        samples = Samples(player.data["features"][:, :-1], player.data["target"])
        np.testing.assert_allclose(weights, fit_alone(samples, "logistic", 0.01), atol=1e-6)
    for scores in study.summarize(result).values["scores"].values():
        assert scores["log_loss"] == pytest.approx(scores["log_loss_alone"], rel=1e-5)


def test_sites_may_order_spell_and_name_their_columns_differently(tmp_path):
    (tmp_path / "b.csv").write_text("Y;Years;DOSE\nyes;30;1,5\nNo;50;0,5\n")
    sites = {
        "a": {"age": [30, 50], "dose": [1.5, 0.5], "y": [1, 0]},
        "b": {"path": tmp_path / "b.csv", "columns": {"age": "years"}},
    }
    first, second = personalized(sites=sites, **LINEAR | {"task": "logistic"}).players
    np.testing.assert_equal(first.data, second.data)


WARDS = {
    "a": "age,ward,y\n30,Night,dead\n?,day,alive\n50,day,Dead\n70,,alive\n20,day,NA\n",
    "b": "age,ward,y\n40,night,alive\n60,ICU,dead\n",
}


@pytest.mark.parametrize("missing", ["drop", "mean"])
def test_categories_targets_and_gaps_are_coded_alike_at_all_sites_also_after_a_split(tmp_path, missing):
    for name, text in WARDS.items():
        (tmp_path / f"{name}.csv").write_text(text)
    keys = 'game = "personalized"\ntask = "logistic"\ntarget = "y"\ncoupling = 1\npositive = ["dead"]\n'
    (tmp_path / "game.toml").write_text(f'{keys}missing = "{missing}"\n[sites]\na = "a.csv"\nb = "b.csv"')
    by_hand = {
        "drop": {"age": [30, 50], "icu": [0, 0], "night": [1, 0], "y": [1, 1]},
        "mean": {"age": [30, 50, 50, 70], "icu": [0] * 4, "night": [1, 0, 0, 1 / 3], "y": [1, 0, 1, 0]},
    }
    sites = {"a": by_hand[missing], "b": {"age": [40, 60], "icu": [0, 1], "night": [1, 0], "y": [0, 1]}}
    study, parts = load(tmp_path / "game.toml"), mpfl.games.split(tmp_path / "game.toml", tmp_path / "parts")
    for player, expected in zip(study.game.players, personalized(sites=sites, **LINEAR).players, strict=True):
        np.testing.assert_equal(player.data, expected.data)
        np.testing.assert_equal(mpfl.games.load_player(parts.players[player.name], player.name).data, expected.data)
    assert mpfl.games.load_roster(parts.coordinator).dimension == 8
    assert study.summarize(result_at(np.ones((2, 4)), "ab")).values["features"] == ["age", "ward=ICU", "ward=Night"]


def test_a_column_that_names_the_rows_is_no_category():
    sites = {name: site | {"id": [f"{name}{row}" for row in range(40)]} for name, site in made_up_sites().items()}
    with pytest.raises(mpfl.InputError, match=r"'id' has 120 different texts.*list it under 'ignore'"):
        personalized(sites=sites, **LINEAR)


def test_a_row_of_totals_is_not_taken_for_a_sample():
    site = {"id": ["a", "b", "Total"], "age": [30, 50, 80], "y": [1, 2, 3]}
    with pytest.raises(mpfl.InputError, match="row 3, column 'id': 'Total' looks like a row of totals"):
        personalized(sites={"a": site, "b": site}, ignore=["id"], **LINEAR)


def test_subtotals_are_not_taken_for_a_category():
    site = {"id": ["a", "Subtotal", "b", "Subtotal"], "age": [30, 30, 50, 50], "y": [1, 1, 2, 2]}
    with pytest.raises(mpfl.InputError, match="row 2, column 'id': 'Subtotal' looks like a row of totals"):
        personalized(sites={"a": site, "b": site}, ignore=["id"], **LINEAR)


def test_a_table_may_start_in_any_column_and_a_mean_is_no_sample(tmp_path):
    path, keys = tmp_path / "a.csv", LINEAR | {"ignore": ["surgery"]}
    path.write_text(",,surgery,age,y\n,,total,30,1\n,,total,50,2\n")
    assert personalized(sites={"a": path, "b": path}, **keys).players[0].data["target"].tolist() == [1, 2]
    path.write_text(path.read_text() + ",,Average,40,1.5\n")
    with pytest.raises(mpfl.InputError, match="row 4, column 'surgery': 'Average' looks like a row of totals"):
        personalized(sites={"a": path, "b": path}, **keys)


@pytest.mark.parametrize("heading", ["Unnamed: 0", "__index_level_0__"])
def test_the_row_labels_of_pandas_are_no_feature(heading):
    site = pd.DataFrame({heading: [0, 2], "age": [30, 50], "y": [1, 2]})
    study = load("personalized", sites={"a": site, "b": site}, **LINEAR)
    assert study.summarize(result_at(np.ones((2, 2)), "ab")).values["features"] == ["age"]
    assert "left out a column that has no heading" in study.notes[0]


def test_one_column_never_stands_in_for_a_second():
    both = {"bp": [120, 140], "bp (diastolic)": [70, 90], "y": [1, 2]}
    with pytest.raises(mpfl.InputError, match=r"<b>: the column 'bp \(diastolic\)' cannot stand for both"):
        personalized(sites={"a": both, "b": {"bp (diastolic)": [70, 90], "y": [1, 2]}}, **LINEAR)


def test_a_site_with_one_outcome_is_told_to_use_a_ridge():
    sites = {"a": {"age": [30, 50], "y": [0, 1]}, "b": {"age": [30, 50], "y": [0, 0]}}
    keys = LINEAR | {"task": "logistic", "sites": sites}
    [note] = load("personalized", **keys | {"ridge": 0}).notes
    assert "Site 'b' has one outcome only" in note
    assert not load("personalized", **keys).notes


@pytest.mark.parametrize(
    ("change", "keys", "message"),
    [
        ({"extra": np.ones(40)}, {}, "<a> has no column 'extra', which <c> has"),
        ({}, {"task": "logistic"}, "must be 0 or 1 in a logistic task"),
        ({"age": ["old"] * 40}, {}, "row 1, column 'age': 'old' is not a number"),
        ({"age": ["old"] * 40}, {}, "If it is a category, list its values"),
        ({"age": [1, "old"] * 20}, {}, "row 2, column 'age': 'old' is not a number."),
        ({"age": [1, "?"] * 20}, {}, "<c> lacks 20 of 'age', in 20 of 40 rows, first in row 2. In the game file, set"),
        ({"age": ["NA"] * 40}, {"missing": "drop"}, "No row is left"),
        ({}, {"levels": {"age": [1, 2]}}, "is not one of the levels 1, 2"),
        ({}, {"levels": {"ages": [1, 2]}}, "Did you mean 'age'?"),
        ({}, {"positive": [1]}, "'positive' is for task"),
        ({}, {"positive": ["ill"], "task": "logistic"}, "no site's 'y' is ill"),
        ({}, {"ignore": ["dos"]}, "No site has the column 'dos' that 'ignore' lists. Did you mean 'dose'?"),
        ({}, {"features": ["age", "Y"]}, "the target 'y' is also listed under 'features'"),
        ({}, {"ignore": ["age", "dose"]}, "has no feature beside the target"),
    ],
)
def test_tables_that_do_not_fit_together_are_refused(change, keys, message):
    sites = made_up_sites()
    sites["c"] |= change
    with pytest.raises(mpfl.InputError, match=re.escape(message)):
        personalized(sites=sites, **LINEAR | keys)
