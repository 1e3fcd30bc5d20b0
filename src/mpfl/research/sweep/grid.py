"""The runs that a sweep consists of."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from numbers import Integral
from typing import Any

import numpy as np

from mpfl.arrays import PyTree
from mpfl.errors import InputError
from mpfl.game.game import Game
from mpfl.research import theory
from mpfl.research.theory.coverage import with_steps
from mpfl.rounds.method import Method
from mpfl.server.training import Train
from mpfl.validation import MOST_RUNS

Methods = Method | Iterable[Method] | Mapping[str, Method]


@dataclass(frozen=True, eq=False)
class Setting:
    """A method with all its settings, which is run once for each seed."""

    name: str
    method: Method

    @property
    def local_steps(self) -> int | None:
        steps = getattr(self._local, "local_steps", None)
        return steps if isinstance(steps, int) else None

    @property
    def step_size(self) -> float | None:
        """`None` for a schedule, and for a method that has no step size."""
        step_size = getattr(self._local, "step_size", getattr(self._local, "learning_rate", None))
        return float(step_size) if isinstance(step_size, np.ndarray | float | int) else None

    @property
    def _local(self) -> Any:
        return self.method.server.local if isinstance(self.method.server, Train) else self.method.local


def list_seeds(seeds: int | Iterable[int]) -> list[int]:
    given = _listed("seeds", range(seeds) if isinstance(seeds, Integral) else seeds)
    if odd := [seed for seed in given if not (isinstance(seed, Integral) and 0 <= int(seed) < 2**63)]:
        raise InputError(f"a seed must be a whole number from 0 to 2**63 - 1, not {odd[0]!r}")
    return list(dict.fromkeys(map(int, given)))


def list_settings(methods: Methods, step_sizes: Any, local_steps: Any, seeds: int) -> list[Setting]:
    """Each method at each τ and step size, with those that share a compilation next to each other."""
    named = _named(methods)
    taus = [None] if local_steps is None else _listed("local_steps", local_steps)
    steps = [None] if step_sizes is None else _listed("step_sizes", step_sizes)
    if (runs := math.prod([len(named), len(taus), len(steps), seeds])) > MOST_RUNS:
        raise InputError(f"this sweep has {runs:,} runs, and the limit is {MOST_RUNS:,}")
    if sum(map(callable, steps)) > 1:
        raise InputError("to compare schedules, give each its own method and name: {'cosine': method, ...}")

    settings = []
    owners: dict[tuple[str, int | None], int] = {}
    for (place, (name, method)), tau, step in product(enumerate(named), taus, steps):
        setting = Setting(name, _varied(method, step, tau))
        if owners.setdefault((name, setting.local_steps), place) != place:
            raise InputError(f"two methods are called {name!r}: tell them apart with a dict, {{'name': method, ...}}")
        settings.append(setting)
    return settings


def resolve(settings: list[Setting], game: Game, reference: Sequence[PyTree]) -> list[Setting]:
    """Replace `"theory"` by its value, and drop settings that repeat another."""
    wanted = any(setting.method.wants_theory_step for setting in settings)
    constants = theory.constants(game, reference) if wanted else None
    resolved = (Setting(each.name, theory.with_theory_step(game, each.method, constants)) for each in settings)
    return list({(each.name, each.local_steps, each.step_size): each for each in resolved}.values())


def _varied(method: Method, step_size: Any, local_steps: int | None) -> Method:
    if not isinstance(server := method.server, Train):
        return with_steps(method, step_size, local_steps)
    given = {"learning_rate": step_size, "local_steps": local_steps}
    local = replace(server.local, **{name: value for name, value in given.items() if value is not None})
    return replace(method, server=replace(server, local=local))


def _named(methods: Methods) -> list[tuple[str, Method]]:
    given = _listed("methods", methods.values() if isinstance(methods, Mapping) else methods)
    if odd := [method for method in given if not isinstance(method, Method)]:
        raise InputError(f"a sweep takes methods such as mpfl.auto() or mpfl.pearl_svrg(...), not {odd[0]!r}")
    if isinstance(methods, Mapping):
        return list(zip(map(str, methods), given, strict=True))
    variants = Counter(name for name, _ in {(method.name, _compressor_name(method)) for method in given})
    return [(each.name + (f" {_compressor_name(each)}" if variants[each.name] > 1 else ""), each) for each in given]


def _compressor_name(method: Method) -> str:
    described = method.describe()["compressor"]
    if not (isinstance(described, dict) and isinstance(described.get("kind"), str)):
        return "mixed"
    kind, *values = described.values()
    return f"{kind}({', '.join(map(str, values))})"


def _listed(what: str, values: Any) -> list[Any]:
    single = isinstance(values, str) or not np.iterable(values)
    listed = [values] if single else list(islice(values, MOST_RUNS + 1))
    if not listed:
        raise InputError(f"a sweep needs at least one of {what}")
    if len(listed) > MOST_RUNS:
        raise InputError(f"there are more {what} than the limit of {MOST_RUNS:,} runs")
    return listed
