"""`runner="grpc"`: real processes, started and cleaned up by one call."""

import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest

import mpfl
from tests.runners.grpc.games import assert_same_run, beyond_float32, networks
from tests.runners.grpc.processes import await_end


@pytest.fixture(autouse=True)
def leaves_nothing_behind(tmp_path, monkeypatch):
    scratch, before = tmp_path / "scratch", set(psutil.Process().children(recursive=True))
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setenv("TMPDIR", str(scratch))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before
    assert not list(scratch.iterdir())


def test_closures_loaders_and_unimportable_modules_run_and_a_killed_player_comes_back(tmp_path, monkeypatch):
    (tmp_path / "hidden.py").write_text(
        "def loss(own, others, sample):\n    return ((own - sample - others / 2)**2).sum()"
    )
    (tmp_path / "sets.py").write_text("def project(own):\n    return own.clip(-9, 9)")
    for name in ("hidden", "sets"):
        spec = importlib.util.spec_from_file_location(name, tmp_path / f"{name}.py")
        monkeypatch.setitem(sys.modules, name, importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules[name])
    here, weight = os.getpid(), 0.25

    def load():
        if os.getpid() != here and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return np.arange(8.0).reshape(4, 2)

    first = mpfl.Player(sys.modules["hidden"].loss, np.zeros(2), mpfl.Loader(load), None, [sys.modules["sets"].project])
    second = mpfl.Player(lambda own, others, _: ((own["w"] + weight * others) ** 2).sum(), {"w": np.ones(2)})
    game, method = mpfl.Game([first, second]), mpfl.pearl_svrg(lambda step: 0.1 + 0 * step, 5, 2)
    result = mpfl.solve(game, method, runner="grpc", checkpoint=tmp_path / "run")

    assert (tmp_path / "killed").exists()
    np.testing.assert_allclose(result.x[0], np.array([3.0, 4.0]) / (1 + weight / 2), rtol=1e-6)
    np.testing.assert_allclose(result.x[1]["w"], -weight * result.x[0], rtol=1e-6)
    assert sorted(path.name for path in (tmp_path / "run").iterdir())[-2:] == ["player-0", "player-1"]


def test_equinox_classes_of_a_script_reach_the_players():
    remote, local = (mpfl.solve(*networks(), tol=None, max_rounds=5, runner=runner) for runner in ("grpc", "local"))
    assert np.abs(local.x[1].weights).min() > 0
    np.testing.assert_allclose(remote.x[1].weights, local.x[1].weights, atol=1e-6)


def test_float64_arrays_of_jax_reach_the_players_unrounded():
    np.testing.assert_allclose(mpfl.solve(beyond_float32(), runner="grpc").x, 0.03, rtol=1e-6)


def test_a_player_who_cannot_be_pickled_is_named():
    lock = threading.Lock()
    player = mpfl.Player(lambda own, others, _: own @ own + lock.locked(), np.zeros(1), name="alder")
    with pytest.raises(mpfl.InputError, match=r"^player 'alder' cannot be handed to another process: .*lock"):
        mpfl.solve(mpfl.Game([player]), runner="grpc")


def test_a_player_with_a_million_parameters():
    """Its messages are beyond gRPC's default limit of 4 MB in both directions."""

    def loss(own, others, _):
        return ((own - 1 - others.mean() / 2) ** 2).sum() / 2

    game = mpfl.Game([mpfl.Player(loss, np.zeros(size)) for size in (1_100_000, 3)])
    settings = {"method": mpfl.pearl_sgd(0.5, 3), "tol": None, "max_rounds": 5}
    result = mpfl.solve(game, runner="grpc", **settings)
    assert_same_run(result, mpfl.solve(game, **settings), 1e-6)
    assert result.transport["payload_bytes_up"] == 5 * 4 * 1_100_003


def test_a_fault_in_a_player_is_reported_as_the_local_runner_reports_it():
    players = [
        mpfl.Player(lambda own, others, row: own @ row, np.zeros(2), np.full((3, 2), value)) for value in (1, np.nan)
    ]
    with pytest.raises(mpfl.InputError, match="player 'player-1': data is NaN or infinite in sample 0"):
        mpfl.solve(mpfl.Game(players), runner="grpc")


def test_too_many_players_are_refused_at_once():
    game = mpfl.Game([mpfl.Player(lambda own, others, _: own @ own, np.zeros(1))] * 129, mpfl.Sum())
    with pytest.raises(mpfl.InputError, match="at most 128"):
        mpfl.solve(game, runner="grpc")


def test_no_player_outlives_a_killed_launcher(tmp_path):
    tester = os.getpid()

    def load():
        assert os.getpid() != tester  # or this would kill whatever started the tests
        (tmp_path / "pid").write_text(str(os.getpid()))
        os.kill(os.getppid(), signal.SIGKILL)
        return np.ones((2, 1))

    game = mpfl.Game([mpfl.Player(lambda own, others, row: own @ row, np.zeros(1), mpfl.Loader(load))])
    with pytest.raises(mpfl.MpflError, match="the players' processes ended with status -9"):
        mpfl.solve(game, mpfl.pearl_sgd(1e-3, 1), tol=None, max_rounds=10**9, runner="grpc")
    with suppress(psutil.NoSuchProcess):
        await_end(psutil.Process(int((tmp_path / "pid").read_text())))


def test_spawned_players_start_from_a_launcher_with_one_thread(monkeypatch):
    """As on Windows, where a thread that reads a pipe can make a new process hang."""
    popen = subprocess.Popen
    prelude = (
        "import multiprocessing, threading, mpfl.runners.grpc.launcher; spawn = multiprocessing.get_context('spawn'); "
        "multiprocessing.get_context = lambda _: spawn; threading.Thread = None; "
    )

    def spawning(command, **options):
        return popen([*command[:-1], prelude + command[-1]], **options)

    monkeypatch.setattr("mpfl.runners.grpc.rehearsal.subprocess.Popen", spawning)
    game = mpfl.Game([mpfl.Player(lambda own, others, _: ((own - 1) ** 2).sum() / 2, np.zeros(1))])
    result = mpfl.solve(game, mpfl.pearl_sgd(0.5, 1), tol=None, max_rounds=2, runner="grpc")
    assert result.x[0] == 0.75


def test_no_process_or_key_outlives_a_killed_coordinator(tmp_path):
    script = "import mpfl; mpfl.solve(mpfl.games.quadratic(players=2), tol=None, max_rounds=10**9, runner='grpc')"
    with subprocess.Popen([sys.executable, "-c", script]) as coordinator:
        while len(family := psutil.Process(coordinator.pid).children(recursive=True)) < 3:
            assert coordinator.poll() is None
            time.sleep(0.05)
        coordinator.kill()
    for process in family:
        await_end(process)
