"""A game's public description as JSON values, so that two parties, or a run and a checkpoint, can compare theirs."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import zip_longest
from typing import Any

import jax
import numpy as np

from mpfl import hashing
from mpfl.errors import InputError
from mpfl.game.observation import Neighbors
from mpfl.game.roster import Roster
from mpfl.game.shape import Shape
from mpfl.text import some

_ABSENT = object()


def describe_game(roster: Roster, terms: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """`terms` are any further settings on which all parties must agree."""
    spell, observe, shared = cache(_spell), roster.observe, roster.shared
    if isinstance(observe, Neighbors):
        observation = f"Neighbors({digest(*jax.tree.leaves(roster.view))})"
    else:
        observation = "everything" if observe is None else repr(observe)
    constraints = None
    if shared is not None:
        constraints = {"matrix": digest(*shared.numbers()), "bounds": digest(shared.lower, shared.upper)}
    try:
        plain_terms = json.loads(json.dumps(dict(terms or {}), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise InputError(f"the terms must be a dict of JSON values: {error}") from None
    contributions = {} if roster.contributions is None else {"contributions": list(map(spell, roster.contributions))}
    return contributions | {
        "terms": plain_terms,
        "players": roster.names,
        "shapes": dict(zip(roster.names, map(spell, roster.shapes), strict=True)),
        "observe": observation,
        "shared": constraints,
    }


def digest(*arrays: Any) -> str:
    """A short hash of some numbers, whatever type holds them."""
    return hashing.digest(*(np.asarray(array, dtype="<f8") + 0.0 for array in arrays)).hex()[:16]


def difference(first: Any, second: Any, places: tuple[str, str], path: str = "") -> str | None:
    """The first difference between two JSON values in words, or `None`. `places` say where each is from."""
    if first == second:
        return None
    if isinstance(first, dict) and isinstance(second, dict):
        pairs = ((f"{path}.{key}", first.get(key, _ABSENT), second.get(key, _ABSENT)) for key in first | second)
    elif isinstance(first, list) and isinstance(second, list):
        padded = zip_longest(first, second, fillvalue=_ABSENT)
        pairs = ((f"{path}[{place}]", one, other) for place, (one, other) in enumerate(padded))
    else:
        return f"{path[1:201] or 'the description'} is {_shown(first)} {places[0]}, but {_shown(second)} {places[1]}"
    return next(difference(one, other, places, inner) for inner, one, other in pairs if one != other)


def named(players: Sequence[str]) -> str:
    """Such as `player 'north'` or `players 'a', 'b' and 30 more`."""
    return f"player{'s' if len(players) > 1 else ''} {some(list(map(repr, players)), 5)}"


def _shown(value: Any) -> str:
    brief = reprlib.Repr()
    brief.maxstring = 120
    return "absent" if value is _ABSENT or value is None else brief.repr(value)


def _spell(shape: Shape) -> str:
    """Such as `(3, 24)` or `['bias'](), ['weights'](5,)`."""
    leaves = jax.tree.leaves_with_path(shape.unravel(np.empty(shape.size)))
    return ", ".join(jax.tree_util.keystr(path) + str(leaf.shape) for path, leaf in leaves if hasattr(leaf, "shape"))
