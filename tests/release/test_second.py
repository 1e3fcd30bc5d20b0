"""What release 0.2.0 stored still opens, and its paused runs go on."""

import json
import shutil

import numpy as np
import pytest

import mpfl
from mpfl.storage import checkpoints
from tests.release import runs
from tests.release.runs import PAUSE
from tests.release.second import NAMES, STORED, figures, flat, run

EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A copy, as a later release finds it."""
    monkeypatch.setattr(checkpoints, "version", lambda package: "later")
    return shutil.copytree(STORED, tmp_path / "second")


@pytest.mark.parametrize("name", ["newton", "training", "masked"])
def test_a_result_loads_whole(name):
    np.testing.assert_equal(figures(mpfl.load_result(STORED / "results" / name)), EXPECTED[name])


@pytest.mark.parametrize("name", NAMES)
def test_a_paused_run_opens_and_goes_on(name, folder):
    (game, method, settings), unbroken = run(name, folder), EXPECTED[name]
    seen = []
    result = mpfl.solve(game, method, checkpoint=folder / name, callback=seen.append, **settings)

    assert seen[0].round == PAUSE + 1
    found = figures(result)
    assert found["status"] == unbroken["status"]
    np.testing.assert_allclose(found["x"], unbroken["x"], atol=1e-3 if name == "training" else 1e-6)
    np.testing.assert_allclose(found["epsilon"], unbroken["epsilon"], rtol=1e-2)


def test_a_ledger_keeps_its_spending(folder):
    game, method, settings = run("training", folder)
    anew = mpfl.solve(game, method, **settings)
    [spent] = anew.privacy.values()
    assert sum(steps.count for steps in spent.steps) == 4 * (PAUSE + anew.rounds)


def test_a_masked_federation_goes_on_and_adds_to_its_audit_logs(folder, credentials):
    [log] = (folder / "masked" / "alder").glob("*.jsonl")
    before, seen = log.read_bytes(), []
    game, *_ = run("newton", folder)
    result, outcomes = runs.federate(game, None, credentials, folder / "masked", callback=seen.append)

    assert (result.x, seen[0].round) == (None, PAUSE + 1)
    np.testing.assert_allclose(flat([each.x for each in outcomes]), EXPECTED["newton"]["x"], atol=1e-6)
    assert log.read_bytes().startswith(before)
    assert log.stat().st_size > len(before)
