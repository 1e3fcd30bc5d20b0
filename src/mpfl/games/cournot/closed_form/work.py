"""The parties' rounds.

An owner's assets are tied only by its sales q. The charge on each is slope·(q + z) − intercept, plus the prices of what
it adds to the shared constraints. z is the total of all owners, and is left out by one who takes the price as given.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import cast

import numpy as np

from mpfl.blas import one_blas_thread
from mpfl.errors import InputError
from mpfl.game.player import Player
from mpfl.game.population import joint_start
from mpfl.games.cournot.closed_form.assets import Assets
from mpfl.games.cournot.closed_form.storage import Storage
from mpfl.games.cournot.closed_form.units import consumption, generation
from mpfl.games.cournot.market import Market
from mpfl.local.check import Check, allowed_distance
from mpfl.local.coupling import Coupling
from mpfl.local.hosted import Hosted, Work
from mpfl.local.newton.blocks import dense_inverses
from mpfl.local.newton.descent import project
from mpfl.local.newton.protocol import WARM
from mpfl.local.separable.work import Action
from mpfl.local.sets import Sets
from mpfl.messages.message import Values
from mpfl.snapshot import nest, part
from mpfl.storage.tables.hourly import HOURS

_FEASIBLE = 1e-9
"""By how much a strategy may miss its rows, relative to the most that an hour could sell."""


@dataclass(frozen=True, eq=False, repr=False)
class Party(Player):
    """A player that keeps the tables from which it was made. With neither units nor stores, it is the consumers.

    A changed copy has none, since they would no longer describe it.
    """

    market: Market | None = field(default=None, init=False)
    is_competitive: bool = field(default=False, init=False)

    def made_from(self, market: Market, is_competitive: bool = False) -> "Party":
        vars(self).update(market=market, is_competitive=is_competitive)
        return self


class UnfitWork(Work):
    """For players who cannot take these steps: their hours are `tied`, or they are of the user's own making."""

    def __init__(self, hosted: Hosted, size: int, tied: bool) -> None:
        self.x, self._size, self._tied = hosted.start, size, tied

    def opening(self) -> Values:
        return {"unfit": 1, "tied": int(self._tied), "seen": np.zeros(self._size)}

    def commit(self, announcement: Values) -> None:
        pass

    def propose(self, round: int) -> Values:
        raise InputError("the server asks for closed-form steps of a player who has declined them")

    def snapshot(self) -> Values:
        return {}

    def restore(self, snapshot: Values) -> None:
        pass


class PartiesWork(Work):
    """The players' half of the strategy `Market`. Sales are by hour, period and party."""

    def __init__(self, hosted: Hosted, hours: int) -> None:
        parties = cast(Sequence[Party], hosted.players)
        self._hosted, self._markets = hosted, [cast(Market, each.market) for each in parties]
        self._rules, self._conduct = self._markets[0].rules, float(not parties[0].is_competitive)
        self._hours, self._slope = hours, self._rules.slope.reshape(-1, hours).T[..., None]
        with np.errstate(all="ignore"):
            stores = Storage(self._markets) if any(len(each.stores) for each in self._markets) else None
            kinds = generation(self._markets, hours), stores, consumption(self._markets, hours)
            self._assets: list[Assets] = [each for each in kinds if each is not None]
            if not np.array_equal(hosted.start, joint_start(hosted.roster.shapes, hosted.indices[0], parties)):
                self._approach(hosted.start)
        self._has_left = not all(each.has_room for each in self._assets)
        self._told: Values = {}
        self._sums: Values = {}

    @property
    def x(self) -> np.ndarray:  # type: ignore[override]
        return self._hosted.start if self._has_left else self._joined([each.x for each in self._assets], self._sales())

    def opening(self) -> Values:
        return {"unfit": int(self._has_left), "tied": 0, "seen": np.nan_to_num(self._seen())}

    @one_blas_thread()
    @np.errstate(all="ignore")
    def commit(self, announcement: Values) -> None:
        assets = self._assets
        match Action(int(announcement["action"])):
            case Action.START:
                reach = np.sum([each.size @ np.abs(each.loads.T) for each in assets], axis=0)
                self._sums = {"reach": _flat(reach), "energy": sum(each.energy for each in assets)}
            case Action.STEP:
                squares = sum(map(Assets.squares, assets, self._changes(announcement["affine"], 0.0)))
                barrier, keep = announcement["numbers"]
                changes = self._changes(announcement["point"], barrier)
                steps = [each.step(change, barrier, keep) for each, change in zip(assets, changes, strict=True)]
                self._sums = {"progress": np.append(np.hstack(steps).mean() * len(self._markets), squares)}
            case Action.FINISH:
                for each, change in zip(assets, self._changes(announcement["point"], 0.0), strict=True):
                    each.finish(change)
            case Action.LEAVE:
                self._has_left = True
        self._told = announcement

    @one_blas_thread()
    @np.errstate(all="ignore")
    def propose(self, round: int) -> Values:
        assets, self.oracle_calls = self._assets, len(self._markets)
        if self._told["action"] > Action.STEP:
            return {"seen": self._seen(), "size": sum(np.vdot(each.x, each.x) for each in assets)}
        free, per_barrier = zip(*map(Assets.linearise, assets, self._charges()), strict=True)
        direct, through = (
            reduce(np.add, own) for own in zip(*(each.response(self._conduct) for each in assets), strict=True)
        )
        (periods, parties, side, hours), slope = through.shape, self._slope[..., 0].T[:, None, None]
        # With w the move of the point, dq = free − through·(w, and slope·dq on the sales).
        by_sales = through * slope
        damping = dense_inverses((np.eye(hours) + by_sales[:, :, :hours]).reshape(-1, hours, hours))
        damping = damping.reshape(periods, parties, hours, hours)
        self._responses = np.concatenate(
            [self._conduct * (damping - np.eye(hours)), -damping @ through[:, :, hours:].mT], 3
        )
        direct[..., :hours] *= slope[:, 0]
        on_rows = by_sales[:, :, hours:].swapaxes(1, 2).reshape(periods, side - hours, parties * hours)
        rows = -direct - on_rows @ self._responses.reshape(periods, -1, side)

        sums, self._moves = [], []
        for moves in (free, per_barrier):
            self._moves.append(np.einsum("poij,jpo->ipo", damping, self._sales(moves)))
            held_back = on_rows @ self._moves[-1].transpose(1, 2, 0).reshape(periods, -1, 1)
            unheld = self._seen(moves).reshape(periods, -1)[:, hours:]
            sums.append(np.hstack([self._moves[-1].sum(axis=2).T, unheld - held_back[..., 0]]).ravel())
        return self._sums | {
            "seen": self._seen(),
            "move": sums[0],
            "per_barrier": sums[1],
            "responses": np.hstack([self._responses.sum(axis=1), rows]),
            "gap": sum(each.gap() for each in assets),
        }

    def check(self, size: float, tol: float) -> Values:
        """The losses are convex, so the optimality conditions are a proof. In doubt, the general check decides."""
        squares, gains = np.sum(list(map(Assets.residuals, self._assets, self._charges())), axis=0)
        x, distances, nobody = self.x, np.sqrt(squares) / size, np.zeros(len(squares), bool)
        if (content := distances <= allowed_distance(tol)).all():
            answers = {"gains": gains, "distances": distances, "content": content, "deviations": x}
            return answers | {"searched": nobody, "sampled": nobody}
        check, point = Check(self._hosted), self._as_rows(self._by_channel(self._told["point"]))
        caps = self._rules.emissions_cap is not None
        total = np.delete(point, [1] * caps, axis=1)  # the losses read only its first row
        prices = np.append(point[:, 1 : 1 + caps, 0], total[:, 1:])
        return check(x, check.coupling.others(total.ravel(), check.coupling.seen(x)), prices, size, tol)

    def report(self) -> Values:
        sales, duals = self._sales(), []
        charge = self._slope * (sales + self._conduct * self._by_channel(self._told["point"])[..., :1])
        for place in range(len(self._markets)):
            rows = [each.duals(place) for each in self._assets]
            rows += [charge[..., [place]] - self._rules.intercept] * self._states_sales(place)
            duals.append(np.hstack([each.transpose(1, 2, 0).reshape(self._rules.days, -1) for each in rows]).ravel())
        report = {"x": self.x, "duals": np.concatenate(duals), "dual_counts": np.array(list(map(len, duals)))}
        contributions = sales.T.ravel()
        if not max(each.violation() for each in self._assets) <= _FEASIBLE * self._rules.intercept / self._slope.min():
            report["x"] = project(Sets(self._hosted), report["x"])
            contributions = Coupling(self._hosted).contributions(report["x"])
        is_summed = self._rules.states_sales and self._rules.network is None
        return report | ({"contributions": contributions} if is_summed else {})

    def snapshot(self) -> Values:
        saved = nest("told", self._told) | nest("sums", self._sums)
        for number, assets in enumerate(self._assets):
            saved |= nest(f"assets{number}", {name: getattr(assets, name) for name in Assets.STATE})
        return saved

    def restore(self, snapshot: Values) -> None:
        self._told, self._sums = part(snapshot, "told"), part(snapshot, "sums")
        for number, assets in enumerate(self._assets):
            vars(assets).update(part(snapshot, f"assets{number}"))

    def _approach(self, start: np.ndarray) -> None:
        """The inverse of `x` follows from where `x` puts each number."""
        numbered, first = [], 1  # 0 stands for the sales, which follow from the rest
        for each in self._assets:
            numbered.append(first + np.arange(each.x.size).reshape(each.x.shape))
            first += each.x.size
        given = np.bincount(self._joined(numbered, 0 * self._sales()).astype(int), start)
        for each, own in zip(self._assets, numbered, strict=True):
            # An output that only its bounds tie down can leave them in one step, however near it begins.
            is_free = self._hours == len(each.loads) == 1
            each.approach(given[own], WARM**3 if is_free else WARM)

    def _joined(self, by_kind: list[np.ndarray], sales: np.ndarray) -> np.ndarray:
        """The strategies, flat."""
        strategies = []
        for place in range(len(self._markets)):
            parts = [x[..., each.owner == place] for each, x in zip(self._assets, by_kind, strict=True)]
            parts += [sales[..., [place]]] * self._states_sales(place)
            strategies.append(np.hstack(list(map(self._as_rows, parts))))
        return np.concatenate(strategies, axis=None)

    def _states_sales(self, place: int) -> bool:
        return self._rules.states_sales and bool(self._markets[place].owners)

    def _each(self, sold: Sequence[np.ndarray] | None) -> zip:
        return zip(self._assets, sold or [each.sold(each.x) for each in self._assets], strict=True)

    def _sales(self, sold: Sequence[np.ndarray] | None = None) -> np.ndarray:
        """From what each asset has `sold`, by default at present."""
        return np.sum([each.sells * each.by_owner(own) for each, own in self._each(sold)], axis=0)

    def _seen(self, sold: Sequence[np.ndarray] | None = None) -> np.ndarray:
        """The same for the channels."""
        return _flat(np.sum([own @ each.loads.T for each, own in self._each(sold)], axis=0))

    def _charges(self) -> list[np.ndarray]:
        return self._on_assets(self._told["point"], self._slope * self._sales() - self._rules.intercept)

    def _changes(self, point: np.ndarray, barrier: float) -> list[np.ndarray]:
        """Of the charges, in the Newton step to this point."""
        move = point - self._told["point"]
        responses = self._responses @ move.reshape(len(self._responses), 1, -1, 1)
        sales = self._moves[0] + barrier * self._moves[1] + responses[..., 0].transpose(2, 0, 1)
        return self._on_assets(move, self._slope * sales)

    def _on_assets(self, point: np.ndarray, by_owner: np.ndarray) -> list[np.ndarray]:
        prices = self._by_channel(point).copy()
        prices[..., :1] *= self._slope
        return [
            prices @ each.price_weights(self._conduct) + (each.sells * by_owner)[..., each.owner]
            for each in self._assets
        ]

    def _by_channel(self, point: np.ndarray) -> np.ndarray:
        """By hour, period and channel."""
        return point.reshape(self._slope.shape[1], -1, self._hours).transpose(2, 0, 1)

    def _as_rows(self, values: np.ndarray) -> np.ndarray:
        """By day, row of a strategy and hour."""
        parts, count, days = len(values) // self._hours, values.shape[-1], self._rules.days
        in_time = values.reshape(parts, self._hours, *values.shape[1:]).swapaxes(1, 2)
        return in_time.reshape(parts, days, HOURS, count).transpose(1, 0, 3, 2).reshape(days, parts * count, HOURS)


def _flat(by_channel: np.ndarray) -> np.ndarray:
    return by_channel.transpose(1, 2, 0).ravel()
