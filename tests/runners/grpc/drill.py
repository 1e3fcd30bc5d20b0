"""Runs a federation of real processes while killing them, cutting their connections and damaging their checkpoints."""

import logging
import math
import os
import random
import select
import socket
import threading
import time
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import mpfl
from mpfl.runners.grpc.authority import Authority
from mpfl.runners.grpc.coordinator import Coordinator
from mpfl.runners.grpc.member import join
from mpfl.runners.grpc.settings import split_address
from mpfl.runners.planning import plan
from mpfl.storage.results import load_result, save_result
from tests.runners.grpc import processes
from tests.runners.grpc.federation import enrol, pooled
from tests.runners.grpc.games import NAMES, chain, trio

SCENARIOS = {
    "default solver, shared constraint": lambda: (trio(mpfl.Sum(), shared=True), None, {"tol": 1e-10}),
    "error feedback": lambda: (trio(), mpfl.c_pearl_sgd(0.02, 5, 4, mpfl.TopK(1)), {"tol": None, "max_rounds": 150}),
    "masked Rand-k": lambda: (trio(mpfl.Mean()), mpfl.c_pearl_svrg(0.02, 5, 4, mpfl.RandK(2)), {"tol": 1e-6}),
    "C-PEARL-SVRG": lambda: (trio(chain()), mpfl.c_pearl_svrg(0.02, 5, 4, mpfl.RandK(2)), {"tol": 1e-6}),
}
FAULTS = ["kill coordinator", "kill player", "cut", "truncate coordinator's", "truncate player's"]
COORDINATOR = "coordinator"
PATIENCE = 300


class Relay:
    """Passes TCP through on loopback. It can cut connections, and what it has passed is the drill's clock."""

    def __init__(self, target):
        self.target, self.connections = split_address(target), set()
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.allowance, self.changed = 0, threading.Condition()
        threading.Thread(target=self._accept, daemon=True).start()

    def allow(self, chunks):
        """Pass this many more chunks and then hold the rest, so that no run outruns its faults on a busy machine."""
        with self.changed:
            self.allowance = chunks
            self.changed.notify_all()

    def is_spent(self, seconds):
        with self.changed:
            return self.changed.wait_for(lambda: not self.allowance, seconds)

    def cut(self, rng):
        connections = list(self.connections)
        for connection in rng.sample(connections, rng.randint(min(1, len(connections)), len(connections))):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.allow(math.inf)
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._pass_on, args=(self.listener.accept()[0],), daemon=True).start()

    def _pass_on(self, near):
        with near, suppress(OSError), socket.create_connection(self.target) as far:
            for each in (near, far):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.connections.add(near)
            while chunk := (source := select.select([near, far], [], [])[0][0]).recv(1 << 16):
                with self.changed:
                    self.changed.wait_for(lambda: self.allowance)
                    self.allow(self.allowance - 1)
                (far if source is near else near).sendall(chunk)
        self.connections.discard(near)


def _quietly_to(log):
    warnings.simplefilter("ignore")  # a killed process may leave half a file in the compilation cache
    logging.basicConfig(filename=log, level=logging.INFO, format=f"%(asctime)s {os.getpid()} %(message)s")


def _coordinate(scenario, folder, address):
    _quietly_to(folder / "log")
    game, method, settings = SCENARIOS[scenario]()
    job = replace(plan(game.roster, method, checkpoint=folder / "checkpoints", **settings), checkpoint_seconds=0.0)
    with Coordinator(job, Authority(folder), address) as coordinator:
        save_result(coordinator.run(), folder / "result")


def _play(scenario, folder, address):
    _quietly_to(folder / "log")
    game, method, _ = SCENARIOS[scenario]()
    player = game.players[NAMES.index(folder.name)]
    outcome = join(game.roster, player, address, credentials=folder, method=method, private_seed=0)
    save_result(outcome.result, folder / "result")


class Drill:
    """`longest_calm` is the most chunks that pass between two faults. A round and its checkpoint take twelve."""

    def __init__(self, scenario, folder, seed=0, longest_calm=60):
        self.longest_calm = longest_calm
        self.scenario, self.folder, self.rng = scenario, folder, random.Random(seed)
        authority = Authority.create(folder / COORDINATOR)
        for name in NAMES:
            enrol(authority, name, folder / name)
        self.address = processes.reserved_address()
        self.relay, self.running, self.truncated_at = Relay(self.address), {}, 0
        self.inflicted = Counter()

    def run(self, faults):
        """The result of the run, with as many of the `faults` inflicted at random moments as fit before its end."""
        self.deadline = time.monotonic() + PATIENCE
        try:
            for fault in faults:
                if not self._await_moment(fault):
                    break
                self._inflict(fault)
                self.inflicted[fault] += 1
            self.relay.allow(math.inf)
            while self._keep_all_running():
                time.sleep(0.02)
            while not all((self.folder / name / "result/result.npz").exists() for name in NAMES):
                assert time.monotonic() < self.deadline, f"a player has no result: see the logs in {self.folder}"
                time.sleep(0.02)
        finally:
            for party in list(self.running):
                self._kill(party)
            self.relay.close()
        result, *own = (load_result(self.folder / party / "result") for party in [COORDINATOR, *NAMES])
        return pooled(result, own)

    def _await_moment(self, fault):
        while True:
            self.relay.allow(self.rng.randint(1, self.longest_calm))
            while self._keep_all_running() and not self.relay.is_spent(0.02):
                pass
            time.sleep(self.rng.uniform(0, 0.004))
            if (self.folder / COORDINATOR / "result").exists():
                return False
            # Three damaged checkpoints in a row would rightly end the run.
            if not fault.startswith("truncate") or self._newest_number() > self.truncated_at:
                return True

    def _inflict(self, fault):
        if fault == "cut":
            self.relay.cut(self.rng)
            return
        party = COORDINATOR if COORDINATOR in fault else self.rng.choice(NAMES)
        self._kill(party)
        if fault.startswith("truncate"):
            self.truncated_at = self._newest_number() + 1
            newest = max((self.folder / party).glob("checkpoints/*.npz"), key=lambda path: path.stat().st_mtime_ns)
            os.truncate(newest, self.rng.randrange(newest.stat().st_size))

    def _newest_number(self):
        names = [path.stem for path in (self.folder / COORDINATOR).glob("checkpoints/checkpoint-*.npz")]
        return max((int(name.partition("-")[2]) for name in names), default=0)

    def _kill(self, party):
        process = self.running.pop(party)
        process.kill()
        process.join()

    def _keep_all_running(self):
        """Returns whether the run is still going."""
        assert time.monotonic() < self.deadline, f"the run is stuck: see the logs in {self.folder}"
        for party in [COORDINATOR, *NAMES]:
            process = self.running.get(party)
            status = process and process.exitcode
            assert not status, f"{party} failed: see the logs in {self.folder}"
            if status == 0 and party == COORDINATOR:
                return False
            if process is None or status == 0:  # a player may have been let go just before the coordinator was killed
                task = (_coordinate, self.address) if party == COORDINATOR else (_play, self.relay.address)
                self.running[party] = processes.start(task[0], self.scenario, self.folder / party, task[1])
        return True
