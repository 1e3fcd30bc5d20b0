"""What masks cost a federation: `python -m benchmarks.masking`.

All parties are threads of this process, over real streams and TLS, and their code is compiled already. So the CPU time
is that of the rounds, of joining and of the check, where masks weigh most.
"""

import logging
import math
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

import mpfl
from benchmarks.federation import followers
from benchmarks.harness import Target, best_seconds, print_table, report
from benchmarks.known import SHARED_DATA
from mpfl.messages.masks import Masks, Sums, neighbours
from mpfl.runners.grpc.hub import Hub
from mpfl.runners.grpc.identity import Identity
from mpfl.runners.grpc.peers import Peers
from mpfl.runners.remote.dispatch import compute_inline
from tests.runners.grpc.federation import Federation, enrol

REPEATS = 3
PLAYERS = 25, 50, 100, 200
MESSAGE = {"values": mpfl.Summed((1000,), finite=False)}


def timed(federation, method, settings, *, masked):
    """The CPU seconds of a run, its exchanges beyond its rounds, and its result."""
    maskable = mpfl.Method.is_maskable if masked else lambda *_: False
    with (
        mock.patch.object(mpfl.Method, "is_maskable", maskable),
        mock.patch.object(Hub, "exchange", autospec=True, side_effect=Hub.exchange) as exchange,
    ):
        began = time.process_time()
        result, _ = federation.run(method, checkpoint_seconds=1e9, **settings)
        return time.process_time() - began, exchange.call_count - result.rounds, result


def cases():
    if SHARED_DATA.is_dir():
        yield "Four hospitals", mpfl.games.load(SHARED_DATA / "heart_disease/hospitals.toml").game, None, {}
        yield "RTS market by plant", mpfl.games.load(SHARED_DATA / "rts_gmlc/plants.toml").game, None, {}
    yield "32 players", followers([24] * 32, mpfl.Mean()), None, {}
    yield (
        "PEARL-SGD, 5 players",
        followers([24] * 5, mpfl.Mean()),
        mpfl.pearl_sgd(0.01, 20),
        {"tol": None, "max_rounds": 500},
    )


def one_players_cost(folder, count):
    """The CPU seconds of agreeing on keys, and of masking one message."""
    authority, names = mpfl.Authority.create(folder / "coordinator"), list(map(str, range(count)))
    own, *others = (
        Peers(Identity(enrol(authority, names[place], folder / names[place])), names, {}, "")
        for place in [0, *neighbours(0, count)]
    )
    offered, sums, values = [each.vouch(Masks().public_key) for each in others], Sums(MESSAGE), np.ones(1000)

    def agree():
        masks = Masks()
        own.vouch(masks.public_key)
        masks.agree(0, own.accept(offered))
        return masks

    masks = agree()
    rounds = best_seconds(
        lambda: [masks.cover(sums.encode({"values": values})) for _ in range(50)], 9, time.process_time
    )
    return best_seconds(agree, 9, time.process_time), rounds / 50


def main():
    compute_inline()
    logging.getLogger("mpfl").setLevel(logging.ERROR)  # players warn of the runs without masks
    rows, targets = [], []
    with tempfile.TemporaryDirectory() as scratch:
        for name, game, method, settings in cases():
            federation = Federation(Path(scratch, name), game)
            pairs = [
                [timed(federation, method, settings, masked=each) for each in (False, True)] for _ in range(REPEATS)
            ]
            plain, masked = (min(timings, key=lambda timing: timing[0]) for timings in zip(*pairs, strict=True))
            sent = masked[2].transport["payload_bytes_up"], masked[2].transport["mask_bytes"]
            rows.append((name, masked[2].rounds, f"{plain[0]:.2f}", f"{masked[0]:.2f}", f"{sum(sent) / sent[0]:.1f}"))
            targets.append(Target(f"Time with masks, to without: {name}", masked[0] / plain[0], at_most=1.25))
            targets.append(Target(f"Exchanges added: {name}", masked[1] - plain[1], at_most=0))
        costs = {count: one_players_cost(Path(scratch, str(count)), count) for count in PLAYERS}
    print_table("A whole run", ["Game", "Rounds", "CPU s", "With masks", "Bytes up, to unmasked"], rows)
    rows = [(n, len(neighbours(0, n)), f"{1e3 * keys:.1f}", f"{1e3 * each:.2f}") for n, (keys, each) in costs.items()]
    print_table("One player's cost", ["Players", "Neighbours", "Keys, ms", "1,000 float64, ms"], rows)
    growth = 1.1 * math.log(PLAYERS[-1]) / math.log(PLAYERS[0])  # a tenth for the timings' scatter
    for what, few, many in zip(("keys", "a message"), costs[PLAYERS[0]], costs[PLAYERS[-1]], strict=True):
        targets.append(
            Target(f"Cost of {what} with {PLAYERS[-1]} players, to {PLAYERS[0]}", many / few, at_most=growth)
        )
    return report("Masking", targets)


if __name__ == "__main__":
    sys.exit(main())
