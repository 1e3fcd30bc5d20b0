"""What both ends of a federation's streams agree on."""

import re

from mpfl.errors import InputError
from mpfl.validation import MOST_SECONDS, require_positive

PROTOCOL = 2  # to be raised with any change to wire.proto, to a payload, or to what a compressor decodes
SERVICE, METHOD = "mpfl.Federation", "Play"
DEFAULT_ADDRESS = "127.0.0.1:7361"
DEFAULT_TIMEOUT = 600.0
DEFAULT_DAYS = 365
MOST_PLAYERS = 2_000  # each holds a stream, and with it a thread of the coordinator
LARGEST_MESSAGE = 2**31 - 1  # protobuf's own limit

KEEPALIVE = [
    # A peer that vanished without closing its connection is given up after 40 seconds.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
]


def split_address(address: str) -> tuple[str, int]:
    """The host and port of `HOST:PORT`."""
    found = re.fullmatch(r"([\w.-]+|\[[\da-fA-F:.]+\]):(\d{1,5})", address, re.ASCII)
    if not found or int(found[2]) > 65535:
        raise InputError(f"an address is written HOST:PORT, such as {DEFAULT_ADDRESS}, not {address!r}")
    return found[1], int(found[2])


def require_timeout(timeout: float) -> None:
    require_positive("the timeout", timeout, MOST_SECONDS, "number of seconds")
