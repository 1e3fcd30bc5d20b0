"""A learner's side of differential privacy: its noise, and the account of what it has spent."""

import json
import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path

import dp_accounting
import numpy as np
from dp_accounting.pld import PLDAccountant
from filelock import FileLock

from mpfl.errors import InputError
from mpfl.files import atomic_write
from mpfl.game.learner import Privacy, Spent, Steps
from mpfl.oracles.training.trainer import PrivateStep

LEDGER_VERSION = 1
_LEAST_NOISE, _MOST_NOISE = 0.25, 1e4


class BudgetSpent(Exception):
    """No noise is enough for another round."""


class Account:
    """DP-SGD (Abadi et al.) with Poisson sampling, accounted for by privacy loss distributions.

    Steps are entered before they are taken. A `ledger` keeps them through a crash or a return to a checkpoint.
    """

    def __init__(self, privacy: Privacy, name: str, taken: tuple[Steps, ...], ledger: Path | None) -> None:
        self.privacy, self.name, self.taken = privacy, name, taken
        self._ledger = ledger if privacy.ledger is None else Path(privacy.ledger)
        self._noise, self._planned = 0.0, 0

    def steps(self, count: int, planned: int, samples: int, batch_size: int, weights: int) -> Iterator[PrivateStep]:
        """Pay for `count` steps, of the `planned` ones over which the rest of the budget is spread."""
        privacy, rate = self.privacy, min(1.0, batch_size / samples)
        with ExitStack() as stack:
            if self._ledger is not None:
                self._ledger.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(f"{self._ledger}.lock"))
                entries = _read(self._ledger)
                if _count(recorded := entries.get(self.name, ())) > _count(self.taken):
                    self.taken, self._planned = recorded, 0
            if planned < count:
                raise BudgetSpent
            if planned > self._planned:
                self._noise = _noise_for(privacy.epsilon, privacy.delta, self.taken, rate, planned)
            self.taken, self._planned = _extended(self.taken, Steps(rate, self._noise, count)), planned - count
            if self._ledger is not None:
                with atomic_write(self._ledger, private=True) as file:
                    players = entries | {self.name: self.taken}
                    file.write(json.dumps({"version": LEDGER_VERSION, "players": players}).encode())
        entropy = None if privacy.secret is None else [privacy.secret, _count(self.taken), *self.name.encode()]
        return self._draw(np.random.default_rng(entropy), count, rate, samples, weights)

    def spent(self) -> Spent:
        privacy = self.privacy
        return Spent(_epsilon(self.taken, privacy.delta, privacy.epsilon), privacy.delta, self.taken)

    def _draw(
        self, random: np.random.Generator, count: int, rate: float, samples: int, weights: int
    ) -> Iterator[PrivateStep]:
        for _ in range(count):
            rows = random.choice(samples, random.binomial(samples, rate), replace=False)
            noise = random.standard_normal(weights, np.float32) * np.float32(self._noise * self.privacy.clip)
            yield PrivateStep(rows, self.privacy.clip, noise, rate * samples)


def _count(taken: tuple[Steps, ...]) -> int:
    return sum(steps.count for steps in taken)


def _extended(taken: tuple[Steps, ...], steps: Steps) -> tuple[Steps, ...]:
    if taken and taken[-1][:2] == steps[:2]:
        return *taken[:-1], steps._replace(count=taken[-1].count + steps.count)
    return *taken, steps


@lru_cache(maxsize=4096)
def _epsilon(taken: tuple[Steps, ...], delta: float, budget: float) -> float:
    """An upper bound, on a grid that is fine for this budget and this many steps."""
    accountant = PLDAccountant(value_discretization_interval=budget / (20 * math.sqrt(max(_count(taken), 400))))
    for rate, noise, count in taken:
        accountant.compose(dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise)), count)
    return float(accountant.get_epsilon(delta))


def _noise_for(epsilon: float, delta: float, taken: tuple[Steps, ...], rate: float, count: int) -> float:
    """About the least noise multiplier at which `count` more steps stay within the budget."""

    def fits(noise: float) -> bool:
        return _epsilon(_extended(taken, Steps(rate, noise, count)), delta, epsilon) <= epsilon

    if taken and fits(taken[-1].noise) and not fits(0.99 * taken[-1].noise):
        return taken[-1].noise
    # What an earlier search has left over is not worth having: it would buy steps of pure noise.
    if _epsilon(taken, delta, epsilon) > 0.99 * epsilon or not fits(_MOST_NOISE):
        raise BudgetSpent
    low, high = _LEAST_NOISE, _MOST_NOISE
    while high > 1.002 * low:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if fits(middle) else (middle, high)
    return high


def _read(path: Path) -> dict[str, tuple[Steps, ...]]:
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
        if content["version"] != LEDGER_VERSION:
            raise ValueError(f"its version is {content['version']}")
        return {
            name: tuple(Steps(float(rate), float(noise), int(count)) for rate, noise, count in taken)
            for name, taken in content["players"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a privacy ledger that this release can read: {error}") from None
