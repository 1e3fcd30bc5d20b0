"""The runs behind the figures, with the paper's settings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from mpfl.arrays import PyTree
from mpfl.game.game import Game
from mpfl.games.quadratic import quadratic
from mpfl.games.spectrum import spectrum
from mpfl.messages.compressors import Quantize, RandK
from mpfl.methods import auto, c_pearl_sgd, c_pearl_svrg, naive_pearl_sgd, pearl_sgd, pearl_svrg
from mpfl.research.paper.minimisation import minimise
from mpfl.research.reference import equilibrium
from mpfl.research.sweep import Curve, Sweep, sweep
from mpfl.rounds.method import Method

TAU = 20
"""The τ at which all four methods are compared."""
PLAIN, COMPRESSED = ("pearl-sgd", "pearl-svrg"), ("c-pearl-sgd", "c-pearl-svrg")


@dataclass(frozen=True)
class Study:
    """The tuned comparison of the four methods on one game."""

    name: str
    build: Callable[[], Game]
    bits: float
    step_sizes: tuple[float, ...]
    seeds: int
    batch_size: int
    kept: int
    """Rand-k's k."""
    taus: tuple[int, ...]


QUADRATIC = Study(
    "quadratic", quadratic, 1e8, (1e-2, 1e-3, 1e-4, 1e-5), seeds=3, batch_size=10, kept=5, taus=(1, 5, TAU)
)
SPECTRUM = Study("spectrum", spectrum, 2e8, (1e-3, 1e-4, 1e-5, 1e-6), seeds=5, batch_size=5, kept=4, taus=(1, TAU))

# The first rounds of an experiment can suggest the opposite of its end. So a quick one is never the full one cut short:
# it runs as far, with one seed and setting, and on a quadratic game that is easier and so allows longer steps.
_EASY_COUPLING = 0.1
_QUICK = {
    QUADRATIC: replace(QUADRATIC, build=partial(quadratic, coupling=_EASY_COUPLING), bits=6e6, step_sizes=(1e-2,)),
    SPECTRUM: replace(SPECTRUM, bits=1.2e7, step_sizes=(1e-3,)),
}


@dataclass
class Experiments:
    """Runs each experiment once, however many figures show it.

    Attributes:
        quick: Run a small version of each, whose curves have the same shapes.
        placement: The arguments of `sweep` that say where runs take place and are kept.
    """

    quick: bool
    placement: Mapping[str, Any]
    _games: dict[Study, tuple[Game, list[PyTree]]] = field(default_factory=dict)
    _tuned: dict[Study, Sweep] = field(default_factory=dict)

    def tuned(self, study: Study) -> Sweep:
        """Figures 3 and 4."""
        if study not in self._tuned:
            sized = self._sized(study)
            unset, batch, compressor = study.step_sizes[0], study.batch_size, RandK(study.kept)
            methods = [plain(unset, tau, batch) for plain in (pearl_sgd, pearl_svrg) for tau in sized.taus]
            methods += [each(unset, TAU, batch, compressor) for each in (c_pearl_sgd, c_pearl_svrg)]
            self._tuned[study] = self._sweep(
                *self._game(study), methods, study.seeds, step_sizes=sized.step_sizes, max_bits=sized.bits
            )
        return self._tuned[study]

    def default_solver(self, study: Study) -> Sweep:
        """The default solver, untuned, on a study's game and budget."""
        return self._sweep(*self._game(study), [auto()], study.seeds, max_bits=self._sized(study).bits)

    @cached_property
    def increments_and_strategies(self) -> Sweep:
        """Figure 2."""
        coupling, step_size, rounds = (_EASY_COUPLING, 2e-2, 1000) if self.quick else (2.0, 1e-3, 50_000)
        game = quadratic(coupling=coupling)
        methods = [each(step_size, 5, None, RandK(5)) for each in (c_pearl_sgd, naive_pearl_sgd)]
        return self._sweep(game, equilibrium(game), methods, QUADRATIC.seeds, max_rounds=rounds)

    @cached_property
    def what_to_compress(self) -> list[Curve]:
        """Appendix C, which has no experiment: here the spectrum game's sensors also fit one common estimate."""
        game, reference = self._game(SPECTRUM)
        step_size, compressor, rounds = 5e-3, Quantize(3), 10_000 if self.quick else 20_000
        method = c_pearl_sgd(step_size, 1, None, compressor)
        sharing = self._sweep(game, reference, [method], SPECTRUM.seeds, max_rounds=rounds)
        data: list[Any] = [player.data for player in game.players]
        hessians, offsets = (np.array([table[column].mean(axis=0) for table in data]) for column in ("gram", "moment"))
        problem = hessians, offsets, len(data[0]["gram"]), compressor, step_size, rounds, self._seeds(SPECTRUM.seeds)
        return [minimise(*problem, memory=False), minimise(*problem, memory=True), *sharing.curves]

    def _game(self, study: Study) -> tuple[Game, list[PyTree]]:
        if study not in self._games:
            game = self._sized(study).build()
            self._games[study] = game, equilibrium(game)
        return self._games[study]

    def _sweep(self, game: Game, reference: list[PyTree], methods: list[Method], seeds: int, **settings: Any) -> Sweep:
        return sweep(game, methods, seeds=self._seeds(seeds), reference=reference, **settings, **self.placement)

    def _seeds(self, seeds: int) -> int:
        return 1 if self.quick else seeds

    def _sized(self, study: Study) -> Study:
        return replace(_QUICK[study], taus=(TAU,)) if self.quick else study
