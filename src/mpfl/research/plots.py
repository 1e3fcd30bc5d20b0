"""Convergence plots, fit for a paper. Each takes Matplotlib axes, or makes some, and returns them."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from mpfl.errors import InputError
from mpfl.files import atomic_write
from mpfl.research.sweep import Curve, Sweep
from mpfl.research.sweep.trial import COSTS, FLOOR, READINGS
from mpfl.research.theory import Guarantee
from mpfl.rounds.result import Result
from mpfl.text import printable

__all__ = ["canvas", "convergence", "panels", "save", "step_sizes"]

Runs = Sweep | Curve | Result | Iterable[Curve | Result] | Mapping[str, Curve | Result | Sequence[Result]]
"""A sweep's best curves, curves, results (those of equal settings are averaged), or either by name."""

# Okabe and Ito's colours, which readers with colour blindness can tell apart. The markers do the same in grey.
_METHODS = {
    "auto": ("Default solver", "#000000", "*"),
    "pearl-sgd": ("PEARL-SGD", "#E69F00", "o"),
    "pearl-svrg": ("PEARL-SVRG", "#0072B2", "s"),
    "c-pearl-sgd": ("C-PEARL-SGD", "#D55E00", "^"),
    "c-pearl-svrg": ("C-PEARL-SVRG", "#009E73", "D"),
    "naive-pearl-sgd": ("Naive C-PEARL-SGD", "#CC79A7", "X"),
    "pearl-prox": ("PEARL-Prox", "#56B4E9", "v"),
}
# For other names, Paul Tol's, which are as safe.
_SPARE_COLOURS = ("#332288", "#88CCEE", "#882255", "#999933", "#CC6677", "#44AA99", "#117733")
_SPARE_MARKERS = ("h", "d", "P", "<", "p", ">")
_DASHES = ("-", (0, (5, 1.5)), (0, (1.2, 1.2)), (0, (5, 1.2, 1.2, 1.2)), (0, (9, 2)))
_AXES = {
    "round": "Rounds",
    "bits": "Bits, up and down",
    "oracle_calls": "Oracle calls",
    "error": r"$\Vert x - x^*\Vert^2\, /\, \Vert x_0 - x^*\Vert^2$",
    "residual": "Relative size of the increments",
}
_PANEL_INCHES = 3.6, 3.0
_MARKERS = 4
_HEADROOM = 1e3
_MOST_POINTS = 4096


def convergence(
    runs: Runs,
    x: str = "round",
    y: str | None = None,
    *,
    ax: Axes | None = None,
    bounds: Guarantee | Mapping[Curve, Guarantee] | None = None,
    log_x: bool = False,
    legend: bool = True,
) -> Axes:
    """Draw the mean over seeds, in a band of one standard deviation.

    A method has the same colour and marker in every plot. Where it appears with several τ, the largest is solid.

    Args:
        runs: A sweep, whose best step sizes are drawn; curves; results; or a dict of either by name.
        x: `"round"`, `"bits"` or `"oracle_calls"`.
        y: `"error"`, `"residual"`, or for learners `"loss"` or a metric. By default the error, or a sweep's metric.
        ax: The axes to draw on.
        bounds: Guarantees to draw as thin lines: `sweep.guarantees(game)`, or one guarantee for a single curve.
        log_x: Whether the x axis is logarithmic too.
        legend: Whether to add a legend.
    """
    curves, y = _curves(runs), y or _default_reading(runs)
    readings = dict.fromkeys([*READINGS, *(name for name in curves[0].columns if name not in COSTS)])
    for axis, given, choices in ("x", x, COSTS), ("y", y, readings):
        if given not in choices:
            raise InputError(f"{axis} is one of {', '.join(choices)}, not {given!r}")
    if isinstance(bounds, Guarantee):
        if len(curves) != 1:
            raise InputError("one guarantee bounds one curve: for a sweep, pass sweep.guarantees(game)")
        bounds = {curves[0]: bounds}
    if not isinstance(bounds, Mapping | None):
        raise InputError(f"bounds takes sweep.guarantees(game) or one guarantee, not {bounds!r:.40}")
    if bounds and y != "error":
        raise InputError("the theory bounds the error, and not the residual")
    with np.errstate(all="ignore"):  # a diverged run's numbers overflow
        drawn = [(curve.mean(x), curve.mean(y), curve.deviation(y), curve.column(y).min(axis=0)) for curve in curves]

    ax = ax or _new_axes()[0]
    floor, means = FLOOR if y == "error" else FLOOR**0.5, [mean for _, mean, *_ in drawn]
    if is_metric := "loss" in curves[0].columns:
        floor = -np.inf
    else:
        _scale_height(ax, np.concatenate(means), max(mean[0] for mean in means), floor)
    ax.set(xscale="log" if log_x else "linear", xlabel=_AXES[x], ylabel=_label(y) if is_metric else _AXES[y])
    styles = _styles([(curve.name, curve.local_steps) for curve in curves])
    for place, (curve, style, columns) in enumerate(zip(curves, styles, drawn, strict=True)):
        # A curve that has left the plot for good must not stretch the x axis.
        rows = _rows(min(np.flatnonzero(columns[1] >= floor).max(initial=0) + 2, len(columns[1])), skip_start=log_x)
        cost, mean, deviation, least = (column[rows] for column in columns)
        stagger = (place + 0.5) / len(curves)  # for lines that coincide
        (line,) = ax.plot(cost, mean, markevery=_marked(np.log1p(cost) if log_x else cost, stagger), **style)
        line.sticky_edges.x.append(0)  # no margin before the start, and yet room for curves that are added later
        # On a logarithmic axis the band cannot reach zero, so it ends at the best seed.
        ax.fill_between(cost, np.fmax(mean - deviation, least), mean + deviation, color=style["color"], alpha=0.2, lw=0)
        if bounds and curve in bounds:
            bound = bounds[curve].bound(curve.column("round")[0, rows])
            ax.plot(cost, bound, color=style["color"], ls=style["linestyle"], lw=0.7)
    if bounds:
        ax.plot([], [], color="0.3", lw=0.7, label="Theorem 4.3")

    if not log_x:
        ax.xaxis.set(major_formatter=EngFormatter(sep=""), major_locator=MaxNLocator(5, integer=True))
    return _finish(ax, legend)


def panels(runs: Runs, y: str | None = None, *, axes: Sequence[Axes] | None = None, **settings: Any) -> Sequence[Axes]:
    """`convergence` by rounds, bits and oracle calls, side by side, with one legend. It takes the same settings."""
    curves, y = _curves(runs), y or _default_reading(runs)
    axes = _new_axes(len(COSTS)) if axes is None else axes
    if len(axes) != len(COSTS):
        raise InputError(f"panels draws on {len(COSTS)} axes, not {len(axes)}")
    for ax, x in zip(axes, COSTS, strict=True):
        convergence(curves, x, y, ax=ax, legend=False, **settings)
    for ax in axes[1:]:
        ax.set_ylabel("")
    axes[-1].legend(loc="upper left", bbox_to_anchor=(1.02, 1), frameon=False, fontsize=8, handlelength=3)
    return axes


def step_sizes(sweep: Sweep, *, ax: Axes | None = None) -> Axes:
    """Draw the mean final error by step size, which shows whether the grid was wide enough. Divergence leaves a gap."""
    if not isinstance(sweep, Sweep):
        raise InputError(f"step_sizes draws a sweep, not a {type(sweep).__name__}")
    table = sweep.table.dropna(subset=["step_size"])
    if table.empty:
        raise InputError("no method of this sweep has a step size")
    groups = table.groupby(["method", "local_steps"], sort=False, dropna=False)
    methods = {(name, int(tau) if isinstance(tau, int | np.integer) else None): runs for (name, tau), runs in groups}
    ax = ax or _new_axes()[0]
    errors = [runs.groupby("step_size")[sweep.metric].mean() for runs in methods.values()]
    if "residual" in table:
        errors = [each.clip(lower=FLOOR) for each in errors]
        _scale_height(ax, np.concatenate(errors), 1.0, FLOOR / 10)
    ax.set(xscale="log", xlabel="Step size", ylabel=_label(f"final {sweep.metric}"))
    for error, style in zip(errors, _styles(list(methods)), strict=True):
        ax.plot(error.index, error, **style)
    return _finish(ax, legend=True)


def canvas(columns: int = 1, *, extra_width: float = 0.0) -> tuple[Figure, list[Axes]]:
    """A figure that needs no display and no closing, with a row of axes."""
    width, height = _PANEL_INCHES
    figure = Figure((columns * width + extra_width, height), layout="constrained")
    return figure, list(figure.subplots(1, columns, squeeze=False).flat)


def save(
    drawing: Figure | Axes | Sequence[Axes], path: str | os.PathLike[str], dpi: int = 150, *, draft: bool = False
) -> None:
    """Write the whole figure in the format of the path's suffix.

    A PDF embeds TrueType fonts, as publishers ask. A `draft` has Type 3 fonts, which are written far sooner.
    """
    path, figure = Path(path), (drawing if isinstance(drawing, Figure | Axes) else drawing[0]).get_figure(root=True)
    assert figure is not None
    kind = path.suffix.lower().removeprefix(".")
    if kind not in ("png", "pdf", "svg"):
        raise InputError(f"{path}: a figure is saved as .png, .pdf or .svg")
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"pdf.fonttype": 3 if draft else 42}), atomic_write(path) as file:
        figure.savefig(file, format=kind, dpi=dpi)


def _default_reading(runs: Runs) -> str:
    return runs.metric if isinstance(runs, Sweep) else "error"


def _label(name: str) -> str:
    text = printable(name).replace("_", " ").replace("$", r"\$")
    return text[:1].upper() + text[1:]


def _curves(runs: Runs) -> list[Curve]:
    if isinstance(runs, Sweep):
        return runs.curves
    if isinstance(runs, Mapping):
        curves = [_named(str(name), each) for name, each in runs.items()]
    else:
        given = list(runs) if isinstance(runs, Iterable) else [runs]
        if not all(isinstance(each, Curve | Result) for each in given):
            raise InputError(f"a plot draws a sweep, curves or results, not this {type(runs).__name__}")
        alike: dict[tuple[str, int], list[Result]] = {}
        seen: Counter[tuple[str, int]] = Counter()
        for result in (each for each in given if isinstance(each, Result)):
            # A seed that comes again is another experiment, such as another game or schedule.
            method, seed = repr(result.settings["method"]), result.settings["seed"]
            seen[method, seed] += 1
            alike.setdefault((method, seen[method, seed]), []).append(result)
        curves = [each for each in given if isinstance(each, Curve)] + list(map(Curve.of_results, alike.values()))
    if not curves:
        raise InputError("there are no runs to plot")
    return curves


def _named(name: str, runs: Curve | Result | Sequence[Result]) -> Curve:
    if isinstance(runs, Curve):
        return replace(runs, name=name)
    results = list(runs) if isinstance(runs, Iterable) else [runs]
    if not results or not all(isinstance(each, Result) for each in results):
        raise InputError(f"{name!r} must name a curve, a result or a list of results, not this {type(runs).__name__}")
    return Curve.of_results(results, name)


def _styles(lines: list[tuple[str, int | None]]) -> list[dict[str, Any]]:
    """For lines by name and τ. One that repeats both is numbered, and drawn like another method."""
    numbered = [(name, tau, lines[:place].count((name, tau))) for place, (name, tau) in enumerate(lines)]
    spares = list(dict.fromkeys((name, repeat) for name, _, repeat in numbered if repeat or name not in _METHODS))
    taus = sorted({tau for _, tau in lines if tau is not None}, reverse=True)
    styles = []
    for name, tau, repeat in numbered:
        family, space, variant = printable(name).replace("$", r"\$").lstrip("_").partition(" ")
        label, colour, marker = _METHODS.get(family, (family, "", ""))
        label += space + variant
        if (name, repeat) in spares:
            spare = spares.index((name, repeat))
            colour, marker = _SPARE_COLOURS[spare % len(_SPARE_COLOURS)], _SPARE_MARKERS[spare % len(_SPARE_MARKERS)]
        label += f" ({repeat + 1})" if repeat else ""
        styles.append(
            {
                "label": label + (f", τ = {tau}" if tau is not None and len(taus) > 1 else ""),
                "color": colour,
                "linestyle": _DASHES[0 if tau is None else taus.index(tau) % len(_DASHES)],
                "linewidth": 1.5,
                "marker": marker,
                "markersize": 8 if marker == "*" else 5,
                "markeredgecolor": "white",
                "markeredgewidth": 0.4,
            }
        )
    return styles


def _rows(count: int, skip_start: bool) -> np.ndarray:
    """All rows of a short history. Of a long one, enough for a linear or a logarithmic axis."""
    if count <= _MOST_POINTS:
        return np.arange(int(skip_start and count > 1), count)
    spread = np.linspace(int(skip_start), count - 1, _MOST_POINTS // 2), np.geomspace(1, count - 1, _MOST_POINTS // 2)
    return np.unique(np.rint(np.concatenate(spread)).astype(int))


def _marked(positions: np.ndarray, stagger: float) -> list[int]:
    """Rows evenly spaced along the x axis. Matplotlib's spacing along the line crowds a noisy stretch."""
    shares = (np.arange(_MARKERS) + stagger) / _MARKERS
    return np.searchsorted(positions, positions[0] + shares * np.ptp(positions)).tolist()


def _scale_height(ax: Axes, values: np.ndarray, start: float, floor: float) -> None:
    """Make room for these values beside what is drawn. Neither divergence nor rounding noise may squash the rest."""
    values = values[np.isfinite(values)]
    top = min(values.max(initial=start), _HEADROOM * start) or 1.0
    bottom = min(max(values.min(initial=start), floor), top / 10)
    margin = (top / bottom) ** 0.04
    limits = [bottom / (margin if bottom > floor else 1), top * max(margin, 1.2)]
    limits += ax.get_ylim() if ax.lines and ax.get_yscale() == "log" else ()
    ax.set(yscale="log", ylim=(min(limits), max(limits)))
    if max(limits) > 1e4 * min(limits):
        ax.yaxis.minorticks_off()


def _finish(ax: Axes, legend: bool) -> Axes:
    ax.grid(color="0.92", linewidth=0.6)
    ax.set_axisbelow(True)
    ax.spines[["top", "right"]].set_visible(False)
    ax.tick_params(which="both", labelsize=9)
    if legend:
        ax.legend(fontsize=8, handlelength=3, framealpha=0.85, edgecolor="none")
    return ax


def _new_axes(columns: int = 1) -> list[Axes]:
    from matplotlib import pyplot  # which picks a back end, so that a notebook or `pyplot.show()` shows the figure

    width, height = _PANEL_INCHES
    size = columns * width + 1.4, height + 0.4
    return list(pyplot.subplots(1, columns, figsize=size, layout="constrained", squeeze=False)[1].flat)
