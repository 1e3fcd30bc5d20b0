"""Making the tables of a market agree: with the roster of owners, with each other, and with the network."""

from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from mpfl.errors import InputError
from mpfl.games.cournot.game import CONSUMERS
from mpfl.games.cournot.market import Market
from mpfl.games.cournot.network import Network
from mpfl.games.cournot.units import Ownership, Stores, Units, positions_by
from mpfl.storage.tables.hourly import HOUR_LABELS
from mpfl.text import counted, loosely_folded, some

Placed = TypeVar("Placed", Units, Stores)


def for_a_case(roster: Ownership, units: Units, idle: list[str]) -> Ownership:
    """A roster of a case's generators as one of its units: without those that cannot run, and with every segment."""
    roster = roster.take(np.flatnonzero(~np.isin(roster.unit.astype(str), idle)))
    segments = positions_by(units.generator)
    listed = [units.unit[segments[name]].tolist() if name in segments else [name] for name in roster.unit]
    roster = roster.take(np.arange(len(roster)).repeat(list(map(len, listed))))
    return replace(roster, unit=np.array([name for names in listed for name in names], dtype=object))


def as_listed(units: Units, roster: Ownership, owner: str | None, paths: tuple[Path, Path], owned: bool) -> Units:
    """The units that the roster lists for an owner or for all, with the roster's order, owners and emissions.

    `paths` are those of the units and of the roster. If the units are `owned`, their owners must be the roster's.
    """
    owner_of = dict(zip(roster.unit, roster.owner, strict=True))
    for unit, generator, stated in zip(units.unit, units.generator, units.owner, strict=True):
        if unit not in owner_of or (owned and owner_of[unit] != stated):
            name = unit if owned else generator
            raise InputError(f"{paths[1]} does not list unit {name!r} of {paths[0]} under its owner.")
    roster = roster.in_player_order() if owner is None else roster.of(owner)
    positions = {unit: position for position, unit in enumerate(units.unit)}
    if absent := [unit for unit in roster.unit if unit not in positions]:
        raise InputError(f"{paths[0]} lacks {counted(len(absent), 'unit')} of {paths[1]}: {some(absent)}.")
    units = units.take(np.array([positions[unit] for unit in roster.unit], dtype=int))
    emissions = units.emissions if roster.emissions is None else roster.emissions
    return replace(units, owner=roster.owner, emissions=emissions, notes=units.notes + roster.notes)


def beside(stores: Stores, units: Units, path: Path) -> Stores:
    """The stores in player order, with names that cannot be taken for those of generators or of their owners."""
    if twice := sorted({*stores.unit} & {*units.unit, *units.generator}):
        raise InputError(f"{path}: {twice[0]!r} is also the name of a generator. Name each one once.")
    spelling = {loosely_folded(owner): owner for owner in units.owner}
    for owner in stores.owner:
        if (other := spelling.get(loosely_folded(owner), owner)) != owner:
            raise InputError(
                f"{path}: is {owner!r} the generators' owner {other!r}? Spell them alike, or further apart."
            )
    order = {owner: place for place, owner in enumerate(dict.fromkeys([*units.owner, *stores.owner]))}
    return stores.take(np.argsort([order[owner] for owner in stores.owner], kind="stable"))


def on_network(assets: Placed, network: Network, path: Path) -> Placed:
    """With each unit at a bus of the network. One whose bus is cut off keeps its place, but cannot run."""
    assert assets.bus is not None
    if CONSUMERS in map(str.lower, assets.owner):
        raise InputError(f"{path}: on a network, the name {CONSUMERS!r} is taken. Give that owner another.")
    cut_off = np.isin(assets.bus, network.cut_off)
    if not (known := np.isin(assets.bus, network.buses) | cut_off).all():
        at = known.argmin()
        raise InputError(
            f"{path}: unit {assets.unit[at]!r} is at bus {assets.bus[at]}, which the network does not have."
        )
    if not cut_off.any():
        return assets
    names = some(assets.unit[cut_off].tolist())
    note = (
        f"{path}: no load can be reached from the bus of {counted(cut_off.sum(), 'unit')}, which cannot run: {names}."
    )
    sizes = {name: getattr(assets, name, None) for name in ("capacity", "min_output", "power", "energy")}
    zeroed = {name: np.where(cut_off, 0.0, size) for name, size in sizes.items() if size is not None}
    return replace(assets, **zeroed, notes=[*assets.notes, note])  # type: ignore[arg-type]


def require_feasible(market: Market, place: str) -> None:
    """Refuse minimum outputs that the ramps or the cap on emissions rule out."""
    if market.units.min_output is None:
        return
    least, most = market.reach()
    if (short := most < least * (1 - 1e-12)).any():
        day, unit, hour = np.argwhere(short)[0]
        raise InputError(
            f"{place}: unit {market.units.unit[unit]!r} cannot ramp between its min_output and what is available, "
            f"around {HOUR_LABELS[hour]} of day {day + 1}."
        )
    cap, rates = market.rules.emissions_cap, market.units.emissions
    if cap is not None and rates is not None and (forced := (least.sum(axis=2) @ rates).max()) > cap * (1 + 1e-12):
        raise InputError(f"{place}: the minimum outputs alone emit {forced:g} in a day, above emissions_cap = {cap:g}.")
