"""Folders of checkpoints that are full, gone or crowded. tests/rounds/test_checkpoint.py has resuming."""

import errno
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest

import mpfl
from mpfl.runners.local import LocalRunner
from mpfl.runners.planning import plan
from mpfl.storage import archive
from tests.runners.grpc.federation import Federation
from tests.runners.grpc.games import assert_same_run, trio

METHOD = mpfl.c_pearl_sgd(0.05, 5, 4, mpfl.TopK(1))
FEW = {"tol": None, "max_rounds": 6}


def saving_each_round(folder):
    game = trio()
    with jax.enable_x64(True):
        job = replace(plan(game.roster, METHOD, checkpoint=folder, **FEW), checkpoint_seconds=0)
        return LocalRunner(chunk_size=1).run(game, job)


def fill_the_disk(monkeypatch, after):
    write, room = archive.write_archive, iter(range(after))

    def write_if_there_is_room(file, snapshot):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(file, snapshot)

    monkeypatch.setattr(archive, "write_archive", write_if_there_is_room)


def test_a_full_disk_stops_the_run_with_the_folders_name_and_it_resumes(tmp_path, monkeypatch):
    fill_the_disk(monkeypatch, after=4)
    with pytest.raises(mpfl.InputError) as stopped:
        saving_each_round(tmp_path)
    assert str(stopped.value) == f"cannot keep checkpoints in {tmp_path}: No space left on device"
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"checkpoint-00000{each}.npz" for each in (2, 3, 4)]
    monkeypatch.undo()
    assert_same_run(saving_each_round(tmp_path), mpfl.solve(trio(), METHOD, **FEW))


def test_a_disk_that_is_full_at_the_end_does_not_cost_the_result(tmp_path, monkeypatch, caplog):
    fill_the_disk(monkeypatch, after=6)
    assert_same_run(saving_each_round(tmp_path), mpfl.solve(trio(), METHOD, **FEW))
    assert "No space left on device" in caplog.text


def test_a_read_only_folder_is_refused_before_any_round(tmp_path, monkeypatch):
    def refuse(**_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))  # permissions alone would not stop root

    monkeypatch.setattr(archive.tempfile, "TemporaryFile", refuse)
    with pytest.raises(mpfl.InputError, match=r"cannot keep checkpoints in .*: Read-only file system"):
        plan(trio().roster, checkpoint=tmp_path).checkpoints("local")


def test_a_folder_serves_one_run_at_a_time(tmp_path):
    federation, folder = Federation(tmp_path, trio()), tmp_path / "run"
    with federation.coordinator(checkpoint=folder):
        for _ in range(2):  # a refusal leaves the lock in place
            with pytest.raises(mpfl.InputError, match=r"another run is using the checkpoints in .*run"):
                saving_each_round(folder)
    assert saving_each_round(folder).rounds == 6


def test_a_killed_run_leaves_its_folder_free(tmp_path):
    script = (
        "import sys, mpfl, numpy\n"
        "from mpfl.runners.job import Job\n"
        "Job.drive = lambda *_: (print(flush=True), sys.stdin.read())\n"
        "mpfl.solve(mpfl.Game([mpfl.Player(lambda x, *_: x @ x, numpy.ones(1))]), checkpoint=sys.argv[1])"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as run:
        assert run.stdout.readline()
        with pytest.raises(mpfl.InputError, match="another run is using"):
            saving_each_round(tmp_path)
        run.kill()
    assert saving_each_round(tmp_path).rounds == 6


def test_a_folder_that_is_deleted_while_a_player_waits_is_made_again(tmp_path):
    store = archive.PlayerStores(tmp_path / "own").of(7)
    shutil.rmtree(tmp_path / "own")
    store.write(1, {"x": np.ones(2)})
    np.testing.assert_array_equal(store.read(1)["x"], np.ones(2))


def test_a_player_keeps_its_last_few_runs_and_touches_nothing_else(tmp_path):
    stores = archive.PlayerStores(tmp_path)
    (tmp_path / "run-mine-1.npz").touch()
    for time, run in enumerate([8, 1, 7, 2, 6, 3, 5]):
        stores.of(run).write(1, {})
        os.utime(next(tmp_path.glob(f"run-{run:016x}-*")), (time, time))
        stores.forget_oldest(run)
    assert [run for run in range(9) if stores.of(run).numbers()] == [2, 3, 5, 6, 7]
    assert (tmp_path / "run-mine-1.npz").exists()
