import pytest

from mpfl.runners.ray.resources import room, with_own_gpus_only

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
    assert room(NODES, options) == fitting


def test_the_users_environment_is_kept():
    options = {"runtime_env": {"pip": ["x"], "env_vars": {"A": "1"}}}
    hidden = {"A": "1", "CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    assert with_own_gpus_only(options)["runtime_env"] == {"pip": ["x"], "env_vars": hidden}
    assert with_own_gpus_only(options | {"num_gpus": 1})["runtime_env"] == options["runtime_env"]
