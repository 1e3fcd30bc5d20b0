from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mpfl
from tests.training.games import accuracy, client, game, learner, loss, network, samples, weights

TEST = samples(99, 400)


def test_learners_learn_from_each_other_with_no_settings():
    start = weights(network())
    together, alone = mpfl.solve(game()), mpfl.solve(game(loss=partial(loss, pull=0.0)))
    assert (together.status, together.converged, together.check) == ("completed", False, None)
    assert min(accuracy(model, TEST) for model in together.x) > 0.85 > 0.6 > max(accuracy(m, TEST) for m in alone.x)
    assert all(isinstance(model, eqx.nn.MLP) and model.layers[0].weight.dtype == np.float32 for model in together.x)
    np.testing.assert_array_equal(weights(network()), start)
    scores = [accuracy(model, samples(100 + number, 73)) for number, model in enumerate(together.x)]
    assert together.history["accuracy"][-1] == pytest.approx(np.mean(scores), abs=1e-6)


WEIGHTS = np.array([[7.0, 0.5, 0.0], [0.2, 0.0, -0.3], [0.0, 0.4, 0.0]])


@pytest.mark.parametrize(("same_start", "participation"), [(True, 0.6), (False, 1.0)])
@pytest.mark.parametrize(
    ("observe", "links"),
    [
        (mpfl.Mean(), np.ones((3, 3)) / 2),
        (mpfl.Sum(), np.ones((3, 3))),
        (mpfl.Neighbors(WEIGHTS), WEIGHTS),
        (None, np.ones((3, 3))),
    ],
)
def test_compressed_training_reaches_the_equilibrium_of_a_quadratic_game(observe, links, same_start, participation):
    def quadratic(own, others, batch):
        seen = others.reshape(2, -1).sum(0) if observe is None else others
        return ((own - 0.3 * seen - batch.mean(0)) ** 2).sum() / 2

    targets = np.random.default_rng(0).standard_normal((3, 1, 200)).astype(np.float32)
    starts = [np.full(200, 1.0 if same_start else place, np.float32) for place in range(3)]
    players = [mpfl.Learner(quadratic, start, target) for start, target in zip(starts, targets, strict=True)]
    method = mpfl.train(optax.sgd(0.5), batch_size=1, compression=30, participation=participation)
    result = mpfl.solve(mpfl.Game(players, observe), method, max_rounds=200)
    expected = np.linalg.solve(np.eye(3) - 0.3 * links * (1 - np.eye(3)), targets[:, 0])
    np.testing.assert_allclose(result.x, expected, atol=1e-2 if participation < 1 else 1e-4)


def test_the_optimisers_state_is_kept_and_local_steps_differ_by_player():
    def slope(own, others, batch):
        return (own**2).sum() / 2

    optimizer, start = optax.sgd(0.1, momentum=0.9), np.ones(2)
    players = [mpfl.Learner(slope, start, np.zeros((5, 1)), name=name) for name in "ab"]
    result = mpfl.solve(
        mpfl.Game(players, mpfl.Mean()), mpfl.train(optimizer, local_steps={"a": 2, "b": 13}), max_rounds=3
    )
    for found, steps in zip(result.x, (6, 39), strict=True):
        x, velocity = 1.0, 0.0
        for _ in range(steps):
            x -= 0.1 * (velocity := 0.9 * velocity + x)
        assert found.dtype == np.float64
        np.testing.assert_allclose(found, x, rtol=1e-12)
    assert result.oracle_calls == 45 * 32


def test_the_default_rate_is_held_and_then_falls_to_a_tenth_at_the_horizon():
    """On a constant slope each of Adam's steps is as long as its rate, so the loss shows the rates."""
    players = [mpfl.Learner(lambda own, others, _: own.sum(), np.zeros(1), np.zeros(1))] * 2
    method = mpfl.train(learning_rate=0.5, horizon=10, local_steps=1)
    rates = -np.diff(mpfl.solve(mpfl.Game(players, mpfl.Mean()), method, max_rounds=13).history["loss"][1:])
    np.testing.assert_allclose(rates, 0.5 * np.array([1] * 8 + [0.775, 0.325, 0.1, 0.1]), rtol=1e-4)


def test_the_default_optimiser_trains_half_precision_weights():
    def error(own, others, batch):
        return ((own - batch) ** 2).mean()

    players = [mpfl.Learner(error, np.zeros(2, np.float16), np.array([[0.5, 0]], np.float16))] * 2
    found = mpfl.solve(mpfl.Game(players, mpfl.Mean()), max_rounds=12).x[0]
    assert found.dtype == np.float16
    np.testing.assert_allclose(found, [0.5, 0], atol=0.01)


@pytest.mark.parametrize("count", [60, 70])
def test_a_pass_takes_each_sample_once_whether_or_not_all_fit_in_a_call(count):
    players = [mpfl.Learner(lambda own, others, batch: -own @ batch.sum(0), np.zeros(70), np.eye(70)[:count])] * 2
    result = mpfl.solve(mpfl.Game(players, mpfl.Mean()), mpfl.train(optax.sgd(1.0), batch_size=2), max_rounds=2)
    np.testing.assert_array_equal(result.x[0], 2 * (np.arange(70) < count))


def test_bits_are_a_thirtieth_and_only_those_who_take_part_are_charged():
    def pull(own, others, _):
        return mpfl.distance(own, others) + own.sum()

    players = mpfl.Game([mpfl.Learner(pull, np.zeros(25_450, np.float32), np.zeros(1))] * 10, mpfl.Mean())
    everyone, some = (mpfl.solve(players, mpfl.train(participation=share), max_rounds=12) for share in (1, 0.3))
    assert 30 < 12 * 10 * 64 * 25_450 / everyone.history["bits"][-1] < 40
    assert 0.2 < some.bits_up / everyone.bits_up < 0.4
    assert 0.2 < some.bits_down / everyone.bits_down < 0.5
    assert some.oracle_calls == 0.3 * everyone.oracle_calls


def test_private_and_frozen_weights():
    for share in "layers.0", ["*.0.weight", "*.0.bias"], lambda model: model.layers[0]:
        found = game(2, share=share, frozen="layers.1.bias")
        assert found.roster.sizes.tolist() == [13 * 32] * 2
    for model in mpfl.solve(found, max_rounds=2).x:
        np.testing.assert_array_equal(model.layers[1].bias, network().layers[1].bias)
        assert not np.allclose(model.layers[1].weight, network().layers[1].weight)


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def with_equinox():
    def make(key):
        first, last = eqx.nn.Linear(12, 16, key=key), eqx.nn.Linear(16, 4, key=key)
        return eqx.nn.Sequential(
            [first, eqx.nn.BatchNorm(16, "batch", 1e-5, momentum=0.8, mode="batch"), eqx.nn.Dropout(0.2), last]
        )

    def apply(model, x, key):
        each = jax.vmap(lambda x, key: model[0](x, model[1], key=key), out_axes=(0, None), axis_name="batch")
        return each(x, jax.random.split(key, len(x)))

    def loss(model, others, batch, key):
        logits, state = apply(model, batch[0], key)
        return cross_entropy(logits, batch[1]) + 0.1 * mpfl.distance(model, others), (model[0], state)

    model = eqx.nn.make_with_state(make)(jax.random.key(0))
    return model, loss, lambda model, x: apply(model, x, jax.random.key(0))[0]


def with_nnx():
    from flax import nnx

    def loss(model, others, batch):
        return cross_entropy(model(batch[0]), batch[1]) + 0.1 * mpfl.distance(model, others)

    rngs = nnx.Rngs(0)
    layers = nnx.Linear(12, 16, rngs=rngs), nnx.BatchNorm(16, momentum=0.8, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
    return nnx.Sequential(*layers, nnx.Linear(16, 4, rngs=rngs)), loss, lambda model, x: model(x)


def with_linen():
    from flax import linen

    class Network(linen.Module):
        @linen.compact
        def __call__(self, x, training):
            x = linen.BatchNorm(not training, momentum=0.8)(linen.Dense(16)(x))
            return linen.Dense(4)(linen.Dropout(0.2, deterministic=not training)(x))

    def loss(model, others, batch, key, training):
        logits, state = Network().apply(model, batch[0], training, rngs={"dropout": key}, mutable="batch_stats")
        return cross_entropy(logits, batch[1]) + 0.1 * mpfl.distance(model, others), state

    model = Network().init(jax.random.key(0), np.zeros((1, 12), np.float32), False)
    return model, loss, lambda model, x: Network().apply(model, x, False)


@pytest.mark.parametrize("build", [with_equinox, with_nnx, with_linen])
def test_batch_normalisation_and_dropout(build, tmp_path):
    """The features are far from zero, so only a model whose statistics were kept can classify them."""
    model, loss, logits = build()

    def shifted(seed):
        x, y = samples(seed, 100)
        return x + 30, y

    def metrics(model, batch):
        return {"accuracy": (logits(model, batch[0]).argmax(1) == batch[1]).mean()}

    players = [mpfl.Learner(loss, model, shifted(n), validation=shifted(n + 5), metrics=metrics) for n in range(2)]
    both = mpfl.Game(players, mpfl.Mean())
    assert both.roster.sizes[0] == 13 * 16 + 2 * 16 + 17 * 4
    result = mpfl.solve(both, mpfl.train(learning_rate=3e-3, patience=None), max_rounds=45)
    assert result.history["accuracy"][-1] > 0.85
    assert type(result.x[0]) is type(model)
    mpfl.save_result(result, tmp_path)
    same = jax.tree.map(lambda a, b: bool(jnp.all(a == b)), mpfl.load_result(tmp_path, like=both).x, result.x)
    assert all(jax.tree.leaves(same))


def test_a_generator_and_a_discriminator():
    """The generator has to find the data's mean, which only the discriminator sees."""

    def discriminate(weights, x):
        return x @ weights[:2] + weights[2]

    def forger(shift, discriminator, noise, key):
        return jax.nn.softplus(-discriminate(discriminator, shift + jax.random.normal(key, noise.shape))).mean()

    def judge(weights, shift, real, key):
        fake = shift + jax.random.normal(key, real.shape)
        errors = jax.nn.softplus(-discriminate(weights, real)) + jax.nn.softplus(discriminate(weights, fake))
        return errors.mean() + 0.1 * weights @ weights

    real = np.random.default_rng(0).normal([2, -1], 1, (500, 2))
    players = [
        mpfl.Learner(forger, np.zeros(2, np.float32), 0 * real),
        mpfl.Learner(judge, np.zeros(3, np.float32), real),
    ]
    result = mpfl.solve(mpfl.Game(players), mpfl.train(optax.sgd(0.05), local_steps=5), max_rounds=200)
    np.testing.assert_allclose(result.x[0], real.mean(0), atol=0.15)


def test_a_resumed_run_is_the_undisturbed_one(tmp_path):
    method = mpfl.train(participation=0.75)
    whole = mpfl.solve(game(), method, max_rounds=7)
    mpfl.solve(game(), method, max_rounds=3, checkpoint=tmp_path)
    resumed = mpfl.solve(game(), method, max_rounds=7, checkpoint=tmp_path)
    np.testing.assert_array_equal(weights(resumed.x), weights(whole.x))
    np.testing.assert_equal(resumed.history, whole.history)
    with pytest.raises(mpfl.InputError, match="changed"):
        mpfl.solve(game(model=network(1)), method, checkpoint=tmp_path)


def test_runs_of_one_round_go_on_from_each_other():
    result = None
    for _ in range(12):
        result = mpfl.solve(game(validation=None, metrics=None), max_rounds=1, start=result)
    assert min(accuracy(model, TEST) for model in result.x) > 0.7


def test_the_callback_sees_each_round_and_can_end_the_run():
    seen = []

    def callback(progress):
        seen.append((progress.round, progress.bits, progress["accuracy"]))
        return np.float32(progress["accuracy"]) > 0.7

    result = mpfl.solve(game(), callback=callback)
    assert result.status == "stopped"
    assert seen == list(zip(*(result.history[name][1:] for name in ("round", "bits", "accuracy")), strict=True))
    assert [each[2] > 0.7 for each in seen] == [False] * (result.rounds - 1) + [True]


def test_training_ends_when_validation_stops_improving():
    x, y = samples(7, 50)
    result = mpfl.solve(game(validation=(x, (y + 1) % 4)), mpfl.train(patience=3, monitor="validation_loss"))
    assert result.status == "completed"
    assert result.rounds == np.nanargmin(result.history["validation_loss"]) + 3 < 50
    assert "without improvement" in result.message


def test_a_loss_that_turns_nan_names_its_player_and_keeps_the_result():
    start = network()

    def fragile(model, others, batch):
        return loss(model, others, batch) + 0 * jnp.sqrt(1 - mpfl.distance(model, start) / 15)

    with pytest.raises(mpfl.NotConverged, match=r"player 'oak'.*NaN") as caught:
        mpfl.solve(mpfl.Game([learner(0), learner(1, fragile, name="oak")], mpfl.Mean()))
    result = caught.value.result
    assert result.status == "failed"
    assert result.rounds > 0
    assert np.isfinite(weights(result.x)).all()
    assert accuracy(result.x[1], client(1)) > 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": eqx.nn.MLP(12, 4, 31, 1, key=jax.random.key(0))}, "cannot add the strategy of player 'oak'"),
        ({"loss": lambda model, others, batch: batch[0][:, 0]}, r"'oak': its loss must be a batch's mean.*\(32,\)"),
        ({"loss": lambda model, others, batch: batch[2]}, r"'oak': its code raised IndexError.*test_jax.py"),
        ({"share": "body"}, "'oak': `share` names 'body', but its model's weights are .*layers.0.weight"),
        ({"frozen": "*"}, "'oak': its model has no weights to train"),
        ({"validation": (np.zeros((3, 12)), np.zeros(4))}, r"'oak': validation\[1\] has 4 samples"),
        ({"metrics": {"other": accuracy}}, "must have the same metrics"),
        ({"optimizer": "adam"}, "'oak': a JAX model needs an Optax optimiser"),
    ],
)
def test_bad_learners_are_named(options, message):
    with pytest.raises(mpfl.MpflError, match=message):
        mpfl.solve(mpfl.Game([learner(0), learner(1, name="oak", **options)], mpfl.Mean()))


def test_each_kind_of_player_is_sent_to_its_method():
    large = eqx.nn.MLP(784, 10, 32, 1, key=jax.random.key(0))
    plain = mpfl.Player(lambda own, _, row: own(row).sum(), large, np.zeros((3, 784)))
    with pytest.raises(mpfl.InputError, match=r"25,450 weights.*mpfl\.Learner"):
        mpfl.solve(mpfl.Game([plain] * 2, mpfl.Mean()))
    with pytest.raises(mpfl.InputError, match="train is for Learners"):
        mpfl.solve(mpfl.Game([plain] * 2, mpfl.Mean()), mpfl.train())
    with pytest.raises(mpfl.InputError, match=r"only under the method mpfl\.train"):
        mpfl.solve(game(), mpfl.pearl_sgd(0.1, 1))
    with pytest.raises(mpfl.InputError, match="'player-1' is not a Learner"):
        mpfl.Game([learner(0), plain])
