"""A generated game, with what is known of its answer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

import mpfl


class NoAnswer(Exception):
    """The independent solver could not give this draw's answer to enough digits."""


class Shared(NamedTuple):
    """One of SciPy's constraints, on the joint strategy or on the total."""

    constraint: object
    on_total: bool = False


@dataclass
class Generated:
    """`answer` is one equilibrium as a flat vector, and `multipliers` are given only where they are unique."""

    players: list[dict]
    """Each one's arguments to `Player`."""
    observe: object
    shared: list[Shared]
    traits: dict
    answer: np.ndarray | None
    distance: Callable[[np.ndarray], float] | None = None
    """The relative error of a flat joint strategy in all that is unique. By default, its distance from `answer`."""
    multipliers: np.ndarray | None = None
    convex: bool = True

    @cached_property
    def game(self):
        shared = [mpfl.OnTotal(each.constraint) if each.on_total else each.constraint for each in self.shared]
        players = [mpfl.Player(**arguments) for arguments in self.players]
        return mpfl.Game(players, self.observe, shared[0] if len(shared) == 1 else shared or None)

    def error(self, result):
        x = flat(result.x)
        return relative_error(x, self.answer) if self.distance is None else self.distance(x)


def flat(strategies):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(strategies)])


def relative_error(found, expected):
    return np.linalg.norm(np.subtract(found, expected)) / (np.linalg.norm(expected) or 1.0)


def pick(rng, options, p=None):
    """As `rng.choice`, but the option keeps its type."""
    return list(options)[rng.choice(len(options), p=p)]
