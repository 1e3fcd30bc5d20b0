"""A site in another process than the coordinator: it answers numbered requests."""

import hmac
import io
import logging

import numpy as np

from mpfl.local.work import Control
from mpfl.rounds.links import CONTROL_BYTES, Parts
from mpfl.rounds.site import Site
from mpfl.runners.remote import wire_pb2 as wire
from mpfl.runners.remote.schema import ANSWER, FINGERPRINT, ProtocolError, Schema, checksum, from_bytes, to_bytes
from mpfl.runners.remote.turn import Turn
from mpfl.storage.archive import Damaged, Shelves, read_archive, write_archive

_log = logging.getLogger(__name__)


class Worker:
    """Answers for a site whose players stand next to each other in the roster. Use it with float64 enabled.

    Args:
        site: The players.
        shelves: Where the site keeps its snapshots. Without any, it hands them to the coordinator.
        secret: Keys the fingerprints, so that the coordinator cannot test guesses of the data against them.
    """

    def __init__(self, site: Site, shelves: Shelves | None = None, secret: bytes = b"") -> None:
        self.site, self._shelves, self._secret = site, shelves, secret
        roster, links = site.roster, site.setup.links
        self._schema, self._size = Schema(links), int(roster.sizes[links.increments.players].sum())
        width = roster.dimension if links.view.complete else links.table.partition.widths[0]
        self._table_shape = len(links.table.players), width
        self._turn = Turn(site, self._schema) if site.method.traceable else None
        self._last: wire.Reply | None = None
        self._begun = False
        self._control: Control | None = None
        self._proposed: tuple[int, bytes] | None = None
        """The round that awaits its downlink, and the increments that the site sent in it."""

    def answer(self, request: wire.Request) -> wire.Reply:
        task, last = request.WhichOneof("task"), self._last
        if task != "identify":
            if last is not None and request.number == last.number:
                return last
            if last is None or request.number != last.number + 1:
                return wire.Reply(number=request.number, trouble=wire.Reply.STATE_LOST)
        with np.errstate(all="ignore"):
            self._last = self._do(task, request)
        self._last.number = request.number
        return self._last

    def _do(self, task: str | None, request: wire.Request) -> wire.Reply:
        match task:
            case "identify":
                return self._identify()
            case "open":
                given = request.open.HasField("start")
                start = from_bytes(request.open.start, self._size, "the start") if given else None
                return wire.Reply(payload=to_bytes(self.site.opening(start)))
            case "begin":
                self.site.begin(*self._read_replica(request.begin))
                self._begun = True
                return wire.Reply()
            case "restore":
                return self._restore(request.restore)
        if not self._begun:
            raise ProtocolError(f"the coordinator asked to {task} before the run began")
        downlink = self._bring_up_to_date(request)
        if task == "propose":
            return self._propose(request.propose, downlink, request.checksum)
        if self._checksum() != request.checksum:
            return wire.Reply(trouble=wire.Reply.DRIFTED)
        match task:
            case "check":
                answers = np.rec.fromarrays(list(self.site.deviations()), dtype=ANSWER)
                return wire.Reply(payload=answers.tobytes())
            case "report":
                return wire.Reply(payload=to_bytes(self.site.strategies()))
            case "save":
                return self._save(request.save)
        raise ProtocolError("the coordinator sent a request without a known task")

    def _identify(self) -> wire.Reply:
        self._begun, self._control, self._proposed = False, None, None
        plain = self.site.fingerprints().astype(FINGERPRINT)
        keyed = [hmac.digest(self._secret, each.tobytes(), "sha256")[: FINGERPRINT.itemsize] for each in plain]
        return wire.Reply(payload=b"".join(keyed))

    def _bring_up_to_date(self, request: wire.Request) -> Parts | None:
        """Apply the request's downlink, or return it if the proposal that follows can apply it on the way."""
        if request.HasField("downlink") != (self._proposed is not None):
            raise ProtocolError("the coordinator sent a downlink out of turn, or left one out")
        if self._proposed is not None:
            (round, own), self._proposed = self._proposed, None
            downlink = self._read_downlink(request.downlink, own)
            if self._turn is not None and request.propose.round == round + 1:
                return downlink
            self.site.commit(round, self._control, downlink)
        if request.HasField("replica"):
            _log.warning("the replica had drifted, and is replaced by the coordinator's")
            x, table = self._read_replica(request.replica)
            priced = self.site.setup.links.priced
            tolls = from_bytes(request.replica.tolls, self._size, "the tolls") if priced else None
            self.site.state = self.site.state._replace(x=x, table=table, tolls=tolls)
        return None

    def _checksum(self) -> int:
        state = self.site.state
        return checksum(state.table, state.x, state.tolls)

    def _read_downlink(self, payload: bytes, own: bytes) -> Parts:
        start, downlink = 0, {}
        if self.site.method.server is not None:
            self._control, start = _read_control(payload[:CONTROL_BYTES]), CONTROL_BYTES
        parts = self._schema.down(self._control)
        lengths = [layout.offsets[-1] - (len(own) if route.echo else 0) for layout, route in parts.values()]
        if len(payload) != start + sum(lengths):
            raise ProtocolError(f"a downlink has {len(payload):,} bytes, and not {start + sum(lengths):,}")
        for (name, (layout, route)), length in zip(parts.items(), lengths, strict=True):
            octets, start = payload[start : start + length], start + length
            if route.echo:
                place = layout.offsets[self.site.setup.links.increments.players[0]] if route.broadcast else 0
                octets = octets[:place] + own + octets[place:]
            downlink[name] = layout.unpack(octets)
        return downlink

    def _propose(self, task: wire.Propose, downlink: Parts | None, expected: int) -> wire.Reply:
        if task.control:
            self._control = _read_control(task.control)
        site, before = self.site, self.site.state
        if self._turn is None:
            (uplink, calls), found = site.propose(task.round, self._control), self._checksum()
        else:
            uplink, calls, found = self._turn(task.round, downlink)
        if found != expected:  # a proposal changes nothing of the replica, and only these of the rest
            site.state = site.state._replace(unsent=before.unsent, memories=before.memories)
            return wire.Reply(trouble=wire.Reply.DRIFTED)
        layouts, seed = self._schema.up(self._control), self.site.setup.public_seed
        packed = {name: layout.pack(uplink[name]) for name, layout in layouts.items()}
        undefined = any(layout.not_finite(uplink[name], seed, task.round) for name, layout in layouts.items())
        self._proposed = task.round, packed.get("increments", b"")
        return wire.Reply(payload=b"".join(packed.values()), oracle_calls=calls, undefined=undefined)

    def _save(self, task: wire.Save) -> wire.Reply:
        if self._shelves is None:
            write_archive(file := io.BytesIO(), self.site.snapshot())
            return wire.Reply(payload=file.getvalue())
        shelf = self._shelves.of(task.run)
        shelf.write(task.mark, self.site.snapshot())
        shelf.keep_only({task.mark, *task.keep})
        self._shelves.forget_oldest(task.run)
        return wire.Reply()

    def _restore(self, task: wire.Restore) -> wire.Reply:
        shelves = self._shelves
        try:
            snapshot = read_archive(io.BytesIO(task.state)) if shelves is None else shelves.of(task.run).read(task.mark)
        except Damaged as fault:
            _log.warning("%s", fault)
            return wire.Reply(trouble=wire.Reply.NO_SNAPSHOT)
        self.site.restore(snapshot)
        self._begun = True
        return wire.Reply()

    def _read_replica(self, replica: wire.Replica) -> tuple[np.ndarray, np.ndarray]:
        rows, width = self._table_shape
        table = from_bytes(replica.table, rows * width, "the table").reshape(rows, width)
        return from_bytes(replica.x, self._size, "the strategy"), table


def _read_control(octets: bytes) -> Control:
    if len(octets) != CONTROL_BYTES or Control.from_bytes(octets).step_bits > 32:
        raise ProtocolError("the coordinator sent a malformed control")
    return Control.from_bytes(octets)
