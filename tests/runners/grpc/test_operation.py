"""Metrics, the limit on open files, and clocks."""

import resource
import urllib.request
from datetime import datetime, timedelta

import pytest
from prometheus_client.parser import text_string_to_metric_families

import mpfl
from mpfl.runners.grpc import certificates
from tests.runners.grpc.federation import PATIENCE
from tests.runners.grpc.games import NAMES, trio


def fetch(address, path):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}{path}") as page:
        return page.read().decode()


def test_metrics_and_health_are_served_only_where_asked(federate):
    def scrape():
        families = text_string_to_metric_families(fetch(coordinator.metrics_address, "/metrics"))
        return {family.name: family.samples[0].value for family in families}

    federation, method = federate(trio()), mpfl.pearl_sgd(0.05, 5)
    with federation.coordinator(method) as coordinator:
        assert coordinator.metrics_address is None
    with federation.coordinator(method, metrics="127.0.0.1:0", tol=None, max_rounds=4) as coordinator:
        assert fetch(coordinator.metrics_address, "/health") == "ok\n"
        assert scrape().items() >= {"mpfl_players": 3, "mpfl_players_connected": 0, "mpfl_rounds": 0}.items()
        for name in NAMES:
            federation.join(name)
        result = coordinator.run()
        expected = {"mpfl_players_connected": 3, "mpfl_rounds": 4, "mpfl_bits": result.history["bits"][-1]}
        assert scrape().items() >= (expected | {"mpfl_refusals": 0}).items()
        with pytest.raises(mpfl.InputError, match="cannot serve metrics"):
            federate(trio()).coordinator(metrics=coordinator.metrics_address)


def test_the_limit_on_open_files_is_raised_or_named(federate, monkeypatch):
    federation, before = federate(trio()), resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (250, before[1]))
        with federation.coordinator():
            assert resource.getrlimit(resource.RLIMIT_NOFILE) == (262, before[1])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (100, 200))
    with pytest.raises(mpfl.InputError, match="3 players need 259 open files, and this process may have 200"):
        federation.coordinator()


@pytest.mark.parametrize(
    ("days", "fault"), [(-2, "a clock is wrong: this machine's reads"), (4000, "clock is right at")]
)
def test_a_wrong_clock_is_reported_as_that(days, fault, federate, monkeypatch):
    class Wrong(datetime):
        @classmethod
        def now(cls, zone=None):
            return datetime.now(zone) + timedelta(days)

    federation = federate(trio())
    monkeypatch.setattr(certificates, "datetime", Wrong)
    with pytest.raises(mpfl.InputError, match=fault):
        federation.coordinator()
    with pytest.raises(mpfl.InputError, match=fault):
        federation.join("alder").result(PATIENCE)
