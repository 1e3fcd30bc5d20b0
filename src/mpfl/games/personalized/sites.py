"""A site's samples, on its own scale."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

Task = Literal["linear", "logistic"]


@dataclass(frozen=True)
class Samples:
    """Rows of features in the site's own units, and the target of each."""

    features: np.ndarray
    target: np.ndarray

    @cached_property
    def constant(self) -> np.ndarray:
        """Which features never vary. Their standard deviation may round to something other than zero."""
        return np.ptp(self.features, axis=0) == 0

    @cached_property
    def standard(self) -> tuple[np.ndarray, np.ndarray]:
        """Each feature's centre and scale. A constant one is only centred."""
        centre = np.where(self.constant, self.features[0], self.features.mean(axis=0))
        return centre, np.where(self.constant, 1.0, self.features.std(axis=0))

    def design(self) -> np.ndarray:
        """The standardised features, then a column of ones for the intercept."""
        centre, scale = self.standard
        return np.column_stack([(self.features - centre) / scale, np.ones(len(self.target))])

    def in_own_units(self, weights: np.ndarray) -> np.ndarray:
        """The model that predicts the same from the features as they are in the table, with its intercept last.

        A constant feature gets 0. Its weight is borrowed from other sites, on a scale that this site does not have.
        """
        centre, scale = self.standard
        coefficients = np.where(self.constant, 0.0, weights[:-1] / scale)
        return np.append(coefficients, weights[-1] - coefficients @ centre)

    def hold_out(self, fraction: float, seed: int) -> tuple["Samples", "Samples"]:
        """The rows to train on, and a random `fraction` of them set aside: at least one of each."""
        rows = len(self.target)
        held = np.random.default_rng(seed).permutation(rows) < np.clip(round(fraction * rows), 1, rows - 1)
        return Samples(self.features[~held], self.target[~held]), Samples(self.features[held], self.target[held])

    def filled(self, known: "Samples") -> "Samples":
        """With each missing feature at its mean in `known`, or at 0 if it is missing there throughout."""
        counts = np.count_nonzero(~np.isnan(known.features), axis=0)
        means = np.nansum(known.features, axis=0) / np.maximum(counts, 1)
        # Rounding must not make a feature that has one value vary.
        means = np.clip(means, *(np.nan_to_num(end.reduce(known.features)) for end in (np.fmin, np.fmax)))
        return Samples(np.where(np.isnan(self.features), means, self.features), self.target)


@dataclass(frozen=True)
class RangedSamples(Samples):
    """Samples on a public scale, so that nothing but the training sees their values.

    `ranges` has the lower and the upper end for each feature, and last for the target. They become −1 and 1.
    """

    ranges: np.ndarray
    task: Task

    @staticmethod
    def of(samples: Samples, ranges: np.ndarray, task: Task) -> "RangedSamples":
        """With each missing feature at the middle of its range."""
        features = np.where(np.isnan(samples.features), ranges[:-1].mean(axis=1), samples.features)
        return RangedSamples(features, samples.target, ranges, task)

    @cached_property
    def constant(self) -> np.ndarray:
        return np.zeros(self.features.shape[1], bool)

    @cached_property
    def standard(self) -> tuple[np.ndarray, np.ndarray]:
        return self.ranges[:-1].mean(axis=1), np.ptp(self.ranges[:-1], axis=1) / 2

    def design(self) -> np.ndarray:
        return super().design().clip(-1, 1)

    def response(self) -> np.ndarray:
        """The target as it is trained on."""
        centre, scale = self._target_scale
        return ((self.target - centre) / scale).clip(-1, 1)

    def in_own_units(self, weights: np.ndarray) -> np.ndarray:
        centre, scale = self._target_scale
        return super().in_own_units(np.append(scale * weights[:-1], scale * weights[-1] + centre))

    @property
    def _target_scale(self) -> tuple[float, float]:
        return (0.0, 1.0) if self.task == "logistic" else (self.ranges[-1].mean(), np.ptp(self.ranges[-1]) / 2)
