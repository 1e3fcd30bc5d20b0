import json
import shlex
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

from mpfl.cli.app import app
from mpfl.storage.results import load_result
from tests.games import central
from tests.games.samples import EXAMPLE, columns_of


def mpfl(command, *paths):
    return CliRunner().invoke(app, [*shlex.split(command), *map(str, paths)], catch_exceptions=False)


@pytest.fixture(autouse=True)
def market(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLE.parent, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_json_has_the_scalars_the_strategies_and_the_summary(tmp_path):
    run = mpfl("solve market.toml --json --set elasticity=0.4 --seed 3 --out out")
    printed = json.loads(run.stdout)
    assert (run.exit_code, printed["converged"], printed["check"]["passed"]) == (0, True, True)
    load = columns_of("load.csv")["load"].reshape(-1, 24)
    output, price, _ = central.market(columns_of("generators.csv"), load, 8.0, 0.4)
    np.testing.assert_allclose(printed["summary"]["price"], price, rtol=1e-6)
    np.testing.assert_allclose(printed["x"]["company-2"], output[1:3], atol=1e-4)

    saved = load_result("out")
    assert (saved.rounds, saved.bits_up, saved.settings["seed"]) == (printed["rounds"], printed["bits_up"], 3)
    assert json.loads((tmp_path / "out/summary.json").read_text()) == printed["summary"]
    assert [float(row.split(",")[1]) for row in (tmp_path / "out/prices.csv").read_text().splitlines()[1:]] == printed[
        "summary"
    ]["price"]

    again = json.loads(mpfl("solve market.toml --json --set elasticity=0.4 --start out").stdout)
    assert again["converged"]
    assert again["rounds"] < printed["rounds"] / 2


def test_the_readable_summary_shows_names_as_text(tmp_path):
    generators = tmp_path / "generators.csv"
    generators.write_text("Our units\n" + generators.read_text().replace("company-1", "[/b]:x:"))
    run = mpfl("solve market.toml")
    assert all(text in run.stdout for text in ("Equilibrium found", "[/b]:x:", "Mark-up", "23:00"))
    assert "Note: generators.csv: took 1 row above the header" in run.stderr


@pytest.mark.parametrize(("width", "word"), [(80, "surplus"), (200, "consumer_surplus")])
def test_a_heading_wraps_between_its_words(monkeypatch, width, word):
    monkeypatch.setenv("COLUMNS", str(width))
    mpfl("init cournot new")
    assert word in mpfl("solve new/game.toml").stdout.partition("By day")[2].partition("─")[0].split()


def test_a_spent_budget_exits_with_1_unless_no_tolerance_was_asked_for():
    run = mpfl("solve market.toml --max-rounds 2 --json")
    assert (run.exit_code, json.loads(run.stdout)["status"]) == (1, "budget_spent")
    run = mpfl("solve market.toml --max-rounds 2 --tol none --json")
    assert (run.exit_code, json.loads(run.stdout)["rounds"]) == (0, 2)


def test_the_downlink_can_be_compressed_too():
    command = "solve market.toml --method c-pearl-sgd --step-size 0.01 --local-steps 2 --compressor quantize:4"
    printed = json.loads(mpfl(f"{command} --downlink quantize:4 --tol none --max-rounds 5 --json").stdout)
    assert printed["bits_down"] == 5 * 3 * (32 + 4 * 24)  # rounds, companies, and a scale with 24 hours' totals


def test_a_diverging_run_exits_with_1_and_still_has_a_report(tmp_path):
    run = mpfl("solve quadratic --method pearl-sgd --step-size 50 --local-steps 20 --json --out out")
    printed = json.loads(run.stdout, parse_constant=pytest.fail)
    assert (run.exit_code, printed["status"]) == (1, "diverged")
    assert "Not an equilibrium" in (tmp_path / "out/report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("markets.toml", "Did you mean 'market.toml'?"),
        ("market.toml --set elasticty=1", "Did you mean 'elasticity'?"),
        ("market.toml --set elasticity", "--set takes KEY=VALUE"),
        ("market.toml --set load=generators.csv", "generators.csv has no column 'load'"),
        ("market.toml --tol -1", "--tol takes a positive number or 'none'"),
        ("market.toml --method pearl-sgd --step-size big", "--step-size takes a positive number or 'theory'"),
        ("market.toml --method perl", "perl"),
        ("market.toml --downlink natural", "method auto takes no --downlink"),
        ("market.toml --method c-pearl-sgd --step-size 0.1 --local-steps 2 --compressor randk:30", "company-1"),
        ("market.toml --ray-address auto", "--ray-address needs --runner ray"),
        ("market.toml --start nowhere", "There is no file nowhere"),
        ("market.toml --out load.csv/out", "Cannot write to load.csv"),
    ],
)
def test_bad_input_exits_with_2_and_one_line(arguments, message):
    run = mpfl(f"solve --json {arguments}")
    assert (run.exit_code, run.stdout, run.stderr.count("\n")) == (2, "", 1)
    assert message in run.stderr


def test_output_never_replaces_the_games_own_tables(tmp_path):
    shutil.copy("generators.csv", "dispatch.csv")
    run = mpfl("solve market.toml --set generators=dispatch.csv --out .")
    assert (run.exit_code, "one of the game's own files" in run.stderr) == (2, True)
    assert (tmp_path / "dispatch.csv").read_bytes() == (tmp_path / "generators.csv").read_bytes()
    assert load_result(".").converged


def test_a_run_whose_result_could_not_be_saved_is_not_started(tmp_path):
    (tmp_path / "result.npz").write_text("mine")
    run = mpfl("solve market.toml --out .")
    assert (run.exit_code, "Cannot save result.npz" in run.stderr) == (2, True)
    assert not (tmp_path / "history.csv").exists()


@central.needs_shared("rts_gmlc")
def test_the_papers_method_solves_the_rts_market():
    method = "--method c-pearl-svrg --step-size 0.1 --local-steps 20 --batch-size 8 --compressor randk:200"
    printed = json.loads(mpfl(f"solve {method} --json", central.SHARED / "rts_gmlc/areas.toml").stdout)
    expected = json.loads((central.SHARED / "rts_gmlc/expected.json").read_text())["areas"]
    assert printed["converged"]
    np.testing.assert_allclose(printed["summary"]["price"], expected["price"], rtol=1e-5)
