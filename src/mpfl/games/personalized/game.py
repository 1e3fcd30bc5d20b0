"""Personalised learning as a game."""

from typing import Any

import jax
import numpy as np

from mpfl.game.learner import Learner, Privacy
from mpfl.game.player import Player
from mpfl.games.personalized.sites import RangedSamples, Samples, Task


def linear_loss(weights: Any, others: Any, sample: Any, ridge: Any, coupling: Any) -> Any:
    """Half the squared error on one row, and the penalties."""
    return 0.5 * (sample["features"] @ weights - sample["target"]) ** 2 + _penalties(weights, others, ridge, coupling)


def logistic_loss(weights: Any, others: Any, sample: Any, ridge: Any, coupling: Any) -> Any:
    """The log loss on one row, and the penalties."""
    logit = sample["features"] @ weights
    return jax.nn.softplus(logit) - sample["target"] * logit + _penalties(weights, others, ridge, coupling)


def _penalties(weights: Any, others: Any, ridge: Any, coupling: Any) -> Any:
    return 0.5 * ridge * (weights**2).sum() + 0.5 * coupling * ((weights - others) ** 2).sum()


def site(name: str, samples: Samples, task: Task, ridge: float, coupling: float) -> Player:
    """The player whose strategy is its model's weights on standardised features, with the intercept last."""
    data = {"features": samples.design(), "target": samples.target}
    loss = logistic_loss if task == "logistic" else linear_loss
    return Player(
        loss, np.zeros(samples.features.shape[1] + 1), data, {"ridge": ridge, "coupling": coupling}, name=name
    )


def private_site(name: str, samples: RangedSamples, ridge: float, coupling: float, privacy: Privacy) -> Learner:
    """The same player, trained by DP-SGD."""
    one = logistic_loss if samples.task == "logistic" else linear_loss

    def loss(weights: Any, others: Any, batch: Any) -> Any:
        return jax.vmap(lambda sample: one(weights, others, sample, ridge, coupling))(batch).mean()

    data = {"features": samples.design(), "target": samples.response()}
    return Learner(loss, np.zeros(samples.features.shape[1] + 1), data, privacy=privacy, name=name)
