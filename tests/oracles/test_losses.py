"""Whatever a loss is made of, each player gets the gradient that plain `jax.grad` gives."""

import threading

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax.experimental import io_callback

import mpfl
from mpfl.oracles.jax.stacking import build_groups

REAL = jax.ShapeDtypeStruct((), np.float64)
SITES = {"north": 1 + 1e-12, "south": -5.0}


def with_rule(slope):
    function = jax.custom_jvp(jnp.square)
    function.defjvp(lambda primals, tangents: (function(*primals), slope * primals[0] * tangents[0]))
    return function


def with_reverse_rule(slope):
    function = jax.custom_vjp(jnp.sin)
    function.defvjp(lambda x: (jnp.sin(x), x), lambda x, cotangent: (slope * x * cotangent,))
    return function


def on_the_host(function, x, **options):
    return jax.pure_callback(lambda x: function(np.asarray(x)), jax.ShapeDtypeStruct(x.shape, x.dtype), x, **options)


@jax.custom_jvp
def host_sine(x):
    return on_the_host(np.sin, x)


host_sine.defjvp(lambda primals, tangents: (host_sine(*primals), on_the_host(np.cos, *primals) * tangents[0]))


def through_a_reference(y, c, **_):
    total = jax.new_ref(jnp.zeros_like(y))
    total[...] += c * y**2
    return total[...] + y


def noted(y, **_):
    jax.debug.callback(lambda value: None, y, ordered=True)
    return y


# Each maps a vector to a vector. `c` is closed over, `s` is the sample, and `k`, `site` and `scale` are params.
LAYERS = {
    "closure": lambda y, c, **_: jnp.tanh(c * y),
    "sample": lambda y, s, **_: y * s + s,
    "float": lambda y, scale, **_: scale * y,
    "float in Python": lambda y, scale, **_: y**2 if scale > 1 else -y,
    "quantity": lambda y, k, **_: y / (k + 1),
    "power": lambda y, k, **_: (y - y[0]) ** k + y,
    "index": lambda y, k, **_: y * y[k],
    "size": lambda y, k, **_: y + y[:k].sum(),
    "text": lambda y, site, **_: {"north": jnp.sin, "south": jnp.cos}[site](y),
    "cond": lambda y, c, **_: jax.lax.cond(y[0] > 0, lambda y: c * y, jax.jit(lambda y: y**2 - c), y),
    "scan": lambda y, c, **_: jax.lax.scan(lambda total, each: (c * total + each, total), y[0], y)[1],
    "checkpoint": lambda y, c, **_: jax.checkpoint(lambda y: jnp.sin(c * y))(y),
    "library rules": lambda y, c, **_: jax.nn.relu(y) + jax.nn.softplus(c * y),
    "rule": lambda y, c, **_: with_rule(c)(y),
    "rule by integer": lambda y, k, **_: with_rule(k)(y),
    "rule by sample": lambda y, s, **_: with_rule(s)(y),
    "reverse rule": lambda y, c, s, scale, **_: with_reverse_rule(c * s + scale)(y),
    "callback by text": lambda y, site, **_: y * jax.pure_callback(lambda: np.float64(SITES[site]), REAL),
    "callback by integer": lambda y, k, **_: y * jax.pure_callback(lambda: np.float64([2, 3, 5][k]), REAL),
    "callback by float": lambda y, s, scale, **_: y * on_the_host(lambda s: scale * s, s, vmap_method="expand_dims"),
    "callback in a rule": lambda y, **_: jax.lax.fori_loop(0, 2, lambda _, y: host_sine(y), y),
    "io": lambda y, c, **_: y * io_callback(lambda: np.float64(c), REAL, ordered=True),
    "reference": through_a_reference,
    "debug": noted,
}


def make_loss(layers, c):
    def loss(own, others, s, **params):
        y = own + 0.1 * others
        for layer in layers:
            y = LAYERS[layer](y, c=c, s=s, **params)
        return (y**2).sum()

    return loss


def groups_of(*players, observe=None):
    game = mpfl.Game(players, observe)
    return build_groups(game.roster, range(len(players)), game.players)[0]


PARAMS = st.fixed_dictionaries(
    {"k": st.integers(0, 2), "site": st.sampled_from(list(SITES)), "scale": st.sampled_from([0.5, 1.5])}
)
DIFFERENT = [(0.5, {"k": 0, "site": "north", "scale": 0.5}), (2.0, {"k": 2, "site": "south", "scale": 1.5})]
NAMES = list(LAYERS)


def plain_gradient(player, own, others):
    """The mean over the samples, with JAX's mode set for all threads, as plain JAX needs for callbacks."""
    jax.config.update("jax_enable_x64", True)
    try:
        gradient = jax.jit(jax.grad(lambda own, row: player.loss(own, others, row, **player.params)))
        return np.mean([gradient(own, row) for row in player.data], 0)
    finally:
        jax.config.update("jax_enable_x64", False)


@settings(max_examples=12)
@given(
    layers=st.lists(st.sampled_from(NAMES), min_size=1, max_size=3),
    kinds=st.lists(st.tuples(st.sampled_from([0.5, 2.0]), PARAMS), min_size=2, max_size=3),
)
@example(NAMES[0::6], DIFFERENT)
@example(NAMES[1::6], DIFFERENT)
@example(NAMES[2::6], DIFFERENT)
@example(NAMES[3::6], DIFFERENT)
@example(NAMES[4::6], DIFFERENT)
@example(NAMES[5::6], DIFFERENT)
@example(["rule"], DIFFERENT)
@example(["callback by text", "callback by integer"], [(0.5, params) for _, params in DIFFERENT])
def test_generated_losses_have_the_gradient_of_plain_jax(layers, kinds):
    random = np.random.default_rng(0)
    losses = {c: make_loss(layers, c) for c, _ in kinds}
    players = [mpfl.Player(losses[c], np.zeros(3), random.normal(size=(2, 3)), params) for c, params in kinds]
    x, others = random.normal(size=(2, len(players), 3))
    with jax.enable_x64(True):
        groups = groups_of(*players, observe=mpfl.Sum())
        found = [(group.index, group.evaluate(x[group.index], others[group.index])[1]) for group in groups]
    for indices, gradients in found:
        for index, gradient in zip(indices, gradients, strict=True):
            expected = plain_gradient(players[index], x[index], others[index])
            np.testing.assert_allclose(gradient, expected, rtol=1e-11, atol=1e-11)


def test_a_later_solve_does_not_reuse_an_earlier_callback():
    targets = {"north": 1.0}

    def loss(own, others, _):
        return (own - jax.pure_callback(lambda target=targets["north"]: np.float64(target), REAL)) ** 2

    for targets["north"] in (1.0, 5.0):
        result = mpfl.solve(mpfl.Game([mpfl.Player(loss, 0.0)]), mpfl.pearl_sgd(0.5, 1), tol=None, max_rounds=1)
        assert result.x[0] == pytest.approx(targets["north"])


def test_callbacks_get_64_bits_on_the_threads_of_compiled_code():
    seen = set()

    def look(x):
        seen.add((x.dtype, jnp.sin(x).dtype, threading.current_thread() is threading.main_thread()))
        return x + 1e-12

    def loss(own, others, row):
        return (own - jax.pure_callback(look, REAL, row.sum(), vmap_method="sequential")) ** 2

    with jax.enable_x64(True):
        (group,) = groups_of(mpfl.Player(loss, 0.0, np.zeros((2, 1))))
        busy = jnp.ones((700, 700))  # a call whose argument is not ready runs on another thread
        call = jax.jit(lambda group, x: group.map(lambda member, x: member.loss(x, jnp.zeros(0), jnp.zeros(1)), x))
        values = [call(group, 0 * (busy @ busy @ busy)[:1, :1]) for _ in range(3)]
        np.testing.assert_allclose(values, 1e-24, rtol=1e-12)
    assert {kinds[:2] for kinds in seen} == {(np.dtype("float64"),) * 2}


def test_a_loss_prints_for_each_player(capfd):
    def loss(own, others, _, name):
        jax.debug.print(name + " is at {}", own)
        return own**2

    game = mpfl.Game([mpfl.Player(loss, 3.0, params={"name": name}) for name in ("ash", "oak")])
    mpfl.solve(game, mpfl.pearl_sgd(0.1, 1), tol=None, max_rounds=1)
    jax.effects_barrier()
    assert {"ash is at 3.0", "oak is at 3.0"} <= set(capfd.readouterr().out.splitlines())


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("function", [jax.nn.relu, jax.nn.log_sigmoid, lambda x: jnp.logaddexp(x, 1), with_rule(3.0)])
def test_closures_with_equal_custom_rules_are_specialised_together(function):
    (group,) = groups_of(*[mpfl.Player(lambda own, *_, c=c: function(own - c), 0.0) for c in (1.0, 2.0, 3.0)])
    assert group.loss.program.specialised


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda own, others, _: jax.nn.softplus(own * others[0]), True),
        (lambda own, others, _: with_reverse_rule(2.0)(own), True),
        (lambda own, others, _: host_sine(own), False),
        (lambda own, others, _: own**2 * on_the_host(np.exp, others[0]), False),
        (lambda own, others, _: jax.lax.igamma(own, 2.0), False),
    ],
)
def test_second_derivatives_are_recognised(loss, expected):
    (group,) = groups_of(*[mpfl.Player(loss, 1.0)] * 2)
    assert group.has_second_derivatives == expected


class Model(eqx.Module):
    weight: np.ndarray
    temperature: float
    sizes: list


def tempered(own, others, _):
    return ((own["model"].weight / own["model"].temperature - 1) ** 2).sum() + (own["free"] - 3) ** 2


def test_python_numbers_in_a_module_are_constants(tmp_path):
    start = {"model": Model(np.zeros(2), 2.0, [1, 2]), "free": 0.0}
    game = mpfl.Game([mpfl.Player(tempered, start, constraint=mpfl.Box(jax.tree.map(lambda _: -9.0, start), 9))])
    assert game.roster.dimension == 3
    result = mpfl.solve(game, mpfl.pearl_sgd(0.5, 50), tol=None, max_rounds=2)
    mpfl.save_result(result, tmp_path)
    for [found] in result.x, mpfl.load_result(tmp_path, like=game).x:
        assert (type(found["model"].temperature), found["model"].temperature, found["model"].sizes) == (
            float,
            2,
            [1, 2],
        )
        np.testing.assert_allclose([*found["model"].weight, found["free"]], [2, 2, 3], atol=1e-6)
