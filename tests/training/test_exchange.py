import numpy as np
import pytest

import mpfl
from mpfl.local.exchange import Exchange


def exchanges(players, size, compression=None):
    roster = mpfl.Roster({str(place): np.zeros(size) for place in range(players)}, mpfl.Mean())
    return [Exchange(roster, compression, 1.0, masked) for masked in (False, True)]


@pytest.mark.parametrize("size", [4_000, 30_001])
@pytest.mark.parametrize("players", [2, 10, 300])
def test_masks_take_back_at_most_half_of_the_saving(players, size):
    for exchange, least in zip(exchanges(players, size), (30, 15), strict=True):
        words = exchange.up.words(exchange.widths[0]) + exchange.down.words(exchange.widths[0])
        assert size / words > least


@pytest.mark.parametrize("compression", [0.5, 4, 30])
def test_added_words_and_joined_words_decode_to_the_same_sum(compression):
    plain, masked = exchanges(7, 2_000, compression)
    assert (plain.count, plain.down) == (masked.count, masked.down)
    vectors, spacing = np.random.default_rng(0).standard_normal((7, 333), np.float32), plain.up.spacing(1.0)
    (tight, rounded), (wide, _) = (
        zip(*(each.up.encode(vector, spacing, 5) for vector in vectors), strict=True) for each in (plain, masked)
    )
    total = plain.up.decode(np.concatenate(tight), 333, spacing, 5)
    np.testing.assert_array_equal(masked.up.decode(sum(wide), 333, spacing, 5), total)
    np.testing.assert_allclose(total, sum(rounded), atol=1e-5)
