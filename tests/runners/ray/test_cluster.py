"""On a real cluster of two nodes."""

import json
import os
import re
import runpy
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import psutil
import pytest
from typer.testing import CliRunner

import mpfl
from mpfl.cli.app import app
from mpfl.research.sweep import sweep
from mpfl.runners.planning import plan
from mpfl.runners.ray.actors import Actors
from mpfl.runners.ray.runner import RayRunner
from mpfl.runners.ray.tasks import map_unordered
from tests.rounds.strategies import on_sums
from tests.rounds.test_protocol import NOISY, WITH_MOMENTUM
from tests.runners.grpc.games import assert_same_run, beyond_float32, chain, networks, trio
from tests.runners.grpc.processes import await_end
from tests.runners.ray.cluster import NOT_ISOLATED, add_node, isolated, local_cluster

pytestmark = [
    pytest.mark.skipif(find_spec("ray") is None, reason="Ray is not installed"),
    pytest.mark.skipif(not isolated(), reason=NOT_ISOLATED),
]

SVRG = mpfl.c_pearl_svrg(0.05, 5, 4, mpfl.RandK(2))
GRID = {"step_sizes": [0.01, 0.05], "seeds": 2, "max_rounds": 40}


@pytest.fixture(scope="module")
def head():
    with local_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(head):
    if not head.worker_nodes:
        add_node(head, num_gpus=1)  # which Ray only counts, so none need be there
        head.wait_for_nodes()
    return head


def kill_second_node(cluster):
    cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)


@pytest.mark.parametrize(
    ("game", "method"), [(trio(mpfl.Sum(), shared=True), None), (trio(sizes=(2, 4, 3)), SVRG)], ids=["auto", "svrg"]
)
def test_two_nodes_match_the_local_runner(cluster, game, method):
    result, local = mpfl.solve(game, method, runner="ray"), mpfl.solve(game, method)
    assert (result.converged, result.transport["workers"], result.settings["runner"]) == (True, 2, "ray")
    np.testing.assert_allclose(np.concatenate(result.x), np.concatenate(local.x), atol=1e-6)
    np.testing.assert_allclose(result.multipliers, local.multipliers, atol=1e-6)
    assert 8 * result.transport["payload_bytes_up"] == result.bits_up * (2 / 3 if method is None else 1)


def test_oracles_and_learners(cluster):
    market = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "numpy_oracle.py"))["market"]()
    np.testing.assert_allclose(mpfl.solve(market, runner="ray").x, mpfl.solve(market).x, atol=1e-6)

    def loss(own, others, batch):
        return ((own["shared"] + own["private"] - batch) ** 2).mean() + mpfl.distance(own, others)

    model, rows = {"shared": np.zeros(300, np.float32), "private": 0.0}, np.arange(3.0).reshape(3, 1, 1)
    game = mpfl.Game([mpfl.Learner(loss, model, own, share="shared") for own in rows], mpfl.Mean())
    there, here = (mpfl.solve(game, mpfl.train(participation=0.7), max_rounds=6, runner=on) for on in ("ray", "local"))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), there.x, here.x)


@pytest.mark.parametrize("method", [WITH_MOMENTUM, NOISY, on_sums(then=0.3)], ids=["server", "transform", "sums"])
def test_parts_from_outside_the_package_match_the_local_runner(cluster, method):
    game, settings = trio(mpfl.Sum()), {"tol": None, "max_rounds": 8}
    assert_same_run(mpfl.solve(game, method, runner="ray", **settings), mpfl.solve(game, method, **settings), 1e-9)


def test_killing_actors_and_a_node_changes_no_result(cluster, monkeypatch, caplog):
    import ray

    game, exchange, exchanges = trio(chain()), Actors.exchange, iter(range(10**6))
    method, settings = mpfl.c_pearl_sgd(0.05, 5, 4, mpfl.TopK(1)), {"tol": None, "max_rounds": 40}

    def process_of(actor):
        return psutil.Process(ray.get(actor.__ray_call__.remote(lambda _: os.getpid())))

    def node_of(actor):
        return ray.get(actor.__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id()))

    def disturbed(actors, requests):
        if (step := next(exchanges)) in (15, 35, 55):
            # The second node's actor goes first: Ray could not restart it once that node is gone.
            near, far = sorted(actors._actors.values(), key=lambda each: node_of(each) != cluster.head_node.node_id)
            process = process_of(near if step == 55 else far)
            if step == 15:
                process.kill()  # Ray restarts it, with its state reset
            elif step == 35:
                kill_second_node(cluster)
            else:
                ray.kill(near)
            await_end(process)
            while step == 15:  # until it is back, or the runner might give it up and replace it
                with suppress(ray.exceptions.ActorUnavailableError):
                    ray.get(far.started.remote(), timeout=120)
                    break
        return exchange(actors, requests)

    monkeypatch.setattr(Actors, "exchange", disturbed)
    with jax.enable_x64(True):
        job = replace(plan(game.roster, method, **settings), checkpoint_seconds=0.0)
        result = RayRunner(options={"max_restarts": 1, "max_task_retries": 1}).run(game, job)
    assert result.transport["restarts"] == 3
    assert sum("is replaced" in message for message in caplog.messages) == 2
    assert_same_run(result, mpfl.solve(game, method, **settings), 1e-12)


def test_loaders_run_on_the_workers_and_a_checkpoint_outlives_the_actors(cluster, tmp_path):
    driver, plain = os.getpid(), trio(sizes=(2, 4, 3))

    def loading(table):
        def load():
            assert os.getpid() != driver
            return table

        return mpfl.Loader(load)

    game = mpfl.Game(replace(player, data=loading(player.data)) for player in plain.players)
    settings = {"tol": None, "checkpoint": tmp_path}
    mpfl.solve(game, SVRG, max_rounds=10, runner="ray", **settings)
    result = mpfl.solve(game, SVRG, max_rounds=25, runner="ray", **settings)
    assert_same_run(result, mpfl.solve(plain, SVRG, tol=None, max_rounds=25), 1e-6)
    with pytest.raises(mpfl.InputError, match="runner is 'ray with workers=2' there"):
        mpfl.solve(game, SVRG, runner=RayRunner(workers=1), **settings)


def test_a_fault_in_a_player_and_a_lack_of_room_are_plain_errors(cluster):
    broken = mpfl.Player(lambda own, others, row: own @ row, np.zeros(2), mpfl.Loader(lambda: np.load("absent.npy")))
    with pytest.raises(mpfl.InputError, match=r"^player 'player-0': its loader failed: FileNotFoundError"):
        mpfl.solve(mpfl.Game([broken]), runner="ray")
    with pytest.raises(mpfl.MpflError, match=r"did not start 1 of 1 workers .*'num_gpus': 2"):
        mpfl.solve(trio(), runner=RayRunner(num_gpus=2, timeout=1))


def test_float64_arrays_of_jax_reach_actors_and_tasks_unrounded(cluster):
    game = beyond_float32()
    np.testing.assert_allclose(mpfl.solve(game, runner=RayRunner(workers=1)).x, 0.03, rtol=1e-6)
    [(_, dtype)] = map_unordered(lambda game, place: game.players[place].data.dtype, game, [0])
    assert dtype == np.float64


def test_what_cannot_reach_a_worker_is_a_plain_error(cluster, tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("def loss(own, others, _):\n    return own @ own")
    monkeypatch.syspath_prepend(tmp_path)
    lock = threading.Lock()
    faults = {
        "a module that its worker cannot import: No module named 'only_here'$": import_module("only_here").loss,
        "cannot be handed to another process: cannot pickle '_thread.lock' object(\n|$)": lambda *_: lock.locked(),
    }
    for fault, loss in faults.items():
        with pytest.raises(mpfl.InputError, match=fault):
            mpfl.solve(mpfl.Game([mpfl.Player(loss, np.zeros(1))]), runner="ray")
        with pytest.raises(mpfl.InputError, match=fault):
            list(map_unordered(lambda *_: None, loss, [0]))


def test_a_worker_gets_its_gpu_a_scripts_classes_and_objects_from_the_store(cluster):
    import ray

    plain, method = networks()

    def fetching(stored):
        def load():
            assert ray.get_gpu_ids()
            return ray.get(stored)

        return mpfl.Loader(load)

    game = mpfl.Game(replace(player, data=fetching(ray.put(player.data))) for player in plain.players)
    remote = mpfl.solve(game, method, tol=None, max_rounds=5, runner=RayRunner(num_gpus=1))
    assert remote.transport["workers"] == 1
    np.testing.assert_allclose(remote.x[1].weights, mpfl.solve(plain, method, tol=None, max_rounds=5).x[1].weights)


def test_an_actor_returns_one_sum_and_workers_without_a_gpu_see_none(cluster):
    def loss(own, others, _, wish):
        assert os.getpid() == driver or (os.environ["CUDA_VISIBLE_DEVICES"], jax.config.jax_platforms) == ("", "cpu")
        return ((own - wish) ** 2 + own * others).sum()

    driver, wishes = os.getpid(), np.random.default_rng(0).uniform(size=(400, 3))
    game = mpfl.Game(
        [mpfl.Population(loss, np.zeros((400, 3)), params={"wish": wishes}, names=range(400))], mpfl.Mean()
    )
    result = mpfl.solve(game, runner="ray")
    np.testing.assert_allclose(result.x, mpfl.solve(game).x, atol=1e-8)
    np.testing.assert_array_equal(result.check.deviations, result.x)
    assert not np.shares_memory(result.check.deviations[0], result.x[0])
    assert 8 * result.transport["payload_bytes_up"] == result.bits_up * 2 / 400
    assert dict(map_unordered(lambda *_: os.environ["CUDA_VISIBLE_DEVICES"], None, [0])) == {0: ""}


def test_a_sweep_returns_the_local_table_although_a_node_dies(cluster, tmp_path, monkeypatch):
    from mpfl.research.sweep.store import Store

    game, save, saved = trio(), Store.save, []
    local = sweep(game, SVRG, **GRID)

    def disturbed(store, name, outcome):
        save(store, name, outcome)
        saved.append(name)
        if len(saved) == 1:
            raise KeyboardInterrupt
        if len(saved) == 2:
            kill_second_node(cluster)

    monkeypatch.setattr(Store, "save", disturbed)
    with pytest.raises(KeyboardInterrupt):
        sweep(game, SVRG, runner="ray", checkpoint=tmp_path, **GRID)
    spread = sweep(game, SVRG, runner="ray", checkpoint=tmp_path, **GRID)
    assert (spread.resumed, len(saved)) == (1, 4)
    pd.testing.assert_frame_equal(spread.table, local.table)


def test_compare_prints_the_same_from_the_cluster(cluster):
    command = "compare quadratic --json --method pearl-svrg --step-size 1e-3 --seeds 1 --max-rounds 20 --runner"
    local, spread = (CliRunner().invoke(app, [*command.split(), runner]) for runner in ("local", "ray"))
    assert (local.exit_code, spread.exit_code) == (0, 0)
    assert json.loads(spread.stdout) == json.loads(local.stdout)


def test_tasks_outlive_their_workers_and_end_with_their_generator(cluster, tmp_path):
    import ray

    def work(folder, item):
        if item == "crash" and not (folder / item).exists():
            (folder / item).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if item == "slow":
            time.sleep(3600)
        if item == "bad":
            raise mpfl.InputError("a plain message")
        return item.upper()

    finished = map_unordered(work, tmp_path, ["crash", "fine", "slow"])
    assert sorted([next(finished), next(finished)]) == [(0, "CRASH"), (1, "FINE")]
    finished.close()
    deadline = time.monotonic() + 120
    while ray.available_resources().get("CPU") != 2:
        assert time.monotonic() < deadline, "the slow task was not cancelled"
        time.sleep(0.1)
    with pytest.raises(mpfl.InputError, match=r"^a plain message$"):
        list(map_unordered(work, tmp_path, ["bad"]))


def test_a_task_that_runs_out_of_memory_is_not_retried_for_ever(cluster, monkeypatch):
    import ray

    get, reserved = ray.get, []

    def killed(task):
        reserved.append(get(task))
        raise ray.exceptions.OutOfMemoryError("the node ran low on memory")

    monkeypatch.setattr(ray, "get", killed)
    monkeypatch.setattr("mpfl.runners.ray.tasks._RETRIES", 2)
    with pytest.raises(mpfl.MpflError, match="the Ray cluster failed: the node ran low on memory"):
        list(map_unordered(lambda *_: ray.get_runtime_context().get_assigned_resources()["CPU"], None, [0]))
    assert reserved == [1, 1, 1]  # never more than a node has


def test_the_guide_works_as_written(cluster, tmp_path, monkeypatch):
    page, namespace = (Path(__file__).parents[3] / "docs/how-to/cluster.md").read_text(), {"__name__": "__main__"}
    monkeypatch.chdir(tmp_path)
    exec("".join(re.findall(r"```py\n(.*?)```", page, re.S)), namespace)
    assert (namespace["result"].converged, len(namespace["found"].table)) == (True, 2)

    [command] = re.findall(r"```sh\n(.*?)```", page.replace("127.0.0.1:6379", cluster.address), re.S)
    printed = json.loads(subprocess.check_output([sys.executable, "-m", *command.split(), "--json"], timeout=600))
    np.testing.assert_allclose(list(printed["x"].values()), mpfl.solve(mpfl.games.quadratic()).x, atol=1e-6)
    assert printed["transport"]["workers"] == 2
