"""PEARL on the quadratic game written by hand: as a JAX user would, and as fast as we can on one core."""

from functools import cache, partial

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


@cache
def numba_loop(players, samples, size, steps, batch, svrg):
    """It knows the sizes, and that the game is quadratic: frozen terms are formed once a round, and SVRG's cancel."""
    width, area = (players - 1) * size, size * size

    @numba.njit(fastmath=True, error_model="numpy")
    def loop(own_blocks, cross, linear, x, step_size, rounds):
        x, increments, others = x.copy(), np.empty_like(x), np.empty(width)
        mean_own, mean_cross, mean_linear = own_blocks.sum(1) / samples, cross.sum(1) / samples, linear.sum(1) / samples
        blocks, frozen = own_blocks.reshape(players, samples, area), np.zeros((samples, size))
        summed, estimate, full, y = np.empty(area), np.empty(size), np.zeros(size), np.empty(size)
        rows, state = np.empty(batch, np.uint64), np.uint64(1)
        for _ in range(rounds):
            for i in range(players):
                for j in range(players - 1):
                    for k in range(size):
                        others[j * size + k] = x[j + (j >= i), k]
                for j in range(size):
                    y[j] = 0.0 if svrg else x[i, j]
                    if svrg:
                        total = mean_linear[i, j]
                        for k in range(size):
                            total += mean_own[i, j, k] * x[i, k]
                        for k in range(width):
                            total += mean_cross[i, j, k] * others[k]
                        full[j] = total
                for row in range(0 if svrg else samples):
                    for j in range(size):
                        total = linear[i, row, j]
                        for k in range(width):
                            total += cross[i, row, j, k] * others[k]
                        frozen[row, j] = total
                for _ in range(steps):
                    for b in range(batch):
                        state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
                        rows[b] = (state >> np.uint64(32)) * np.uint64(samples) >> np.uint64(32)
                    for entry in range(area):
                        summed[entry] = 0.0
                    for b in range(batch):
                        row = rows[b]
                        for entry in range(area):
                            summed[entry] += blocks[i, row, entry]
                    for j in range(size):
                        total = 0.0
                        for k in range(size):
                            total += summed[j * size + k] * y[k]
                        for b in range(0 if svrg else batch):
                            total += frozen[rows[b], j]
                        estimate[j] = total / batch + full[j]
                    for j in range(size):
                        y[j] -= step_size * estimate[j]
                for j in range(size):
                    increments[i, j] = np.float32(y[j] if svrg else y[j] - x[i, j])
            x += increments
        return x

    return loop
