import numpy as np
import pytest

import mpfl
from mpfl.runners.ray.resources import hiding_gpus, least_bytes, sized

GB = 2**30
NODES = [
    {"Alive": True, "Resources": {"CPU": 3, "memory": 64 * GB}},
    {"Alive": True, "Resources": {"CPU": 3, "GPU": 1, "memory": 1 * GB}},
    {"Alive": False, "Resources": {"CPU": 64, "memory": 64 * GB}},
]


@pytest.mark.parametrize(
    ("options", "fitting"),
    [
        ({"num_cpus": 1}, 3 + 2),
        ({"num_cpus": 2}, 1 + 1),
        ({"num_cpus": 0.1, "memory": 2 * GB}, 30 + 0),
        ({"num_cpus": 1, "num_gpus": 0.5}, 0 + 2),
        ({"num_cpus": 4}, 1),
        ({"num_cpus": 0}, 1),
    ],
)
def test_each_worker_fits_on_one_living_node(options, fitting):
    assert sized(NODES, options, game_bytes=0, players=100)[0] == fitting


def test_a_node_without_the_memory_for_a_share_gets_no_worker(caplog):
    one = {"num_cpus": 1}
    assert sized(NODES, one, 2 * GB, 100) == (4, one | {"memory": GB})
    assert sized(NODES, one, 30 * GB, 100) == (3, one | {"memory": 10.5 * GB})
    assert (
        sized(NODES, one, 30 * GB, 2) == sized(NODES, one, 30 * GB, 100, wanted=2) == (2, one | {"memory": 15.5 * GB})
    )
    assert sized(NODES, one, 30 * GB, 100, wanted=50) == (50, one)  # on a cluster that may grow
    assert not caplog.messages
    assert sized(NODES, one, 100 * GB, 100) == (5, one)
    assert caplog.messages == ["the game needs 107.4 GB or more, and may not fit on the cluster's nodes"]


def test_a_games_memory_counts_its_variables_and_each_table_once():
    def needed(*tables, size=1):
        return least_bytes(mpfl.Game([mpfl.Player(lambda *_: 0.0, np.zeros(size), table) for table in tables]))

    table = np.zeros((1000, 10))
    assert needed(table, table.copy()) - needed(table, table) == needed(table) - needed(None) >= table.nbytes
    assert needed(None, size=1000) == 1000 * needed(None) > 0


def test_the_users_environment_is_kept():
    options = {"runtime_env": {"pip": ["x"], "env_vars": {"JAX_PLATFORMS": "tpu"}}}
    assert hiding_gpus({}) == {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    assert hiding_gpus(options) == {"CUDA_VISIBLE_DEVICES": ""}
    assert hiding_gpus(options | {"num_gpus": 1}) == {}
