"""The `abs`, `maximum`, `minimum`, `relu`, `clip`, `max` and `min` of a traced loss, each as a maximum of pieces.

The solver treats t = max(u₁, …, uₖ) as its epigraph: t = uⱼ + sⱼ with slacks sⱼ > 0, and the slope is Σ θⱼ·duⱼ for
shares θⱼ > 0 that add up to 1. Each sⱼ and θⱼ are then a complementary pair, which the barrier treats like any other.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mpfl.arrays import Array
from mpfl.oracles.jax.derivatives import OWN, SAMPLE
from mpfl.oracles.jax.program import Plain, Program, Step, Values
from mpfl.oracles.jax.tracing import trace

_FAR = 1e30
"""Stands for an infinite piece, as in a clip without one of its bounds."""
_BRANCHING = {"select_n", "cond", "while", "scan", "clamp", "sign", "floor", "ceil", "round", "sort"}


class Kink(NamedTuple):
    step: int
    shape: tuple[int, ...]
    """Of the pieces, which lie along the last axis."""
    by_sample: bool
    clip: tuple[tuple[str, int], ...] = ()
    """For |r − clip(r)|: from r outwards, the name of each step of the clip and the slot that it brings in."""


class Smoothing(NamedTuple):
    """For each piece of each kink."""

    share: Array
    slack: Array
    give: Array
    """How θ grows with its piece: about θ/s."""
    lift: Array
    """Zero. It is added to the value, so that a derivative can be taken in it."""
    exact: Array
    """Whether the kink is left as it is."""


class Structure(NamedTuple):
    kinks: tuple[Kink, ...]
    """Those through which the loss depends on the player's own strategy."""
    is_analytic: bool
    """Whether the loss is one formula throughout, and so cannot be flat in one region and not in another."""


@lru_cache(maxsize=1024)
def structure_of(program: Program | Plain) -> Structure:
    if not isinstance(program, Program):
        return Structure((), False)
    if program.degree_in([OWN]) < math.inf:
        return Structure((), True)

    def run_all(arguments: list[Array], constants: list[Array]) -> Values:
        values = dict(enumerate(arguments)) | dict(zip(program.constants, constants, strict=True))
        for step in program.steps:
            values |= step.run(values)
        return values

    forms = jax.eval_shape(run_all, list(program.arguments), list(program.constant_forms))
    own, sampled, needed = {OWN}, set(range(SAMPLE, len(program.arguments))), set(program.outputs)
    passing = [step for step in program.steps if step.primitive.name != "stop_gradient"]
    for step in passing:
        if own.intersection(step.inputs):
            own.update(slot for slot in step.outputs if jnp.issubdtype(forms[slot].dtype, jnp.floating))
    for step in program.steps:
        if sampled.intersection(step.inputs):
            sampled.update(step.outputs)
    makers = {slot: step for step in program.steps for slot in step.outputs}
    for step in reversed(passing):
        if needed.intersection(step.outputs):
            needed.update(own.intersection([slot for _, slot in _clip_within(step, makers, own)] or step.inputs))

    kinks, is_analytic = [], True
    for place, step in enumerate(program.steps):
        if own.intersection(step.outputs) & needed:
            is_analytic &= step.primitive.name not in _BRANCHING
            if _is_kink(step, forms[step.inputs[0]]):
                clip = _clip_within(step, makers, own)
                inputs = {slot: forms[slot] for slot in (*step.inputs, *(slot for _, slot in clip))}
                shape = jax.eval_shape(
                    lambda inputs, step=step, clip=clip: _pieces(step, clip, inputs)[1], inputs
                ).shape
                kinks.append(Kink(place, shape, step.outputs[0] in sampled, clip))
    return Structure(tuple(kink for kink in kinks if math.prod(kink.shape)), is_analytic and not kinks)


def kink_sizes(group: Any) -> np.ndarray:
    """The number of pieces of each single kink of a member, in the order of `Smoothing`."""
    shapes = [_shape(kink, group) for kink in structure_of(group.loss.program).kinks]
    return np.repeat([shape[-1] for shape in shapes], [math.prod(shape[:-1]) for shape in shapes]).astype(int)


def smoothed_loss(member: Any, own: Array, others: Array, smoothing: Smoothing) -> tuple[Array, Array]:
    """A member's mean loss with its kinks smoothed, and their pieces."""
    program, kinks = member.loss.program, structure_of(member.loss.program).kinks
    shapes = [_shape(kink, member) for kink in kinks]
    ends = np.cumsum([math.prod(shape) for shape in shapes]).tolist()
    settings = [
        [each[end - math.prod(shape) : end].reshape(shape) for each in smoothing]
        for shape, end in zip(shapes, ends, strict=True)
    ]

    def loss(sample: tuple[Array, ...], settings: list[list[Array]]) -> tuple[Array, list[Array]]:
        values, found = member.loss.known() | dict(enumerate((own, others, *sample))), []
        by_step = {kink.step: (kink.clip, each) for kink, each in zip(kinks, settings, strict=True)}
        for place, step in enumerate(program.steps):
            if place in by_step:
                clip, setting = by_step[place]
                sign, pieces = _pieces(step, clip, values)
                found.append(pieces)
                values[step.outputs[0]] = (sign * _maximum(pieces, *setting)).astype(pieces.dtype)
            else:
                values |= step.run(values)
        return values[program.outputs[0]], found

    if member.mean_sample is not None or not member.table:
        value, pieces = loss(member.mean_sample or (), settings)
    else:
        axes = [0 if kink.by_sample else None for kink in kinks]
        values, pieces = jax.vmap(loss, (0, axes), (0, axes))(member.table, settings)
        value = values.mean() if member.row_weights is None else values @ member.row_weights
    return value, jnp.concatenate([each.ravel() for each in pieces]).astype(np.float64)


def _shape(kink: Kink, group: Any) -> tuple[int, ...]:
    return (group.samples, *kink.shape) if kink.by_sample and group.mean_sample is None else kink.shape


def _is_kink(step: Step, first_input: jax.ShapeDtypeStruct) -> bool:
    if step.primitive.name == "custom_jvp_call":
        return len(step.inputs) == 1 and step.settings == _relu(first_input.shape)
    return step.primitive.name in ("abs", "max", "min", "reduce_max", "reduce_min") and first_input.dtype.kind == "f"


@lru_cache(maxsize=256)
def _relu(shape: tuple[int, ...]) -> Any:
    program = trace(lambda x: [jax.nn.relu(x)], [jax.ShapeDtypeStruct(shape, np.float64)]).program
    return program.steps[-1].settings if isinstance(program, Program) else None


def _clip_within(step: Step, makers: dict[int, Step], own: set[int]) -> tuple[tuple[str, int], ...]:
    """The `Kink.clip` of a distance to an interval, whose nested kinks coincide and so must be taken as one."""
    difference = makers.get(step.inputs[0]) if step.primitive.name == "abs" else None
    if difference is None or difference.primitive.name != "sub":
        return ()
    for value, slot in (difference.inputs, difference.inputs[::-1]):
        clip: list[tuple[str, int]] = []
        while slot != value and (maker := makers.get(slot)) and maker.primitive.name in ("max", "min"):
            bound, slot = sorted(maker.inputs, key=own.__contains__)
            if bound in own:
                return ()
            clip.insert(0, (maker.primitive.name, bound))
        if clip and slot == value:
            return ("value", value), *clip
    return ()


def _pieces(step: Step, clip: tuple[tuple[str, int], ...], values: Values) -> tuple[int, Array]:
    """The step as sign·max(pieces)."""
    name, (first, *rest) = step.primitive.name, [jnp.asarray(values[slot]) for slot in step.inputs]
    if clip:
        value, lower, upper = values[clip[0][1]], jnp.array(-jnp.inf, first.dtype), jnp.array(jnp.inf, first.dtype)
        for limit, slot in clip[1:]:
            lower, upper = (getattr(jnp, f"{limit}imum")(end, values[slot]) for end in (lower, upper))
        pieces = jnp.stack(jnp.broadcast_arrays(value - upper, lower - value, jnp.zeros_like(first)), -1)
    elif name.startswith("reduce"):
        axes = step.params["axes"]
        moved = jnp.moveaxis(first, axes, range(-len(axes), 0))
        pieces = moved.reshape(*moved.shape[: first.ndim - len(axes)], -1)
    else:
        pieces = jnp.stack(jnp.broadcast_arrays(first, rest[0] if rest else -first if name == "abs" else 0 * first), -1)
    sign = -1 if name.endswith("min") else 1
    return sign, jnp.where(sign * pieces == -jnp.inf, -_FAR, sign * pieces)


def _maximum(pieces: Array, share: Array, slack: Array, give: Array, lift: Array, exact: Array) -> Array:
    """The value t − m and the slopes θ, as they move with the pieces while each product m = sⱼ·θⱼ stays as it is.

    Away from the kink t − m is the maximum to within m², which matters where it is the piece of another kink.
    """
    held = jax.lax.stop_gradient(pieces)
    weights, change = give / give.sum(-1, keepdims=True), pieces - held
    rise = (weights * change).sum(-1, keepdims=True)
    level = (weights * (held + slack)).sum(-1) - jax.lax.stop_gradient(share * slack).mean(-1) + rise[..., 0]
    smooth = _with_slopes(level, pieces, share + give * (change - rise))
    return jnp.where(exact[..., 0], pieces.max(-1), smooth) + lift.mean(-1)


@jax.custom_jvp
def _with_slopes(level: Array, pieces: Array, slopes: Array) -> Array:
    return level


@_with_slopes.defjvp
def _first_derivative(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """Only the gradient uses this rule. Its own derivatives follow `level` and `slopes`."""
    level, _, slopes = primals
    return level, (slopes * tangents[1]).sum(-1)
