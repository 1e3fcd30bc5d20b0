"""Scores on held-out rows, and the model that a site would have fitted alone."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from mpfl.games.personalized.sites import Samples, Task


def fit_alone(samples: Samples, task: Task, ridge: float) -> np.ndarray:
    """The weights that minimise the site's loss with the same ridge and no coupling."""
    design, target = samples.design(), samples.target
    rows, size = design.shape
    if task == "linear":
        return np.linalg.lstsq(design.T @ design / rows + ridge * np.eye(size), design.T @ target / rows)[0]

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = design @ weights
        gradient = design.T @ (expit(logits) - target) / rows + ridge * weights
        return _log_loss(logits, target) + 0.5 * ridge * float(weights @ weights), gradient

    def hessian(weights: np.ndarray) -> np.ndarray:
        chance = expit(design @ weights)
        return (design.T * (chance * (1 - chance))) @ design / rows + ridge * np.eye(size)

    return minimize(loss, np.zeros(size), jac=True, hess=hessian, method="trust-exact", options={"gtol": 1e-9}).x


def scores(model: np.ndarray, held_out: Samples, task: Task) -> dict[str, float]:
    """How well a model in the site's own units predicts rows that it has not seen."""
    predicted, target = held_out.features @ model[:-1] + model[-1], held_out.target
    if task == "linear":
        return {
            "rmse": float(np.sqrt(np.mean((predicted - target) ** 2))),
            "mae": float(np.abs(predicted - target).mean()),
        }
    return {"accuracy": float(np.mean((predicted > 0) == target)), "log_loss": _log_loss(predicted, target)}


def _log_loss(logits: np.ndarray, target: np.ndarray) -> float:
    return float(np.mean(np.logaddexp(0, logits) - target * logits))
