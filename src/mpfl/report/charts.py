"""Charts as SVG."""

import io
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.rcsetup import cycler
from matplotlib.ticker import EngFormatter, MaxNLocator

from mpfl.report.wording import shown
from mpfl.summary import Chart
from mpfl.text import printable

MAX_SERIES = 9
MAX_TERMS = 40
_MAX_POINTS = 2_000

# Paul Tol's "muted" scheme, which readers with colour blindness can tell apart, then grey for the rest.
_COLOURS = [
    "#332288",
    "#44aa99",
    "#cc6677",
    "#ddcc77",
    "#88ccee",
    "#117733",
    "#882255",
    "#999933",
    "#aa4499",
    "#bbbbbb",
]
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # the browser sets the text, in any script
    "svg.hashsalt": "mpfl",
    "text.parse_math": False,  # a $ in a name stays a $
    "text.usetex": False,
    "font.size": 9,
    "axes.prop_cycle": cycler(color=_COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
}


def draw_chart(chart: Chart) -> bytes:
    """One of a game's own pictures."""
    if chart.kind == "dots":
        return _svg(lambda axes: _dots(axes, chart), height=1.0 + 0.26 * np.clip(len(chart.labels), 8, MAX_TERMS))
    if chart.kind == "bars":
        return _svg(lambda axes: _bars(axes, chart), height=0.7 + 0.26 * min(len(chart.labels), MAX_TERMS))
    if chart.kind == "map":
        return _svg(lambda axes: _map(axes, chart), height=1.0 + 0.16 * np.clip(len(chart.series), 6, MAX_TERMS * 0.6))
    return _svg(lambda axes: _curves(axes, chart), height=3.2)


def draw_convergence(history: dict[str, np.ndarray], along: str) -> bytes:
    """The residual, and the error where there was a reference, by `round` or by `bits`. For learners, the losses."""
    kept = np.unique(np.linspace(0, len(history["round"]) - 1, _MAX_POINTS).astype(int))

    def draw(axes: Axes) -> dict[str, Any]:
        drawn: dict[str, Any] = {}
        names = ("loss", "validation_loss") if "loss" in history else ("residual", "error")
        for name in [name for name in names if name in history]:
            values = history[name][kept]
            digits = np.log10(np.where((values > 0) & np.isfinite(values), values, np.nan))
            [drawn[name]] = axes.plot(
                history[along][kept] / (8 if along == "bits" else 1), digits, marker=".", markevery=[-1]
            )
        axes.set(xlabel="sent, both ways" if along == "bits" else "round", ylabel=" and ".join(drawn))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.xaxis.set_major_formatter(EngFormatter("B") if along == "bits" else "{x:,.0f}")
        axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.yaxis.set_major_formatter("1e{x:z.3g}")
        return drawn

    return _svg(draw, height=2.8, width=4.4)


def _svg(draw: Callable[[Axes], dict[str, Any]], height: float, width: float = 9.0) -> bytes:
    """Call `draw`, which returns what the legend is to show."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        layout = ConstrainedLayoutEngine()
        figure = FigureCanvasSVG(Figure(figsize=(width, height), dpi=72, layout=layout)).figure
        drawn = draw(figure.subplots())
        if len(drawn) > 1:
            figure.legend(drawn.values(), list(map(_label, drawn)), loc="outside right upper")
        layout.execute(figure)
        figure.set_layout_engine(None)  # or saving would draw it twice
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return svg.getvalue()


def _curves(axes: Axes, chart: Chart) -> dict[str, Any]:
    """Each value holds for its whole slot, so the curves are steps."""
    edges, drawn = np.arange(len(chart.labels) + 1), {}
    series = _largest(chart.series) if chart.kind == "stack" else dict(list(chart.series.items())[:MAX_SERIES])
    top, bottom = np.zeros((2, len(chart.labels)))
    thin = 1 if len(chart.labels) <= 200 else 0.5
    for name, values in series.items():
        if chart.kind == "stack":
            floor = np.where(values < 0, bottom, top)  # what is negative hangs below the axis
            drawn[name] = axes.stairs(floor + values, edges, baseline=floor, fill=True, alpha=0.65)
            top, bottom = top + np.maximum(values, 0), bottom + np.minimum(values, 0)
        else:
            drawn[name] = axes.stairs(values, edges, baseline=None, linewidth=2 * thin)
    if chart.kind == "stack":
        drawn = dict(reversed(drawn.items()))
    for number, (name, values) in enumerate(chart.guides.items()):
        dashes, colour = [("--", "#111111"), ("-", "#cc3311")][number % 2]
        drawn[name] = axes.stairs(values, edges, baseline=None, linewidth=1.3, linestyle=dashes, color=colour)
    _mark_labels(axes, chart)
    axes.set(ylabel=_label(chart.quantity))
    return drawn


def _map(axes: Axes, chart: Chart) -> dict[str, Any]:
    names, values = list(chart.series), np.array(list(chart.series.values()))
    extent = (0, len(chart.labels), len(names) - 0.5, -0.5)
    image = axes.imshow(values, aspect="auto", extent=extent, interpolation="nearest", cmap="viridis")
    axes.figure.colorbar(image, ax=axes, label=_label(chart.quantity), pad=0.02)
    step = -(-len(names) // 24)
    axes.set_yticks(range(0, len(names), step), list(map(_label, names[::step])))
    axes.grid(False)
    _mark_labels(axes, chart)
    return {}


def _bars(axes: Axes, chart: Chart) -> dict[str, Any]:
    values = next(iter(chart.series.values()))[:MAX_TERMS]
    axes.bar_label(axes.barh(range(len(values)), values, alpha=0.65), list(map(shown, values)), padding=3)
    axes.set_yticks(range(len(values)), [_label(label, 60) for label in chart.labels[:MAX_TERMS]])
    first = f" (the first {len(values)} of {len(chart.labels):,})" if len(values) < len(chart.labels) else ""
    axes.set(ylim=(len(values) - 0.5, -0.5), xlabel=printable(chart.quantity) + first, xmargin=0.1)
    axes.grid(False, axis="y")
    return {}


def _mark_labels(axes: Axes, chart: Chart) -> None:
    marked = [place for place, label in enumerate(chart.labels) if label != ""]
    marked = marked[:: -(-len(marked) // 8) or 1]
    axes.set_xticks(marked, [_label(chart.labels[place]) for place in marked])
    axes.set(xlim=(0, len(chart.labels)), xlabel=printable(chart.along))


def _largest(series: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The series themselves if they are few, else the largest and the sum of the rest."""
    if len(series) <= MAX_SERIES + 1:
        return series
    names = sorted(series, key=lambda name: -np.sum(series[name]))
    rest = np.sum([series[name] for name in names[MAX_SERIES:]], axis=0)
    return {name: series[name] for name in names[:MAX_SERIES]} | {f"{len(names) - MAX_SERIES:,} others": rest}


def _dots(axes: Axes, chart: Chart) -> dict[str, Any]:
    values, names = np.array(list(chart.series.values())), list(chart.series)
    terms = np.sort(np.argsort(-np.abs(values).max(axis=0))[:MAX_TERMS])
    rows, drawn = np.arange(len(terms)), {}
    axes.axvline(0, color="#555555", linewidth=0.8)
    if len(names) > MAX_SERIES:
        rest = values[MAX_SERIES:][: _MAX_POINTS // len(terms), terms]
        [others] = axes.plot(rest.ravel(), np.tile(rows, len(rest)), ".", color=_COLOURS[-1])
    for number, (name, marker) in enumerate(zip(names, "os^Dv<>PX", strict=False)):
        offset = 0.5 * ((number + 0.5) / min(len(names), MAX_SERIES) - 0.5)
        [drawn[name]] = axes.plot(values[number, terms], rows + offset, marker, markersize=5)
    if len(names) > MAX_SERIES:
        drawn[f"{len(rest):,} of {len(names) - MAX_SERIES:,} others"] = others
    axes.set_yticks(rows, [_label(chart.labels[term]) for term in terms])
    largest = f" (the {len(terms)} largest of {len(chart.labels):,})" if len(terms) < len(chart.labels) else ""
    axes.set(ylim=(len(terms) - 0.5, -0.5), xlabel=printable(chart.quantity) + largest)
    return drawn


def _label(name: str, most: int = 40) -> str:
    name = printable(str(name))
    return name if len(name) <= most else name[: most - 1] + "…"
