"""What release 0.1.0 stored still opens, and its paused runs go on."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import mpfl
from mpfl.cli.app import app
from mpfl.research.sweep.store import Store
from mpfl.runners.grpc import Authority, request_certificate
from tests.release import runs
from tests.release.runs import END, PAUSE, STORED
from tests.runners.grpc.federation import pooled

COUNTS = "rounds", "bits_up", "bits_down", "oracle_calls"


def read(path):
    return json.loads(path.read_text())


def assert_same_run(result, expected):
    found = runs.figures(result)
    assert [found[count] for count in COUNTS] == [expected[count] for count in COUNTS]
    np.testing.assert_allclose(found["x"], expected["x"], rtol=1e-6)  # messages are float32
    np.testing.assert_allclose(found["residual"], expected["residual"], rtol=1e-5)


def assert_opened(result, paused):
    assert PAUSE - 1 <= result.rounds <= PAUSE
    np.testing.assert_allclose(result.x, paused["x"], rtol=1e-9)
    assert result.oracle_calls == paused["oracle_calls"]


def assert_went_on(result, name, expected):
    """A paper method ends where the first release did. `auto` keeps its past, and goes on as today's solver does."""
    if name == "paper":
        return assert_same_run(result, expected["unbroken"])
    paused = expected["paused"]
    assert result.converged
    np.testing.assert_allclose(result.x, expected["unbroken"]["x"], atol=1e-6)
    kept = paused["rounds"]  # less the closing check, which was no part of the checkpoint
    np.testing.assert_array_equal(result.history["residual"][1:kept], paused["residual"][1:kept])
    assert result.history["oracle_calls"][kept - 1] > 0
    return None


@pytest.mark.parametrize("family", runs.FAMILIES)
def test_a_result_loads_whole(family):
    folder = STORED / "games" / family / "saved"
    result, header = mpfl.load_result(folder), read(folder / "result.json")
    assert (result.status, result.message, result.settings) == (header["status"], header["message"], header["settings"])
    assert [getattr(result, count) for count in COUNTS] == [header[count] for count in COUNTS]
    np.testing.assert_array_equal(result.multipliers, header["multipliers"])
    for column, values in pd.read_csv(folder / "history.csv").items():
        np.testing.assert_allclose(result.history[column], values, rtol=1e-9)
    check = pd.read_csv(folder / "check.csv")
    assert list(result.names) == check["player"].tolist()
    np.testing.assert_allclose(result.check.gains, check["gain"], rtol=1e-9)
    np.testing.assert_allclose(flat(result), pd.read_csv(folder / "strategies.csv")["value"], rtol=1e-9, atol=1e-15)


def flat(result):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(result.x)])


@pytest.mark.parametrize("family", runs.FAMILIES)
def test_a_game_file_gives_its_stored_answer_and_replaces_its_stored_output(family, stored):
    game, saved = stored / "games" / family / "game.toml", stored / "games" / family / "saved"
    before = mpfl.load_result(saved)
    (saved / "mine.txt").write_text("mine")
    finished = CliRunner().invoke(app, ["solve", str(game), "--start", str(saved), "--out", str(saved)])
    assert finished.exit_code == 0, finished.output
    after = mpfl.load_result(saved)
    assert after.names == before.names
    np.testing.assert_allclose(flat(after), flat(before), atol=1e-6 * np.linalg.norm(flat(before)))
    np.testing.assert_allclose(after.multipliers, before.multipliers, atol=1e-6)
    assert (saved / "mine.txt").read_text() == "mine"


def test_the_output_record_still_protects_an_edited_file(stored):
    saved = stored / "games" / "personalized" / "saved"
    (saved / "history.csv").write_text("edited")
    with pytest.raises(mpfl.MpflError, match=r"history\.csv"):
        mpfl.save_result(mpfl.load_result(saved), saved)
    assert (saved / "history.csv").read_text() == "edited"


def test_a_sweep_store_opens_and_its_sweep_gives_the_same_table(stored):
    folder = stored / "sweep"
    table, files = pd.read_csv(folder / "runs.csv"), {path: path.read_bytes() for path in folder.glob("runs/*.npz")}
    errors = [Store(folder / "runs").load(path.stem).history["error"][-1] for path in files]
    np.testing.assert_allclose(sorted(errors), sorted(table["error"]), rtol=1e-9)

    again = runs.sweep(folder / "runs")
    for column in ("step_size", "rounds", "bits", "oracle_calls", "error"):
        np.testing.assert_allclose(again.table[column].astype(float), table[column], rtol=1e-5)
    again.save(folder)
    assert all(path.read_bytes() == content for path, content in files.items())


@pytest.mark.parametrize("name", ["auto", "paper"])
def test_a_paused_run_opens_and_goes_on(name, stored):
    game, method, settings = runs.paused_run(name)
    folder, expected = stored / "checkpoints" / name, read(stored / "checkpoints" / f"{name}.json")
    opened = mpfl.solve(game, method, max_rounds=0, checkpoint=folder, throw=False, **settings)
    assert_opened(opened, expected["paused"])

    end = END if name == "paper" else None
    assert_went_on(mpfl.solve(game, method, max_rounds=end, checkpoint=folder, **settings), name, expected)


@pytest.mark.parametrize("name", ["auto", "paper"])
def test_a_paused_federation_goes_on_with_its_credentials(name, stored, credentials):
    game, method, settings = runs.paused_run(name)
    folder, end = stored / "federation" / name, END if name == "paper" else None
    expected = read(folder.with_suffix(".json"))
    terms = {"reveal": True} if name == "paper" else None  # without which Rand-k would draw other positions

    def resumed(rounds):
        return pooled(*runs.federate(game, method, credentials, folder, terms, max_rounds=rounds, **settings))

    assert_opened(resumed(0), expected["paused"])
    assert_went_on(resumed(end), name, expected)


def test_a_paused_federation_of_a_paper_method_goes_on_under_masks(stored, credentials):
    game, method, settings = runs.paused_run("paper")
    folder = stored / "federation" / "paper"
    result, outcomes = runs.federate(game, method, credentials, folder, max_rounds=600, **settings)
    assert (result.x, result.rounds) == (None, 600)
    paused = read(folder.with_suffix(".json"))["paused"]
    np.testing.assert_array_equal(result.history["residual"][: PAUSE + 1], paused["residual"])
    np.testing.assert_allclose(pooled(result, outcomes).x, mpfl.solve(game).x, atol=1e-6)


def test_a_finished_run_keeps_its_answer(stored):
    expected = read(stored / "checkpoints" / "finished.json")["unbroken"]
    result = mpfl.solve(runs.game(), checkpoint=stored / "checkpoints" / "finished")
    assert result.rounds >= expected["rounds"]
    np.testing.assert_allclose(result.x, expected["x"], atol=1e-6)


def test_a_finished_run_does_not_lend_its_verdict_to_other_data(stored):
    changed = runs.game(cost=2.0)
    result = mpfl.solve(changed, checkpoint=stored / "checkpoints" / "finished", max_rounds=100, throw=False)
    assert not result.converged or np.allclose(result.x, mpfl.solve(changed).x, atol=1e-6)


def test_credentials_keep_their_fingerprints_and_can_be_renewed(credentials):
    expected, authority = read(credentials / "fingerprints.json"), Authority(credentials / "coordinator")
    assert authority.fingerprint == expected["federation"]
    assert {each.name: each.fingerprint for each in authority.players()} == expected["players"]
    alder = credentials / "alder"
    assert (
        authority.sign("alder", alder / "player.csr", alder / "player.crt").fingerprint == expected["players"]["alder"]
    )
    assert request_certificate("alder", alder) == expected["players"]["alder"]


@pytest.mark.parametrize("name", read(STORED / "iterates.json"))
def test_a_paper_method_takes_the_same_steps(name):
    result = mpfl.solve(*runs.paper_runs()[name], tol=None, max_rounds=END, seed=7)
    assert_same_run(result, read(STORED / "iterates.json")[name])
