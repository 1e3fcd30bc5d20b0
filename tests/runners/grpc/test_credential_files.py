"""Making credentials never costs anyone a file."""

import pytest

from mpfl import InputError
from mpfl.runners.grpc import Authority, request_certificate


@pytest.fixture
def authority(tmp_path):
    authority = Authority.create(tmp_path / "coordinator")
    for name in ("north", "south"):
        request_certificate(name, tmp_path / name)
        authority.sign(name, tmp_path / name / "player.csr", tmp_path / name / "player.crt")
    return authority


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_signing_replaces_only_that_players_certificate(authority, tmp_path):
    own = tmp_path / "north" / "player.crt"
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "bundle.pem").write_bytes(own.read_bytes() + (tmp_path / "north" / "player.key").read_bytes())
    before = contents(tmp_path)
    for path in before.keys() - {own}:
        with pytest.raises(InputError, match=path.name):
            authority.sign("north", tmp_path / "north" / "player.csr", path)
    assert contents(tmp_path) == before
    authority.sign("north", tmp_path / "north" / "player.csr", own)
    assert own.read_bytes() != before[own]


@pytest.mark.parametrize("name", ["authority.key", "coordinator.key", "coordinator.crt", "player.csr"])
def test_a_file_in_the_way_is_kept(name, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=name):
        request_certificate("north", tmp_path) if name == "player.csr" else Authority.create(tmp_path)
    assert contents(tmp_path) == {tmp_path / name: b"mine"}
