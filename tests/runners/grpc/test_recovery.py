"""Drift, restarts and absences, one at a time. test_drill.py has them at random, with real processes."""

import logging
import shutil
import time

import pytest

import mpfl
from mpfl.runners.grpc import hub
from mpfl.runners.grpc.hub import PlayerMissing
from mpfl.runners.grpc.member import join
from tests.runners.grpc.federation import PATIENCE, Dismissed, in_thread
from tests.runners.grpc.games import NAMES, assert_same_run, chain, trio

# Top-k keeps what it has not sent, so the players have state that the coordinator cannot give back.
METHOD = mpfl.c_pearl_sgd(0.05, 5, 4, mpfl.TopK(1))
FEW = {"tol": None, "max_rounds": 20}


def crash_at(round):
    def tamper(member, request):
        if request.ask.round == round:
            raise Dismissed
        return member.honest_answer(request)

    return tamper


def nudge(member, field):
    work = member._worker.site._work
    work.state = work.state._replace(**{field: getattr(work.state, field) + 1e-13})


@pytest.mark.parametrize(("field", "observe"), [("x", chain()), ("observation", chain()), ("observation", None)])
def test_a_replica_that_drifts_is_resynchronised(field, observe, federate):
    federation, settings = federate(trio(observe)), {"method": METHOD, **FEW}
    rounds = []

    def drift(member, request):
        reply = member.honest_answer(request)
        rounds.append(request.ask.round)
        if request.ask.round == 6 and rounds.count(6) == 1:
            nudge(member, field)
        return reply

    result, _ = federation.run(players={"birch": {"tamper": drift}}, **settings)
    assert result.transport["resynchronisations"] == 1
    assert_same_run(result, federation.run(**settings)[0])


@pytest.mark.parametrize("every", [1, 3, 40])
def test_a_replica_that_keeps_drifting_stops_the_run_by_name_and_a_rare_drift_does_not(every, federate):
    federation = federate(trio())

    def drift(member, request):
        reply = member.honest_answer(request)
        if request.ask.task == 1 and request.ask.round % every == 0 and not reply.trouble:
            nudge(member, "observation")
        return reply

    settings = {"players": {"birch": {"tamper": drift}}, "tol": None, "max_rounds": 240}
    if every == 40:
        assert federation.run(METHOD, **settings)[0].transport["resynchronisations"] == 6
    else:
        with pytest.raises(mpfl.MpflError, match="the replica of player 'birch' keeps drifting"):
            federation.run(METHOD, **settings)


def test_a_paused_run_outlasts_other_runs_of_the_same_game_and_method(federate, tmp_path):
    federation = federate(trio())
    paused = {"tol": None, "checkpoint": tmp_path / "paused", "checkpoint_seconds": 0}
    federation.run(METHOD, max_rounds=10, **paused)
    expected, _ = federation.run(METHOD, checkpoint=tmp_path / "other", **FEW)
    assert_same_run(federation.run(METHOD, max_rounds=20, **paused)[0], expected)


def test_progress_is_logged_without_checkpoints(federate, caplog):
    caplog.set_level(logging.INFO, "mpfl")
    federate(trio()).run(METHOD, checkpoint_seconds=1e9, **FEW)
    assert [message for message in caplog.messages if message.startswith("round 1, residual")]


def test_a_player_learns_of_an_unusable_checkpoint_folder_before_it_connects(federate):
    federation = federate(trio())
    game, own = federation.game, federation.folder / "alder"
    with pytest.raises(mpfl.InputError, match=r"cannot keep checkpoints in .*player\.csr"):
        join(
            game.roster, game.players[0], federation.address, credentials=own, checkpoint=own / "player.csr", timeout=1
        )


def test_a_request_that_comes_twice_is_applied_once(federate):
    federation = federate(trio())

    def twice(member, request):
        first = member.honest_answer(request).SerializeToString()
        assert member.honest_answer(request).SerializeToString() == first
        return member.honest_answer(request)

    result, _ = federation.run(METHOD, players={"birch": {"tamper": twice}}, **FEW)
    assert result.transport["resynchronisations"] == 0
    assert_same_run(result, federation.run(METHOD, **FEW)[0])


def test_a_missing_player_stops_the_run_by_name_and_it_resumes(federate, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(hub, "_NOTICE_SECONDS", 0.2)
    caplog.set_level(logging.INFO, "mpfl")
    federation = federate(trio())
    expected, _ = federation.run(METHOD, **FEW)
    settings = {"checkpoint": tmp_path / "run", "checkpoint_seconds": 0, **FEW}

    def lose_patience_once_the_others_know():
        crashed.exception(PATIENCE)
        caplog.clear()
        while "the coordinator is waiting for player 'birch' (not connected)" not in caplog.messages:
            time.sleep(0.05)
        coordinator.hub.timeout = 0.1

    with federation.coordinator(METHOD, **settings) as coordinator:
        stayed = [federation.join("alder"), federation.join("cedar")]
        crashed = federation.join("birch", tamper=crash_at(9))
        told = in_thread(lose_patience_once_the_others_know)
        with pytest.raises(PlayerMissing, match=r"no answer from player 'birch' .* resume"):
            coordinator.run()
        told.result(PATIENCE)
    with federation.coordinator(METHOD, **settings) as coordinator:
        federation.join("birch")
        result = coordinator.run()

    assert_same_run(result, expected)
    assert 8 * result.transport["payload_bytes_up"] == result.bits_up
    assert [outcome.result(PATIENCE).rounds for outcome in stayed] == [20, 20]
    assert "resuming at round 9, from checkpoint 9" in caplog.messages


def restart_birch(federation, folder, meanwhile):
    with federation.coordinator(METHOD, checkpoint=folder, checkpoint_seconds=0, **FEW) as coordinator:
        federation.join("alder"), federation.join("cedar")
        crashed = federation.join("birch", tamper=crash_at(9))
        in_thread(lambda: crashed.exception(PATIENCE) and federation.join("birch", **meanwhile() or {}))
        return coordinator.run()


def test_a_player_whose_data_has_changed_is_not_resumed(federate, tmp_path):
    with pytest.raises(mpfl.InputError, match="of player 'birch' changed after this run began"):
        restart_birch(federate(trio()), tmp_path / "run", lambda: {"game": trio(shift=1e-9)})


def test_a_player_without_its_checkpoints_costs_nobody_theirs(federate, tmp_path):
    federation = federate(trio())
    own, away = federation.folder / "birch/checkpoints", tmp_path / "away"
    with pytest.raises(mpfl.MpflError, match="the part of player 'birch' is missing or damaged"):
        restart_birch(federation, tmp_path / "run", lambda: own.rename(away) and None)

    shutil.copytree(away, own, dirs_exist_ok=True)
    with federation.coordinator(METHOD, checkpoint=tmp_path / "run", **FEW) as coordinator:
        assert_same_run(coordinator.run(), mpfl.solve(federation.game, METHOD, **FEW), 1e-12)


def test_a_player_gives_up_on_an_absent_coordinator(federate):
    federation = federate(trio())
    game, credentials = federation.game, federation.folder / NAMES[0]
    with pytest.raises(mpfl.MpflError, match=r"gave up on the coordinator at 127\.0\.0\.1"):
        join(game.roster, game.players[0], federation.address, credentials=credentials, timeout=0.3)


def test_a_player_whose_report_is_damaged_before_the_verdict_still_gets_its_result(federate):
    def damage(member, request):
        reply = member.honest_answer(request)
        if request.HasField("report"):
            max(member._folder.glob("*.npz"), key=lambda path: path.stat().st_mtime_ns).write_bytes(b"PK")
        return reply

    result, outcomes = federate(trio()).run(METHOD, players={"birch": {"tamper": damage}}, **FEW)
    assert (outcomes[1].x == result.x[1]).all()
