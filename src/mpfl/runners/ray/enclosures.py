"""An actor's states and reports, which travel beside its messages, as arrays in Ray's object store.

Inside a message they would be copied several times at the driver, and be limited to 2 GiB.
"""

import io
from collections.abc import Collection, Sequence
from typing import Protocol

import numpy as np

from mpfl.messages.message import Values
from mpfl.rounds.server import Server
from mpfl.runners.remote.exchange import Transport
from mpfl.runners.remote.players import RemotePlayers
from mpfl.snapshot import Snapshot, nest, part
from mpfl.storage.archive import read_archive, write_archive


class Enclosure:
    """The `Stores` of an actor, which keeps nothing itself, since it may be replaced on another node."""

    def __init__(self) -> None:
        self.arrays: Values = {}
        """What came with the request, and then what goes with the reply."""

    def save(self, run: int, mark: int, snapshot: Snapshot, keep: Collection[int]) -> None:
        write_archive(file := io.BytesIO(), snapshot)
        self.arrays = {"state": np.frombuffer(file.getbuffer(), np.uint8)}

    def load(self, run: int, mark: int) -> Snapshot:
        return read_archive(io.BytesIO(self.arrays.pop("state", b"")))

    def keep_report(self, run: int, report: Snapshot) -> None:
        self.arrays = dict(report)
        if "deviations" in report and np.array_equal(report["deviations"], report["x"]):  # as when all are content
            self.arrays["deviations"] = report["x"]  # which is then stored once


class EnclosingTransport(Transport, Protocol):
    outgoing: dict[int, Values]
    """What is to go with each site's next request."""
    incoming: dict[int, Values]
    """What came with each site's last reply."""


class EnclosingPlayers(RemotePlayers):
    """The driver's half."""

    def __init__(self, server: Server, sites: Sequence[range], transport: EnclosingTransport) -> None:
        super().__init__(server, sites, transport, reports=False)
        self._transport = transport

    def report(self) -> Values:
        super().report()
        reports = self._taken()
        return {name: np.concatenate([each[name] for each in reports]) for name in reports[0]}

    def snapshot(self) -> Snapshot:
        snapshot = super().snapshot()
        return snapshot | nest("states", {str(site): each["state"] for site, each in enumerate(self._taken())})

    def restore(self, snapshot: Snapshot) -> None:
        self._transport.outgoing = {int(site): {"state": state} for site, state in part(snapshot, "states").items()}
        super().restore(snapshot)

    def _taken(self) -> list[Values]:
        taken = [self._transport.incoming.pop(site) for site in range(len(self._sites))]
        self._exchanges.counts["other_bytes"] += sum(array.nbytes for each in taken for array in each.values())
        return taken
