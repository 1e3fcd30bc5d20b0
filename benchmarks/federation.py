"""A federation's speed against a bare gRPC exchange, and at large sizes: `python -m benchmarks.federation`."""

import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue
from unittest import mock

import grpc
import numpy as np

import mpfl
from benchmarks.harness import Target, print_table, report
from mpfl.rounds.history import History
from mpfl.runners.grpc import Authority, request_certificate
from mpfl.runners.grpc.certificates import COORDINATOR_NAME
from mpfl.runners.remote.dispatch import compute_inline

PLAYERS, REPEATS = 5, 3
ROUNDS = 16_000  # so that the first checkpoint, which compiles, falls in the quarter that is not timed
METHOD = mpfl.c_pearl_svrg(1e-3, 20, 10, mpfl.RandK(5))
BYTES_UP, BYTES_DOWN = 20, 80  # of that method, for one player


@contextmanager
def stopwatch():
    """Collects (rounds so far, time) at each of a run's steps."""
    laps, record = [], History.add

    def timed(history, rows):
        record(history, rows)
        if history.rounds:
            laps.append((history.rounds, time.perf_counter()))

    with mock.patch.object(History, "add", timed):
        yield laps


def timed_solve(game, method=None, **settings):
    """The result, the seconds until its first round was done, and the seconds a round after the first quarter."""
    began = time.perf_counter()
    with stopwatch() as laps:
        result = mpfl.solve(game, method, **settings)
    laps = laps[:-1] if result.check else laps  # the check compiles, and is no ordinary round
    (early, then), (late, now) = laps[len(laps) // 4], laps[-1]
    return result, laps[0][1] - began, (now - then) / (late - early)


def largest_difference(first, second):
    return max(np.abs(one - other).max() for one, other in zip(first.x, second.x, strict=True))


def _echo(address, root, key, certificate):
    options = [("grpc.default_authority", COORDINATOR_NAME), ("grpc.enable_http_proxy", 0)]
    with grpc.secure_channel(address, grpc.ssl_channel_credentials(root, key, certificate), options) as channel:
        outbox = SimpleQueue()
        for _ in channel.stream_stream("/bare/Play")(iter(outbox.get, None)):
            outbox.put(bytes(BYTES_UP))
        outbox.put(None)


def bare_seconds_per_round(folder):
    """The same processes, streams, TLS and payload sizes, with nothing computed, checked or saved."""
    authority, outboxes, inbox = Authority.create(folder), SimpleQueue(), SimpleQueue()
    request_certificate("any", folder)
    authority.sign("any", folder / "player.csr", folder / "player.crt")
    files = {path.name: path.read_bytes() for path in folder.glob("*.*")}

    def play(incoming, context):
        outboxes.put(outbox := SimpleQueue())
        for message in iter(outbox.get, None):
            yield message
            inbox.put(next(incoming))

    handler = grpc.method_handlers_generic_handler("bare", {"Play": grpc.stream_stream_rpc_method_handler(play)})
    server = grpc.server(ThreadPoolExecutor(PLAYERS), [handler])
    pair = files["coordinator.key"], files["coordinator.crt"]
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair], files["authority.crt"], True))
    server.start()
    arguments = f"127.0.0.1:{port}", files["authority.crt"], files["player.key"], files["player.crt"]
    clients = [multiprocessing.get_context("spawn").Process(target=_echo, args=arguments) for _ in range(PLAYERS)]
    for client in clients:
        client.start()
    lines, laps = [outboxes.get() for _ in clients], []
    for _ in range(ROUNDS):
        for line in lines:
            line.put(bytes(BYTES_DOWN))
        for _ in lines:
            inbox.get()
        laps.append(time.perf_counter())
    for line in lines:
        line.put(None)
    for client in clients:
        client.join()
    server.stop(None).wait()
    return (laps[-1] - laps[ROUNDS // 4]) / (ROUNDS - 1 - ROUNDS // 4)


def _follow(own, others, _, wish):
    return (0.5 * (own - wish - 0.5 * others.mean()) ** 2 + 0.01 * own**4).sum()


def followers(sizes, observe=None):
    wishes = [np.random.default_rng(seed).standard_normal(size) for seed, size in enumerate(sizes)]
    return mpfl.Game([mpfl.Player(_follow, np.zeros_like(wish), params={"wish": wish}) for wish in wishes], observe)


def main():
    compute_inline()  # as `mpfl serve` does
    game, bare, federated = mpfl.games.quadratic(), [], []
    budget = {"tol": None, "max_rounds": ROUNDS}
    for _ in range(REPEATS):
        with tempfile.TemporaryDirectory() as folder:
            bare.append(bare_seconds_per_round(Path(folder, "bare")))
            federated.append(timed_solve(game, METHOD, runner="grpc", checkpoint=Path(folder, "run"), **budget))
    best = min(federated, key=lambda timing: timing[2])
    detail = f"{1 / best[2]:,.0f} against {1 / min(bare):,.0f} rounds a second, checkpoints on"
    targets = [Target("Speed of five players, to a bare exchange's", min(bare) / best[2], at_least=0.4, detail=detail)]

    timings = [("quadratic, C-PEARL-SVRG", timed_solve(game, METHOD, tol=None, max_rounds=4 * ROUNDS), best)]
    cases = {
        "quadratic, default solver": game,
        "32 players": followers([24] * 32, mpfl.Mean()),
        "a million parameters": followers([1_000_000, 10]),
    }
    for name, game in cases.items():
        mpfl.solve(game)
        local, remote = timed_solve(game), timed_solve(game, runner="grpc")
        timings.append((name, local, remote))
        difference, detail = largest_difference(local[0], remote[0]), f"converged in {remote[0].rounds} rounds"
        targets.append(Target(f"Difference from the local runner: {name}", difference, at_most=1e-6, detail=detail))

    def row(name, local, remote):
        result, messages = remote[0], remote[0].rounds * len(remote[0].names)
        payload = (result.bits_up + result.bits_down) / 8 / messages
        framing = result.transport["framing_bytes"] / messages
        return (
            name,
            f"{1e3 * local[2]:.3g}",
            f"{1e3 * remote[2]:.3g}",
            f"{remote[1]:.1f}",
            f"{payload:,.0f}",
            f"{framing:.0f}",
        )

    columns = ["Game", "Local, ms a round", "gRPC, ms a round", "gRPC start, s", "Payload, B", "Framing, B"]
    print_table("The cost of a round (bytes are for one player, both ways)", columns, [row(*each) for each in timings])
    return report("Federation", targets)


if __name__ == "__main__":
    sys.exit(main())
