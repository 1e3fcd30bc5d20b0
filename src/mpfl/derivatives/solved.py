"""Solving a game so that its derivative need not trace the players' functions again."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mpfl.game.game import Game
from mpfl.local.implicit.binding import Model
from mpfl.local.newton.work import NewtonWork
from mpfl.rounds.result import Result
from mpfl.rounds.site import Site
from mpfl.runners.job import Job
from mpfl.runners.local import LocalRunner
from mpfl.solving import solve


class Solved(NamedTuple):
    game: Game
    result: Result
    model: Model | None = None
    """The players as Newton's method saw them, if it ran in this process."""

    @staticmethod
    def of(game: Game, settings: dict[str, Any], searches: bool = True) -> "Solved":
        """Unless the players' check `searches`, it is only local."""
        runner = _Keeping(searches=searches)
        settings = {"progress": False, "runner": runner, **settings}
        result = solve(game, **settings)
        match [work for site in runner.sites for work in site.works]:
            case [NewtonWork() as work]:
                return Solved(game, result, Model(*work.functions))
        return Solved(game, result)


@dataclass(frozen=True)
class _Keeping(LocalRunner):
    searches: bool = True
    sites: list[Site] = field(default_factory=list)

    def site(self, game: Game, job: Job) -> Site:
        self.sites.append(site := super().site(game, job))
        for hosted in site.parts:
            hosted.searches = self.searches
        return site
