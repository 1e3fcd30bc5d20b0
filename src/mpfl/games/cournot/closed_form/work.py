"""The owners' rounds. An owner's assets are tied only by its sales q, on which its charge is slope·(q + z) − intercept.

z is the total of all owners, and is left out by one who takes the price as given.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from mpfl.game.player import Player
from mpfl.games.cournot.closed_form.assets import Assets, Generators, Storage
from mpfl.games.cournot.market import Market
from mpfl.local.check import Check, allowed_distance
from mpfl.local.coupling import Coupling
from mpfl.local.hosted import Hosted, Work
from mpfl.local.newton.blocks import dense_inverses
from mpfl.local.newton.descent import project
from mpfl.local.separable.work import Action
from mpfl.local.sets import Sets
from mpfl.messages.message import Values
from mpfl.rounds.snapshot import nest, part
from mpfl.storage.tables.hourly import HOURS


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Owner(Player):
    """A player that keeps the tables from which it was made."""

    market: Market
    is_competitive: bool


class OwnersWork(Work):
    """The players' half of `ClosedForm`. Sales and charges are by hour, period and owner."""

    def __init__(self, hosted: Hosted, hours: int) -> None:
        owners = cast(Sequence[Owner], hosted.players)
        self._hosted, self._markets = hosted, [each.market for each in owners]
        self._rules, self._conduct = self._markets[0].rules, float(not owners[0].is_competitive)
        self._hours, self._slope = hours, self._rules.slope.reshape(-1, hours)
        counts = {kind: sum(len(getattr(each, name)) for each in self._markets) for name, kind in _KINDS.items()}
        with np.errstate(all="ignore"):
            self._assets: list[Assets] = [kind(self._markets, hours) for kind, count in counts.items() if count]
        self._has_left = not all(each.has_room for each in self._assets)
        self._is_finished = False
        self._told: Values = {}
        self._sums: Values = {}

    @property
    def x(self) -> np.ndarray:  # type: ignore[override]
        if self._has_left:
            return self._hosted.start
        sizes, days = self._hosted.roster.sizes[self._hosted.indices], self._rules.days
        strategies, sales = [np.zeros((days, size // (days * HOURS), HOURS)) for size in sizes], self._sales()
        for place, strategy in enumerate(strategies):
            parts = [each.x[..., each.owner == place] for each in self._assets]
            rows = np.hstack(list(map(self._as_rows, parts + [sales[..., [place]]] * self._rules.states_sales)))
            strategy[:, : rows.shape[1]] = rows
        return np.concatenate(strategies, axis=None)

    def opening(self) -> Values:
        return {"unfit": int(self._has_left), "seen": np.nan_to_num(_total(self._sales()))}

    @np.errstate(all="ignore")
    def commit(self, announcement: Values) -> None:
        match Action(int(announcement["action"])):
            case Action.START:
                demand = (self._rules.intercept / self._rules.slope).ravel() * self._share
                self._sums = {"reach": demand, "energy": self._rules.intercept * demand.sum()}
            case Action.STEP:
                change, (barrier, keep) = self._change(announcement["affine"], 0.0), announcement["numbers"]
                squares = sum(each.squares(change[..., each.owner]) for each in self._assets)
                change = self._change(announcement["point"], barrier)
                steps = [each.step(change[..., each.owner], barrier, keep) for each in self._assets]
                self._sums = {"progress": np.append(np.hstack(steps).mean() * len(self._markets), squares)}
            case Action.FINISH:
                change, self._is_finished = self._change(announcement["point"], 0.0), True
                for each in self._assets:
                    each.finish(change[..., each.owner])
            case Action.LEAVE:
                self._has_left = True
        self._told = announcement

    @np.errstate(all="ignore")
    def propose(self, round: int) -> Values:
        self.oracle_calls, sales = len(self._markets), self._sales()
        if self._told["action"] > Action.STEP:
            return {"seen": _total(sales), "size": sum(np.vdot(each.x, each.x) for each in self._assets)}
        charge = self._charge(sales)
        parts = [each.linearise(charge[..., each.owner]) for each in self._assets]
        free, per_barrier, give = (sum(each[1:], each[0]) for each in zip(*parts, strict=True))
        # The sales move by dq = free − give·slope·(dq + dz).
        give = give * self._slope[:, None, None]
        identity = np.eye(self._hours)
        damping = dense_inverses((identity + give).reshape(-1, *identity.shape)).reshape(give.shape)
        self._moves = [np.einsum("doij,jdo->ido", damping, each) for each in (free, per_barrier)]
        self._responses = self._conduct * (damping - identity)
        return self._sums | {
            "seen": _total(sales),
            "move": _total(self._moves[0]),
            "per_barrier": _total(self._moves[1]),
            "responses": self._responses.sum(axis=1),
            "gap": sum(each.gap() for each in self._assets),
        }

    def check(self, size: float, tol: float) -> Values:
        """The losses are convex, so the optimality conditions are a proof. In doubt, the general check decides."""
        x, charge, count = self.x, self._charge(self._sales()), len(self._markets)
        squares, gains = np.sum([each.residuals(charge[..., each.owner]) for each in self._assets], axis=0)
        distances = np.sqrt(squares) / size
        if not (distances <= allowed_distance(tol)).all():
            check = Check(self._hosted)
            others = check.coupling.others(self._told["point"][0], check.coupling.seen(x))
            return check(x, others, np.zeros(0), size, tol)
        nobody = np.zeros(count, bool)
        answers = {"gains": gains, "distances": distances, "content": ~nobody, "searched": nobody, "sampled": nobody}
        return answers | {"deviations": x}

    def report(self) -> Values:
        charge, duals = self._charge(self._sales()), []
        for place, market in enumerate(self._markets):
            rows = [
                each.equal[..., each.owner == place]
                if isinstance(each, Storage)
                else each.multipliers[..., each.owner == place][..., market.is_ramp_limited]
                for each in self._assets
            ]
            rows += [charge[..., [place]]] * self._rules.states_sales
            duals.append(np.hstack([each.transpose(1, 2, 0).reshape(self._rules.days, -1) for each in rows]).ravel())
        report = {"x": self.x, "duals": np.concatenate(duals), "dual_counts": np.array(list(map(len, duals)))}
        sales = self._sales().T.ravel()
        if not self._is_finished:  # a store's balance holds only in the limit
            report["x"] = project(Sets(self._hosted), report["x"])
            sales = Coupling(self._hosted).contributions(report["x"])
        return report | ({"contributions": sales} if self._rules.states_sales else {})

    def snapshot(self) -> Values:
        saved = nest("told", self._told) | nest("sums", self._sums) | {"finished": np.array(self._is_finished)}
        for number, assets in enumerate(self._assets):
            saved |= nest(f"assets{number}", {name: getattr(assets, name) for name in Assets.STATE})
        return saved

    def restore(self, snapshot: Values) -> None:
        self._told, self._sums = part(snapshot, "told"), part(snapshot, "sums")
        self._is_finished = bool(snapshot["finished"])
        for number, assets in enumerate(self._assets):
            vars(assets).update(part(snapshot, f"assets{number}"))

    @property
    def _share(self) -> float:
        return len(self._markets) / len(self._hosted.roster)

    def _sales(self) -> np.ndarray:
        return np.sum([each.by_owner(each.sold(each.x)) for each in self._assets], axis=0)

    def _charge(self, sales: np.ndarray) -> np.ndarray:
        total = self._by_hour(self._told["point"])
        return self._slope.T[..., None] * (sales + self._conduct * total) - self._rules.intercept

    def _change(self, point: np.ndarray, barrier: float) -> np.ndarray:
        """Of the charges, in the Newton step that takes the total to this point."""
        move = self._by_hour(point - self._told["point"])
        sales = self._moves[0] + barrier * self._moves[1] + np.einsum("doij,jd->ido", self._responses, move[..., 0])
        return self._slope.T[..., None] * (sales + self._conduct * move)

    def _by_hour(self, point: np.ndarray) -> np.ndarray:
        return point.reshape(-1, self._hours).T[..., None]

    def _as_rows(self, values: np.ndarray) -> np.ndarray:
        """By day, row of a strategy and hour."""
        parts, count, days = len(values) // self._hours, values.shape[-1], self._rules.days
        in_time = (
            values.reshape(parts, self._hours, *values.shape[1:]).swapaxes(1, 2).reshape(parts, days, HOURS, count)
        )
        return in_time.transpose(1, 0, 3, 2).reshape(days, parts * count, HOURS)


_KINDS: dict[str, type[Generators | Storage]] = {"units": Generators, "stores": Storage}


def _total(sales: np.ndarray) -> np.ndarray:
    return sales.sum(axis=2).T.ravel()
