"""Prometheus metrics and a health check for a coordinator, over plain HTTP. They name no player."""

import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from mpfl.errors import InputError
from mpfl.runners.grpc.settings import split_address

_GAUGES = {
    "players": "The players in the game",
    "players_connected": "The players who are connected",
    "rounds": "The rounds done. It falls when the run goes back to a checkpoint",
    "bits": "The bits of those rounds, up and down",
    "residual": "The last round's residual",
    "last_round_timestamp_seconds": "When the last round ended",
    "start_timestamp_seconds": "When the coordinator started",
}
_COUNTERS = {
    "restarts": "Players that came back without their state",
    "refusals": "Messages that were refused",
    "resynchronisations": "Replicas that were replaced",
}

_log = logging.getLogger(__name__)


class _Readings(Collector):
    def __init__(self, read: Callable[[], Mapping[str, float]]) -> None:
        self._read, self._started = read, time.time()

    def collect(self) -> Iterator[Any]:
        values = {"start_timestamp_seconds": self._started, **self._read()}
        for family, meanings in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            yield from (family(f"mpfl_{name}", text, values[name]) for name, text in meanings.items() if name in values)


@contextmanager
def monitoring(address: str, read: Callable[[], Mapping[str, float]]) -> Iterator[str]:
    """Answer `/metrics` and `/health` while the block lasts. Gives the address that it listens on."""
    registry = CollectorRegistry()
    registry.register(_Readings(read))

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            pages = {"/metrics": lambda: generate_latest(registry), "/health": lambda: b"ok\n"}
            if (page := pages.get(self.path.partition("?")[0])) is None:
                self.send_error(404)
                return
            self.send_response(200)
            self.send_header("Content-Type", CONTENT_TYPE_LATEST)
            self.end_headers()
            self.wfile.write(page())

        def log_message(self, format: str, *arguments: Any) -> None:
            """Requests are not logged."""

    host, port = split_address(address)

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET

    try:
        server = Server((host.strip("[]"), port), Handler)
    except (OSError, UnicodeError):
        raise InputError(
            f"cannot serve metrics on {address}: it is in use, or not an address of this machine"
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        _log.info("metrics are at http://%s/metrics", address := f"{host}:{server.server_address[1]}")
        try:
            yield address
        finally:
            server.shutdown()
