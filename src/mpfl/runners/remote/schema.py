"""Messages and announcements as bytes.

A payload is its entries one after another. A form, in JSON, gives their names, types and lengths, and is sent only
when it changes.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np

from mpfl import hashing
from mpfl.errors import MpflError
from mpfl.messages.channel import Channel
from mpfl.messages.layout import Layout
from mpfl.messages.message import (
    Announcement,
    Compressed,
    Message,
    PerPlayer,
    Relayed,
    Sliced,
    Summed,
    is_float,
    offsets,
    widened,
)

VALUE = np.dtype("<f8")
FINGERPRINT = np.dtype("<u8")
_TYPES = {"bool", "bfloat16", "float16", "float32", "float64"} | {
    f"{u}int{8 << n}" for u in ("", "u") for n in range(4)
}


class ProtocolError(MpflError):
    """A message that the protocol does not allow."""


class Layouts:
    """Of the `Compressed` messages of some players, and of all. They are worked out only if there are any."""

    def __init__(self, channels: Callable[[], tuple[Channel, Channel]]) -> None:
        self._channels = channels

    @cached_property
    def own(self) -> Layout:
        return Layout(self._channels()[0])

    @cached_property
    def everyone(self) -> Layout:
        return Layout(self._channels()[1])


class Uplink:
    """How the replies of `sites`, each a range of players, hold some messages."""

    def __init__(self, messages: Mapping[str, Message], sites: Sequence[range], layouts: Layouts) -> None:
        self.messages, self._sites, self._layouts = messages, sites, layouts
        sizes = np.array([self._sizes(message) for message in messages.values()], int).reshape(-1, len(sites))
        self._ends: list[list[int]] = np.cumsum([np.zeros(len(sites), int), *sizes], axis=0).T.tolist()
        self.lengths = [ends[-1] for ends in self._ends]
        """The bytes of each site's payload."""
        self.counted_bytes = int(sizes[[getattr(each, "counted", True) for each in messages.values()]].sum())

    @cached_property
    def forms(self) -> list[str]:
        """What each site is told."""
        return [json.dumps([_form_entry(*each, site) for each in self.messages.items()]) for site in self._sites]

    def pack(self, message: Message, value: Any) -> bytes:
        """The one site's piece of a message."""
        if isinstance(message, Compressed):
            return self._layouts.own.pack(value)
        return np.asarray(value, message.dtype).tobytes()

    def pieces(self, payloads: Sequence[bytes]) -> dict[str, list[bytes]]:
        """Each message's bytes from each site, of payloads that have the right lengths."""
        return {
            name: [payload[ends[place] : ends[place + 1]] for payload, ends in zip(payloads, self._ends, strict=True)]
            for place, name in enumerate(self.messages)
        }

    def unpack(self, message: Message, pieces: list[bytes]) -> Any:
        """The sum of a message's pieces, or all of them joined."""
        if isinstance(message, Compressed):
            return self._layouts.own.unpack(b"".join(pieces))
        if isinstance(message, Summed):
            rows = widened(np.frombuffer(b"".join(pieces), message.dtype)).reshape(len(pieces), *message.shape)
            return np.asarray(rows.sum(0, rows.dtype))
        return widened(np.frombuffer(b"".join(pieces), message.dtype))

    def undefined(self, message: Message, value: Any, pieces: list[bytes], seed: Any, round: int) -> list[int]:
        """The sites whose pieces of a message with this `value` are not finite."""
        if isinstance(message, Compressed):
            players = self._layouts.own.not_finite(value, seed, round)
            return _sites_of(self._sites, players)
        if not is_float(message.dtype) or np.isfinite(value).all():
            return []
        return [site for site, each in enumerate(pieces) if not np.isfinite(np.frombuffer(each, message.dtype)).all()]

    def _sizes(self, message: Message) -> list[int]:
        if isinstance(message, Summed):
            return [math.prod(message.shape) * _type(message.dtype).itemsize] * len(self._sites)
        if isinstance(message, Compressed):
            starts = self._layouts.own.offsets
        else:
            starts = (offsets(message.lengths, self._sites[-1].stop) * _type(message.dtype).itemsize).tolist()
        return [starts[site.stop] - starts[site.start] for site in self._sites]


def _form_entry(name: str, message: Message, site: range) -> list[Any]:
    if isinstance(message, Compressed):
        return [name, "compressed"]
    if isinstance(message, Summed):
        return [name, "summed", _type(message.dtype).name, list(map(int, message.shape)), message.finite, message.scale]
    return [name, "per player", _type(message.dtype).name, _own_lengths(message.lengths, site), message.finite]


def read_messages(form: str) -> dict[str, Message]:
    """The inverse of `Uplink.forms`."""

    def message(kind: str, dtype: str = "", sizes: Any = None, finite: bool = True, scale: Any = None) -> Message:
        if kind == "compressed":
            return Compressed()
        if kind == "summed":
            if scale is not None and not 1e-250 < scale < 1e250:
                raise ValueError(f"{scale} is no scale")
            return Summed(tuple(map(int, sizes)), _type(dtype).name, finite, scale=scale)
        return PerPlayer(np.array(sizes, int), _type(dtype).name, finite)

    try:
        return {str(name): message(*rest) for name, *rest in json.loads(form)}
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ProtocolError(f"the coordinator asked for malformed messages ({error})") from None


def write_announcement(
    announcement: Announcement, sites: Sequence[range], layouts: Layouts | None = None
) -> list[tuple[list[Any], bytes]]:
    """For each site, the form as JSON values, and the payload."""
    forms: list[list[Any]] = [[] for _ in sites]
    payloads: list[list[bytes]] = [[] for _ in sites]
    for name, entry in announcement.items():
        if isinstance(entry, Relayed):
            assert layouts is not None
            packed, starts = layouts.own.pack(entry.encoded) if entry.to_everyone else b"", layouts.own.offsets
            entries = [[name, "relayed", entry.message, entry.to_everyone]] * len(sites)
            pieces = [packed[: starts[site.start]] + packed[starts[site.stop] :] for site in sites]
        elif isinstance(entry, Sliced):
            kind = _type(entry.values.dtype).name
            entries = [[name, "sliced", kind, _own_lengths(entry.lengths, site)] for site in sites]
            pieces = [piece.tobytes() for piece in _slices(entry, sites)]
        else:
            array = np.asarray(entry)
            entries = [[name, "array", _type(array.dtype).name, list(array.shape)]] * len(sites)
            pieces = [array.tobytes()] * len(sites)
        for form, payload, own, piece in zip(forms, payloads, entries, pieces, strict=True):
            form.append(own)
            payload.append(piece)
    return [(form, b"".join(payload)) for form, payload in zip(forms, payloads, strict=True)]


def read_announcement(
    form: Any, payload: bytes, site: range, layouts: Layouts | None = None, sent: Mapping[str, bytes] | None = None
) -> Announcement:
    """The inverse of `write_announcement`. `sent` has the site's own messages of this round."""
    announcement: Announcement = {}
    start = 0

    def take(count: int) -> bytes:
        nonlocal start
        if not 0 <= count <= len(payload) - start:
            raise ValueError("it is shorter than its form")
        start += count
        return payload[start - count : start]

    def array(kind: str, count: int) -> np.ndarray:
        return np.frombuffer(take(count * _type(kind).itemsize), kind)

    try:
        for name, kind, detail, sizes in form:
            if kind == "array":
                announcement[name] = array(detail, math.prod(sizes)).reshape(sizes)
            elif kind == "sliced":
                lengths = np.array(sizes, int)
                announcement[name] = Sliced(array(detail, int(offsets(lengths, len(site))[-1])), lengths)
            elif layouts is None or sent is None:
                raise ValueError(f"an entry is {kind!r}")
            elif sizes:
                layout, own = layouts.everyone, sent[detail]
                others, place = take(layout.offsets[-1] - len(own)), layout.offsets[site.start]
                announcement[name] = Relayed(detail, True, layout.unpack(others[:place] + own + others[place:]))
            else:
                announcement[name] = Relayed(detail, False, layouts.own.unpack(sent[detail]))
        if start < len(payload):
            raise ValueError("it is longer than its form")
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise ProtocolError(f"it is malformed: {error}") from None
    return announcement


def checksums(replica: Announcement, sites: Sequence[range]) -> list[int]:
    """What each site's copy of a replica must add up to."""
    common = hashing.checksum(entry for entry in replica.values() if not isinstance(entry, Sliced))
    sliced = [_slices(entry, sites) for entry in replica.values() if isinstance(entry, Sliced)]
    return [(common + hashing.checksum(each[site] for each in sliced)) % 2**32 for site in range(len(sites))]


def _sites_of(sites: Sequence[range], players: Sequence[int] | np.ndarray) -> list[int]:
    if not len(players):
        return []
    return np.unique(np.searchsorted([site.stop for site in sites], players, side="right")).tolist()


def _slices(entry: Sliced, sites: Sequence[range]) -> list[np.ndarray]:
    values, starts = np.asarray(entry.values), offsets(entry.lengths, sites[-1].stop)
    return [values[starts[site.start] : starts[site.stop]] for site in sites]


def _own_lengths(lengths: int | np.ndarray, site: range) -> int | list[int]:
    if np.ndim(lengths) == 0:
        return int(lengths)
    own = np.asarray(lengths)[site.start : site.stop]
    return int(own[0]) if len(own) == 1 or (own == own[0]).all() else own.tolist()


@cache
def _type(dtype: Any) -> np.dtype:
    if (name := dtype if dtype in _TYPES else getattr(dtype, "name", None)) not in _TYPES:
        raise ValueError(f"{dtype!r} is not a type that can be sent")
    return np.dtype(name)


def to_bytes(values: np.ndarray) -> bytes:
    return np.asarray(values, VALUE).tobytes()


def from_bytes(octets: bytes, count: int, what: str) -> np.ndarray:
    if len(octets) != count * VALUE.itemsize:
        raise ProtocolError(f"{what} has {len(octets):,} bytes, and not {count * VALUE.itemsize:,}")
    return np.frombuffer(octets, VALUE).astype(np.float64)
