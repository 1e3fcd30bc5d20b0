"""Local training of a PyTorch model."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from numbers import Number
from typing import Any

import jax
import numpy as np
import torch

from mpfl.errors import InputError
from mpfl.game.learner import Learner
from mpfl.game.weights import pieces, to_host
from mpfl.oracles.training.samples import Samples
from mpfl.oracles.training.trainer import MOST_GRADIENT_VALUES, VALIDATION_LOSS, PrivateStep, Trainer, scalar

_SHARED_AMONG_THREADS = 2**28
"""Weights times a batch's values, which bounds a step's work. Smaller steps take one thread, since PyTorch's threads
wait for each other by spinning, and that makes them fifty times as slow when another core is busy."""


def adam(learning_rate: float) -> Callable[..., torch.optim.Optimizer]:
    return partial(torch.optim.Adam, lr=learning_rate, fused=True)


class TorchTrainer(Trainer):
    """It runs on the device that the model is on."""

    def __init__(self, learner: Learner, aggregated: bool, optimizer: Any) -> None:
        super().__init__(learner, aggregated)
        weights = self.weights
        frozen = set(range(len(weights.arrays))).difference(weights.changing)
        # Frozen weights are not copied, so the learners of one large model hold it once.
        memo: dict[int, Any] = {id(weights.arrays[place]): _alias(weights.arrays[place]) for place in frozen}
        self._model = copy.deepcopy(learner.model, memo).train()
        self._trained = [self.arrays()[place] for place in weights.trained]
        self._device, self._dtype = self._trained[0].device, self._trained[0].dtype
        self._optimizer = self._own_optimizer(optimizer)
        self._others: Any = None
        self._size = sum(tensor.numel() for tensor in self.arrays())

    def observe(self, others: np.ndarray) -> None:
        weights, flat = self.weights, torch.tensor(others, device=self._device)
        if not self.aggregated:
            self._others = flat.to(self._dtype)
            return
        parts = zip(weights.shared, pieces(flat, weights.shapes(weights.shared)), strict=True)
        self._others = {weights.names[place]: part.to(weights.arrays[place].dtype) for place, part in parts}

    def set_pace(self, factor: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = factor * self._optimizer.defaults["lr"]

    def train(self, samples: Samples, rows: np.ndarray, seed: int) -> float:
        def closure(batch: Any) -> Any:
            self._optimizer.zero_grad()
            value = scalar(self._loss(self._model, self._others, batch, key, True), "its loss")
            value.backward()
            values.append(value.detach())
            return value

        values: list[torch.Tensor] = []
        with self._seeded(seed) as key, torch.enable_grad(), self._batches(samples) as take:
            for batch in rows:
                self._optimizer.step(partial(closure, take(batch)))
        self._optimizer.zero_grad()
        return float(torch.stack(values).float().mean())

    def train_privately(self, samples: Samples, step: PrivateStep, seed: int) -> None:
        for name, module in self._model.named_modules():
            if getattr(module, "track_running_stats", False) or "BatchNorm" in type(module).__name__:
                raise InputError(
                    f"privacy cannot cover {name!r}, which mixes samples. Use group or layer normalisation"
                )
        weights = self.weights
        names, shapes = [weights.names[place] for place in weights.trained], weights.shapes(weights.trained)
        current = [tensor.detach() for tensor in self._trained]
        with self._seeded(seed) as key, self._batches(samples) as take:
            holder = _Holder(self._model, lambda model, others, batch: self._loss(model, others, batch, key, True))

            def loss(trained: list[torch.Tensor], others: Any, sample: Any) -> torch.Tensor:
                given = {f"model.{name}": tensor for name, tensor in zip(names, trained, strict=True)}
                batch = jax.tree.map(lambda column: column[None], sample)
                return scalar(torch.func.functional_call(holder, given, (others, batch)), "its loss")

            gradient = torch.func.grad(loss)
            pulls = [torch.zeros_like(tensor) for tensor in current]
            if self.aggregated:
                blank = jax.tree.map(lambda column: torch.zeros_like(column[0]), take(np.zeros(1, int)))
                own = {name: tensor for name, tensor in zip(names, current, strict=True) if name in self._others}
                pulled, alone = (self._same_draws(gradient, current, others, blank) for others in (self._others, own))
                pulls = [torch.nan_to_num(a - b, 0.0, 0.0, 0.0) for a, b in zip(pulled, alone, strict=True)]
            totals = pieces(torch.tensor(step.noise, device=self._device), shapes)
            size = max(1, MOST_GRADIENT_VALUES // len(step.noise))
            for first in range(0, len(step.rows), size):
                batch = take(step.rows[first : first + size])
                found = torch.vmap(gradient, (None, None, 0), randomness="different")(current, self._others, batch)
                found = [(each - pull).reshape(len(each), -1).float() for each, pull in zip(found, pulls, strict=True)]
                norms = torch.stack([each.norm(dim=1) for each in found]).norm(dim=0)
                factors = step.clip / norms.clamp(min=step.clip)
                for total, each in zip(totals, found, strict=True):
                    total += (factors @ each).reshape(total.shape)
            for tensor, total, pull in zip(self._trained, totals, pulls, strict=True):
                tensor.grad = (total / step.expected + pull).to(tensor.dtype)
            self._optimizer.step()
        self._optimizer.zero_grad()

    def validate(self, samples: Samples, batch_size: int, seed: int) -> dict[str, float]:
        sums: dict[str, float] = {}
        with self._seeded(seed) as key, self._inference(), self._batches(samples) as take:
            for first in range(0, samples.count, 4 * batch_size):
                rows = np.arange(first, min(first + 4 * batch_size, samples.count))
                batch = take(rows)
                value = self._loss(self._model, self._others, batch, key, False)
                for name, score in ({VALIDATION_LOSS: value} | self._metrics(self._model, batch)).items():
                    sums[name] = sums.get(name, 0.0) + len(rows) * float(scalar(score, f"its {name}"))
        return sums

    def example_metrics(self, samples: Samples) -> Mapping[str, Any]:
        with self._seeded(0), self._inference(), self._batches(samples) as take:
            return self._metrics(self._model, take(np.arange(min(2, samples.count))))

    def arrays(self) -> list[torch.Tensor]:
        return [*self._model.parameters(), *self._model.buffers()]

    def keep(self) -> Callable[[], None]:
        arrays = self.arrays()
        return partial(self._load, [arrays[place].detach().clone() for place in self.weights.changing])

    def snapshot(self) -> dict[str, np.ndarray]:
        arrays = self.arrays()
        saved = {f"model.{number}": to_host(arrays[place]).copy() for number, place in enumerate(self.weights.changing)}
        for number, state in self._optimizer.state_dict()["state"].items():
            for name, value in state.items():
                if isinstance(value, torch.Tensor):
                    saved[f"optimizer.{number}.{name}"] = to_host(value).copy()
                elif isinstance(value, Number):
                    saved[f"number.{number}.{name}"] = np.array(value)
                elif value is not None:
                    raise InputError(f"a checkpoint cannot hold its optimiser's {name!r}, a {type(value).__name__}")
        return saved

    def restore(self, snapshot: Mapping[str, np.ndarray]) -> None:
        self._load([torch.tensor(snapshot[f"model.{number}"]) for number in range(len(self.weights.changing))])
        state: dict[int, dict[str, Any]] = {}
        for key, value in snapshot.items():
            kind, number, *name = key.split(".", 2)
            if kind != "model":
                state.setdefault(int(number), {})[name[0]] = value.item() if kind == "number" else torch.tensor(value)
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})

    def _load(self, values: list[torch.Tensor]) -> None:
        arrays = self.arrays()
        for place, value in zip(self.weights.changing, values, strict=True):
            arrays[place].detach().copy_(value)

    def _own_optimizer(self, given: Any) -> torch.optim.Optimizer:
        if isinstance(given, torch.optim.Optimizer):
            held = [tensor for group in given.param_groups for tensor in group["params"]]
            own = dict(zip(map(id, self.weights.arrays), self.arrays(), strict=True))
            if all(id(tensor) in own for tensor in held):
                return copy.deepcopy(given, own)
        elif callable(given) and isinstance(made := given(self._trained), torch.optim.Optimizer):
            return made
        raise InputError(
            "a PyTorch model needs an optimiser of its own parameters, or a function that makes one, such as "
            f"lambda parameters: torch.optim.SGD(parameters, lr=0.1), not {type(given).__name__}"
        )

    @contextmanager
    def _batches(self, samples: Samples) -> Iterator[Callable[[np.ndarray], Any]]:
        """A function that reads the batch of some rows, and sets PyTorch's threads for it until the context ends."""

        def convert(column: Any) -> Any:
            if not isinstance(column, np.ndarray | torch.Tensor):
                return column
            tensor = torch.as_tensor(column, device=self._device)
            return tensor.to(self._dtype) if tensor.is_floating_point() else tensor

        def take(rows: np.ndarray) -> Any:
            batch = jax.tree.map(convert, samples.take(rows))
            values = sum(each.numel() if torch.is_tensor(each) else math.inf for each in jax.tree.leaves(batch))
            _use_threads(1 if self._size * values < _SHARED_AMONG_THREADS else threads)
            return batch

        threads = torch.get_num_threads()
        try:
            yield take
        finally:
            _use_threads(threads)

    def _same_draws(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self._seeded(0):
            return function(*arguments)

    @contextmanager
    def _seeded(self, seed: int) -> Iterator[Callable[[], torch.Generator]]:
        """Dropout draws from PyTorch's global generator. It is seeded here, and left afterwards as it was found."""
        kind = self._device.type
        with torch.random.fork_rng([] if kind == "cpu" else [self._device], device_type=kind):
            (torch.default_generator if kind == "cpu" else torch).manual_seed(seed)
            generator = torch.Generator(self._device).manual_seed(seed ^ 0x5DEECE66D)
            yield lambda: generator

    @contextmanager
    def _inference(self) -> Iterator[None]:
        self._model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self._model.train()


class _Holder(torch.nn.Module):
    """Lets `functional_call` swap a model's parameters for the length of a call of the loss."""

    def __init__(self, model: torch.nn.Module, loss: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, others: Any, batch: Any) -> torch.Tensor:
        return self.loss(self.model, others, batch)


def _use_threads(count: int) -> None:
    if torch.get_num_threads() != count:  # setting them empties oneDNN's cache
        torch.set_num_threads(count)


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    """A frozen parameter on the same memory. A buffer is copied, since a module may write to it."""
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return torch.nn.Parameter(tensor.detach(), requires_grad=False) if is_parameter else tensor.clone()
