"""The named methods.

The PEARL methods are those of Balani, Yoon and Loizou, "Compressed Per-Player Local Methods for Multiplayer Federated
Learning: Exact Convergence via Increment Sharing" (arXiv:2611.08686). In each, `step_size` is a number, a schedule of
the global step or, where Theorem 4.3 applies, `"theory"`; `local_steps` is τ; `batch_size=None` is the full gradient.
`downlink` compresses an aggregate on its way down too, which is our addition.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from mpfl.errors import InputError
from mpfl.local.estimators import SGD, SVRG
from mpfl.local.gradient_steps import GradientSteps, StepSize
from mpfl.local.learner import LocalTraining
from mpfl.messages.compressors import Compressor, Uncompressed
from mpfl.rounds.method import Compressors, Method
from mpfl.server.training import Train


def auto(*, memory: int | None = None, samples: int = 65_536) -> Method:
    """The default method, with nothing to tune: Newton's method, or a first-order one where that is too dear.

    Args:
        memory: How many past rounds the first-order strategy combines. By default the game's size decides.
        samples: How many samples a player with a sampler draws, once, to stand for its distribution.
    """
    # These import SciPy, which is slow, and of no use to the other methods.
    from mpfl.local.first_order.responses import ProximalResponse
    from mpfl.server.first_order.anderson import Anderson
    from mpfl.server.newton.strategy import Newton

    return Method(ProximalResponse(samples), server=Newton(Anderson(memory)), name="auto")


def train(
    optimizer: Any = None,
    *,
    learning_rate: float | None = None,
    horizon: int | None = None,
    local_steps: int | Sequence[int] | Mapping[str, int] | None = None,
    batch_size: int | None = None,
    compression: float | None = None,
    participation: float = 1.0,
    patience: int | None = 20,
    monitor: str | None = None,
    maximize: bool | None = None,
    quorum: int | None = None,
    grace: float = 30.0,
) -> Method:
    """The method for learners: local steps of an optimiser, and compressed increments up and down.

    It ends as `completed`, after `max_rounds` (by default 50) or when validation stops improving.

    Args:
        optimizer: An Optax optimiser, or for PyTorch a function from parameters to an optimiser. Each learner keeps its
            state from round to round. The default is Adam.
        learning_rate: The default optimiser's, 0.015 or with privacy 0.04.
        horizon: The rounds in which that rate falls to a tenth, after it is held for the first 70% of them. By default
            50. Set it to `max_rounds` for a shorter or a longer run.
        local_steps: The steps in a round: one number, or one for each player, in order or by name. By default a pass
            over the learner's data, but from 10 to 200; with privacy, 4.
        batch_size: By default 32; with privacy, 64 on average.
        compression: How many times fewer bits to send than the shared weights in float32, up and down together. By
            default 30, and 4 in a game without `observe`. Masks can take back up to half of the saving.
        participation: The share of the learners, drawn anew in each round, who take part in it.
        patience: End when no score on validation data has improved for this many rounds. `None` never does.
        monitor: The one score to watch for that: `"validation_loss"` or a metric's name.
        maximize: Whether higher is better in it. By default it is, unless its name holds `loss`, `err`, `mse`, `mae`,
            `nll` or `perplexity`.
        quorum: In a federation, go on without the late or absent once this many learners are ready. By default, wait.
        grace: How many seconds the rest are then given.
    """
    local = LocalTraining(optimizer, learning_rate, local_steps, batch_size, horizon)
    return Method(
        None, server=Train(local, compression, participation, patience, monitor, maximize, quorum, grace), name="train"
    )


def pearl_sgd(step_size: StepSize, local_steps: int, batch_size: int | None = None) -> Method:
    """PEARL-SGD: τ mini-batch gradient steps with the others frozen, then send the increment.

    With a constant step size it converges linearly to a neighbourhood of the equilibrium (Theorem 4.3).
    """
    return Method(GradientSteps(SGD(), step_size, local_steps, batch_size), name="pearl-sgd")


def pearl_svrg(step_size: StepSize, local_steps: int, batch_size: int | None = None) -> Method:
    """PEARL-SVRG: the same with variance-reduced steps. It converges linearly to the equilibrium itself."""
    return Method(GradientSteps(SVRG(), step_size, local_steps, batch_size), name="pearl-svrg")


def c_pearl_sgd(
    step_size: StepSize,
    local_steps: int,
    batch_size: int | None = None,
    compressor: Compressors | None = None,
    *,
    downlink: Compressor | None = None,
) -> Method:
    """C-PEARL-SGD: PEARL-SGD with compressed increments. The neighbourhood grows; with full gradients there is none."""
    local = GradientSteps(SGD(), step_size, local_steps, batch_size)
    return Method(local, _required(compressor), name="c-pearl-sgd", downlink=downlink)


def c_pearl_svrg(
    step_size: StepSize,
    local_steps: int,
    batch_size: int | None = None,
    compressor: Compressors | None = None,
    *,
    downlink: Compressor | None = None,
) -> Method:
    """C-PEARL-SVRG: PEARL-SVRG with compressed increments. It still converges linearly to the equilibrium itself."""
    local = GradientSteps(SVRG(), step_size, local_steps, batch_size)
    return Method(local, _required(compressor), name="c-pearl-svrg", downlink=downlink)


def strategy_pearl_sgd(
    step_size: StepSize, local_steps: int, batch_size: int | None = None, compressor: Compressors | None = None
) -> Method:
    """The original PEARL-SGD (arXiv:2501.08263), which sends the new strategy and not the increment.

    Uncompressed, its iterates are those of `pearl_sgd` up to the rounding of the messages (Proposition 2.1). With a
    `compressor` it is the naive compressed form, which does not converge and exists to show that.
    """
    local = GradientSteps(SGD(), step_size, local_steps, batch_size)
    name = "strategy-pearl-sgd" if compressor is None else "naive-pearl-sgd"
    return Method(local, compressor or Uncompressed(), shares_strategy=True, name=name)


def naive_pearl_sgd(
    step_size: StepSize, local_steps: int, batch_size: int | None = None, compressor: Compressors | None = None
) -> Method:
    """`strategy_pearl_sgd` with a compressor."""
    return strategy_pearl_sgd(step_size, local_steps, batch_size, _required(compressor))


def pearl_prox(
    step_size: StepSize,
    local_steps: int,
    batch_size: int | None = None,
    *,
    proximal: float,
    compressor: Compressors | None = None,
) -> Method:
    """PEARL-Prox: PEARL-SGD on the local objective f_i + (`proximal`/2)·‖y − x_i‖², which limits drift.

    The paper names this follow-up without its text. The form of the proximal term is ours.
    """
    local = GradientSteps(SGD(), step_size, local_steps, batch_size, proximal)
    return Method(local, compressor or Uncompressed(), name="pearl-prox")


def accelerated(method: Method, *, memory: int | None = None) -> Method:
    """Any method's local work and compressor under Anderson acceleration."""
    from mpfl.server.first_order.anderson import Anderson

    return dataclasses.replace(method, server=Anderson(memory), name=f"accelerated-{method.name}")


def _required(compressor: Compressors | None) -> Compressors:
    if compressor is None:
        raise InputError("this method needs a compressor, such as RandK(k) or Quantize(bits)")
    return compressor
