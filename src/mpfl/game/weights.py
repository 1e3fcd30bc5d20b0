"""A model's arrays by name, in either framework: which are trained, which are shared, and which only change."""

import copy
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import compress
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from mpfl.arrays import Array, PyTree, is_key
from mpfl.errors import InputError
from mpfl.game.shape import is_numeric
from mpfl.text import some

_FLOAT32 = np.dtype(np.float32)


def is_torch(model: Any) -> bool:
    """Whether `model` is a `torch.nn.Module`. This never imports PyTorch."""
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def to_host(array: Any) -> np.ndarray:
    """A tensor, a JAX array or a random key in one of NumPy's own types, without loss."""
    if hasattr(array, "detach"):
        return (array.float() if array.is_floating_point() and array.itemsize < 4 else array).detach().cpu().numpy()
    if array.dtype is _FLOAT32:  # most are, and the tests below take longer than a small layer's copy
        return np.asarray(array)
    if is_key(array):
        return np.asarray(jax.random.key_data(array))
    narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
    return np.asarray(array, np.float32 if narrow else None)


def like(values: np.ndarray, array: Array) -> Array:
    """The inverse of `to_host` for a JAX or NumPy `array`."""
    if is_key(array):
        return jax.random.wrap_key_data(jnp.asarray(values, np.uint32), impl=jax.random.key_impl(array))
    return values.astype(array.dtype)


def pieces(vector: Array, shapes: Sequence[Sequence[int]]) -> list[Array]:
    """A flat vector, of any framework, cut into arrays of these shapes."""
    ends = np.cumsum([0, *map(math.prod, shapes)]).tolist()
    return [vector[start:end].reshape(shape) for start, end, shape in zip(ends, ends[1:], shapes, strict=False)]


@jax.tree_util.register_pytree_node_class
class SharedWeights(tuple[np.ndarray, ...]):
    """What others observe of a learner."""

    def tree_flatten(self) -> tuple[tuple[np.ndarray, ...], None]:
        return tuple(self), None

    @classmethod
    def tree_unflatten(cls, _: None, arrays: Sequence[np.ndarray]) -> "SharedWeights":
        return cls(arrays)


def shared_weights(model: Any, share: Any = None, frozen: Any = None) -> SharedWeights:
    """A learner's entry in a `Roster`: the weights that others observe. The arguments are as in `Learner`."""
    return Weights.of(model, share, frozen).observed()


class Weights(ABC):
    """The arrays of a model. `trained`, `shared` and `changing` are places among them."""

    leaves: Sequence[Any] = ()
    """Those of a pytree, arrays or not."""

    def __init__(
        self, model: Any, arrays: Mapping[str, Any], trainable: Sequence[bool], share: Any, frozen: Any
    ) -> None:
        self.model, self.names, self.arrays = model, list(arrays), list(arrays.values())
        fixed = self._frozen() | (set() if frozen is None else self._select(frozen, "frozen"))
        self.changing = [place for place in range(len(arrays)) if place not in fixed]
        """The trained weights, and state such as a batch normalisation's statistics."""
        self.trained = [place for place in self.changing if trainable[place]]
        if not self.trained:
            raise InputError("its model has no weights to train")
        chosen = set(self.trained) if share is None else self._select(share, "share")
        self.shared = [place for place in self.trained if place in chosen]
        if not self.shared:
            raise InputError("`share` picks none of the weights that are trained")

    @staticmethod
    def of(model: Any, share: Any = None, frozen: Any = None) -> "Weights":
        return (TorchWeights if is_torch(model) else TreeWeights)(model, share, frozen)

    def observed(self) -> SharedWeights:
        """The shared weights. Axes of length one are dropped, since frameworks differ in those."""
        return SharedWeights(to_host(self.arrays[place]).squeeze() for place in self.shared)

    def shapes(self, places: Sequence[int]) -> list[tuple[int, ...]]:
        return [tuple(self.arrays[place].shape) for place in places]

    def rebuild(self, vector: np.ndarray) -> Any:
        """A new model like this one, from its changing arrays, flattened and joined."""
        shapes = [to_host(self.arrays[place]).shape for place in self.changing]
        if len(vector) != sum(map(math.prod, shapes)):
            raise InputError(f"{len(vector)} numbers do not fit its model, which has {sum(map(math.prod, shapes))}")
        return self.replaced(dict(zip(self.changing, pieces(vector, shapes), strict=True)))

    def adopting(self, model: Any) -> Any:
        """A new model like this one with the arrays of `model`, which may be what `load_result` makes of one."""
        given = [*model.parameters(), *model.buffers()] if is_torch(model) else jax.tree.leaves(model)
        values = [to_host(array) for array in given if hasattr(array, "dtype")]
        # A saved module's settings have become arrays too.
        numbers = [hasattr(leaf, "dtype") for leaf in self.leaves if is_numeric(leaf) or hasattr(leaf, "dtype")]
        if len(values) == len(numbers):
            values = list(compress(values, numbers))
        if [value.shape for value in values] != [to_host(array).shape for array in self.arrays]:
            raise InputError("the model that is given has other weights than its own")
        return self.replaced(dict(enumerate(values)))

    @abstractmethod
    def replaced(self, values: Mapping[int, np.ndarray]) -> Any:
        """A new model with these values, by place, in the types of this one's arrays."""

    @abstractmethod
    def _picked(self, choice: Any) -> set[int]:
        """The places of a function's choice, or of the framework's own way of saying it."""

    def _frozen(self) -> set[int]:
        return set()

    def _select(self, choice: Any, what: str) -> set[int]:
        patterns = [choice] if isinstance(choice, str) else choice
        if not (isinstance(patterns, list | tuple | set) and all(isinstance(each, str) for each in patterns)):
            try:
                return self._picked(choice)
            except Exception as error:
                raise InputError(
                    f"`{what}` must be names of weights, or a function from the model to some of its parts: "
                    f"{type(error).__name__}: {error}"
                ) from error
        places: set[int] = set()
        for pattern in patterns:
            found = [fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for name in self.names]
            if not any(found):
                raise InputError(f"`{what}` names {pattern!r}, but its model's weights are {some(self.names)}")
            places.update(np.flatnonzero(found).tolist())
        return places


class TorchWeights(Weights):
    def __init__(self, model: Any, share: Any, frozen: Any) -> None:
        parameters, buffers = dict(model.named_parameters()), dict(model.named_buffers())
        self._parameters = len(parameters)
        super().__init__(model, parameters | buffers, [True] * len(parameters) + [False] * len(buffers), share, frozen)

    def replaced(self, values: Mapping[int, np.ndarray]) -> Any:
        model = copy.deepcopy(self.model)
        tensors = [*model.parameters(), *model.buffers()]
        for place, value in values.items():
            tensors[place].detach().copy_(sys.modules["torch"].from_numpy(np.array(value)))
        return model

    def _frozen(self) -> set[int]:
        return {place for place in range(self._parameters) if not self.arrays[place].requires_grad}

    def _picked(self, choice: Any) -> set[int]:
        places = {id(tensor): place for place, tensor in enumerate(self.arrays)}

        def within(part: Any) -> set[int]:
            if hasattr(part, "detach"):
                return {places[id(part)]}
            if isinstance(part, str):
                raise TypeError(f"{part!r} is not a part of the model")
            return set().union(*map(within, part.parameters() if is_torch(part) else part))

        return within(choice(self.model) if callable(choice) and not is_torch(choice) else choice)


@dataclass(frozen=True)
class _Place:
    number: int


class TreeWeights(Weights):
    def __init__(self, model: PyTree, share: Any, frozen: Any) -> None:
        model = jax.tree.map(_as_array, model, is_leaf=lambda node: isinstance(node, eqx.Module))
        self.structure: Any
        keyed, self.structure = jax.tree.flatten_with_path(model)
        self.leaves = [leaf for _, leaf in keyed]
        self.slots = [slot for slot, leaf in enumerate(self.leaves) if eqx.is_array(leaf)]
        """Where the arrays stand among the leaves."""
        arrays = {name_of(keyed[slot][0]): self.leaves[slot] for slot in self.slots}
        if len(arrays) < len(self.slots):
            raise InputError("two of its model's arrays have the same name")
        state = [is_state for node, is_state in _nodes(model) for _ in jax.tree.leaves(node)]
        trainable = [not state[slot] and jnp.issubdtype(self.leaves[slot].dtype, jnp.floating) for slot in self.slots]
        super().__init__(model, arrays, trainable, share, frozen)

    def tree(self, arrays: Sequence[Any]) -> PyTree:
        """The model with these in place of its arrays."""
        given = dict(zip(self.slots, arrays, strict=True))
        return self.structure.unflatten(given.get(slot, leaf) for slot, leaf in enumerate(self.leaves))

    def only(self, places: Sequence[int], arrays: Sequence[Any]) -> PyTree:
        """A pytree like the model, with these arrays at these places and `None` for every other leaf."""
        given = {self.slots[place]: array for place, array in zip(places, arrays, strict=True)}
        return self.structure.unflatten(map(given.get, range(len(self.leaves))))

    def replaced(self, values: Mapping[int, np.ndarray]) -> PyTree:
        def restored(place: int, array: Array) -> Array:
            value = like(values[place], array) if place in values else array
            return jnp.asarray(value) if isinstance(array, jax.Array) else value

        with jax.enable_x64(True):
            return self.tree([restored(*each) for each in enumerate(self.arrays)])

    def _picked(self, choice: Any) -> set[int]:
        marked = self.tree(list(map(_Place, range(len(self.arrays)))))
        is_mask = all(isinstance(leaf, bool | np.bool_) for leaf in jax.tree.leaves(choice))
        picked = jax.tree.map(lambda keep, part: part if keep else None, choice, marked) if is_mask else choice(marked)
        return {leaf.number for leaf in jax.tree.leaves(picked) if isinstance(leaf, _Place)}


def name_of(path: Any) -> str:
    """A leaf's name, such as `layers.0.weight`."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


def weights_of(model: PyTree) -> list[Array]:
    """A JAX model's arrays of real numbers, less its state."""
    return [node for node, is_state in _nodes(model) if not is_state and eqx.is_inexact_array(node)]


def _as_array(leaf: Any) -> Any:
    return np.array(leaf, np.float32) if type(leaf) is float else leaf


def _nodes(model: PyTree) -> list[tuple[Any, bool]]:
    """The leaves, and whether their library calls them state, which is left whole: Equinox voids it once used."""
    nnx = sys.modules.get("flax.nnx")

    def is_state(node: Any) -> bool:
        variable = nnx is not None and isinstance(node, nnx.Variable) and not isinstance(node, nnx.Param)
        return variable or isinstance(node, eqx.nn.State | eqx.nn.StateIndex)

    nodes = jax.tree.leaves_with_path(model, is_leaf=is_state)
    return [(node, is_state(node) or "batch_stats" in name_of(path).split(".")) for path, node in nodes]
