"""PEARL on the quadratic game written by hand: as a JAX user would, and as fast as we can on one core."""

from functools import partial

import jax
import jax.numpy as jnp
import numba
import numpy as np


def stacked(game):
    data = {name: np.stack([player.data[name] for player in game.players]) for name in ("A", "B", "a")}
    return data, np.stack([player.x0 for player in game.players])


def users_loss(own, others, sample):
    return 0.5 * own @ sample["A"] @ own + own @ sample["B"] @ others + sample["a"] @ own


@partial(jax.jit, static_argnames=("rounds", "steps", "batch", "svrg"))
def plain_loop(data, x, step_size, rounds, steps, batch, svrg):
    """`scan` over rounds and steps, `vmap` over players and samples, `grad` of the loss."""
    players = len(x)
    opponents = np.array([np.delete(np.arange(players), player) for player in range(players)])

    @jax.grad
    def gradient(own, others, samples):
        return jax.vmap(users_loss, (None, None, 0))(own, others, samples).mean()

    def local_steps(own, others, table, key):
        full = gradient(own, others, table) if svrg else None

        def step(y, key):
            rows = jax.random.randint(key, (batch,), 0, len(table["a"]))
            samples = jax.tree.map(lambda column: column[rows], table)
            estimate = gradient(y, others, samples)
            if svrg:
                estimate += full - gradient(own, others, samples)
            return y - step_size * estimate, None

        return jax.lax.scan(step, own, jax.random.split(key, steps))[0]

    def one_round(x, key):
        y = jax.vmap(local_steps)(x, x[opponents].reshape(players, -1), data, jax.random.split(key, players))
        return x + (y - x).astype(jnp.float32), None

    return jax.lax.scan(one_round, x, jax.random.split(jax.random.key(0), rounds))[0]


@numba.njit(fastmath=True)
def numba_loop(own_blocks, cross, linear, x, step_size, rounds, steps, batch, svrg):
    """It knows that the game is quadratic: frozen terms are formed once a round, and SVRG's cancel."""
    players, samples, size = linear.shape
    x, increments, others = x.copy(), np.empty_like(x), np.empty(cross.shape[-1])
    mean_own, mean_cross, mean_linear = own_blocks.sum(1) / samples, cross.sum(1) / samples, linear.sum(1) / samples
    frozen, summed, estimate = np.empty((samples, size)), np.empty((size, size)), np.empty(size)
    state = np.uint64(1)
    for _ in range(rounds):
        for i in range(players):
            others[: i * size], others[i * size :] = x[:i].ravel(), x[i + 1 :].ravel()
            if svrg:
                full = mean_own[i] @ x[i] + mean_cross[i] @ others + mean_linear[i]
            else:
                frozen = (cross[i].reshape(samples * size, -1) @ others).reshape(samples, size) + linear[i]
            y = np.zeros(size) if svrg else x[i].copy()
            for _ in range(steps):
                summed[:], estimate[:] = 0.0, 0.0
                for _ in range(batch):
                    state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
                    row = (state >> np.uint64(32)) * np.uint64(samples) >> np.uint64(32)
                    block, total = own_blocks[i, row].ravel(), summed.ravel()
                    for entry in range(size * size):
                        total[entry] += block[entry]
                    if not svrg:
                        for j in range(size):
                            estimate[j] += frozen[row, j]
                for j in range(size):
                    for k in range(size):
                        estimate[j] += summed[j, k] * y[k]
                for j in range(size):
                    y[j] -= step_size * (estimate[j] / batch + (full[j] if svrg else 0.0))
            increments[i] = (y if svrg else y - x[i]).astype(np.float32)
        x += increments
    return x
