"""QSGD and DIANA, for ordinary distributed minimisation: workers share one variable, and the server averages."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from mpfl.arrays import Array, to_numpy
from mpfl.messages.channel import Channel
from mpfl.messages.compressors import Compressor
from mpfl.research.sweep import Curve
from mpfl.research.sweep.trial import thinned


def minimise(
    hessians: np.ndarray,
    offsets: np.ndarray,
    samples: int,
    compressor: Compressor,
    step_size: float,
    rounds: int,
    seeds: int,
    *,
    memory: bool,
) -> Curve:
    """Minimise the mean of the workers' ½ xᵀHᵢx − bᵢᵀx from x = 0, with full gradients gᵢ and an unbiased compressor.

    QSGD sends qᵢ = Q(gᵢ) and steps along their mean. With `memory` it is DIANA: it sends qᵢ = Q(gᵢ − hᵢ), steps along
    the mean of hᵢ + qᵢ, and sets hᵢ ← hᵢ + qᵢ/(1 + ω). The server answers each worker with the step in float32.
    A gradient counts as an oracle call for each of a worker's `samples`.
    """
    workers, dimension = offsets.shape
    omega = compressor.omega(dimension)
    assert omega is not None
    with jax.enable_x64(True):
        channel = Channel.of(np.arange(workers), np.full(workers, dimension), compressor)
        optimum = np.linalg.solve(hessians.sum(0), offsets.sum(0))
        rates = np.array([step_size, memory / (1 + omega)])
        errors, residuals = to_numpy(_run(hessians, offsets, optimum, channel, rates, rounds, np.arange(seeds)))
        bits = 8 * channel.total_bytes + 32 * offsets.size
    counted = np.arange(rounds + 1)
    costs = {"round": counted, "bits": counted * bits, "oracle_calls": counted * workers * samples}
    histories = [
        thinned(costs | {"error": np.r_[1.0, error], "residual": np.r_[residual[0], residual]})
        for error, residual in zip(errors, residuals, strict=True)
    ]
    return Curve.of("DIANA" if memory else "QSGD", histories, step_size=step_size)


@eqx.filter_jit
def _run(
    hessians: Array, offsets: Array, optimum: Array, channel: Channel, rates: Array, rounds: int, seeds: Array
) -> tuple[Array, Array]:
    step_size, memory_rate = rates

    def run(seed: Array) -> tuple[Array, Array]:
        def advance(state: tuple[Array, ...], round: Array) -> tuple[tuple[Array, ...], tuple[Array, Array]]:
            x, memories, peak = state
            messages = channel.encode((hessians @ x - offsets - memories).ravel(), seed, round)
            sent = channel.decode(messages, seed, round).reshape(offsets.shape)
            x = x - (step_size * (memories + sent).mean(0)).astype(np.float32)
            # Like a game's residual: the messages as steps, relative to the largest size of the workers' copies of x.
            peak, length = (
                jnp.maximum(peak, math.sqrt(len(sent)) * jnp.linalg.norm(x)),
                step_size * jnp.linalg.norm(sent),
            )
            error = ((x - optimum) ** 2).sum() / (optimum**2).sum()
            return (x, memories + memory_rate * sent, peak), (error, length / jnp.maximum(peak, length))

        start = jnp.zeros_like(optimum), jnp.zeros_like(offsets), jnp.zeros(())
        return jax.lax.scan(advance, start, jnp.arange(rounds))[1]

    return jax.lax.map(run, seeds)
