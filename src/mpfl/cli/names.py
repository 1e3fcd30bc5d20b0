"""Methods and compressors by the names that the command line uses."""

import inspect
from collections.abc import Callable
from typing import Any

from mpfl import methods
from mpfl.errors import InputError
from mpfl.messages.compressors import Compressor, Natural, Quantize, RandK, TopK
from mpfl.rounds.method import Method

METHODS: dict[str, Callable[..., Method]] = {
    "auto": methods.auto,
    "pearl-sgd": methods.pearl_sgd,
    "pearl-svrg": methods.pearl_svrg,
    "c-pearl-sgd": methods.c_pearl_sgd,
    "c-pearl-svrg": methods.c_pearl_svrg,
    "pearl-prox": methods.pearl_prox,
    "strategy-pearl-sgd": methods.strategy_pearl_sgd,
    "naive-pearl-sgd": methods.naive_pearl_sgd,
}
_COMPRESSORS: dict[str, Callable[[int], Compressor]] = {"randk": RandK, "topk": TopK, "quantize": Quantize}


def parse_compressor(text: str) -> Compressor:
    """The compressor written `randk:K`, `topk:K`, `quantize:BITS` or `natural`."""
    name, _, number = text.strip().lower().partition(":")
    if name == "natural" and not number:
        return Natural()
    if name in _COMPRESSORS and number.isdecimal() and len(number) < 100:
        return _COMPRESSORS[name](int(number))
    raise InputError(f"unknown compressor {text!r}: write randk:K, topk:K, quantize:BITS or natural")


def parse_method(name: str, *, compressor: str | None = None, downlink: str | None = None, **settings: Any) -> Method:
    """The method called `name`, with those of the `settings` that are not `None`."""
    recipe = METHODS.get(name.strip().lower().replace("_", "-"))
    if recipe is None:
        raise InputError(f"unknown method {name!r}: choose from {', '.join(METHODS)}")
    for setting, text in (("compressor", compressor), ("downlink", downlink)):
        settings[setting] = None if text is None else parse_compressor(text)
    given = {setting: value for setting, value in settings.items() if value is not None}
    parameters = inspect.signature(recipe).parameters
    if unused := [setting for setting in given if setting not in parameters]:
        raise InputError(f"method {name} takes no {_options(unused)}; another --method may")
    required = [setting for setting, parameter in parameters.items() if parameter.default is parameter.empty]
    if missing := [setting for setting in required if setting not in given]:
        raise InputError(f"method {name} needs {_options(missing)}")
    return recipe(**given)


def _options(settings: list[str]) -> str:
    return ", ".join("--" + setting.replace("_", "-") for setting in settings)
