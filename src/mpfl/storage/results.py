"""Saving a result in open formats, and loading it back without running anything from the files."""

import json
import math
import os
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np

from mpfl.errors import InputError
from mpfl.files import atomic_write
from mpfl.game.blame import naming
from mpfl.game.game import Game
from mpfl.game.learner import Learner, Spent, Steps
from mpfl.game.shape import is_numeric
from mpfl.game.weights import is_torch, to_host
from mpfl.rounds.result import EquilibriumCheck, Result, Status
from mpfl.storage.folder import Destination
from mpfl.storage.inputs import damage_refused, require_archive
from mpfl.storage.tables.writing import Labels, write_columns
from mpfl.summary import Sheet
from mpfl.text import some

FORMAT_VERSION = 2
MAX_BYTES = 8 << 30
FILES = ("result.npz", "result.json", "strategies.csv", "history.csv", "check.csv")

_COUNTS = ("rounds", "bits_up", "bits_down", "oracle_calls")
_CHECKED = ("gains", "distances", "content", "searched")


def save_result(result: Result, folder: str | os.PathLike[str]) -> None:
    """Write `result.npz`, which `load_result` reads, and the same content as JSON and CSV files for other programs.

    An earlier result in the folder is replaced whole. No other file is replaced or removed.
    """
    with result_destination(Path(folder)).saving() as draft:
        write_result(result, draft)


def result_destination(folder: Path, inputs: Sequence[Path] = ()) -> Destination:
    """A folder holds one result, whether `solve`, `serve` or `save_result` saved it."""
    return Destination(folder, "result", inputs)


def write_result(result: Result, folder: Path) -> None:
    """Write the `FILES` of a result into an empty folder."""
    layouts: dict[str, int] = {}
    leaves: list[np.ndarray] = []
    used: list[int] = []
    for layout, count in _layouts(result.x or [], leaves):
        used += [layouts.setdefault(json.dumps(layout), len(layouts))] * count
    totals: list[np.ndarray] = []
    described = {"format": "mpfl result", "version": FORMAT_VERSION, **describe(result)}
    header = described | {"names": result.names, "layouts": list(map(json.loads, layouts))}
    header["total_layout"] = _layout(result.total, totals)
    answers = {name: getattr(result.check, name, None) for name in _CHECKED}
    arrays: dict[str, Any] = {
        "header": np.array(json.dumps(header).encode()),
        "layout": np.array(used, int),
        "x": _joined(leaves),
        "total": _joined(totals),
        "multipliers": result.multipliers,
        **{f"history.{name}": column for name, column in result.history.items()},
        **{f"check.{name}": each for name, each in answers.items() if each is not None},
    }
    if result.check and result.check.deviations is not None:
        deviations: list[np.ndarray] = []
        _layouts(result.check.deviations, deviations)
        arrays["check.deviations"] = _joined(deviations)
    if result.duals is not None:
        arrays |= {"duals": _joined(result.duals), "dual_counts": np.array(list(map(len, result.duals)))}
    # One file holds all that is loaded, so a crash cannot leave parts of two runs to be read as one.
    with atomic_write(folder / "result.npz") as file:
        np.savez(file, **arrays)

    write_json(folder / "result.json", described)
    if result.x is not None:
        entries = [list(_entries(layout)) for layout in header["layouts"]]
        counts, layout = np.array(list(map(len, entries))), arrays["layout"]
        sizes = counts[layout]
        shifts = (np.cumsum(counts) - counts)[layout] - (np.cumsum(sizes) - sizes)
        players = Labels(result.names, np.repeat(np.arange(len(sizes), dtype=np.int32), sizes))
        places = Labels(list(chain.from_iterable(entries)), np.arange(sizes.sum()) + np.repeat(shifts, sizes))
        write_columns(folder / "strategies.csv", ["player", "entry", "value"], [players, places, arrays["x"]])
    Sheet("history", "History", list(result.history), list(result.history.values())).write(folder)
    if check := result.check:
        columns: list[Any] = [check.names, check.gains, check.distances, check.content]
        Sheet("check", "Check", ["player", "gain", "distance", "content"], columns).write(folder)


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *arrays], axis=None)


def load_result(folder: str | os.PathLike[str], like: Game | None = None) -> Result:
    """Read what `save_result` wrote, from its folder or its `result.npz`.

    Arrays, dicts, lists and tuples come back as they were. Other pytrees, such as networks, come back as ordered
    dicts of their fields. With `like`, strategies take the order and the types of that game's players.
    """
    path = Path(folder) if Path(folder).is_file() else Path(folder, "result.npz")
    with damage_refused(path, "a saved result"):
        require_archive(path, max_bytes=MAX_BYTES)
        with np.load(path, allow_pickle=False) as arrays:
            result = _read(path, arrays)
    return result if like is None else _fit(result, like, path)


def describe(result: Result) -> dict[str, Any]:
    """The result's verdict, cost and settings as JSON values."""
    check = result.check and {
        "passed": result.check.passed,
        "largest_gain": result.check.gains.max(),
        "largest_distance": result.check.distances.max(),
        "discontent": result.check.discontent,
    }
    return to_json(
        {
            "converged": result.converged,
            "status": str(result.status),
            "message": result.message,
            **{name: getattr(result, name) for name in _COUNTS},
            "residual": result.history["residual"][-1],
            "multipliers": result.multipliers,
            "total": result.total,
            "check": check,
            "settings": result.settings,
            "transport": result.transport,
            **{name: value for name in ("privacy", "missed") if (value := getattr(result, name))},
        }
    )


def to_json(value: Any) -> Any:
    """A pytree as JSON values. JSON has no NaN or infinity, so those become null."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if hasattr(value, "iloc"):  # as an array, a table of pandas would lose its labels
        return to_json(value.to_dict())
    if is_numeric(value):
        array = to_host(value) if hasattr(value, "detach") else np.asarray(value)
        return array.tolist() if array.dtype.kind == "f" and np.isfinite(array).all() else to_json(array.tolist())
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [to_json(item) for item in value]
    children = _children(value)
    return str(value) if children is None else {str(key): to_json(child) for key, child in children}


def write_json(path: Path, content: Any) -> None:
    """Write JSON values atomically."""
    with atomic_write(path) as file:
        file.write(json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")


def _children(node: Any) -> list[tuple[str | int, Any]] | None:
    """One level of a pytree, in the order in which JAX flattens it, or `None` for a leaf."""
    if is_torch(node):
        return [*node.named_parameters(), *node.named_buffers()]
    keyed, structure = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    if jax.tree_util.treedef_is_leaf(structure) and keyed:
        return None
    keys = [getattr(path[0], "key", jax.tree_util.keystr(path, simple=True)) for path, _ in keyed]
    return [(key if isinstance(key, int) else str(key), child) for key, (_, child) in zip(keys, keyed, strict=True)]


def _layouts(strategies: Sequence[Any], leaves: list[np.ndarray]) -> list[tuple[Any, int]]:
    """`_layout` for each strategy, and how many in a row it stands for. Arrays of one shape are taken together."""
    if set(map(type, strategies)) == {np.ndarray} and len(set(map(attrgetter("shape"), strategies))) == 1:
        leaves.append(np.array(strategies, dtype=np.float64))
        return [(strategies[0].shape, len(strategies))]
    return [(_layout(strategy, leaves), 1) for strategy in strategies]


def _layout(node: Any, leaves: list[np.ndarray]) -> Any:
    """Describe a pytree as JSON, and add its arrays to `leaves`. An array is its shape, and a function is null."""
    if type(node) is np.ndarray or (is_numeric(node) and _children(node) is None):
        leaves.append(np.asarray(to_host(node) if hasattr(node, "dtype") else node, dtype=np.float64))
        return leaves[-1].shape
    children = None if node is None else _children(node)
    if children is None:
        return None
    # Any other key is saved as text, which may sort differently.
    plain = type(node) in (list, tuple) or (type(node) is dict and all(isinstance(key, str | int) for key in node))
    kind = type(node).__name__ if plain else "fields"
    return {kind: [[key, _layout(child, leaves)] for key, child in children]}


def _entries(layout: Any, path: str = "x") -> Iterator[str]:
    """A name for each number of a strategy, such as `x.weight[0,2]`."""
    if isinstance(layout, list):
        for index in np.ndindex(*layout):
            yield f"{path}[{','.join(map(str, index))}]" if index else path
    elif layout is not None:
        [children] = layout.values()
        for key, child in children:
            yield from _entries(child, f"{path}.{key}")


def _read(path: Path, arrays: Mapping[str, np.ndarray]) -> Result:
    header = json.loads(arrays["header"].item())
    if header["version"] not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"{path} has version {header['version']}, and this mpfl reads up to version {FORMAT_VERSION}.")
    names, layouts = header["names"], [header["layouts"][layout] for layout in arrays["layout"]]
    if len(layouts) not in (0, len(names)):
        raise ValueError("the strategies do not fit their description")
    check = duals = total = None
    if header["check"]:
        deviations = _built(layouts, arrays["check.deviations"]) if "check.deviations" in arrays else None
        answers = [arrays[f"check.{name}"] for name in _CHECKED[:3]]
        check = EquilibriumCheck(names, *answers, arrays.get("check.searched"), deviations)  # type: ignore[call-arg,arg-type]
    if "duals" in arrays:
        duals = _built([[count] for count in arrays["dual_counts"].tolist()], arrays["duals"])
    if header.get("total_layout") is not None:  # version 1 has none
        [total] = _built([header["total_layout"]], arrays["total"])
    return Result(
        x=_built(layouts, arrays["x"]) or None,  # type: ignore[arg-type]
        total=total,
        duals=duals,
        names=names,
        status=Status(header["status"]),
        multipliers=arrays["multipliers"],
        history={key.removeprefix("history."): arrays[key] for key in arrays if key.startswith("history.")},
        check=check,
        missed=header.get("missed", {}),
        privacy={
            name: Spent(each["epsilon"], each["delta"], tuple(Steps(**steps) for steps in each["steps"]))
            for name, each in header.get("privacy", {}).items()
        },
        **{key: header[key] for key in ("message", "settings", "transport", *_COUNTS)},
    )


def _built(layouts: list[Any], flat: np.ndarray) -> list[Any]:
    """The inverse of `_layout`, for several pytrees whose numbers are joined."""
    flat, position = flat.astype(np.float64), 0
    if layouts and isinstance(layouts[0], list) and layouts[0] and layouts.count(layouts[0]) == len(layouts):
        return list(flat.reshape(len(layouts), *layouts[0]))

    def build(layout: Any) -> Any:
        nonlocal position
        if layout is None:
            return None
        if isinstance(layout, list):
            start, position = position, position + math.prod(layout)
            return flat[start:position].reshape(layout)
        [(kind, children)] = layout.items()
        items = {key: build(child) for key, child in children}
        # JAX sorts a plain dict's keys, which would reorder the fields of a class.
        kinds = {"dict": items, "fields": OrderedDict(items), "list": [*items.values()], "tuple": (*items.values(),)}
        return kinds[kind]

    built = list(map(build, layouts))
    if position != len(flat):
        raise ValueError("the numbers do not fit their description")
    return built


def _fit(result: Result, game: Game, path: Path) -> Result:
    roster, positions = game.roster, {name: position for position, name in enumerate(result.names)}
    if absent := [name for name in roster.names if name not in positions]:
        raise InputError(f"{path} has no strategy for {some(absent)}. It is a result of another game.")
    if result.x is None:
        return result
    order = [positions[name] for name in roster.names]
    x = [result.x[position] for position in order]
    if roster.trains:
        for place, learner in enumerate(game.players):
            with naming(roster.names[place]):
                x[place] = cast(Learner, learner).weights().adopting(x[place])
    else:
        x = roster.unravel(roster.ravel(x, f"the strategy in {path}"))
    if (check := result.check) is not None:
        answers = {name: each[order] for name in _CHECKED if (each := getattr(check, name)) is not None}
        deviations = check.deviations and roster.unravel(roster.ravel([check.deviations[place] for place in order]))
        check = EquilibriumCheck(roster.names, **answers, deviations=deviations)
    duals = result.duals and [result.duals[position] for position in order]
    return replace(result, x=x, names=roster.names, check=check, duals=duals)
