"""What a round asks of a learner's framework."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, SupportsFloat

import numpy as np

from mpfl.errors import InputError
from mpfl.game.learner import Learner
from mpfl.game.weights import to_host
from mpfl.oracles.training.samples import Samples

VALIDATION_LOSS = "validation_loss"
MOST_GRADIENT_VALUES = 2**23
"""In the per-sample gradients that DP-SGD holds at once."""


class PrivateStep(NamedTuple):
    """One step of DP-SGD: (Σ clipped gradients of `rows` + `noise`) / `expected`."""

    rows: np.ndarray
    clip: float
    noise: np.ndarray
    """For the trained weights, flattened and joined."""
    expected: float


class Trainer(ABC):
    """One learner's working copy of its model, with its optimiser.

    `aggregated` says whether `others` has the form of the model, and is not the others' weights joined.
    """

    def __init__(self, learner: Learner, aggregated: bool) -> None:
        self.learner, self.weights, self.aggregated = learner, learner.weights(), aggregated
        self._named = {"key", "training"} & _parameters_of(learner.loss)

    @abstractmethod
    def observe(self, others: np.ndarray) -> None:
        """Take flat `others` for the steps that follow."""

    @abstractmethod
    def set_pace(self, factor: float) -> None:
        """Scale the optimiser's learning rate by this, for the steps that follow."""

    @abstractmethod
    def train(self, samples: Samples, rows: np.ndarray, seed: int) -> SupportsFloat:
        """Take a step on each row of `rows`, and return the mean loss. The work may go on in the background."""

    @abstractmethod
    def train_privately(self, samples: Samples, step: PrivateStep, seed: int) -> None:
        """Take one step of DP-SGD.

        The pull of the others on a blank sample does not depend on the data. It is taken out of each gradient before
        the clipping, which would weaken it, and put back afterwards.
        """

    @abstractmethod
    def validate(self, samples: Samples, batch_size: int, seed: int) -> dict[str, float]:
        """The loss and the metrics, each summed over the samples."""

    @abstractmethod
    def example_metrics(self, samples: Samples) -> Mapping[str, Any]:
        """The metrics of a small batch, or only their shapes."""

    @abstractmethod
    def arrays(self) -> list[Any]:
        """The model's arrays as they are now."""

    @abstractmethod
    def keep(self) -> Callable[[], None]:
        """A function that puts the model's arrays back to what they are now."""

    @abstractmethod
    def snapshot(self) -> dict[str, np.ndarray]:
        """The changing arrays and the optimiser's state."""

    @abstractmethod
    def restore(self, snapshot: Mapping[str, np.ndarray]) -> None: ...

    def metric_names(self, samples: Samples) -> list[str]:
        metrics = self.learner.metrics or {}
        return list(metrics if isinstance(metrics, Mapping) else self.example_metrics(samples))

    def flat(self, places: list[int], dtype: type = np.float32) -> np.ndarray:
        """These arrays of the model, flattened and joined."""
        arrays = self.arrays()
        return np.concatenate([to_host(arrays[place]) for place in places], axis=None, dtype=dtype)

    def _loss(self, model: Any, others: Any, batch: Any, key: Callable[[], Any], training: bool) -> Any:
        return self.learner.loss(
            model, others, batch, **{name: key() if name == "key" else training for name in self._named}
        )

    def _metrics(self, model: Any, batch: Any) -> dict[str, Any]:
        metrics = self.learner.metrics or {}
        if isinstance(metrics, Mapping):
            return {name: metric(model, batch) for name, metric in metrics.items()}
        found = metrics(model, batch)
        return dict(found) if isinstance(found, Mapping) else {getattr(metrics, "__name__", "metric"): found}


def _parameters_of(loss: Callable[..., Any]) -> set[str]:
    return set(list(inspect.signature(loss).parameters)[3:])


def scalar(value: Any, what: str) -> Any:
    """`value`, if it is one."""
    if value is None or np.shape(value) != ():
        found = "is None" if value is None else f"has shape {tuple(np.shape(value))}"
        raise InputError(f"{what} must be a batch's mean, a scalar, but {found}")
    return value
