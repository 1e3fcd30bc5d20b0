"""Add a message transform: clip each increment, and add noise that only its player can reproduce."""

from dataclasses import dataclass, replace

import numpy as np

import mpfl


@dataclass
class ClipAndNoise(mpfl.Transform):
    limit: float
    noise: float
    """The noise's standard deviation, as a multiple of the limit."""

    def apply(self, name, value, random):
        if name != "increment":
            return value
        clipped = value * self.limit / max(np.linalg.norm(value), self.limit)
        return clipped + random.normal(scale=self.noise * self.limit, size=value.shape)


if __name__ == "__main__":
    game, plain = mpfl.games.spectrum(), mpfl.pearl_sgd(step_size=1e-3, local_steps=20)
    answer = mpfl.solve(game).x
    for noise in (0.0, 0.01, 0.1):
        method = replace(plain, transforms=[ClipAndNoise(limit=0.1, noise=noise)])
        result = mpfl.solve(game, method, tol=None, max_rounds=300, reference=answer)
        print(f"noise {noise}: error {result.history['error'][-1]:.1e}")
