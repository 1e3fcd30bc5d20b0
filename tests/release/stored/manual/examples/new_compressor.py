"""Add a compressor, and compare it with Rand-k under the same budget of bits."""

import jax
import jax.numpy as jnp

import mpfl


class Importance(mpfl.Compressor):
    """Draw coordinates in proportion to their size. Send the 1-norm, and a byte per draw for its place and sign."""

    draws: int

    def encode(self, vector, key):
        places = jax.random.categorical(key, jnp.log(jnp.abs(vector)), shape=(self.draws,))
        signed = jnp.where(vector[places] < 0, ~places, places)
        return jnp.abs(vector).sum().astype("float32"), signed.astype("int8" if len(vector) <= 128 else "int32")

    def decode(self, message, key, dimension):
        norm, signed = message
        counts = jnp.zeros(dimension).at[jnp.maximum(signed, ~signed)].add(jnp.where(signed < 0, -1.0, 1.0))
        return counts * norm / self.draws

    def omega(self, dimension):
        return (dimension - 1) / self.draws


if __name__ == "__main__":
    compressors = {"Rand-5": mpfl.RandK(5), "Importance-9": Importance(9)}  # both have ω = 1 on this game
    methods = {name: mpfl.c_pearl_svrg("theory", 20, 10, each) for name, each in compressors.items()}
    runs = mpfl.sweep(mpfl.games.quadratic(), methods, step_sizes=[1e-2, 1e-3], seeds=2, max_bits=1e7)
    print(runs)
    mpfl.plots.save(mpfl.plots.convergence(runs, x="bits"), "new_compressor.png")
