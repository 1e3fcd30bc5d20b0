import jax
import numpy as np
import pytest

import mpfl
from mpfl.arrays import compile_with
from mpfl.messages.downlink import DownlinkCodec
from tests.runners.grpc.federation import Federation

WEIGHTS = np.array([[0.0, 0.5, 0.0], [0.2, 0.0, -0.3], [0.0, 0.4, 0.0]])
TARGETS = np.random.default_rng(0).standard_normal((3, 64))


def game(observe):
    def loss(own, others, _, target):
        return ((own + 0.3 * others.reshape(-1, 64).sum(0) - target) ** 2).sum() / 2

    players = [
        mpfl.Player(loss, np.zeros(64), params={"target": row}, name=n) for row, n in zip(TARGETS, "abc", strict=True)
    ]
    return mpfl.Game(players, observe)


def equilibrium(links):
    return np.linalg.solve(np.eye(3) + 0.3 * links * (1 - np.eye(3)), TARGETS)


@pytest.mark.parametrize(
    ("observe", "links", "downlink", "bits"),
    [
        (mpfl.Sum(), np.ones((3, 3)), mpfl.Quantize(4), 32 + 4 * 64),
        (mpfl.Mean(), np.ones((3, 3)) / 2, mpfl.RandK(16), 32 * 16),
        (mpfl.Neighbors(WEIGHTS), WEIGHTS, mpfl.TopK(8), (32 + 6) * 8),
    ],
)
def test_compression_both_ways_reaches_the_equilibrium(observe, links, downlink, bits):
    result = mpfl.solve(game(observe), mpfl.c_pearl_sgd(0.2, 2, None, mpfl.Quantize(4), downlink=downlink))
    np.testing.assert_allclose(result.x, equilibrium(links), atol=1e-7)
    assert result.bits_down == result.rounds * 3 * bits


def test_it_is_masked_in_a_federation_and_resumes(tmp_path):
    method = mpfl.c_pearl_sgd(0.2, 2, None, mpfl.RandK(32), downlink=mpfl.Quantize(4))
    result, outcomes = Federation(tmp_path / "all", game(mpfl.Sum())).run(method)
    assert result.x is None
    np.testing.assert_allclose([each.x for each in outcomes], equilibrium(np.ones((3, 3))), atol=1e-7)
    budgets = [(9, None), (4, tmp_path / "run"), (9, tmp_path / "run")]
    whole, _, resumed = (mpfl.solve(game(mpfl.Sum()), method, tol=None, max_rounds=n, checkpoint=f) for n, f in budgets)
    np.testing.assert_array_equal(resumed.x, whole.x)


@pytest.mark.parametrize("compressor", [mpfl.Quantize(3), mpfl.RandK(24), mpfl.Natural(), mpfl.TopK(8)])
def test_a_compiled_player_adds_the_same_bits_as_the_server(compressor):
    roster, random = game(mpfl.Sum()).roster, np.random.default_rng(0)
    codec = DownlinkCodec.of(roster, np.arange(3), compressor)
    observation, lack = random.standard_normal((2, 1, codec.width))
    with jax.enable_x64(True):
        change = codec.encode(lack, 5)
        compiled = compile_with(lambda codec, old, change: old + codec.decode(change, 5), codec)(observation, change)
        np.testing.assert_array_equal(compiled, observation + codec.decode(change, 5))


def test_it_needs_an_aggregate():
    with pytest.raises(mpfl.InputError, match="downlink needs Sum, Mean or Neighbors"):
        mpfl.solve(game(None), mpfl.c_pearl_sgd(0.2, 2, None, mpfl.RandK(8), downlink=mpfl.RandK(8)))
