import threading
import time

import numpy as np
import optax
import pytest

import mpfl
from mpfl.runners.remote import wire_pb2 as wire
from tests.runners.grpc.federation import PATIENCE, Federation, tap

TARGETS = np.random.default_rng(0).standard_normal((4, 1, 40)).astype(np.float32)
NAMES = ["ash", "elm", "fir", "oak"]
EQUILIBRIUM = np.linalg.solve(1.2 * np.eye(4) - 0.2, TARGETS[:, 0])


def quadratic(own, others, batch):
    return ((own - 0.6 * others - batch.mean(0)) ** 2).sum() / 2


def game(**last):
    learners = [
        mpfl.Learner(quadratic, np.zeros(40, np.float32), target, name=name, **(last if name == "oak" else {}))
        for name, target in zip(NAMES, TARGETS, strict=True)
    ]
    return mpfl.Game(learners, mpfl.Mean())


def method(**settings):
    return mpfl.train(optax.sgd(0.5), batch_size=1, compression=3, **settings)


@pytest.fixture
def federation(tmp_path):
    yield (made := Federation(tmp_path, game()))
    made.over = True


class Crash(Exception):
    pass


@pytest.mark.parametrize("absence", ["late", "gone", "gone in the middle"])
def test_a_quorum_goes_on_and_the_absent_player_catches_up(federation, absence):
    """An increment that only one side had counted would leave the total, and so the equilibrium, off for good."""
    back, returned, rounds = threading.Event(), threading.Event(), []

    def absent(member, request):
        rounds.extend([request.ask.round] * request.ask.hold)
        if back.is_set():
            returned.set()
        elif rounds[-1:] == [3] and (request.HasField("release") if "middle" in absence else request.ask.hold):
            if absence != "late":
                member.honest_answer(request)
                raise Crash
            back.wait(PATIENCE)
        return member.honest_answer(request)

    def bring_back(progress):
        if progress.round == 8:
            back.set()
            if absence != "late":
                outcomes[3] = federation.join("oak", tamper=absent)
        if progress.round >= 8 and not returned.is_set():
            time.sleep(0.3)  # or the others' rounds would be over before it is back

    with federation.coordinator(method(quorum=3, grace=2), max_rounds=45, callback=bring_back) as coordinator:
        outcomes = [federation.join(name, tamper=absent if name == "oak" else None) for name in NAMES]
        result = coordinator.run()
    assert (result.status, result.x) == ("completed", None)
    assert set(range(4, 9)) <= set(result.missed["oak"]) <= set(range(1, 20))
    assert (4 in result.missed.get("ash", [])) == ("middle" in absence)
    assert "'oak' missed" in result.message
    np.testing.assert_allclose([each.result(PATIENCE).x for each in outcomes], EQUILIBRIUM, atol=1e-3)


def test_the_run_ends_without_a_player_who_stays_away(federation):
    def leave(member, request):
        if request.ask.hold and request.ask.round == 2:
            raise Crash
        return member.honest_answer(request)

    with federation.coordinator(method(quorum=3, grace=2), max_rounds=5, checkpoint_seconds=0) as coordinator:
        outcomes = [federation.join(name, tamper=leave if name == "oak" else None) for name in NAMES]
        result = coordinator.run()
    assert result.missed["oak"][-3:] == [3, 4, 5]
    assert [each.result(PATIENCE).status for each in outcomes[:3]] == ["completed"] * 3


def test_a_player_joins_no_sum_below_the_quorum(federation):
    def narrowed(member, request):
        if request.HasField("release"):
            request.release.present[:] = [0, 3]
        return member.honest_answer(request)

    with pytest.raises(mpfl.MpflError, match="at least 3 players, not of 2"):
        federation.run(method(quorum=3), players={"oak": {"tamper": narrowed}})


def test_masks_do_not_cancel_if_one_learner_is_told_something_else(federation):
    def singled_out(member, request):
        if request.ask.hold and request.ask.round == 2:
            member._worker.site._works[0]._members[3].spacing *= 0
        return member.honest_answer(request)

    with pytest.raises(mpfl.MpflError, match="masks do not cancel"):
        federation.run(method(quorum=3), players={"oak": {"tamper": singled_out}})


def test_only_those_who_are_drawn_send_anything(federation, monkeypatch):
    messages, half = tap(monkeypatch), method(participation=0.5)
    result, outcomes = federation.run(half, max_rounds=8)
    local = mpfl.solve(game(), half, max_rounds=8)
    np.testing.assert_allclose([each.x for each in outcomes], local.x, atol=1e-5)
    releases = [
        each for _, way, each in messages if way == "down" and wire.Request.FromString(each).HasField("release")
    ]
    assert len(releases) == 2 * 8
    assert local.bits_up < result.bits_up == 8 * result.transport["payload_bytes_up"]


def test_a_failure_ends_the_run_for_all_without_its_text(tmp_path):
    players = list(game().players)
    players[3] = mpfl.Learner(
        lambda own, others, batch: {}["patient 17"], np.zeros(40, np.float32), TARGETS[3], name="oak"
    )
    result, outcomes = Federation(tmp_path, mpfl.Game(players, mpfl.Mean())).run(method())
    assert result.message.startswith("player 'oak': its code raised KeyError. ")
    assert [each.status for each in outcomes] == ["failed"] * 4


def test_a_players_ledger_counts_rounds_that_a_coordinator_asks_for_again(tmp_path):
    federation = Federation(tmp_path, game(privacy=mpfl.Privacy(2, 1e-5)))
    first, outcomes = federation.run(method(), max_rounds=2)
    assert (first.status, first.privacy) == ("completed", {})
    assert 1.97 < outcomes[3].result.privacy["oak"].epsilon <= 2
    assert "player 'oak': its privacy budget" in federation.run(method(), max_rounds=2)[0].message
