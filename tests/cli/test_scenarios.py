import csv
import json
import shlex
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

from mpfl.cli.app import app
from mpfl.games.scenarios import Scenario, compared
from mpfl.status import Status
from mpfl.summary import Summary
from tests.games import central
from tests.games.samples import EXAMPLE, columns_of


def scenarios(options):
    return CliRunner().invoke(app, ["scenarios", "market.toml", *shlex.split(options)], catch_exceptions=False)


@pytest.fixture(autouse=True)
def market(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLE.parent, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_every_combination_is_solved_into_one_table_and_one_report(tmp_path):
    shutil.copy("load.csv", "=<b>.csv")
    run = scenarios(
        "--vary elasticity=0.3,0.6 --vary 'load=load.csv,=<b>.csv' --set reference_price=9 --json --out out"
    )
    printed = json.loads(run.stdout)
    assert (run.exit_code, printed["converged"]) == (0, True)
    assert printed == json.loads((tmp_path / "out/scenarios.json").read_text())

    rows = list(csv.DictReader((tmp_path / "out/scenarios.csv").read_text().splitlines()))
    assert [row["load"] for row in rows] == ["load.csv", "'=<b>.csv"] * 2
    load = columns_of("load.csv")["load"].reshape(-1, 24)
    for row, scenario, elasticity in zip(rows, printed["scenarios"], [0.3, 0.3, 0.6, 0.6], strict=True):
        _, price, _ = central.market(columns_of("generators.csv"), load, 9.0, elasticity)
        np.testing.assert_allclose(scenario["summary"]["price"], price, rtol=1e-6)
        assert float(row["elasticity"]) == scenario["settings"]["elasticity"] == elasticity
        assert float(row["profit_by_owner.company-2"]) == scenario["summary"]["profit_by_owner"]["company-2"]
    report = (tmp_path / "out/report.html").read_text()
    assert ["Equilibrium found in every scenario" in report, "Chart: Mean price" in report] == [True, True]
    assert "<b>" not in report


def test_a_scenario_without_an_equilibrium_is_marked_and_left_out_of_the_charts(tmp_path):
    run = scenarios("--vary elasticity=0.3,0.6 --max-rounds 1 --out out")
    assert (run.exit_code, run.stdout.count("budget_spent")) == (1, 2)
    report = (tmp_path / "out/report.html").read_text()
    assert ["Not every scenario" in report, "<img" in report] == [True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--vary elasticity", "--vary takes KEY=A,B"),
        ("--vary elasticity=, --vary reference_price=9", "--vary takes KEY=A,B"),
        ("--vary elasticity=0.3,-1", "With elasticity = -1: market.toml: elasticity = -1: it should be greater than 0"),
        ("--vary elastisity=0.3", "Did you mean 'elasticity'?"),
        ("--vary elasticity=0.3 --set elasticity=1", "both set and varied"),
        (" ".join(f"--vary key{number}=1,2" for number in range(10)), "1 to 1,000 combinations"),
    ],
)
def test_faulty_scenarios_are_refused_before_any_is_solved(options, message):
    run = scenarios(options)
    assert (run.exit_code, message in run.stderr, "converged" in run.stderr) == (2, True, False)


def test_a_varied_key_keeps_its_column_when_an_outcome_has_its_name():
    table = compared([Scenario({"rounds": 77}, Status.CONVERGED, "", 9, Summary())]).sheets[-1]
    assert (table.header, list(table.rows())) == (["rounds", "converged", "rounds (outcome)"], [("77", True, 9)])
