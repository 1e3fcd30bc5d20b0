"""The players hosted in one process: all of them locally, one in a federation, a share of them on a cluster."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from mpfl.arrays import Array, compile_with, to_numpy
from mpfl.errors import InputError
from mpfl.game.player import Player
from mpfl.game.roster import Roster
from mpfl.local.deviation import Deviations, find_deviations
from mpfl.local.work import Control
from mpfl.oracles.jax.group import Group
from mpfl.oracles.jax.stacking import build_groups
from mpfl.rounds.fingerprint import fingerprints
from mpfl.rounds.links import Links, Parts
from mpfl.rounds.method import Method
from mpfl.rounds.round import SiteSetup, SiteState, commit, propose
from mpfl.rounds.snapshot import Snapshot, nest, part


class Site:
    """Runs the players' half of each round. Use it with float64 enabled, in every thread.

    Args:
        roster: The whole game's public description.
        method: The method, which all sites and the server must agree on.
        indices: The places in the roster of the players hosted here, in increasing order.
        players: Those players.
        public_seed: The seed of the compressors, which everyone shares.
        private_seed: The seed of these players' sampling, which nobody else needs.
    """

    state: SiteState
    """All that changes from round to round, as a pytree of arrays. `begin` sets it."""

    def __init__(
        self,
        roster: Roster,
        method: Method,
        indices: Sequence[int],
        players: Sequence[Player],
        *,
        public_seed: int,
        private_seed: int,
    ) -> None:
        self.roster, self.method, hosted = roster, method, np.asarray(indices)
        links = Links(roster, method, hosted)
        groups, grouping = build_groups(roster, indices, players)
        self._groups: list[Group] = jax.device_put(groups)
        self._x0 = np.concatenate(
            [roster.shapes[i].ravel(player.x0) for i, player in zip(indices, players, strict=True)]
        )
        self._coordinates = roster.coordinates(hosted)
        if not np.isfinite(self._x0).all():
            raise InputError(
                f"player {roster.owner(self._coordinates[np.isfinite(self._x0).argmin()])!r}: x0 is not finite"
            )

        prepared = []
        for group in self._groups:
            try:
                prepared.append(method.local.prepare(group, np.uint64(private_seed)))
            except InputError as error:
                raise InputError(f"player {roster.names[group.index[0]]!r}: {error}") from None

        omega = _per_coordinate_omega(links)
        constrained = grouping.join(
            [np.full((len(group), group.shape.size), group.constraint is not None) for group in groups]
        )
        relays_increments = method.server is None and not method.shares_strategy
        # A coordinate at its bound is sent all the way there, so a compressor's scaling up would overshoot for ever.
        shrinkage = np.where(constrained & relays_increments, 1 / (1 + np.nan_to_num(omega)), 1.0)
        feedback = np.isnan(omega) & relays_increments
        self.setup = SiteSetup(
            links,
            method.local,
            tuple(prepared),
            tuple(group.shape for group in groups),
            grouping,
            coordinates=None if len(hosted) == len(roster) else self._coordinates,
            shrinkage=shrinkage if (shrinkage < 1).any() else None,
            feedback=feedback.astype(np.float64) if feedback.any() else None,
            shares_strategy=method.shares_strategy,
            public_seed=np.uint64(public_seed),
            private_seed=np.uint64(private_seed),
        )
        bind: Callable[..., Any] = compile_with if method.traceable else partial
        self._propose, self._commit = bind(propose, self.setup), bind(commit, self.setup)

    def opening(self, start: np.ndarray | None = None) -> np.ndarray:
        """The hosted players' feasible starting point: their `x0`, or their part `start` of another point."""
        return self._feasible(self._x0 if start is None else start)

    def begin(self, x: np.ndarray, table: np.ndarray) -> None:
        """Start from the hosted players' `x`, and from the rows of the view's table that they may see."""
        setup = self.setup
        groups = zip(setup.grouping.split(x), setup.others(x, table), strict=True)
        self.state = SiteState(
            x,
            table,
            tolls=np.zeros_like(x) if setup.links.priced else None,
            unsent=None if setup.feedback is None else np.zeros_like(x),
            scales=None,
            memories=tuple(setup.local.start(own, others) for own, others in groups),
        )

    def propose(self, round: int, control: Control | None) -> tuple[Parts, int]:
        """The uplink of a round, counted from 0, and the oracle calls that it took."""
        self.state, uplink, calls = self._propose(self.state, control, np.int64(round))
        uplink, calls = jax.tree.map(np.asarray, (uplink, calls))
        self.raise_failure()
        return uplink, int(calls)

    def raise_failure(self) -> None:
        """Raise what a player's oracle raised inside compiled code."""
        for group in self._groups:
            group.raise_failure()

    def commit(self, round: int, control: Control | None, downlink: Parts) -> None:
        """Apply a round's downlink."""
        self.state = self._commit(self.state, control, downlink, np.int64(round))

    def strategies(self) -> np.ndarray:
        """The hosted players' current strategies, made exactly feasible."""
        return self._feasible(np.asarray(self.state.x))

    def deviations(self, as_round: bool = False) -> Deviations:
        """Each hosted player's answer to the equilibrium check."""
        state, grouping = to_numpy(self.state), self.setup.grouping
        tolls = np.zeros_like(state.x) if state.tolls is None else state.tolls
        feasible = self.strategies()
        known = grouping.split(feasible), self.setup.others(state.x, state.table), grouping.split(tolls)
        found = [find_deviations(*each, self.setup.private_seed) for each in zip(self._groups, *known, strict=True)]
        gains, distances, sampled = map(grouping.by_player, zip(*found, strict=True))
        outside = grouping.by_player([np.linalg.norm(rows, axis=1) for rows in grouping.split(state.x - feasible)])
        # Rounded as on the wire, so that every runner reaches the same verdict.
        gains, distances = (each.astype(np.float32).astype(float) for each in (gains, distances + outside))
        return Deviations(gains, distances, sampled)

    def fingerprints(self) -> np.ndarray:
        """A number for each hosted player that changes when its private knowledge does."""
        grouping = self.setup.grouping
        return grouping.by_player(list(map(fingerprints, self._groups, grouping.split(self._x0))))

    def snapshot(self) -> Snapshot:
        """The state between two rounds."""
        state = self.state
        memories = {str(place): leaf for place, leaf in enumerate(jax.tree.leaves(state.memories))}
        scale, table_scale = state.scales or (None, None)
        vectors = state._asdict() | {"memories": None, "scales": scale, "table_scales": table_scale}
        return nest("state", vectors) | nest("memories", memories)

    def restore(self, snapshot: Snapshot) -> None:
        """The inverse of `snapshot`."""
        saved, memories = part(snapshot, "state"), part(snapshot, "memories")
        self.begin(saved["x"], saved["table"])
        structure: Any = jax.tree.structure(self.state.memories)
        self.state = self.state._replace(
            tolls=saved.get("tolls"),
            unsent=saved.get("unsent"),
            scales=(saved["scales"], saved["table_scales"]) if "scales" in saved else None,
            memories=structure.unflatten(memories[str(i)] for i in range(len(memories))),
        )

    def _feasible(self, x: np.ndarray) -> np.ndarray:
        if all(group.constraint is None for group in self._groups):
            return x
        return self.setup.grouping.join(to_numpy(_project(self._groups, self.setup.grouping.split(x))))


@jax.jit
def _project(groups: list[Group], strategies: list[Array]) -> list[Array]:
    return [group.map(Group.project, rows) for group, rows in zip(groups, strategies, strict=True)]


def _per_coordinate_omega(links: Links) -> np.ndarray:
    """NaN for a biased compressor."""
    channel = links.increments
    cohorts = zip(channel.compressors, channel.partition.places, channel.partition.widths, strict=True)
    return channel.partition.join(
        [np.full((len(places), width), compressor.omega(width), dtype=float) for compressor, places, width in cohorts]
    )
