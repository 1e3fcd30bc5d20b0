"""Fixed-point words, and the masks over them."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components

from mpfl import Summed
from mpfl.messages.fixed_point import MOST_PLAYERS
from mpfl.messages.masks import MaskError, Masks, Sums, neighbours
from mpfl.runners.grpc import settings


def agreed(count):
    players = [Masks() for _ in range(count)]
    for place, player in enumerate(players):
        player.agree(place, {other: players[other].public_key for other in neighbours(place, count)})
    return players


def masked_sum(message, values):
    sums = Sums({"values": message})
    covered = [
        player.cover(sums.encode({"values": np.asarray(own)}))
        for player, own in zip(agreed(len(values)), values, strict=True)
    ]
    return sums.decode(covered)


@given(st.integers(0, 2**32), st.integers(1, 30))
def test_each_entry_is_as_accurate_as_a_sum_in_float64(seed, players):
    random = np.random.default_rng(seed)
    values = random.standard_normal((players, 40)) * 10.0 ** (
        random.uniform(-65, 65, 40) + random.uniform(-3, 3, (players, 40))
    )
    total = masked_sum(Summed((40,)), values)[0]["values"]
    for found, addends in zip(total, values.T, strict=True):
        assert abs(Fraction(found) - sum(map(Fraction, addends))) <= 2.0**-51 * np.abs(addends).sum()


def test_what_cancels_leaves_the_small_addends_whole():
    assert masked_sum(Summed(), [1e30, 1e-30, -1e30])[0]["values"] == 1e-30


def test_the_most_players_with_the_largest_digits_do_not_wrap():
    assert settings.MOST_PLAYERS <= MOST_PLAYERS
    sums, largest = Sums({"values": Summed((2,))}), np.nextafter(2.0**234, 0) * np.array([1, -1])
    words = sums.encode({"values": largest}).tobytes()
    np.testing.assert_allclose(sums.decode([words] * MOST_PLAYERS)[0]["values"], MOST_PLAYERS * largest, rtol=1e-15)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_values_that_are_not_finite_add_up_as_in_ieee_arithmetic(dtype):
    values = [[np.inf, np.inf, -np.inf, np.nan, 1.5, 0], [1, -np.inf, -np.inf, np.inf, 2, 0]]
    total, overflows = masked_sum(Summed((6,), dtype, finite=False), values)
    np.testing.assert_array_equal(total["values"], [np.inf, np.nan, -np.inf, np.nan, 3.5, 0])
    assert overflows == 0


def test_an_overflow_is_never_a_wrong_sum():
    with pytest.raises(MaskError, match=r"the masked sum 'values' overflows: it holds a value beyond ±3e\+70"):
        masked_sum(Summed(), [1.0, 1e71])
    total, overflows = masked_sum(Summed((2,), finite=False), [[1.0, 1.0], [-1e71, 1.0]])
    assert (total["values"].tolist(), overflows) == ([-np.inf, 2.0], 1)
    total, overflows = masked_sum(Summed((2,), finite=False, scale=1.0), [[1.0, 1.0], [1e14, 1.0]])
    assert (np.isnan(total["values"]).all(), overflows) == (True, 1)


def test_a_sum_in_which_one_player_overflows_does_not_show_the_others():
    sums = Sums({"values": Summed((2,), finite=False, scale=1.0)})
    first, second = (sums.encode({"values": np.array([1e14, 1.0])})[:4] for _ in range(2))
    assert (first != second).all()


def test_a_scale_shortens_the_message_and_whole_numbers_wrap_as_their_type_does():
    scaled = Summed((100,), scale=1e-9)
    values = 1e-9 * np.random.default_rng(0).standard_normal((3, 100))
    np.testing.assert_allclose(masked_sum(scaled, values)[0]["values"], values.sum(0), rtol=0, atol=1e-24)
    assert Sums({"values": scaled}).words == 202
    for dtype in ("int8", "uint64"):
        top = np.array([np.iinfo(dtype).max, 3], dtype)
        np.testing.assert_array_equal(masked_sum(Summed((2,), dtype), [top, top])[0]["values"], top + top)


def test_a_missing_altered_or_earlier_message_gives_no_sum():
    sums, players = Sums({"values": Summed((30_000,), "int64")}), agreed(4)
    words = sums.encode({"values": np.arange(30_000)})
    earlier, now = ([player.cover(words) for player in players] for _ in range(2))
    np.testing.assert_array_equal(sums.decode(now)[0]["values"], 4 * np.arange(30_000))
    faulty = [now[1:], [words.tobytes(), *now[1:]], [earlier[0], *now[1:]]]
    for place in (0, 7, 8 * 29_999, len(now[0]) - 1):
        for bit in (1, 128):
            altered = bytearray(now[0])
            altered[place] ^= bit
            faulty.append([bytes(altered), *now[1:]])
    players[0].note(b"another announcement")
    for payloads in [*faulty, [player.cover(words) for player in players]]:
        with pytest.raises(MaskError, match="the masks do not cancel"):
            sums.decode(payloads)


def test_a_key_serves_for_one_agreement_and_nothing_is_sent_before_it():
    player = Masks()
    with pytest.raises(MaskError, match="before the neighbours' keys"):
        player.cover(np.zeros(1))
    player.agree(0, {1: Masks().public_key})
    with pytest.raises(MaskError, match="sent twice"):
        player.agree(0, {1: Masks().public_key})
    with pytest.raises(MaskError, match="not one of X25519"):
        Masks().agree(0, {1: bytes(32)})


@pytest.mark.parametrize("players", [2, 21, 22, 200, 2000])
def test_neighbours_are_mutual_few_and_hard_to_cut_off(players):
    links = np.zeros((players, players), bool)
    for player in range(players):
        links[player, neighbours(player, players)] = True
    assert (links == links.T).all()
    degree = min(players - 1, 4 * math.ceil(math.log2(players)))
    assert (links.sum(1) == degree).all()
    honest = np.setdiff1d(np.arange(players), neighbours(0, players)[: degree - 1])
    assert connected_components(links[np.ix_(honest, honest)])[0] == 1
