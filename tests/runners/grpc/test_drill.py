"""SIGKILL, cut connections and truncated checkpoints, at random moments. benchmarks/drill.py does a hundred."""

import numpy as np
import pytest

import mpfl
from tests.runners.grpc.drill import FAULTS, SCENARIOS, Drill
from tests.runners.grpc.federation import pooled
from tests.runners.grpc.games import assert_same_run


@pytest.mark.parametrize("scenario", list(SCENARIOS)[:2])
def test_a_run_with_every_kind_of_fault_ends_as_an_undisturbed_one(scenario, tmp_path, federate):
    game, method, settings = SCENARIOS[scenario]()
    undisturbed = pooled(*federate(game).run(method, **settings))
    drill = Drill(scenario, tmp_path / "drill", longest_calm=12)
    result = drill.run(FAULTS[::-1])

    assert set(drill.inflicted) == set(FAULTS)
    assert_same_run(result, undisturbed)
    assert 8 * result.transport["payload_bytes_down"] == result.bits_down
    local = mpfl.solve(game, method, **settings)
    np.testing.assert_allclose(np.concatenate(result.x), np.concatenate(local.x), atol=1e-6)
