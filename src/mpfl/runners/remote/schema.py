"""What each payload holds. Both ends derive it from public facts, so a payload carries no names, types or lengths."""

import zlib
from functools import cache

import numpy as np

from mpfl.errors import MpflError
from mpfl.local.work import Control, Mode
from mpfl.messages.layout import Layout
from mpfl.rounds.links import Links, Route

VALUE = np.dtype("<f8")
FINGERPRINT = np.dtype("<u8")
ANSWER = np.dtype([("gain", "<f4"), ("distance", "<f4"), ("sampled", "u1")])
"""A player's answer to the equilibrium check."""


class ProtocolError(MpflError):
    """A message that the protocol does not allow."""


class Schema:
    """The layouts of a round's parts, in the order in which they are joined, for the players of some `Links`."""

    def __init__(self, links: Links) -> None:
        self._links = links
        self.up, self.down = cache(self._up), cache(self._down)

    def longest_uplink(self) -> int:
        """The most bytes that one player sends in any round."""
        totals = (sum(np.diff(layout.offsets) for layout in self.up(Control(mode)).values()) for mode in Mode)
        return max(int(np.max(total)) for total in totals)

    def _up(self, control: Control | None) -> dict[str, Layout]:
        return {name: Layout(channel) for name, channel in self._links.up(control).items()}

    def _down(self, control: Control | None) -> dict[str, tuple[Layout, Route]]:
        return {name: (Layout(route.channel), route) for name, route in self._links.down(control).items()}


def to_bytes(values: np.ndarray | None) -> bytes:
    return b"" if values is None else np.asarray(values, VALUE).tobytes()


def from_bytes(octets: bytes, count: int, what: str) -> np.ndarray:
    if len(octets) != count * VALUE.itemsize:
        raise ProtocolError(f"{what} has {len(octets):,} bytes, and not {count * VALUE.itemsize:,}")
    return np.frombuffer(octets, VALUE).astype(np.float64)


def checksum(*vectors: np.ndarray | None, start: int = 0) -> int:
    """The CRC-32 of a replica's table, strategies and tolls."""
    for vector in vectors:
        if vector is not None:
            start = zlib.crc32(np.ascontiguousarray(vector, VALUE).data, start)
    return start
