"""What the user is told when there is no cluster. None of these starts Ray."""

import socket
import sys

import pytest

import mpfl
from mpfl.runners.ray.runner import RayRunner
from mpfl.runners.ray.tasks import map_unordered
from tests.runners.grpc.games import trio

USES = [lambda: mpfl.solve(trio(), runner="ray"), lambda: list(map_unordered(pow, 2, [1]))]


@pytest.mark.parametrize("use", USES)
def test_without_ray_it_says_how_to_install_it(use, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(mpfl.InputError, match=r"pip install 'mpfl\[ray\]'"):
        use()


class Unconnected:
    def is_initialized(self):
        return False


@pytest.mark.parametrize("use", USES)
def test_without_a_cluster_it_says_how_to_start_one(use, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", Unconnected())
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with pytest.raises(mpfl.InputError, match=r"ray start --head.*RAY_ADDRESS"):
        use()


def test_an_address_where_nothing_listens_is_refused_at_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", Unconnected())
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(mpfl.InputError, match=r"cannot reach a Ray cluster at 127\.0\.0\.1:\d+: .*refused"):
            mpfl.solve(trio(), runner=RayRunner(address=f"127.0.0.1:{reserved.getsockname()[1]}"))


def test_a_cluster_of_another_version_is_a_plain_error(monkeypatch):
    class Mismatched(Unconnected):
        def init(self, **_):
            raise RuntimeError("Version mismatch: The cluster was started with:\n    Ray: 2.50.0")

    monkeypatch.setitem(sys.modules, "ray", Mismatched())
    with pytest.raises(mpfl.InputError, match=r"at auto: Version mismatch: .* Ray: 2\.50\.0"):
        mpfl.solve(trio(), runner=RayRunner(address="auto"))


@pytest.mark.parametrize("settings", [{"workers": 0}, {"num_cpus": -1}, {"timeout": 0}])
def test_impossible_settings_are_refused(settings):
    with pytest.raises(mpfl.InputError, match=next(iter(settings))):
        RayRunner(**settings)
