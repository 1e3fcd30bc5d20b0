"""One learner during `train`: its steps, its copy and its view."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, SupportsFloat

import numpy as np

from mpfl import hashing
from mpfl.errors import InputError, PlayerFailed
from mpfl.game.learner import MOST_PRIVATE_ROUNDS, Learner, Steps
from mpfl.game.weights import is_torch
from mpfl.local.exchange import ROTATIONS, Exchange
from mpfl.local.hosted import Hosted
from mpfl.messages.message import Values
from mpfl.oracles.training.samples import Samples
from mpfl.oracles.training.trainer import VALIDATION_LOSS, Trainer
from mpfl.snapshot import nest, part
from mpfl.validation import require_room

_FEWEST_STEPS, _MOST_STEPS = 10, 200
_LEARNING_RATE, _BATCH_SIZE = 1.5e-2, 32
_HORIZON, _HELD_SHARE, _LAST_PACE = 50, 0.7, 0.1
_ROWS_DRAWN_AT_ONCE = 8192
_PRIVATE_STEPS, _PRIVATE_LEARNING_RATE, _PRIVATE_BATCH_SIZE = 4, 4e-2, 64


@dataclass(frozen=True)
class LocalTraining:
    """The settings of `train` that act at a learner. `None` is the default for that learner."""

    optimizer: Any = None
    learning_rate: float | None = None
    local_steps: int | Sequence[int] | Mapping[str, int] | None = None
    batch_size: int | None = None
    horizon: int | None = None


class LocalLearner:
    """One learner. Its copy and its view count from `_origin`: the first weights if those are everyone's, or zero."""

    def __init__(
        self,
        hosted: Hosted,
        index: int,
        learner: Any,
        settings: LocalTraining,
        exchange: Exchange,
        compiled: dict[Hashable, Any],
    ) -> None:
        self.index, self.name, self._hosted, self._exchange = index, hosted.roster.names[index], hosted, exchange
        self._size, self._horizon = exchange.sizes[index], settings.horizon or _HORIZON
        with self._blaming():
            if not isinstance(learner, Learner):
                raise InputError("train is for Learners, and this is a Player")
            private = learner.privacy is not None
            self.samples = Samples(learner.data, "data")
            self.validation = None if learner.validation is None else Samples(learner.validation, "validation")
            self._batch_size = settings.batch_size or (_PRIVATE_BATCH_SIZE if private else _BATCH_SIZE)
            epoch = min(max(math.ceil(self.samples.count / self._batch_size), _FEWEST_STEPS), _MOST_STEPS)
            self._steps = _own_steps(settings.local_steps, hosted.roster.names, index) or (
                _PRIVATE_STEPS if private else epoch
            )
            require_room("a round's batches", self._steps * self._batch_size)
            rate = settings.learning_rate or (_PRIVATE_LEARNING_RATE if private else _LEARNING_RATE)
            optimizer = settings.optimizer if learner.optimizer is None else learner.optimizer
            self._has_default_optimizer = optimizer is None
            self.trainer = _trainer(learner, exchange.aggregated, optimizer, rate, compiled)
            self._account = None
            if learner.privacy is not None:
                from mpfl.local.privacy import Account  # slow to import

                ledger = hosted.folder and hosted.folder / "privacy.json"
                self._account = Account(learner.privacy, self.name, learner.taken, ledger)
        self._copy = np.zeros((exchange.count, exchange.widths[index]), np.float32)
        self.view = np.zeros((exchange.count, exchange.view_widths[index]), np.float32)
        self._unsettled: tuple[Any, np.ndarray] | None = None
        self._order = -1, np.zeros(0, int)
        self._samples_seen = self._calls = 0
        self.has_turn, self.spacing = False, np.float32(0)

    def begin(self, rounds: int, same_start: bool) -> None:
        exchange, self._rounds = self._exchange, rounds
        self._origin = self.shared() if same_start else np.zeros(self._size, np.float32)
        self._weight = np.float32(exchange.weight_of_others(self.index) if same_start else 0)
        others = self._size if exchange.aggregated else sum(exchange.sizes) - self._size
        self._others = self._weight * self._origin if same_start else np.zeros(others, np.float32)

    def shared(self) -> np.ndarray:
        return self.trainer.flat(self.trainer.weights.shared)

    def metric_names(self) -> list[str] | None:
        with self._blaming():
            return None if self.validation is None else [VALIDATION_LOSS, *self.trainer.metric_names(self.validation)]

    def introduce(self) -> np.ndarray:
        weights, exchange = self.shared(), self._exchange
        copy = np.stack([exchange.slice_of(weights, number) for number in range(exchange.count)])
        self._unsettled = ..., copy
        return copy

    def increment(self, round: int) -> tuple[np.ndarray, np.float32, float]:
        """What this round's slice of the copy lacks: its words, their spacing, and its mean square before rounding."""
        exchange, number = self._exchange, round % self._exchange.count
        lack = exchange.slice_of(self._shared - self._origin, number) - self._copy[number]
        mean_square = float(lack @ lack) / len(lack)
        spacing = self.spacing if exchange.summed else exchange.up.spacing(mean_square)
        words, change = exchange.up.encode(lack, spacing, round % ROTATIONS)
        self._unsettled = number, change
        return words, spacing, mean_square

    def settle(self, heard: bool) -> None:
        """The copy moves only if the server has added the increment too."""
        if heard and self._unsettled is not None:
            self._copy[self._unsettled[0]] += self._unsettled[1]
        self._unsettled, self.has_turn = None, False

    def replace_view(self, view: np.ndarray) -> None:
        self.view = view.astype(np.float32)
        for number in range(len(view)):
            self._read_view(number)

    def take_turn(self, number: int, change: np.ndarray | None, spacing: np.float32) -> None:
        self.has_turn, self.spacing = True, spacing
        if change is not None:
            self.view[number] += change
            self._read_view(number)

    def train(self, round: int) -> SupportsFloat | None:
        """Start a round's local steps. Returns their mean loss, unless that is private."""
        with self._blaming():
            self.trainer.observe(self._others)
            if self._has_default_optimizer:
                turns = self._hosted.first_round + self._samples_seen / (self._steps * self._batch_size)
                self.trainer.set_pace(pace(turns, self._horizon))
            if self._account is None:
                return self.trainer.train(self.samples, self._rows(), self._seed(round))
            self._train_privately(round)
            return None

    def finish(self, round: int, pending: SupportsFloat | None) -> float | None:
        """Wait for the steps, look at what they did, and return their loss."""
        with self._blaming():
            loss = None if pending is None else np.asarray(pending).item()
            weights, self._shared = self.trainer.weights, self.shared()
            trained = self._shared if weights.shared == weights.trained else self.trainer.flat(weights.trained)
            if not (math.isfinite(0 if loss is None else loss) and math.isfinite(trained @ trained)):
                raise PlayerFailed(
                    self.name,
                    f"its loss or its weights became NaN or infinite in round {round + 1}. "
                    "Look for such values in its data, or try a smaller learning rate",
                )
        self._samples_seen += self._steps * self._batch_size
        self._calls += self._steps * self._batch_size
        return loss

    def validate(self, round: int) -> dict[str, float]:
        assert self.validation is not None
        with self._blaming():
            return self.trainer.validate(self.validation, self._batch_size, self._seed(round) ^ 1)

    def take_calls(self) -> int:
        calls, self._calls = self._calls, 0
        return calls

    def spent(self) -> np.ndarray:
        """Empty, or ε, δ and the steps taken."""
        if self._account is None:
            return np.zeros(0)
        epsilon, delta, steps = self._account.spent()
        return np.array([epsilon, delta, *(number for each in steps for number in each)])

    def snapshot(self) -> Values:
        with self._blaming():
            saved = nest("trainer", self.trainer.snapshot())
        vectors = {"copy": self._copy.copy(), "view": self.view.copy(), "others": self._others.copy()}
        counts = np.array([self._samples_seen, self._calls, self.has_turn])
        if self._unsettled is not None:
            vectors |= {"unsettled": np.zeros_like(self._copy)}
            vectors["unsettled"][self._unsettled[0]] = self._unsettled[1]
        taken = np.array(self._account.taken if self._account else (), np.float64)
        return saved | vectors | {"counts": counts, "spacing": np.array(self.spacing), "taken": taken}

    def restore(self, snapshot: Values) -> None:
        self.trainer.restore(part(snapshot, "trainer"))
        self._copy, self.view, self._others = (np.array(snapshot[name]) for name in ("copy", "view", "others"))
        self._unsettled = (..., snapshot["unsettled"]) if "unsettled" in snapshot else None
        self._samples_seen, self._calls, has_turn = snapshot["counts"].tolist()
        self.has_turn, self.spacing = bool(has_turn), np.float32(snapshot["spacing"])
        if self._account is not None:
            self._account.taken = Steps.listed(snapshot["taken"])

    def _read_view(self, number: int) -> None:
        exchange, own = self._exchange, slice(number, None, self._exchange.count)
        seen, others = self.view[number], self._others
        if exchange.aggregated:
            seen = (seen - self._copy[number]) / exchange.divisor if exchange.summed else seen
            others[own] = self._weight * self._origin[own] + seen[: len(others[own])]
            return
        for player, (size, width) in enumerate(zip(exchange.sizes, exchange.widths, strict=True)):
            if player != self.index:
                others[:size][own] = seen[: len(others[:size][own])]
                seen, others = seen[width:], others[size:]

    def _rows(self) -> np.ndarray:
        """The next batches of a stream that runs through the samples in a new order each time."""
        count, position = self.samples.count, self._samples_seen
        epochs, end, pieces = -(-_ROWS_DRAWN_AT_ONCE // count), position + self._steps * self._batch_size, []
        while position < end:
            block, first = divmod(position, epochs * count)
            if self._order[0] != block:
                random = np.random.default_rng([self._seed(0), block])
                self._order = block, random.permuted(np.tile(np.arange(count), (epochs, 1)), axis=1).ravel()
            pieces.append(self._order[1][first : first + end - position])
            position += len(pieces[-1])
        return np.concatenate(pieces).reshape(self._steps, self._batch_size)

    def _seed(self, round: int) -> int:
        origin = int(self._hosted.private_seed), self.index, self._hosted.first_round + int(round)
        return int.from_bytes(hashing.digest(repr(origin))[:8])

    def _train_privately(self, round: int) -> None:
        from mpfl.local.privacy import BudgetSpent

        account, hosted, weights = self._account, self._hosted, self.trainer.weights
        assert account is not None
        privacy, first = account.privacy, hosted.first_round
        end = first + self._rounds if privacy.rounds is None else privacy.rounds
        if end > MOST_PRIVATE_ROUNDS:
            raise InputError("its privacy budget needs a number of rounds: set max_rounds, or Privacy's rounds")
        turns = _turns(self._exchange, int(hosted.public_seed), first, end)[round + 1 :, self.index].sum()
        planned = self._steps * (int(turns) + (first + round < end))
        size = sum(map(math.prod, weights.shapes(weights.trained)))
        try:
            steps = account.steps(self._steps, planned, self.samples.count, self._batch_size, size)
        except BudgetSpent:
            reason = f"its privacy budget of ε = {privacy.epsilon:g} at δ = {privacy.delta:g} is spent"
            raise PlayerFailed(self.name, reason) from None
        for number, step in enumerate(steps):
            self.trainer.train_privately(self.samples, step, self._seed(round) ^ (number << 1))

    @contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except PlayerFailed:
            raise
        except InputError as error:
            raise InputError(f"player {self.name!r}: {error}") from error.__cause__
        except Exception as error:
            raise PlayerFailed.by(self.name, "its code", error) from error


def pace(turns: float, horizon: int) -> float:
    """The factor on the default learning rate: held, which keeps the mean moving, and then falling along a cosine.

    It goes by the horizon and not by the budget, so that a run can be extended.
    """
    fallen = min(max(turns / horizon - _HELD_SHARE, 0) / (1 - _HELD_SHARE), 1)
    return _LAST_PACE + (1 - _LAST_PACE) * (1 + math.cos(math.pi * fallen)) / 2


def _trainer(learner: Learner, aggregated: bool, optimizer: Any, rate: float, compiled: dict[Hashable, Any]) -> Trainer:
    """Each framework is imported only if a model is written in it."""
    if is_torch(learner.model):
        from mpfl.oracles.training import torch

        return torch.TorchTrainer(learner, aggregated, torch.adam(rate) if optimizer is None else optimizer)
    from mpfl.oracles.training import jax

    return jax.JaxTrainer(learner, aggregated, jax.adam(rate) if optimizer is None else optimizer, compiled)


def _own_steps(steps: int | Sequence[int] | Mapping[str, int] | None, names: list[str], index: int) -> int | None:
    if isinstance(steps, Mapping):
        return steps.get(names[index])
    return steps[index] if isinstance(steps, Sequence) else steps


@lru_cache(maxsize=1)
def _turns(exchange: Exchange, seed: int, first: int, end: int) -> np.ndarray:
    """For each round from `first` to `end`, and each player, whether it takes part."""
    turns = np.zeros((max(0, end - first), exchange.players), bool)
    for row, round in zip(turns, range(first, end), strict=True):
        row[exchange.participants(seed, round)] = True
    return turns
