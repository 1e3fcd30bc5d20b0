"""Which methods the theorem covers, and their guarantee on a game."""

import dataclasses

import jax
import numpy as np

from mpfl.errors import InputError
from mpfl.game.game import Game
from mpfl.local.estimators import SGD, SVRG
from mpfl.local.gradient_steps import GradientSteps, StepSize
from mpfl.messages.channel import Channel
from mpfl.messages.codec import channel_of
from mpfl.research.operator import beyond_the_paper
from mpfl.research.theory.bounds import Constants, Guarantee
from mpfl.research.theory.measure import constants as measure
from mpfl.rounds.method import Method
from mpfl.server.relay import Relay


class NotCovered(InputError):
    """The method is not one of those that Theorem 4.3 is about."""


def guarantee(game: Game, method: Method, constants: Constants | None = None) -> Guarantee:
    """What Theorem 4.3 promises for one of the four PEARL methods, with any unbiased compressor.

    Args:
        game: The game.
        method: The method, with a constant step size or `"theory"`.
        constants: The game's constants, to spare measuring them again.

    Raises:
        InputError: If the game is not strongly monotone, or the theorem is not about this method.
    """
    local, omega = _covered(game, method)
    if not isinstance(constants, Constants | None):
        raise InputError(f"constants must be what theory.constants(game) returns, not a {type(constants).__name__}")
    with jax.enable_x64(True):
        bits = sum(Relay(_channel(game, method), method.shares_strategy).bits(game.roster))
    found = Guarantee(
        constants or measure(game),
        step_size=0.0 if method.wants_theory_step else float(local.step_size),
        local_steps=local.local_steps,
        batch_size=local.batch_size,
        variance_reduced=isinstance(local.estimator, SVRG),
        omega=omega,
        bits_per_round=bits,
    )
    return found.fastest() if method.wants_theory_step else found


def with_theory_step(game: Game, method: Method, constants: Constants | None = None) -> Method:
    """The method with `step_size="theory"` replaced by the step size with the best guaranteed rate.

    Any other method is returned as it is. Raises what `guarantee` does.
    """
    if isinstance(method, Method) and not method.wants_theory_step:
        return method
    return with_steps(method, guarantee(game, method, constants).step_size)


def with_steps(method: Method, step_size: StepSize | None = None, local_steps: int | None = None) -> Method:
    """The method with another step size or number of local steps. One that takes no gradient steps stays as it is."""
    if not isinstance(local := method.local, GradientSteps):
        return method
    step_size = local.step_size if step_size is None else step_size
    local_steps = local.local_steps if local_steps is None else local_steps
    return dataclasses.replace(method, local=dataclasses.replace(local, step_size=step_size, local_steps=local_steps))


def _channel(game: Game, method: Method) -> Channel:
    return channel_of(game.roster, method.compressors_for(game.roster), np.arange(len(game.roster)))


def _covered(game: Game, method: Method) -> tuple[GradientSteps, float]:
    """The method's local work, and the largest ω among the players."""

    def refuse(reason: str) -> NotCovered:
        return NotCovered(f"the theory has no guarantee and no step size for method {method.name}: {reason}")

    if not isinstance(game, Game) or not isinstance(method, Method):
        raise InputError("the theory needs a Game, and a method such as mpfl.pearl_svrg(...)")
    local = method.local
    if method.server is not None or not isinstance(local, GradientSteps):
        raise refuse("it covers gradient steps whose increments the server only relays")
    if method.downlink is not None:
        raise refuse("it does not cover a compressed downlink")
    if method.transforms:
        raise refuse("it does not cover transforms")
    if game.roster.shared is not None:
        raise refuse("it cannot honour shared constraints")
    if reason := beyond_the_paper(game):
        raise refuse(reason)
    if type(local.estimator) not in (SGD, SVRG):
        raise refuse("it covers the SGD and SVRG estimators only")
    if local.proximal is not None:
        raise refuse("it does not cover a proximal term")
    if callable(local.step_size):
        raise refuse("it covers a constant step size only")
    if any(callable(player.data) for player in game.players) and (local.estimator.needs_table or not local.batch_size):
        raise refuse("a player's data is a sampler, which has no full gradient: use an SGD method with a batch size")
    channel = _channel(game, method)
    compressors = zip(channel.compressors, channel.partition.widths, strict=True)
    omega = float(np.array([compressor.omega(size) for compressor, size in compressors], dtype=float).max())
    if np.isnan(omega):
        raise refuse("its compressor is biased")
    if method.shares_strategy and omega > 0:
        raise refuse("it compresses strategies, and not increments")
    return local, omega
