"""Who is let in, and which messages are accepted."""

import shutil
import socket
import stat
import threading
from datetime import UTC, datetime, timedelta

import grpc
import numpy as np
import pytest
from cryptography import x509

import mpfl
from mpfl.runners.grpc import certificates, settings
from mpfl.runners.grpc.authority import Authority
from mpfl.runners.grpc.hub import PlayerMissing
from mpfl.runners.grpc.identity import Identity, request_certificate
from mpfl.runners.remote import wire_pb2 as wire
from mpfl.runners.remote.schema import ProtocolError
from tests.runners.grpc.federation import PATIENCE, enrol, in_thread
from tests.runners.grpc.games import NAMES, assert_same_run, trio

METHOD = mpfl.c_pearl_svrg(0.05, 5, 4, mpfl.RandK(2))
FEW = {"tol": None, "max_rounds": 12}


@pytest.fixture(scope="module")
def undisturbed():
    return mpfl.solve(trio(), METHOD, **FEW)


def knock(federation, key=None, certificate=None, first=b""):
    """The error that a bare client gets, which makes none of a player's own checks."""
    root = (federation.authority.folder / "authority.crt").read_bytes()
    options = [("grpc.default_authority", certificates.COORDINATOR_NAME), ("grpc.enable_http_proxy", 0)]
    credentials = grpc.ssl_channel_credentials(root, key, certificate)
    with (
        grpc.secure_channel(federation.address, credentials, options) as channel,
        pytest.raises(grpc.RpcError) as error,
    ):
        next(channel.stream_stream("/mpfl.Federation/Play")(iter([first]), timeout=PATIENCE))
    return error.value


def files_of(folder):
    return (folder / "player.key").read_bytes(), (folder / "player.crt").read_bytes()


def expire(federation, name):
    """Replace a player's certificate by one that differs only in having expired."""
    authority, identity = federation.authority, Identity(federation.folder / name)
    signer, old = certificates.read_key(authority.folder / "authority.key"), identity.certificate
    yesterday, extensions = datetime.now(UTC) - timedelta(1), [extension.value for extension in old.extensions]
    expired = certificates.issue(old.subject, old.public_key(), old.issuer, signer, yesterday, *extensions)
    authority._entry(name).write_bytes(certificates.pem(expired))
    (identity.folder / "player.crt").write_bytes(certificates.pem(expired, authority.certificate))


def test_connections_without_a_valid_certificate_do_not_disturb_a_run(federate, tmp_path, undisturbed):
    federation, errors = federate(trio()), {}
    authority, folder = federation.authority, federation.folder
    foreign = enrol(Authority.create(tmp_path / "other"), "birch", tmp_path / "foreign")
    stranger = enrol(authority, "dogwood", folder / "dogwood")
    replaced = shutil.copytree(folder / "birch", tmp_path / "replaced")
    enrol(authority, "birch", folder / "birch")
    enrol(authority, "elm", folder / "elm")
    expire(federation, "elm")

    def intrude(member, request):
        if request.ask.round == 5:
            errors["missing"] = knock(federation)
            errors["foreign"] = knock(federation, *files_of(foreign))
            errors["expired"] = knock(federation, *files_of(folder / "elm"))
            own = [(authority.folder / f"coordinator.{kind}").read_bytes() for kind in ("key", "crt")]
            errors["server's"] = knock(federation, *own)
            errors["stranger"] = knock(federation, *files_of(stranger))
            errors["replaced"] = knock(federation, *files_of(replaced))
            errors["twin"] = knock(federation, *files_of(folder / "cedar"))
            with socket.create_connection(settings.split_address(federation.address)) as plain:
                plain.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        return member.honest_answer(request)

    result, _ = federation.run(METHOD, players={"alder": {"tamper": intrude}}, **FEW)
    assert_same_run(result, undisturbed, 1e-12)
    assert result.transport["restarts"] == 0
    assert {kind: error.code().name for kind, error in errors.items()} == {
        **dict.fromkeys(["missing", "foreign", "expired", "server's"], "UNAVAILABLE"),  # TLS itself refuses these
        **dict.fromkeys(["stranger", "replaced"], "PERMISSION_DENIED"),
        "twin": "ALREADY_EXISTS",
    }


def test_a_player_is_told_what_is_wrong_with_its_credentials(federate, tmp_path):
    federation = federate(trio())
    foreign = enrol(Authority.create(tmp_path / "other"), "alder", tmp_path / "foreign")
    borrowed = shutil.copytree(federation.folder / "alder", tmp_path / "borrowed")
    shutil.copy(federation.folder / "birch/player.crt", borrowed)
    unsigned = tmp_path / "unsigned"
    request_certificate("alder", unsigned)
    exposed = shutil.copytree(federation.folder / "alder", tmp_path / "exposed")
    (exposed / "player.key").chmod(0o644)
    federation.authority.remove("alder")
    expire(federation, "cedar")
    faults = {
        foreign: "not the coordinator of the federation that signed",
        borrowed: "certificate of 'birch', for another key",
        unsigned: "Have the coordinator sign player.csr",
        exposed: "open to other users",
        tmp_path / "nowhere": "holds no player's key",
        federation.folder / "birch": "is that of 'birch', not of 'alder'",
        federation.folder / "cedar": "expired on",
        federation.folder / "alder": "has been removed",
    }
    with federation.coordinator():
        for folder, fault in faults.items():
            with pytest.raises(mpfl.InputError, match=fault):
                federation.join("alder", credentials=folder).result(PATIENCE)


def test_a_player_who_is_removed_during_a_run_is_dropped_and_named(federate):
    federation = federate(trio())

    def be_removed(member, request):
        if request.ask.round == 3:
            federation.authority.remove("birch")
        return member.honest_answer(request)

    with federation.coordinator(METHOD, tol=None, max_rounds=10**6) as coordinator:
        outcomes = [federation.join(name, tamper=be_removed if name == "birch" else None) for name in NAMES]
        outcomes[1].add_done_callback(lambda _: setattr(coordinator.hub, "timeout", 0.1))
        with pytest.raises(PlayerMissing, match=r"'birch'") as missing:
            coordinator.run()
        assert "birch" in missing.value.players
        with pytest.raises(mpfl.InputError, match="removed from the federation"):
            outcomes[1].result(PATIENCE)


def test_a_stolen_key_that_holds_a_stream_in_silence_gives_way_to_the_new_one(federate, tmp_path, undisturbed):
    federation, asked, released = federate(trio()), threading.Event(), threading.Event()

    def keep_silent(member, request):
        asked.set()
        released.wait(PATIENCE)
        return member.honest_answer(request)

    def replace_the_key():
        asked.wait(PATIENCE)
        federation.join("birch", credentials=enrol(federation.authority, "birch", tmp_path / "new", replace=True))

    with federation.coordinator(METHOD, **FEW) as coordinator:
        thief = federation.join("birch", tamper=keep_silent)
        federation.join("alder"), federation.join("cedar"), in_thread(replace_the_key)
        assert_same_run(coordinator.run(), undisturbed, 1e-12)
        released.set()
        with pytest.raises(mpfl.InputError, match="replaced by a newer one"):
            thief.result(PATIENCE)


def test_signing_guards_names_and_keys(tmp_path):
    authority = Authority.create(tmp_path / "coordinator")
    fingerprint = request_certificate("Zürich / west", tmp_path / "first")
    request_certificate("Zürich / west", tmp_path / "second")
    first, second, answer = tmp_path / "first/player.csr", tmp_path / "second/player.csr", tmp_path / "answer"
    with pytest.raises(mpfl.InputError, match="asks to speak as 'Zürich / west', and not as 'birch'"):
        authority.sign("birch", first, answer)
    with pytest.raises(mpfl.InputError, match="not a certificate request"):
        authority.sign("birch", tmp_path / "first/player.key", answer)
    with pytest.raises(mpfl.InputError, match="authority's own files"):
        authority.sign("Zürich / west", first, authority.folder / "authority.key")
    assert authority.sign("Zürich / west", first, answer).fingerprint == fingerprint
    with pytest.raises(mpfl.InputError, match="admitted already, with another key"):
        authority.sign("Zürich / west", second, answer)
    assert [authority.sign("Zürich / west", second, answer, replace=True)] == authority.players()
    x509.load_pem_x509_certificate(answer.read_bytes()).verify_directly_issued_by(authority.certificate)
    with pytest.raises(mpfl.InputError, match="holds an authority already"):
        Authority.create(authority.folder)
    private = [*tmp_path.rglob("*.key"), *tmp_path.rglob("*.secret")]
    assert [stat.S_IMODE(path.stat().st_mode) for path in private] == [0o600] * 6


def test_a_differing_game_or_protocol_is_refused_with_the_difference(federate):
    federation, whole = federate(trio()), trio()
    others = {
        r"shapes.birch is '\(4,\)' at the coordinator, but '\(3,\)' at the player": {"game": trio(sizes=(4, 3, 4))},
        r"observe is 'everything' at the coordinator, but 'Sum": {"game": trio(mpfl.Sum())},
        r"shared is absent at the coordinator": {"game": trio(shared=True)},
        r"players\[1\] is 'birch' at the coordinator, but 'cedar'": {"game": mpfl.Game(whole.players[::2])},
        r"terms.ridge is 0.1 at the coordinator, but 0.2 at the player": {"terms": {"ridge": 0.2}},
    }
    with federation.coordinator(terms={"ridge": 0.1}):
        for fault, options in others.items():
            with pytest.raises(mpfl.InputError, match=fault):
                federation.join("alder", **{"terms": {"ridge": 0.1}} | options).result(PATIENCE)
        older = b"\x32\x02\x08\x01"  # the greeting of release 0.1.0, less its game
        refusal = knock(federation, *files_of(federation.folder / "birch"), older)
        assert refusal.details() == "it speaks protocol version 1, and the coordinator version 2"
        assert "malformed" in knock(federation, *files_of(federation.folder / "cedar"), b"\xff").details()


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_second_coordinator_cannot_share_the_port(host, federate):
    federation = federate(trio())
    with federation.coordinator():
        federation.address = federation.address.replace("127.0.0.1", host)
        with pytest.raises(mpfl.InputError, match="it is in use"):
            federation.coordinator()


@pytest.mark.parametrize("terms", [{"ridge": np.ones(2)}, {"ridge": np.nan}, "ridge"])
def test_terms_that_cannot_be_compared_are_refused(terms, federate):
    with pytest.raises(mpfl.InputError, match="terms must be a dict of JSON values"):
        federate(trio()).coordinator(terms=terms)


def test_a_removal_in_the_middle_of_a_review_is_a_removal(federate, monkeypatch):
    federation, read = federate(trio()), certificates.read_certificate

    def removing_first(path):
        federation.authority.remove("birch")
        return read(path)

    monkeypatch.setattr(certificates, "read_certificate", removing_first)
    assert "removed" in federation.authority.objection(Identity(federation.folder / "birch").certificate)


class Garbage:
    def SerializeToString(self):
        return b"\xff\xff\xff"


def changed(reply, **fields):
    return wire.Reply(**{"number": reply.number, "payload": reply.payload, "form": reply.form} | fields)


BAD_REPLIES = {
    "it is malformed": lambda reply: Garbage(),
    "its payload has 15 bytes, and not 16": lambda reply: changed(reply, payload=reply.payload[1:]),
    "its payload has 5,000 bytes": lambda reply: changed(reply, payload=bytes(5000)),
    "more than the limit": lambda reply: changed(reply, payload=bytes(1 << 20)),
    "its values are not finite": lambda reply: changed(reply, payload=np.array([1, np.nan, 0, 0], "<f4").tobytes()),
    "it is repeated": lambda reply: changed(reply, number=reply.number - 1),
    "it is out of turn": lambda reply: changed(reply, number=reply.number + 1),
    "impossible number of oracle calls": lambda reply: changed(reply, payload=reply.payload[:8] + b"\xff" * 8),
    "reports a trouble": lambda reply: changed(reply, trouble=wire.Reply.NO_SNAPSHOT),
}


@pytest.mark.parametrize("fault", BAD_REPLIES)
def test_a_bad_message_is_refused_by_name_and_changes_nothing(fault, federate, undisturbed, caplog):
    federation = federate(trio())

    def spoil(member, request):
        reply = member.honest_answer(request)
        return BAD_REPLIES[fault](reply) if request.ask.round == 5 else reply

    def replace_the_faulty_one():
        with pytest.raises(ProtocolError, match="the coordinator refused this player"):
            federation.join("birch", tamper=spoil).result(PATIENCE)
        untouched = np.array(coordinator._server.state.replica.x)
        federation.join("birch")
        return untouched

    with federation.coordinator(METHOD, **FEW) as coordinator:
        federation.join("alder"), federation.join("cedar")
        mended = in_thread(replace_the_faulty_one)
        assert_same_run(coordinator.run(), undisturbed, 1e-12)
    before = mpfl.solve(federation.game, METHOD, tol=None, max_rounds=5)
    np.testing.assert_allclose(mended.result(PATIENCE).clip(-2.0, 0.9), np.concatenate(before.x), atol=1e-12)
    assert [record for record in caplog.messages if "player 'birch'" in record and fault in record]


@pytest.mark.parametrize(
    ("task", "payload", "fault"),
    [
        ("ask", np.full(4, np.inf), "its values are not finite"),
        ("report", np.full(4, np.nan), "its strategy is not finite"),
        ("report", np.array([0, 0, 0, 0, -1.0]), "negative or NaN"),
    ],
    ids=["open", "report", "check"],
)
def test_a_player_who_keeps_sending_nonsense_ends_the_run(task, payload, fault, federate):
    federation = federate(trio())

    def spoil(member, request):
        reply = member.honest_answer(request)
        if request.HasField(task) and not reply.trouble:
            return changed(reply, payload=payload.tobytes() + reply.payload[payload.nbytes :])
        return reply

    def come_back_again_and_again():
        while isinstance(federation.join("birch", tamper=spoil).exception(PATIENCE), ProtocolError):
            pass

    with federation.coordinator(METHOD, max_rounds=2) as coordinator:
        federation.join("alder"), federation.join("cedar"), in_thread(come_back_again_and_again)
        with pytest.raises(mpfl.MpflError, match=f"3 messages .* player 'birch': .*{fault}"):
            coordinator.run()
