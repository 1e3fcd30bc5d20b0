"""A federation computes what the local runner does, and sends what it says it sends."""

import struct

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mpfl
from mpfl.runners.remote import wire_pb2 as wire
from tests.runners.grpc.federation import PATIENCE, tap
from tests.runners.grpc.games import NAMES, assert_same_run, chain, trio

FEW = {"tol": None, "max_rounds": 30}
MIXED = {"alder": mpfl.TopK(2), "birch": mpfl.Quantize(4), "cedar": mpfl.Natural()}
CASES = {
    "auto, ragged": (lambda: trio(sizes=(2, 4, 2)), None, {}),
    "auto, sum, shared": (lambda: trio(mpfl.Sum(), shared=True), None, {}),
    "auto, neighbours": (lambda: trio(chain()), None, {}),
    "rand-k to convergence": (trio, mpfl.c_pearl_svrg(0.05, 5, 4, mpfl.RandK(2)), {"tol": 1e-6}),
    "a compressor each": (lambda: trio(mpfl.Mean()), mpfl.c_pearl_sgd(0.05, 5, 4, MIXED), FEW),
    "strategies": (lambda: trio(chain()), mpfl.strategy_pearl_sgd(0.05, 5, 4), FEW),
    "accelerated": (trio, mpfl.accelerated(mpfl.pearl_sgd(0.05, 5)), {"tol": 1e-6}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_federation_matches_the_local_runner_and_its_bits_are_on_the_streams(case, federate, monkeypatch):
    build, method, settings = CASES[case]
    game, messages = build(), tap(monkeypatch)
    local = mpfl.solve(game, method, **settings)
    result, outcomes = federate(game).run(method, reveal=True, **settings)

    assert result.status == local.status
    np.testing.assert_allclose(np.concatenate(result.x), np.concatenate(local.x), atol=1e-6)
    np.testing.assert_allclose(result.multipliers, local.multipliers, atol=1e-6)
    assert result.check is None or result.check.passed
    for outcome, name, x in zip(outcomes, NAMES, result.x, strict=True):
        assert (outcome.name, outcome.status, outcome.rounds) == (name, result.status, result.rounds)
        np.testing.assert_array_equal(outcome.x, x)

    payloads = numbered = 0
    for _, direction, octets in messages:
        message = (wire.Reply if direction == "up" else wire.Request).FromString(octets)
        numbered += (len(octets) + 5) * (message.number > 0)
        payloads += len(message.payload if direction == "up" else message.downlink)
    up, down, other = (result.transport[kind] for kind in ("payload_bytes_up", "payload_bytes_down", "other_bytes"))
    assert (8 * up, 8 * down) == (result.bits_up, result.bits_down)
    assert up + down + other == payloads == numbered - result.transport["framing_bytes"]


def test_a_player_whose_run_diverges_gives_the_local_verdict(federate):
    players = [mpfl.Player(lambda own, others, _: (own**4).sum(), np.full(2, 3.0), name=name) for name in NAMES]
    game, method = mpfl.Game(players), mpfl.pearl_sgd(1.0, 8)
    result, outcomes = federate(game).run(method)
    assert_same_run(result, mpfl.solve(game, method, throw=False))
    assert result.status == outcomes[0].status == "diverged"
    assert result.transport["refusals"] == 0


def test_the_default_solver_hears_of_an_undefined_loss(federate):
    def loss(own, others, _):
        return -jnp.log(own + others.sum()).sum()

    game = mpfl.Game([mpfl.Player(loss, np.zeros(1), name=name) for name in NAMES])
    result, _ = federate(game).run()
    local = mpfl.solve(game, throw=False)
    assert not result.converged
    assert (result.status, result.message, result.transport["refusals"]) == (local.status, local.message, 0)


def test_a_start_a_reference_and_a_bit_budget_reach_the_players(federate):
    game, method = trio(), mpfl.c_pearl_svrg(0.05, 5, 4, mpfl.RandK(2))
    point = [np.full(4, value) for value in (5.0, 0.1, -0.3)]
    settings = {"tol": None, "max_bits": 20_000, "start": point, "reference": point[::-1]}
    result, _ = federate(game).run(method, **settings)
    local = mpfl.solve(game, method, **settings)
    assert_same_run(result, local, 1e-9)
    np.testing.assert_allclose(result.history["error"], local.history["error"])


def test_sampling_is_private_and_repeatable(federate):
    federation, method = federate(trio(mpfl.Mean())), mpfl.c_pearl_sgd(0.05, 5, 4, MIXED)
    secret = {name: {"private_seed": None} for name in NAMES}
    first, second = (federation.run(method, players=secret, **FEW)[0] for _ in range(2))
    assert_same_run(first, second)
    guessed = mpfl.solve(federation.game, method, **FEW)
    assert np.abs(np.concatenate(first.x) - np.concatenate(guessed.x)).max() > 1e-3


def _forms(value):
    return [struct.pack(order + kind, value) for order in "<>" for kind in "df"] + [repr(value)[:8].encode()]


def test_marker_values_reach_no_message_and_no_file_of_the_coordinator(federate, monkeypatch):
    markers = sample, weight, bound = 3.141592741, 0.271828183, 77.31415926

    def loss(own, others, row, weight):
        return ((own - row) ** 2).sum() + weight * own @ others

    table = np.array([[sample, 1.0], [2.0, -sample], [0.5, 0.25]])
    players = [
        mpfl.Player(loss, np.zeros(2), table, {"weight": weight}, mpfl.Box(-bound, bound), name) for name in NAMES
    ]
    federation, messages = federate(mpfl.Game(players, mpfl.Sum())), tap(monkeypatch)
    home = federation.folder / "coordinator"
    result, _ = federation.run(checkpoint=home / "checkpoints", checkpoint_seconds=0, reveal=True)
    mpfl.save_result(result, home / "out")

    files = [path for path in home.rglob("*") if path.is_file()]
    assert result.converged
    assert sum(path.suffix == ".npz" for path in files) == 4
    seen = b"".join([*(octets for *_, octets in messages), *(path.read_bytes() for path in files)])
    assert result.x[0].tobytes() in seen  # so the search would find a marker too
    assert not [form for marker in markers for sign in (1, -1) for form in _forms(sign * marker) if form in seen]
    for name in NAMES:
        assert (federation.folder / name / "player.key").read_bytes().splitlines()[1] not in seen


def test_a_player_receives_nothing_of_one_whom_it_does_not_observe(federate, monkeypatch):
    """Nobody observes cedar here, so the others' streams must not depend on it by a single byte."""
    weights = np.array([[0, 1, 0], [1, 0, 0], [0.5, 0.5, 0]])
    messages, received = tap(monkeypatch), []
    for shift in (0.0, -0.5):
        alder, birch, cedar = trio().players
        cedar = mpfl.Player(cedar.loss, cedar.x0 + shift, cedar.data + shift, cedar.params, cedar.constraint, "cedar")
        game = mpfl.Game([alder, birch, cedar], mpfl.Neighbors(weights))
        messages.clear()
        federate(game).run(mpfl.pearl_sgd(0.05, 5), checkpoint_seconds=1e9, **FEW)
        down = [(name, octets) for name, way, octets in messages if way == "down"]
        down = [(name, octets) for name, octets in down if wire.Request.FromString(octets).HasField("ask")]
        received.append({name: [octets for to, octets in down if to == name] for name in NAMES})
    assert [received[0][name] == received[1][name] for name in NAMES] == [True, True, False]


class Halves(mpfl.Uncompressed):
    dtype: str = "float16"


@pytest.mark.parametrize(
    "method", [mpfl.pearl_sgd(optax.linear_schedule(0.1, 0.01, 100), 5), mpfl.c_pearl_sgd(0.05, 5, compressor=Halves())]
)
def test_a_method_with_code_must_be_given_to_each_player(method, federate):
    federation = federate(trio())
    with federation.coordinator(method, **FEW) as coordinator:
        with pytest.raises(mpfl.InputError, match=r"method\.local\.kind is 'GradientSteps' at the coordinator"):
            federation.join("alder", method=None).result(PATIENCE)
        for name in NAMES:
            federation.join(name, method=method)
        assert_same_run(coordinator.run(), mpfl.solve(federation.game, method, **FEW), 1e-6)
