"""Local training of a JAX model with an Optax optimiser."""

import math
import sys
from collections.abc import Callable, Hashable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from mpfl.arrays import Array, PyTree
from mpfl.errors import InputError
from mpfl.game.learner import Learner
from mpfl.game.weights import TreeWeights, like, name_of, pieces, to_host
from mpfl.oracles.jax.compiling import Compiled
from mpfl.oracles.training.samples import Samples
from mpfl.oracles.training.trainer import MOST_GRADIENT_VALUES, VALIDATION_LOSS, PrivateStep, Trainer, scalar

_MOST_STEPS_IN_A_CALL, _BYTES_IN_A_CALL = 32, 2**22
_VALIDATION_RATIO = 8


class _State(NamedTuple):
    changing: list[Array]
    optimizer: list[Array]
    steps: Array
    """Of this round."""
    mean: Array
    """Of those steps' losses."""


class _Fixed(NamedTuple):
    frozen: list[Array]
    others: Array
    seed: Array
    pace: Array


@cache
def adam(learning_rate: float) -> optax.GradientTransformation:
    """Its moments are at least float32, since in half precision they underflow or stop changing."""
    inner, widened = optax.adam(learning_rate), partial(jax.tree.map, _widened)
    return optax.GradientTransformation(  # under `jit`, so that later runs need not trace it again
        jax.jit(lambda params: inner.init(widened(params))),
        jax.jit(lambda updates, state, params=None: inner.update(widened(updates), state)),
    )


def _in_own_precision(method: Callable[..., Any]) -> Any:
    def run(self: "JaxTrainer", *arguments: Any) -> Any:
        with jax.enable_x64(self.wide):
            return method(self, *arguments)

    return run


class JaxTrainer(Trainer):
    """`compiled` is common to the learners of a site, so that those of one form are traced once."""

    weights: TreeWeights

    def __init__(self, learner: Learner, aggregated: bool, optimizer: Any, compiled: dict[Hashable, Any]) -> None:
        super().__init__(learner, aggregated)
        if not isinstance(optimizer, optax.GradientTransformation | optax.MultiSteps):
            raise InputError(f"a JAX model needs an Optax optimiser, such as optax.adam(1e-3), not {optimizer!r:.60}")
        weights, self._optimizer = self.weights, optax.with_extra_args_support(optimizer)
        self.wide = any(weights.arrays[place].dtype == np.float64 for place in weights.trained)
        self._frozen = sorted(set(range(len(weights.arrays))).difference(weights.changing))
        metrics = learner.metrics.items() if isinstance(learner.metrics, Mapping) else [(None, learner.metrics)]
        form = (
            (id(learner.loss), id(optimizer), *((name, id(metric)) for name, metric in metrics)),
            (weights.structure, *map(_identity, weights.leaves)),
            tuple(map(tuple, (weights.changing, weights.shared))),
        )
        self._compiled: dict[Hashable, Any] = compiled.setdefault(form, {})
        self._stepper: tuple[Compiled, int] | None = None
        """The compiled step, and how many to take in one call."""
        self._resident: PyTree = None
        """All samples, on the device, if they are few."""
        with jax.enable_x64(self.wide):
            arrays = jax.device_put(weights.arrays)
            parameters = weights.only(weights.trained, [arrays[place] for place in weights.trained])
            self._optimizer_form: Any
            state, self._optimizer_form = jax.tree.flatten(self._optimizer.init(parameters))
            self._no_steps = jax.device_put({"steps": np.int32(0), "mean": np.float32(0)})
            self._state = _State([arrays[place] for place in weights.changing], jax.device_put(state), **self._no_steps)
            self._fixed = _Fixed([arrays[place] for place in self._frozen], None, None, np.float32(1))

    def observe(self, others: np.ndarray) -> None:
        [own] = _aligned(1, others.shape, np.float32)
        own[:] = others
        self._fixed = self._fixed._replace(others=own)

    def set_pace(self, factor: float) -> None:
        self._fixed = self._fixed._replace(pace=np.float32(factor))

    @_in_own_precision
    def train(self, samples: Samples, rows: np.ndarray, seed: int) -> Array:
        state, fixed = self._state._replace(**self._no_steps), self._seeded(seed)
        if self._stepper is None:
            example = self._example(samples, rows.shape[1])
            size = sum(column.nbytes for column in jax.tree.leaves(example))
            in_a_call = int(np.clip(_BYTES_IN_A_CALL // size, 1, _MOST_STEPS_IN_A_CALL))
            self._stepper = self._compile(self._step, state, fixed, example), in_a_call
        step, in_a_call = self._stepper
        if step.convolves or in_a_call == 1:  # XLA runs a convolution at less than half the speed inside a loop
            fixed = jax.device_put(fixed)
            for batch in rows:
                state = step(state, fixed, _take(samples, batch))
        else:
            for first in range(0, len(rows), in_a_call):
                chosen = rows[first : first + in_a_call]
                state = step.repeatedly(state, fixed, *self._table(samples, chosen, in_a_call), len(chosen))
        self._state = state
        return state.mean

    @_in_own_precision
    def train_privately(self, samples: Samples, step: PrivateStep, seed: int) -> None:
        state, fixed = self._state._replace(steps=np.int32(0)), self._seeded(seed)
        blank = jax.tree.map(np.zeros_like, self._example(samples, 1))
        pull, state = self._run(self._pull, state, fixed, blank)
        total, size = step.noise, int(np.clip(MOST_GRADIENT_VALUES // len(step.noise), 1, 16))
        for first in range(0, len(step.rows), size):
            rows = step.rows[first : first + size]
            batch, real = _take(samples, np.resize(rows, size)), np.arange(size) < len(rows)
            arguments = self._state._replace(steps=np.int32(first)), fixed, batch, real, pull, np.float32(step.clip)
            total = self._run(self._add_clipped, total, *arguments)
        self._state = self._run(self._apply_private, state, total, pull, np.float32(step.expected), fixed.pace)

    @_in_own_precision
    def validate(self, samples: Samples, batch_size: int, seed: int) -> dict[str, float]:
        # Batches come in a few sizes only, so that data of any length needs no compilation of its own.
        size, done, found, fixed = 1, 0, [], self._seeded(seed)
        while size * _VALIDATION_RATIO <= 4 * batch_size:
            size *= _VALIDATION_RATIO
        while done < samples.count:
            while size > samples.count - done:
                size //= _VALIDATION_RATIO
            batch = _take(samples, np.arange(done, done + size))
            found.append((size, self._run(self._scores, self._state.changing, fixed, batch, np.int32(done))))
            done += size
        return {name: sum(size * float(scores[name]) for size, scores in found) for name in found[0][1]}

    @_in_own_precision
    def example_metrics(self, samples: Samples) -> Mapping[str, Any]:
        def metrics(arrays: list[Array], batch: PyTree) -> dict[str, Any]:
            return self._metrics(_for_inference(self.weights.tree(arrays)), batch)

        return jax.eval_shape(metrics, self.arrays(), self._example(samples, 1))

    def arrays(self) -> list[Array]:
        return self._joined(self._state.changing, self._fixed.frozen)

    def keep(self) -> Callable[[], None]:
        return partial(setattr, self, "_state", self._state)

    def snapshot(self) -> dict[str, np.ndarray]:
        parts = {"model": self._state.changing, "optimizer": self._state.optimizer}
        return {f"{kind}.{place}": to_host(each) for kind, part in parts.items() for place, each in enumerate(part)}

    @_in_own_precision
    def restore(self, snapshot: Mapping[str, np.ndarray]) -> None:
        changing, optimizer = (
            [like(snapshot[f"{kind}.{place}"], each) for place, each in enumerate(part)]
            for kind, part in (("model", self._state.changing), ("optimizer", self._state.optimizer))
        )
        self._state = self._state._replace(changing=changing, optimizer=optimizer)

    def _table(self, samples: Samples, rows: np.ndarray, steps: int) -> tuple[PyTree, np.ndarray]:
        """A table that holds these batches, and their rows in it.

        Both have room for `steps` batches, so that data of any length needs no compilation of its own.
        """
        places = np.zeros((steps, rows.shape[1]), np.int32)
        allocate = partial(_aligned, places.size)
        if not samples.are_arrays or samples.count > places.size:
            places[: len(rows)] = np.arange(rows.size).reshape(rows.shape)
            return samples.take_into(rows.ravel(), allocate), places
        if self._resident is None:
            self._resident = jax.device_put(samples.take_into(np.arange(samples.count), allocate))
        places[: len(rows)] = rows
        return self._resident, places

    def _seeded(self, seed: int) -> _Fixed:
        return self._fixed._replace(seed=np.array([seed], np.uint64).view(np.uint32))

    def _example(self, samples: Samples, size: int) -> PyTree:
        return _take(samples, np.zeros(size, int))

    def _compile(self, function: Callable[..., PyTree], *arguments: PyTree) -> Compiled:
        leaves, structure = jax.tree.flatten(arguments)
        key = function.__name__, structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        if key not in self._compiled:
            self._compiled[key] = Compiled(function, arguments)
        return self._compiled[key]

    def _run(self, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        return self._compile(function, *arguments)(*arguments)

    # The rest is traced.

    def _joined(self, changing: list[Array], frozen: list[Array]) -> list[Array]:
        arrays = dict(zip(self.weights.changing + self._frozen, changing + frozen, strict=True))
        return [arrays[place] for place in range(len(arrays))]

    def _others(self, arrays: list[Array], flat: Any) -> PyTree:
        """A model whose shared weights are the others', and whose remaining arrays are the learner's own."""
        weights = self.weights
        if not self.aggregated:
            return flat.astype(arrays[weights.shared[0]].dtype)
        seen = (
            {} if flat is None else dict(zip(weights.shared, pieces(flat, weights.shapes(weights.shared)), strict=True))
        )
        return weights.tree([seen[p].astype(array.dtype) if p in seen else array for p, array in enumerate(arrays)])

    def _evaluate(
        self, trained: list[Array], arrays: list[Array], others: Array | None, batch: PyTree, key: Callable[[], Array]
    ) -> tuple[Array, dict[int, Array]]:
        """The loss at these trained weights, and the arrays to which it gives new values, by place."""
        weights, varied = self.weights, dict(zip(self.weights.trained, trained, strict=True))
        given = [varied.get(place, array) for place, array in enumerate(arrays)]
        model = weights.tree(given)
        value = self._loss(model, self._others(arrays, others), batch, key, True)
        value, after = value if isinstance(value, tuple) else (value, model)  # Flax NNX changes a model in place
        places, changed = {name: place for place, name in enumerate(weights.names)}, {}
        for path, leaf in jax.tree.leaves_with_path(after):
            if eqx.is_array(leaf):
                place = places.get(name_of(path))
                if place is None or leaf.shape != given[place].shape:
                    raise InputError(f"its loss returns an array {name_of(path)!r} that its model does not have")
                if leaf is not given[place]:
                    changed[place] = _in_type_of(leaf, given[place])
        return jnp.asarray(scalar(value, "its loss")), changed

    def _differentiate(
        self, state: _State, fixed: _Fixed, batch: PyTree, number: Array
    ) -> tuple[Array, dict[int, Array], list[Array], Callable[..., Any]]:
        arrays = self._joined(state.changing, fixed.frozen)
        loss = partial(
            self._evaluate, arrays=arrays, others=fixed.others, batch=batch, key=partial(_key, fixed, number)
        )
        (value, changed), gradient = jax.value_and_grad(loss, has_aux=True)([arrays[p] for p in self.weights.trained])
        return value, changed, gradient, loss

    def _step(self, state: _State, fixed: _Fixed, batch: PyTree) -> _State:
        value, changed, gradient, loss = self._differentiate(state, fixed, batch, state.steps)
        state = self._update(
            state, gradient, fixed.pace, value=value, value_fn=lambda tree: loss(jax.tree.leaves(tree))[0]
        )
        mean = (state.steps * state.mean + value).astype(np.float32) / (state.steps + 1).astype(np.float32)
        return self._with(state, changed)._replace(steps=state.steps + 1, mean=mean)

    def _update(self, state: _State, gradient: list[Array], pace: Array, **extras: Any) -> _State:
        weights, arrays = self.weights, dict(zip(self.weights.changing, state.changing, strict=True))
        parameters = weights.only(weights.trained, [arrays[place] for place in weights.trained])
        slope, memory = weights.only(weights.trained, gradient), self._optimizer_form.unflatten(state.optimizer)
        updates, memory = self._optimizer.update(slope, memory, parameters, grad=slope, **extras)
        trained = jax.tree.leaves(optax.apply_updates(parameters, jax.tree.map(lambda each: pace * each, updates)))
        kept = list(map(_in_type_of, jax.tree.leaves(memory), state.optimizer))
        return self._with(state, dict(zip(weights.trained, trained, strict=True)))._replace(optimizer=kept)

    def _with(self, state: _State, changed: dict[int, Array]) -> _State:
        arrays = zip(self.weights.changing, state.changing, strict=True)
        return state._replace(changing=[changed.get(place, array) for place, array in arrays])

    def _pull(self, state: _State, fixed: _Fixed, blank: PyTree) -> tuple[Array, _State]:
        """The gradient that is due to the others, and the state that a blank sample leaves."""
        _, changed, gradient, _ = self._differentiate(state, fixed, blank, 0)
        if statistics := [place for place, array in changed.items() if eqx.is_inexact_array(array)]:
            raise InputError(
                f"privacy cannot cover {self.weights.names[statistics[0]]!r}, which its loss takes from whole batches. "
                "Use group or layer normalisation"
            )
        pull = jnp.zeros_like(_flat(gradient))
        if self.aggregated:
            pull = _flat(gradient) - _flat(self._differentiate(state, fixed._replace(others=None), blank, 0)[2])
        return jnp.where(jnp.isfinite(pull), pull, 0), self._with(state, changed)

    def _add_clipped(
        self, total: Array, state: _State, fixed: _Fixed, batch: PyTree, real: Array, pull: Array, clip: Array
    ) -> Array:
        pulls = pieces(pull, self.weights.shapes(self.weights.trained))

        def gradient(sample: PyTree, number: Array) -> list[Array]:
            found = self._differentiate(state, fixed, jax.tree.map(lambda leaf: leaf[None], sample), number)[2]
            return [(leaf - part).ravel() for leaf, part in zip(found, pulls, strict=True)]

        gradients = jax.vmap(gradient)(batch, state.steps + jnp.arange(len(real)))
        norms = jnp.sqrt(sum(jnp.square(leaf).sum(1) for leaf in gradients))
        factors = real * clip / jnp.maximum(norms, clip)
        return total + _flat([factors @ leaf for leaf in gradients])

    def _apply_private(self, state: _State, total: Array, pull: Array, expected: Array, pace: Array) -> _State:
        weights = self.weights
        parts = pieces(total / expected + pull, weights.shapes(weights.trained))
        gradient = [
            _in_type_of(part, weights.arrays[place]) for part, place in zip(parts, weights.trained, strict=True)
        ]
        return self._update(state, gradient, pace)

    def _scores(self, changing: list[Array], fixed: _Fixed, batch: PyTree, number: Array) -> dict[str, Array]:
        arrays = self._joined(changing, fixed.frozen)
        # A model each, since the loss may change its own.
        model, twin = (_for_inference(self.weights.tree(arrays)) for _ in range(2))
        others = _for_inference(self._others(arrays, fixed.others))
        value = self._loss(model, others, batch, partial(_key, fixed, number), False)
        scores = {VALIDATION_LOSS: value[0] if isinstance(value, tuple) else value} | self._metrics(twin, batch)
        return {name: jnp.asarray(scalar(score, f"its {name}")) for name, score in scores.items()}


def _identity(leaf: Any) -> Any:
    if eqx.is_array(leaf):
        return leaf.shape, leaf.dtype
    return (type(leaf), leaf) if isinstance(leaf, int | float | str) else id(leaf)


def _in_type_of(new: Array, old: Array) -> Array:
    return new if new.dtype == old.dtype else new.astype(old.dtype)


def _take(samples: Samples, rows: np.ndarray) -> PyTree:
    def convert(column: Any) -> np.ndarray:
        array = column if isinstance(column, np.ndarray) else to_host(column)
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)

    return jax.tree.map(convert, samples.take(rows))


def _aligned(rows: int, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An empty array of so many `rows`, at an address from which JAX on a CPU reads without copying."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    size = rows * math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    first = -memory.__array_interface__["data"][0] % 64
    return memory[first : first + size].view(dtype).reshape(rows, *shape)


def _key(fixed: _Fixed, number: Array) -> Array:
    return jax.random.fold_in(jax.random.wrap_key_data(fixed.seed, impl="threefry2x32"), number)


def _flat(arrays: list[Array]) -> Array:
    return jnp.concatenate([_widened(array).ravel() for array in arrays])


def _widened(array: Array) -> Array:
    return array.astype(jnp.promote_types(array.dtype, np.float32))


def _for_inference(model: PyTree) -> PyTree:
    """With dropout off and batch statistics fixed, as Equinox and Flax NNX each do it."""
    if (nnx := sys.modules.get("flax.nnx")) and isinstance(model, nnx.Module):
        model.eval()
        return model
    return eqx.nn.inference_mode(model)
