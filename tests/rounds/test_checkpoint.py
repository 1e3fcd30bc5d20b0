import os
import stat
import subprocess
import sys
import zipfile
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mpfl
from mpfl.rounds.engine import Engine
from mpfl.rounds.site import Site
from mpfl.runners.planning import plan
from mpfl.storage import archive
from tests.runners.grpc.games import assert_same_run, trio

TOP_K = mpfl.c_pearl_sgd(0.05, 5, 4, mpfl.TopK(1))
RAND_K = mpfl.c_pearl_svrg(0.05, 5, 4, mpfl.RandK(2))


class Crash(Exception):
    pass


def saving_each_round(game, method, folder, crash_at=None, **settings):
    class Crashing(Engine):
        def advance(self, round, most):
            if round == crash_at:
                raise Crash
            return super().advance(round, most)

    with jax.enable_x64(True):
        job = replace(plan(game.roster, method, checkpoint=folder, **settings), checkpoint_seconds=0)
        site = Site(game.roster, job.method, range(3), game.players, public_seed=0, private_seed=0)
        return job.drive(Crashing(job.server(), site), "local", job.checkpoints("local"))


@pytest.mark.parametrize(
    ("game", "method", "settings"),
    [
        (trio(mpfl.Sum(), shared=True), None, {}),
        (trio(sizes=(2, 4, 2)), None, {"tol": 1e-5}),
        (trio(), TOP_K, {"tol": None, "max_rounds": 12}),
        (trio(), RAND_K, {"tol": 1e-2, "reference": [np.ones(4)] * 3}),
    ],
    ids=["auto, shared", "auto, ragged", "error feedback", "windows"],
)
def test_a_run_that_crashes_before_every_round_ends_as_an_undisturbed_one(game, method, settings, tmp_path):
    undisturbed = saving_each_round(game, method, None, **settings)
    crashes = 0
    for crashes in range(undisturbed.rounds + 1):
        try:
            result = saving_each_round(game, method, tmp_path, crashes + 1, **settings)
            break
        except Crash:
            pass
    assert crashes >= 5
    assert_same_run(result, undisturbed)
    assert result.message == undisturbed.message


@pytest.mark.parametrize(("method", "settings"), [(None, {}), (TOP_K, {"tol": None, "max_rounds": 50})])
def test_a_spent_budget_can_be_raised(method, settings, tmp_path):
    game = trio()
    first = mpfl.solve(game, method, checkpoint=tmp_path, throw=False, **settings | {"max_rounds": 6})
    assert not first.converged
    assert_same_run(mpfl.solve(game, method, checkpoint=tmp_path, **settings), mpfl.solve(game, method, **settings))


def test_a_finished_run_is_returned_without_another_round(tmp_path, monkeypatch):
    first = mpfl.solve(trio(), checkpoint=tmp_path)
    monkeypatch.delattr(Engine, "advance")
    again = mpfl.solve(trio(), checkpoint=tmp_path)
    assert_same_run(again, first)
    np.testing.assert_array_equal(again.check.gains, first.check.gains)


def with_second(**changes):
    alder, birch, cedar = trio().players
    return mpfl.Game([alder, replace(birch, **changes), cedar])


OTHER_RUNS = {
    "seed is 0 there, but 1 now": {"seed": 1},
    "tol is absent there, but 0.001 now": {"tol": 1e-3},
    "method.compressor.k is 1 there, but 2 now": {"method": mpfl.c_pearl_sgd(0.05, 5, 4, mpfl.TopK(2))},
    "game.observe is 'everything' there": {"game": trio(mpfl.Sum())},
    "game.shapes.alder": {"game": trio(sizes=(3, 4, 4))},
    "start is absent there": {"start": [np.zeros(4)] * 3},
    "of player 'birch' changed": {"game": trio(shift=1e-12)},
    "player 'birch' changed": {"game": with_second(params={"pull": -0.41})},
    "'birch' changed": {"game": with_second(constraint=mpfl.Box(-2.0, 0.8))},
    "'birch' changed after": {"game": with_second(x0=np.zeros(4))},
    "'birch' changed after this": {"game": with_second(loss=lambda own, others, sample, pull: own @ own)},
}


@pytest.mark.parametrize("fault", OTHER_RUNS)
def test_a_checkpoint_is_never_resumed_for_another_run(fault, tmp_path):
    run = {"game": trio(), "method": TOP_K, "tol": None, "max_rounds": 3, "checkpoint": tmp_path}
    mpfl.solve(**run)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(mpfl.InputError, match=fault):
        mpfl.solve(**run | OTHER_RUNS[fault])
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_number_changed_in_the_source_of_a_loss_is_noticed(tmp_path):
    def alone(loss):
        return mpfl.Game([mpfl.Player(loss, np.zeros(1))])

    mpfl.solve(
        alone(lambda own, others, _: ((own - 2.0) ** 2).sum()), TOP_K, tol=None, max_rounds=1, checkpoint=tmp_path
    )
    for loss in (lambda own, others, _: ((own - 2.1) ** 2).sum(), lambda own, others, _: ((own - 2.0) ** 4).sum()):
        with pytest.raises(mpfl.InputError, match="player 'player-0' changed"):
            mpfl.solve(alone(loss), TOP_K, tol=None, checkpoint=tmp_path)


def fingerprints():
    """Of players with a nested program, a custom derivative, a sampler, a random key and a function in a strategy."""
    key = jax.random.key(3)

    def nested(own, others, sample):
        steps = jax.lax.scan(lambda carry, _: (jax.nn.relu(carry) + 1, None), own["w"], length=2)[0]
        return own["f"](steps + sample).sum() + jax.random.normal(key)

    player = mpfl.Player(nested, {"w": np.ones(2), "f": jnp.tanh}, jax.random.normal, constraint=mpfl.Ball(radius=2.0))
    game = mpfl.Game([player, player, *trio().players])
    with jax.enable_x64(True):
        return Site(game.roster, TOP_K, range(5), game.players, public_seed=0, private_seed=0).fingerprints().tolist()


def test_fingerprints_are_the_same_in_another_process():
    script = "from tests.rounds.test_checkpoint import fingerprints; print(fingerprints())"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "random"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == f"{fingerprints()}\n"


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[content.index(b"server.state.x") + 170] ^= 1
    path.write_bytes(content)


def plant_a_pickle(path):
    np.savez(path, version=1, identity=np.array([Crash], dtype=object))


def compress(path):
    np.savez_compressed(path, **dict(np.load(path)))


@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, 2000), flip_a_bit, plant_a_pickle, compress])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage, tmp_path, caplog):
    game, settings = trio(), {"tol": None, "max_rounds": 12}
    with pytest.raises(Crash):
        saving_each_round(game, TOP_K, tmp_path, 8, **settings)
    paths = sorted(tmp_path.iterdir())
    assert [path.name for path in paths] == [f"checkpoint-00000{number}.npz" for number in (6, 7, 8)]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600}
    damage(paths[-1])
    assert_same_run(
        mpfl.solve(game, TOP_K, checkpoint=tmp_path, **settings), mpfl.solve(game, TOP_K, **settings), 1e-12
    )
    assert "skipping checkpoint 8" in caplog.text


def test_a_long_run_is_not_silently_begun_again(tmp_path):
    saving_each_round(trio(), TOP_K, tmp_path, tol=None, max_rounds=5)
    for path in tmp_path.iterdir():
        os.truncate(path, 100)
    with pytest.raises(mpfl.MpflError, match=r"no checkpoint in .* can be resumed"):
        mpfl.solve(trio(), TOP_K, tol=None, checkpoint=tmp_path)


def test_another_format_version_is_refused(tmp_path, monkeypatch):
    mpfl.solve(trio(), TOP_K, tol=None, max_rounds=2, checkpoint=tmp_path)
    assert "version.npy" in zipfile.ZipFile(tmp_path / "checkpoint-000001.npz").namelist()
    monkeypatch.setattr(archive, "FORMAT_VERSION", 1)
    with pytest.raises(mpfl.InputError, match="has format version 2, and this mpfl reads up to version 1"):
        mpfl.solve(trio(), TOP_K, tol=None, checkpoint=tmp_path)


def test_other_files_in_the_folder_are_left_alone(tmp_path):
    for name in ("notes.txt", "checkpoint-mine.npz"):
        (tmp_path / name).write_text("mine")
    (tmp_path / ".checkpoint-000001.npz.1234abcd.tmp").write_text("a draft that a killed process left")
    mpfl.solve(trio(), TOP_K, tol=None, max_rounds=2, checkpoint=tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "checkpoint-000001.npz",
        "checkpoint-mine.npz",
        "notes.txt",
    ]
    with pytest.raises(mpfl.InputError, match="cannot keep checkpoints in"):
        mpfl.solve(trio(), TOP_K, checkpoint=tmp_path / "notes.txt")


def test_another_programs_checkpoint_is_not_replaced(tmp_path):
    np.savez(tmp_path / "checkpoint-000001.npz", weights=np.ones(3))
    with pytest.raises(mpfl.InputError, match="not one of mpfl's"):
        mpfl.solve(mpfl.games.quadratic(), checkpoint=tmp_path)
    assert list(np.load(tmp_path / "checkpoint-000001.npz")) == ["weights"]
