"""The formulas of Lemma 4.2 and Theorem 4.3 in Balani, Yoon and Loizou (arXiv:2611.08686)."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from mpfl.errors import InputError


@dataclass(frozen=True)
class Constants:
    """The numbers through which the theory sees a game. F is the joint gradient, and x* the equilibrium."""

    mu: float
    """μ, with ⟨F(x), x − x*⟩ ≥ μ‖x − x*‖². It is zero or less if the game is not strongly monotone."""
    ell: float
    """ℓ, with ⟨F(x), x − x*⟩ ≥ ‖F(x)‖²/ℓ. It is given as infinite if the game is not strongly monotone."""
    smoothness: float
    """L, the largest curvature of a player's loss in its own strategy."""
    sample_smoothness: float
    """The same for a single sample's loss, which is the L of the SVRG methods."""
    variance: float
    """σ² for a batch of one: the most that it is within `distance` of x*. A batch of b has a b-th of it."""
    distance: float
    """‖x₀ − x*‖. Like `variance`, it is NaN if the game is not strongly monotone."""
    estimated: frozenset[str] = frozenset()
    """The names of those of the above that are estimates, and not exact."""
    constrained: bool = False
    """Whether the game has constraints, which the theorem does not cover."""

    @property
    def strongly_monotone(self) -> bool:
        return self.mu > 0

    @property
    def kappa(self) -> float:
        """The condition number κ = ℓ/μ."""
        return self.ell / self.mu if self.strongly_monotone else math.inf


@dataclass(frozen=True)
class Guarantee:
    """Theorem 4.3 for one method at one step size γ. After R rounds, with ζ = 2 − γτA,

        E‖x − x*‖² ≤ (1 − γτμζ)^R ‖x₀ − x*‖² + γτB/(μζ).

    Errors here are relative to ‖x₀ − x*‖², like a result's `error`. Past `step_limit` nothing is guaranteed, and the
    bound is infinite.
    """

    constants: Constants
    step_size: float
    local_steps: int
    batch_size: int | None = None
    variance_reduced: bool = False
    omega: float = 0.0
    bits_per_round: int = 0

    def __post_init__(self) -> None:
        if not self.constants.strongly_monotone:
            raise InputError(
                f"the game is not strongly monotone (μ = {self.constants.mu:.3g}), so the theory has no guarantee and "
                "no step size for it: give a step size as a number, or use the default method"
            )

    @property
    def A(self) -> float:
        """The constant that limits the step size."""
        tau, ell = self.local_steps, self.constants.ell
        drift = (tau - 1) / tau * self._smoothness * math.sqrt(self.constants.kappa / 3)
        return 4 * ((1 + self.omega) * ell + drift) if self.variance_reduced else (1 + self.omega) * ell + 2 * drift

    @property
    def B(self) -> float:
        """The noise term, which is zero with variance reduction or full gradients."""
        if self.variance_reduced or self.batch_size is None:
            return 0.0
        known, gamma, tau, smoothness = self.constants, self.step_size, self.local_steps, self._smoothness
        drift = 4 * gamma * tau + (1 + 4 * gamma * tau**2 * smoothness) / (
            2 * tau * math.sqrt(known.ell * known.mu / 3)
        )
        sampling = 1 + (tau - 1) * smoothness * drift
        compression = 1 + 2 * (tau - 1) * (tau + 1) * gamma * smoothness
        return known.variance / self.batch_size / tau * (sampling + self.omega * compression)

    @property
    def step_limit(self) -> float:
        """The step size beyond which the theorem says nothing."""
        return min(self._lemma_limit, 2 / (self.local_steps * self.A))

    @property
    def applies(self) -> bool:
        """Whether the step size is within the limit."""
        return 0 < self.step_size <= self._lemma_limit and self._zeta > 0

    @property
    def rate(self) -> float:
        """The factor by which the bound's first term falls in a round: 1 − γτμζ."""
        return 1 - self._gain if self.applies else math.inf

    @property
    def neighbourhood(self) -> float:
        """The error that the bound tends to."""
        if not self.applies:
            return math.inf
        known = self.constants
        return self.step_size * self.local_steps * self.B / (known.mu * self._zeta) / (known.distance**2 or 1.0)

    def bound(self, rounds: ArrayLike) -> np.ndarray:
        """The most that the expected error can be after each of these numbers of rounds."""
        if not self.applies:
            return np.full(np.shape(rounds), np.inf)
        return np.exp(self._log_rate * np.asarray(rounds)) + self.neighbourhood

    def rounds_to(self, error: float) -> float:
        """The fewest rounds after which the bound is at most `error`: infinite if it never is."""
        if not 0 < error < math.inf:
            raise InputError(f"the target error must be a positive number, not {error!r}")
        room = error - self.neighbourhood
        return max(0.0, float(np.ceil(math.log(room) / self._log_rate))) if room > 0 else math.inf

    def bits_to(self, error: float) -> float:
        """The bits of those rounds, up and down together."""
        return self.rounds_to(error) * self.bits_per_round

    def fastest(self) -> "Guarantee":
        """The guarantee at the step size with the best rate, which is what `step_size="theory"` means."""
        return replace(self, step_size=min(self._lemma_limit, 1 / (self.local_steps * self.A)))

    def tuned(self, error: float) -> "Guarantee":
        """The guarantee at the step size that reaches `error` soonest. With noise, that is below the fastest."""
        upper = self.fastest()
        if upper.neighbourhood == 0 or upper.rounds_to(error) == 0:
            return upper
        # The neighbourhood shrinks at least in proportion to γ, so the lower end is surely small enough.
        lower = upper.step_size * min(1.0, error / upper.neighbourhood) / 4
        steps = np.geomspace(upper.step_size, lower, 2048).tolist()
        return min((replace(self, step_size=step) for step in steps), key=lambda each: each.rounds_to(error))

    @property
    def _smoothness(self) -> float:
        by_sample = self.variance_reduced and self.batch_size is not None
        return self.constants.sample_smoothness if by_sample else self.constants.smoothness

    @property
    def _lemma_limit(self) -> float:
        tau, known = self.local_steps, self.constants
        if self.variance_reduced:
            return 1 / (2 * self._smoothness * tau)
        return 1 / (known.ell * tau + 2 * (tau - 1) * self._smoothness * math.sqrt(known.kappa))

    @property
    def _zeta(self) -> float:
        return 2 - self.step_size * self.local_steps * self.A

    @property
    def _gain(self) -> float:
        return self.step_size * self.local_steps * self.constants.mu * self._zeta

    @property
    def _log_rate(self) -> float:
        """Exact also for a gain too small to subtract from 1, and finite for a rate of 0."""
        return math.log1p(-min(self._gain, 1 - 2**-53))
