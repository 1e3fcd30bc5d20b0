"""A method as it crosses the wire: its settings, and never code."""

import json
from typing import Any

from mpfl.errors import InputError
from mpfl.local.estimators import SGD, SVRG
from mpfl.local.first_order.responses import ProximalResponse
from mpfl.local.gradient_steps import GradientSteps
from mpfl.local.training import LocalTraining
from mpfl.messages.compressors import Natural, Quantize, RandK, TopK, Uncompressed
from mpfl.messages.minifloat import Minifloat
from mpfl.rounds.method import Method
from mpfl.server.first_order.anderson import Anderson
from mpfl.server.newton.strategy import Newton
from mpfl.server.training import Train
from mpfl.storage.description import difference

_BUILT_IN = (
    GradientSteps,
    ProximalResponse,
    SGD,
    SVRG,
    Anderson,
    Newton,
    Uncompressed,
    RandK,
    TopK,
    Quantize,
    Natural,
    Minifloat,
    Train,
    LocalTraining,
)
_PARTS: dict[str, Any] = {part.__name__: part for part in _BUILT_IN}


def agreed_method(announced: str, own: Method | None) -> Method:
    """The method that the coordinator announces as JSON: the player's `own` if it has one, else one built here."""
    try:
        settings = json.loads(announced)
        method = own or Method(**{name: _build(value) for name, value in settings.items()})
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            "the coordinator's method holds code, such as a schedule or its own compressor, and code is never sent. "
            f"Build the same method here and pass it to mpfl.join as method=... ({error})"
        ) from None
    if differs := difference(settings, json.loads(json.dumps(method.describe())), ("at the coordinator", "here")):
        raise InputError(f"the methods differ: {differs}")
    return method


def _build(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_build, value))
    if not isinstance(value, dict):
        return value
    if not isinstance(kind := value.get("kind"), str):  # a compressor for each player, by name
        return {name: _build(item) for name, item in value.items()}
    if kind not in _PARTS:
        raise ValueError(f"{kind!r} is not built in")
    return _PARTS[kind](**{name: _build(item) for name, item in value.items() if name != "kind"})
