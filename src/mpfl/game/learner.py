"""Players that train a network."""

import copy
import glob
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mpfl.arrays import Array
from mpfl.errors import InputError
from mpfl.game.player import Player
from mpfl.game.weights import Weights, is_torch, weights_of
from mpfl.validation import require_count, require_positive

MOST_PRIVATE_ROUNDS = 10**6


@dataclass(frozen=True)
class Privacy:
    """A learner's budget: all that it sends, and its trained model, are (ε, δ)-private for each training sample.

    Args:
        epsilon: The most that may be spent.
        delta: Well below one over the number of samples.
        clip: The norm to which each sample's gradient is cut.
        rounds: The rounds that the budget is spread over. By default, the `max_rounds` with which the run begins.
        ledger: A file in which the spending adds up over all runs that name it.
        secret: Fixes the noise, to repeat an experiment. Whoever knows it can take the noise off. By default the
            noise comes from the operating system, and `seed` has no effect on it.
    """

    epsilon: float
    delta: float
    clip: float = field(default=1.0, kw_only=True)
    rounds: int | None = field(default=None, kw_only=True)
    ledger: str | os.PathLike[str] | None = field(default=None, kw_only=True)
    secret: int | None = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        require_positive("Privacy's epsilon", self.epsilon, 1000)
        require_positive("Privacy's delta", self.delta, 0.5)
        require_positive("Privacy's clip", self.clip, 1e12)
        if self.delta < 1e-12:
            raise InputError(f"Privacy's delta must be at least 1e-12, which is the accountant's limit: {self.delta}")
        if self.rounds is not None:
            require_count("Privacy's rounds", self.rounds, MOST_PRIVATE_ROUNDS)
        if self.secret is not None:
            require_count("Privacy's secret", self.secret, 2**256, least=0)


class Steps(NamedTuple):
    """Steps of DP-SGD, as an accountant needs them."""

    sampling_rate: float
    noise: float
    """The standard deviation of the noise, over the clipping norm."""
    count: int  # type: ignore[assignment]

    @staticmethod
    def listed(numbers: Any) -> tuple["Steps", ...]:
        return tuple(Steps(rate, noise, int(count)) for rate, noise, count in np.reshape(numbers, (-1, 3)).tolist())


class Spent(NamedTuple):
    """What a learner has spent of its privacy budget, and on which steps."""

    epsilon: float
    delta: float
    steps: tuple[Steps, ...]


class Learner(Player):
    """A player that trains a network, in JAX or in PyTorch. Its entry of `result.x` is a trained copy of `model`.

    Args:
        loss: `loss(model, others, batch)`, a batch's mean loss, in the model's framework. It also gets `key`, a source
            of randomness, and `training`, which is false on validation data, if it names them. In JAX it may return
            `(loss, model)` with new state, such as a batch normalisation's.
        model: A JAX pytree or a `torch.nn.Module`. It is not changed.
        data: A pytree of arrays with samples along axis 0, a PyTorch `Dataset`, or a `Loader` of either.
        validation: Like `data`. The loss and the metrics on it enter the history, and can stop the run early.
        metrics: Functions `metric(model, batch)` by name, each a batch's mean; or one function that returns a dict.
        share: The weights that others observe: names such as `"layers.0"`, which may hold `*`, or a function such as
            `lambda model: model.body`. By default, all that are trained.
        privacy: A budget of differential privacy.
        name: What messages and results call the player.
        frozen: Weights that are not trained, given as for `share`. In PyTorch, also those without `requires_grad`.
        optimizer: Replaces that of `train` for this player. It may also be a PyTorch optimiser of `model`'s parameters.
    """

    model: Any
    validation: Any
    metrics: Mapping[str, Callable[..., Any]] | Callable[..., Mapping[str, Any]] | None
    privacy: Privacy | None
    optimizer: Any
    taken: tuple[Steps, ...] = ()
    """The private steps that have gone into `model` already."""
    _choices: tuple[Any, Any]

    def __init__(
        self,
        loss: Callable[..., Any],
        model: Any,
        data: Any,
        *,
        validation: Any = None,
        metrics: Mapping[str, Callable[..., Any]] | Callable[..., Mapping[str, Any]] | None = None,
        share: Any = None,
        privacy: Privacy | None = None,
        name: str | None = None,
        frozen: Any = None,
        optimizer: Any = None,
    ) -> None:
        try:
            if not callable(loss) or is_torch(loss):
                raise InputError("its loss must be a function loss(model, others, batch)")
            if not isinstance(privacy, Privacy | None):
                raise InputError(f"its privacy must be Privacy(epsilon, delta), not {privacy!r}")
            if not (metrics is None or callable(metrics) or isinstance(metrics, Mapping)):
                raise InputError("its metrics must be a dict of functions metric(model, batch)")
            if metrics and validation is None:
                raise InputError("it has metrics, but no validation data to take them on")
            weights = Weights.of(model, share, frozen)
        except InputError as error:
            raise InputError(f"{'a learner' if name is None else f'player {name!r}'}: {error}") from error.__cause__
        super().__init__(loss, weights.observed(), data, name=name)
        # By name, the choices hold for any model of this form, and can be pickled.
        fixed = sorted(set(range(len(weights.names))).difference(weights.changing))
        choices = tuple([glob.escape(weights.names[place]) for place in places] for places in (weights.shared, fixed))
        settings = {"validation": validation, "metrics": metrics, "privacy": privacy, "optimizer": optimizer}
        vars(self).update(settings, model=model, _choices=choices)

    def weights(self) -> Weights:
        """The model's arrays, and what is done with each."""
        return Weights.of(self.model, *self._choices)

    def starting_from(self, model: Any, spent: Spent | None = None) -> "Learner":
        """This learner with the arrays of `model`, which is a trained or a loaded one, in place of its own."""
        learner = copy.copy(self)
        vars(learner)["model"] = self.weights().adopting(model)
        if is_torch(self.model) and hasattr(self.optimizer, "param_groups"):
            moved = dict(zip(map(id, self.model.parameters()), learner.model.parameters(), strict=True))
            vars(learner)["optimizer"] = copy.deepcopy(self.optimizer, moved)
        vars(learner)["taken"] = () if spent is None else spent.steps
        vars(learner)["x0"] = learner.weights().observed()
        return learner

    def __repr__(self) -> str:
        return f"<Learner {self.name or ''}>"


_HINT = "pass it the whole model, in a game with observe=mpfl.Mean()"


def distance(model: Any, others: Any) -> Array:
    """The squared distance between a learner's shared weights and `others`, for use in its loss.

    It serves JAX and PyTorch, in a game that observes `Mean`, `Sum` or `Neighbors`.
    """
    if is_torch(model):
        named = dict(model.named_parameters())
        if not isinstance(others, Mapping) or not named.keys() >= others.keys():
            raise InputError(f"distance needs `others` by the names of the model's parameters: {_HINT}")
        squared_error = sys.modules["torch"].nn.functional.mse_loss
        return sum(squared_error(named[name], theirs, reduction="sum") for name, theirs in others.items())
    own, seen = weights_of(model), weights_of(others)
    if [leaf.shape for leaf in own] != [leaf.shape for leaf in seen]:
        raise InputError(f"distance needs `others` in the form of the model: {_HINT}")
    terms = [jnp.sum(jnp.square(mine - theirs)) for mine, theirs in zip(own, seen, strict=True) if mine is not theirs]
    return sum(terms, jnp.zeros((), np.float32))
