import jax
import numpy as np
import pytest

import mpfl
from mpfl.runners.placement import is_small, placed


def game(data):
    return mpfl.Game([mpfl.Player(lambda own, *_: own @ own, np.zeros(2), data)])


@pytest.mark.parametrize(
    ("data", "expected"), [(None, True), (np.zeros(100), True), (np.zeros(2**21), False), (jax.random.normal, False)]
)
def test_a_game_is_small_by_what_its_players_hold(data, expected):
    assert is_small(game(data)) == expected


def test_a_small_game_computes_on_the_cpu_beside_an_accelerator(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with placed(game(None)):
        assert jax.config.jax_default_device.platform == "cpu"
