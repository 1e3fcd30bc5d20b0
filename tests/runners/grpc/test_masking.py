"""What the coordinator of a game on a total receives, stores and can make a player do."""

import json
import logging
import shutil
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import chisquare

import mpfl
from mpfl.messages.masks import MaskError, Masks
from mpfl.runners.grpc.identity import Identity, request_certificate
from mpfl.runners.grpc.peers import Peers
from mpfl.runners.remote import wire_pb2 as wire
from mpfl.runners.remote.masked import MaskedPlayers
from tests.rounds.strategies import OnSums, on_sums
from tests.rounds.test_protocol import NOISY
from tests.runners.grpc.federation import PATIENCE, Dismissed, enrol, in_thread, pooled, tap
from tests.runners.grpc.games import NAMES, assert_same_run, trio

FEW = {"tol": None, "max_rounds": 12}
PLAIN = mpfl.pearl_sgd(0.05, 5, 4)


def recording_masks(monkeypatch):
    """The first words of each mask that is drawn, and the plain messages under them."""
    drawn, cover = [], Masks.cover

    def recorded(masks, words):
        covered = cover(masks, words)
        drawn.append((np.frombuffer(covered, np.uint64) - words)[:2].tobytes())
        return covered

    monkeypatch.setattr(Masks, "cover", recorded)
    return drawn


def assert_private(federation, monkeypatch, caplog):
    """Pause and resume the default method, and go through all that the coordinator has received, logged and saved."""
    caplog.set_level(logging.DEBUG, "mpfl")
    game, home = federation.game, federation.folder / "coordinator"
    messages, masks = tap(monkeypatch), recording_masks(monkeypatch)
    settings = {"checkpoint": home / "checkpoints", "checkpoint_seconds": 0}
    federation.run(max_rounds=2, **settings)
    result, outcomes = federation.run(**settings)
    mpfl.save_result(result, home / "out")

    local = mpfl.solve(game)
    assert (result.converged, result.x, result.check, result.duals) == (True, None, None, None)
    scale = max(1.0, np.abs(local.total).max())
    np.testing.assert_allclose(result.total, local.total, atol=1e-6 * scale)
    for outcome, x in zip(outcomes, local.x, strict=True):
        np.testing.assert_allclose(outcome.x, x, atol=1e-6 * max(1.0, np.abs(x).max()))
        assert (outcome.result.names, outcome.result.check.passed) == ([outcome.name], True)
    assert len(set(masks)) == len(masks)

    replies = [wire.Reply.FromString(octets) for _, direction, octets in messages if direction == "up"]
    masked = [reply.payload for reply in replies if reply.payload and not reply.HasField("peer")]
    assert len(masked) == len(masks)
    assert not any(reply.undefined or reply.form.strip("[]") or reply.reason for reply in replies)
    octets = [np.frombuffer(payload, np.uint8) for payload in masked]
    singly = [chisquare(np.bincount(each >> 6, minlength=4)).pvalue for each in octets]
    assert min(singly) > 1e-9 / len(singly)
    by_place = np.concatenate(octets).reshape(-1, 8).T
    assert min(chisquare(np.bincount(column, minlength=256)).pvalue for column in by_place) > 1e-9

    stored = b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())
    seen = stored + b"".join(octets for *_, octets in messages) + caplog.text.encode()
    assert np.ravel(result.total)[0].tobytes() in seen  # so the search would find a strategy too
    own = np.concatenate([np.ravel(outcome.x) for outcome in outcomes])
    telling = own[(np.abs(own - own.round(3)) > 1e-6) & ~np.isin(own, result.total)]
    assert len(telling) > 3
    assert not [value for value in telling[:200] if value.tobytes() in seen or repr(float(value))[:14].encode() in seen]
    return result, outcomes


def test_a_game_with_a_shared_limit(federate, monkeypatch, caplog):
    assert_private(federate(trio(mpfl.Sum(), shared=True)), monkeypatch, caplog)


def test_the_market_by_plant(shared_data, federate, monkeypatch, caplog):
    assert_private(federate(mpfl.games.load(shared_data / "rts_gmlc/plants.toml").game), monkeypatch, caplog)


def test_the_hospitals_and_the_recovery_of_a_patient(shared_data, federate, monkeypatch, caplog):
    game = mpfl.games.load(shared_data / "heart_disease/hospitals.toml").game
    result, outcomes = assert_private(federate(game), monkeypatch, caplog)
    site = game.players[0]

    def error_of_recovery(model):
        """At an equilibrium the rows' gradients sum to zero, and a row's is a multiple of its features."""
        with jax.enable_x64(True):
            others = (result.total - model) / 3
            gradient = jax.vmap(lambda row: jax.grad(site.loss)(model, others, row, **site.params))
            rows = np.array(gradient(site.data))
            regulariser = np.array(gradient(jax.tree.map(np.zeros_like, site.data)))[0]
        found, true = -(rows.sum(0) - rows[:20]) - regulariser, rows[:20] - regulariser
        found, true = found[:, :-1], true[:, :-1]
        return np.linalg.norm(found - true, axis=1) / np.linalg.norm(true, axis=1)

    assert error_of_recovery(outcomes[0].x).max() < 1e-2
    assert error_of_recovery(result.total / 4).min() > 1


METHODS = {
    "plain": PLAIN,
    "quantised": mpfl.c_pearl_svrg(0.05, 5, 4, mpfl.Quantize(4)),
    "strategies": mpfl.strategy_pearl_sgd(0.05, 5, 4, mpfl.Natural()),
    "transformed": NOISY,
}


@pytest.mark.parametrize("name", METHODS)
def test_a_paper_method_takes_the_same_steps_under_masks(name, federate):
    game, method = trio(mpfl.Mean()), METHODS[name]
    result, outcomes = federate(game).run(method, **FEW)
    local = mpfl.solve(game, method, **FEW)
    assert (result.x, result.oracle_calls, result.bits_down) == (None, local.oracle_calls, local.bits_down)
    np.testing.assert_allclose(pooled(result, outcomes).x, local.x, atol=1e-7)
    np.testing.assert_allclose(result.history["residual"], local.history["residual"], rtol=1e-5)


def owners():
    def loss(own, others, _, cost):
        output = own.sum(0)
        return (cost * own**2).sum() + output @ (output + others - jnp.arange(4.0, 10.0))

    return mpfl.Game(
        [
            mpfl.Player(
                loss, np.zeros((units, 6)), params={"cost": float(units)}, constraint=mpfl.Box(0, 0.6), name=name
            )
            for units, name in enumerate(NAMES, 1)
        ],
        mpfl.Sum(axis=0),
    )


def test_rand_k_keeps_the_same_entries_at_every_player_and_converges(federate):
    game = owners()
    result, outcomes = federate(game).run(mpfl.c_pearl_sgd(0.05, 3, None, mpfl.RandK(2)), tol=1e-7)
    assert (result.converged, result.x, result.bits_up) == (True, None, result.rounds * 3 * 2 * 64)
    for outcome, x in zip(outcomes, mpfl.solve(game).x, strict=True):
        np.testing.assert_allclose(outcome.x, x, atol=1e-6)


def test_the_first_order_strategy_is_masked_too(federate):
    game, method = trio(mpfl.Sum()), mpfl.accelerated(mpfl.pearl_sgd(0.05, 5))
    result, outcomes = federate(game).run(method)
    assert (result.converged, result.x) == (True, None)
    np.testing.assert_allclose(pooled(result, outcomes).x, mpfl.solve(game).x, atol=1e-6)


def test_a_learners_model_stays_with_it_even_under_reveal(federate):
    def loss(model, others, batch):
        return jnp.mean((batch @ model["shared"] + model["own"] - 1) ** 2)

    tables, model = np.random.default_rng(0).standard_normal((3, 8, 5)), {"shared": np.zeros(5), "own": np.zeros(1)}
    learners = [mpfl.Learner(loss, model, table, name=name) for table, name in zip(tables, NAMES, strict=True)]
    federation = federate(mpfl.Game(learners, mpfl.Mean()))
    result, outcomes = federation.run(max_rounds=3)
    assert result.x is None
    for outcome, trained in zip(outcomes, mpfl.solve(federation.game, max_rounds=3).x, strict=True):
        np.testing.assert_allclose(outcome.x["own"], trained["own"], atol=1e-5)
    federation.run(mpfl.train(participation=0.7), max_rounds=2, reveal=True)
    assert [entry["messages"] for entry in audited(federation) if entry.get("task") == "report"] == [["x"]]


def test_a_run_that_diverges_under_masks_says_so(federate):
    players = [mpfl.Player(lambda own, others, _: (own**4).sum(), np.full(2, 3.0), name=name) for name in NAMES]
    result, outcomes = federate(mpfl.Game(players, mpfl.Sum())).run(mpfl.pearl_sgd(1.0, 1))
    assert result.status == outcomes[0].status == "diverged"
    assert np.isfinite(outcomes[0].x).all()


def test_no_mask_is_drawn_twice_when_a_player_crashes(federate, tmp_path, monkeypatch):
    federation = federate(trio(mpfl.Sum()))
    expected, masks = pooled(*federation.run(PLAIN, **FEW)), recording_masks(monkeypatch)

    def crash(member, request):
        if request.ask.round == 7:
            raise Dismissed
        return member.honest_answer(request)

    with federation.coordinator(PLAIN, checkpoint=tmp_path / "run", checkpoint_seconds=1e9, **FEW) as coordinator:
        alder, crashed, cedar = (federation.join(name, tamper=crash if name == "birch" else None) for name in NAMES)
        birch = in_thread(lambda: crashed.exception(PATIENCE) and federation.join("birch").result(PATIENCE))
        result = coordinator.run()
    assert_same_run(pooled(result, [each.result(PATIENCE) for each in (alder, birch, cedar)]), expected)
    assert len(set(masks)) == len(masks) > 3 * (12 + 7)


def stopped(federation, method=PLAIN, players=None, **settings):
    """The coordinator's error, and each player's future."""
    with federation.coordinator(method, **FEW | settings) as coordinator:
        futures = [federation.join(name, **(players or {}).get(name, {})) for name in NAMES]
        with pytest.raises(mpfl.MpflError) as error:
            coordinator.run()
    return str(error.value), futures


@pytest.mark.parametrize("fault", ["altered", "replayed", "missing"])
def test_a_bad_mask_stops_the_run(fault, federate):
    sent = []

    def spoil(member, request):
        if fault == "missing" and request.ask.round == 5:
            member._worker._masks._secrets.pop()
        reply = member.honest_answer(request)
        sent.append(reply.payload)
        if fault != "missing" and request.ask.round == 5:
            reply.payload = sent[-2] if fault == "replayed" else bytes([sent[-1][0] ^ 1]) + sent[-1][1:]
        return reply

    error, _ = stopped(federate(trio(mpfl.Sum())), players={"birch": {"tamper": spoil}})
    assert error.startswith("stopped in round 6: the masks do not cancel")


def test_players_who_are_told_different_things_give_no_sum(federate):
    def hear_something_else(member, request):
        if request.ask.round == 5:
            request.downlink = bytes(len(request.downlink))
        request.ClearField("checksum")
        return member.honest_answer(request)

    error, _ = stopped(federate(trio(mpfl.Sum())), players={"birch": {"tamper": hear_something_else}})
    assert "the masks do not cancel" in error


def test_a_player_refuses_an_observation_that_is_for_it_alone(federate, monkeypatch):
    def singly(strategy, setting):
        state, announcement = init(strategy, setting)
        return state, announcement | {"total": mpfl.Sliced(np.arange(12.0), 4)}

    init = OnSums.init
    monkeypatch.setattr(OnSums, "init", singly)
    assert "all must be told the same" in stopped(federate(trio(mpfl.Sum())), on_sums())[0]


def test_an_overflow_stops_the_run_with_its_cause(federate):
    far = [mpfl.Player(lambda own, *_: own @ own, np.full(2, 1e80), name=name) for name in NAMES]
    error, futures = stopped(federate(mpfl.Game(far, mpfl.Sum())))
    assert "player 'alder' has stopped the run: the masked sum 'total' overflows" in error
    assert isinstance(futures[0].exception(PATIENCE), MaskError)


def pins(federation):
    return {"keys": {each.name: each.fingerprint for each in federation.authority.players()}}


def test_a_swapped_key_stops_the_run_and_pins_stop_the_authority_too(federate, tmp_path, monkeypatch):
    federation, identified = federate(trio(mpfl.Sum())), MaskedPlayers._identified
    pinned = {name: {"terms": pins(federation)} for name in NAMES}
    assert federation.run(PLAIN, players=pinned, **FEW)[0].status == "completed"
    forger = shutil.copytree(federation.authority.folder, tmp_path / "forger")
    double = Identity(enrol(mpfl.Authority(forger), "birch", tmp_path / "double", replace=True))

    def swapping(forge):
        def swap(players, replies):
            replies[1].peer.CopyFrom(forge(replies[1].peer))
            identified(players, replies)

        monkeypatch.setattr(MaskedPlayers, "_identified", swap)
        return stopped(federation, players=pinned)[0]

    def unsigned(peer):
        return wire.Peer(key=Masks().public_key, signature=peer.signature, certificate=peer.certificate)

    assert "the masking key of 'birch' was swapped" in swapping(unsigned)
    federation.address = type(federation)(tmp_path / "elsewhere", federation.game).address
    with federation.coordinator(PLAIN) as coordinator:
        terms = json.dumps(coordinator.consent.description(), sort_keys=True)
    error = swapping(lambda _: Peers(double, NAMES, {}, terms).vouch(Masks().public_key))
    assert "the key of 'birch' was swapped" in error


def test_pins_that_cannot_serve_are_refused_before_joining(federate, tmp_path):
    federation = federate(trio(mpfl.Sum()))
    keys, other = pins(federation)["keys"], request_certificate("alder", tmp_path / "other")
    faults = {
        "no fingerprint for player 'cedar'": {"birch": keys["birch"].upper().replace("-", " ")},
        "another key for 'alder'": keys | {"alder": other},
        "must be a fingerprint": keys | {"birch": "abc"},
        "'elm', whom the game does not have": keys | {"elm": other},
    }
    for fault, given in faults.items():
        with pytest.raises(mpfl.InputError, match=fault):
            federation.join("alder", terms={"keys": given}).result(PATIENCE)


def audited(federation, name="alder"):
    return list(map(json.loads, (federation.folder / name / "audit.jsonl").read_text().splitlines()))


def test_a_coordinator_cannot_switch_anything_on_alone(federate):
    federation = federate(trio(mpfl.Sum()))
    with federation.coordinator(mpfl.pearl_sgd(1.0, 1, 1), max_rounds=1):
        with pytest.raises(mpfl.InputError, match="has not agreed to the method"):
            federation.join("alder", method=None).result(PATIENCE)
        with pytest.raises(mpfl.InputError, match="batch_size is 1 at the coordinator, but 20 at the player"):
            federation.join("alder", method=mpfl.pearl_sgd(1.0, 1, 20)).result(PATIENCE)
    with federation.coordinator(reveal=True), pytest.raises(mpfl.InputError, match="only if every party sets it"):
        federation.join("alder", reveal=False).result(PATIENCE)
    with pytest.raises(mpfl.InputError, match="so it needs reveal"):
        federation.coordinator(reference=[np.zeros(4)] * 3)
    assert {entry.get("event") for entry in audited(federation)} == {None, "terms"}


def test_a_player_holds_to_its_terms_whatever_the_coordinator_asks(federate, monkeypatch):
    federation, sizes = federate(trio(mpfl.Sum())), []
    with federation.coordinator(on_sums(), **FEW) as coordinator:
        coordinator.consent = replace(coordinator.consent, reveal=True)  # so that it asks for the reports

        def watch(member, request):
            reply = member.honest_answer(request)
            sizes.extend([len(reply.payload)] * request.HasField("report"))
            return reply

        for name in NAMES:
            federation.join(name, tamper=watch)
        coordinator.hub.refuse = lambda *_: None
        with pytest.raises(mpfl.MpflError, match="its report is malformed"):
            coordinator.run()
    assert set(sizes) == {0}

    federation = federate(trio(mpfl.Sum()))
    monkeypatch.setattr(OnSums, "messages", lambda *_: {"total": mpfl.PerPlayer(4)})
    layout = MaskedPlayers._layout

    def unchecked(players, messages):
        return (MaskedPlayers.__base__._layout if "oracle_calls" in messages else layout)(players, messages)

    monkeypatch.setattr(MaskedPlayers, "_layout", unchecked)
    assert "the message 'total' is one player's own" in stopped(federation, on_sums())[0]


def test_the_strictest_budget_of_rounds_ends_the_run_and_is_enforced_by_its_player(federate):
    federation = federate(trio(mpfl.Sum()))
    result, outcomes = federation.run(players={"birch": {"max_rounds": 3}})
    assert (result.status, result.rounds, outcomes[1].rounds) == ("budget_spent", 3, 3)
    assert "Player 'birch' allows no more than 3 rounds" in result.message
    assert sum(entry.get("task") == "propose" for entry in audited(federation, "birch")) == 3

    with federation.coordinator(PLAIN, **FEW) as coordinator:
        coordinator._agreed_limits = lambda: coordinator._job.limits
        for name in NAMES:
            federation.join(name, max_rounds=3)
        with pytest.raises(mpfl.MpflError, match="its budget of 3 rounds is spent"):
            coordinator.run()


def test_the_audit_log_has_the_terms_and_each_message_and_join_says_what_leaves(federate, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "mpfl")
    federation, messages = federate(trio(mpfl.Sum())), tap(monkeypatch)
    federation.run(PLAIN, **FEW)
    assert "every message is masked: the coordinator learns only sums over all 3 players" in caplog.messages
    assert any("the other two can together subtract themselves" in each for each in caplog.messages)
    federation.run(mpfl.c_pearl_sgd(0.05, 5, 4, mpfl.TopK(1)), **FEW)
    assert any(each.startswith("NOT MASKED, since the messages of this method") for each in caplog.messages)

    header, *entries = audited(federation)
    assert header == {"format": "mpfl audit log", "version": 1}
    terms = [entry for entry in entries if entry["event"] == "terms"]
    assert [(each["masked"], each["terms"]["method"]["name"]) for each in terms] == [
        (True, "pearl-sgd"),
        (False, "c-pearl-sgd"),
    ]
    payloads = [
        wire.Reply.FromString(octets).payload for name, way, octets in messages if (name, way) == ("alder", "up")
    ]
    sent = [entry["sha256"] for entry in entries if entry["event"] == "sent"]
    assert sent == [mpfl.hashing.digest(np.frombuffer(each, np.uint8)).hex() for each in payloads if each]
    assert (federation.folder / "alder/audit.jsonl").stat().st_mode & 0o077 == 0
