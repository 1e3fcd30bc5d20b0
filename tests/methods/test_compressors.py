import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.stats import chisquare

import mpfl
from mpfl import randomness
from mpfl.messages.channel import Channel
from mpfl.messages.layout import Layout
from mpfl.messages.packing import pack, unpack

DIMENSION = 11
UNBIASED = [mpfl.RandK(1), mpfl.RandK(4), mpfl.Quantize(1), mpfl.Quantize(3), mpfl.Quantize(8), mpfl.Natural()]


def transmit(compressor, rows):
    """Each row as another player decodes it from bytes, and those bytes."""
    with jax.enable_x64(True):
        channel = Channel.of(np.arange(len(rows)), np.full(len(rows), rows.shape[1]), compressor)
        messages = channel.encode(rows.ravel(), 7, 3)
        layout = Layout(channel)
        octets = layout.pack(messages)
        packed = [octets[start:end] for start, end in itertools.pairwise(layout.offsets)]
        decoded = channel.decode(layout.unpack(octets), 7, 3)
        np.testing.assert_array_equal(decoded, channel.decode(messages, 7, 3))
        assert sum(map(len, packed)) == channel.total_bytes
    return decoded.reshape(rows.shape), packed


@given(st.integers(1, 32), st.data())
def test_packing_matches_a_string_of_bits(width, data):
    codes = data.draw(st.lists(st.integers(0, 2**width - 1), min_size=1, max_size=40))
    bits = "".join(format(code, f"0{width}b") for code in codes)
    bits += "0" * (-len(bits) % 8)
    packed = pack(np.array(codes), width)
    assert packed.tobytes() == int(bits, 2).to_bytes(len(bits) // 8)
    assert unpack(packed, width, len(codes)).tolist() == codes


@pytest.mark.parametrize("compressor", UNBIASED, ids=repr)
def test_unbiased_with_variance_within_omega(compressor):
    vector, draws = np.random.default_rng(0).standard_normal(DIMENSION), 40_000
    errors = transmit(compressor, np.tile(vector, (draws, 1)))[0] - vector
    assert (np.abs(errors.mean(0)) <= 4.5 * errors.std(0) / np.sqrt(draws) + 1e-6).all()
    variance = (errors**2).sum(1).mean() / (vector @ vector)
    assert variance <= 1.02 * compressor.omega(DIMENSION)
    if isinstance(compressor, mpfl.RandK):
        assert variance == pytest.approx(DIMENSION / compressor.k - 1, rel=0.02)


@pytest.mark.parametrize(("dimension", "k"), [(5, 2), (8, 3), (10, 5)])
def test_rand_k_draws_every_subset_alike(dimension, k):
    kept = transmit(mpfl.RandK(k), np.ones((20_000, dimension)))[0] != 0
    assert (kept.sum(1) == k).all()
    subsets = [sum(2**place for place in subset) for subset in itertools.combinations(range(dimension), k)]
    counts = np.bincount(kept @ 2 ** np.arange(dimension), minlength=2**dimension)[subsets]
    assert chisquare(counts).pvalue > 1e-4


def test_rand_k_of_a_long_vector_keeps_every_coordinate_and_pair_alike():
    vector = np.arange(1.0, 41.0)
    decoded = transmit(mpfl.RandK(10), np.tile(vector, (20_000, 1)))[0]
    kept = 1.0 * (decoded != 0)
    np.testing.assert_array_equal(decoded, kept * 4 * vector)
    assert (kept.sum(1) == 10).all()
    expected = np.where(np.eye(40), 10 / 40, 10 / 40 * 9 / 39)
    np.testing.assert_allclose(kept.T @ kept / len(kept), expected, atol=0.012)


def test_top_k_keeps_the_largest_and_says_it_is_biased():
    vector = np.array([[1.0, -7.0, 0.5, 3.0, -2.0]])
    assert transmit(mpfl.TopK(2), vector)[0].tolist() == [[0, -7, 0, 3, 0]]
    assert mpfl.TopK(2).omega(5) is None


@pytest.mark.parametrize("k", [1, 700, 3000])
def test_top_k_of_a_long_vector_with_ties(k):
    vector = np.random.default_rng(0).integers(-40, 40, 3000) / 8
    expected, largest = np.zeros(3000), np.argsort(-np.abs(vector), kind="stable")[:k]
    expected[largest] = vector[largest]
    np.testing.assert_array_equal(transmit(mpfl.TopK(k), vector[None])[0][0], expected)


@pytest.mark.parametrize(
    ("compressor", "length", "near"),
    [
        (mpfl.Uncompressed(), 44, lambda v, q: np.allclose(q, v, rtol=1e-7, atol=0)),
        (mpfl.RandK(4), 16, lambda v, q: np.allclose(q[q != 0], v[q != 0] * 11 / 4, rtol=1e-7, atol=0)),
        (mpfl.TopK(3), 12 + 2, lambda v, q: np.allclose(np.sort(abs(q))[-3:], np.sort(abs(v))[-3:], rtol=1e-7, atol=0)),
        (mpfl.Quantize(5), 4 + 7, lambda v, q: (abs(q - v) <= abs(v).max() / 14.99).all()),
        (mpfl.Natural(), 13, lambda v, q: ((abs(q - v) <= abs(v)) & np.isin(abs(np.frexp(q)[0]), [0, 0.5])).all()),
        (mpfl.Minifloat(12), 1 + 17, lambda v, q: (abs(q - v) <= abs(v) / 64 + 2e-9 * abs(v).max()).all()),
        (mpfl.Minifloat(32), 1 + 44, lambda v, q: (abs(q - v) <= abs(v) / 2**26 + 2e-9 * abs(v).max()).all()),
    ],
    ids=lambda value: repr(value) if isinstance(value, mpfl.Compressor) else "",
)
@given(vector=arrays(float, DIMENSION, elements=st.floats(-1e20, 1e20).map(lambda x: x if abs(x) > 1e-20 else 0.0)))
def test_round_trip_through_bytes(compressor, length, near, vector):
    (decoded,), (packed,) = transmit(compressor, vector[None])
    assert len(packed) == length
    assert near(vector, decoded)


@pytest.mark.parametrize("compressor", [mpfl.Quantize(4), mpfl.Natural(), mpfl.TopK(2), mpfl.Minifloat(12)], ids=repr)
def test_nan_is_not_hidden(compressor):
    assert not np.isfinite(transmit(compressor, np.array([[1.0, np.nan, 2.0]]))[0]).all()


def test_streams_differ_in_every_argument():
    arguments = itertools.product(range(4), randomness.Purpose, range(20))
    streams = [randomness.derive(seed, purpose, np.arange(20), round) for seed, purpose, round in arguments]
    assert len(np.unique(streams)) == np.size(streams)


@pytest.mark.parametrize("make", [lambda: mpfl.RandK(0), lambda: mpfl.TopK(1.5), lambda: mpfl.Quantize(25)])
def test_bad_settings(make):
    with pytest.raises(mpfl.InputError, match="whole number"):
        make()
