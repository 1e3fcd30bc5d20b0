"""The figures, each with its data and its claims."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from mpfl.analysis import plots
from mpfl.analysis.paper import claims
from mpfl.analysis.paper.experiments import COMPRESSED, PLAIN, QUADRATIC, SPECTRUM, TAU, Experiments
from mpfl.analysis.sweep import Curve, Sweep
from mpfl.analysis.sweep.outcome import tabulate


class Exhibit(NamedTuple):
    figure: Figure
    curves: pd.DataFrame
    """The numbers drawn."""
    claims: list[claims.Claim]
    runs: pd.DataFrame | None = None
    """Every run of the search for step sizes."""


def figure_2(experiments: Experiments) -> Exhibit:
    runs = experiments.increments_and_strategies
    figure, (ax,) = plots.canvas(extra_width=1.0)
    plots.convergence(runs, ax=ax)
    _title(ax, "Compressing increments, or strategies")
    return Exhibit(figure, tabulate(runs.curves), claims.of_figure_2(runs))


def figure_3(experiments: Experiments) -> Exhibit:
    runs = experiments.tuned(QUADRATIC)
    return Exhibit(_three_panels(runs), tabulate(runs.curves), claims.of_figure_3(runs), runs.table)


def figure_4(experiments: Experiments) -> Exhibit:
    runs = experiments.tuned(SPECTRUM)
    return Exhibit(_three_panels(runs), tabulate(runs.curves), claims.of_figure_4(runs), runs.table)


def appendix_c(experiments: Experiments) -> Exhibit:
    curves = experiments.what_to_compress
    figure, (left, right) = plots.canvas(2)
    _title(plots.convergence(curves, ax=left, legend=False), "(a) Distance from the solution")
    _title(plots.convergence(curves, y="residual", ax=right, legend=False), "(b) What is sent")
    right.set_ylabel("Relative size of the messages")
    for line, setting in zip(left.get_lines(), ("minimisation", "minimisation", "game"), strict=True):
        line.set_label(f"{line.get_label()} ({setting})")
    _legend(figure, left.get_lines())
    return Exhibit(figure, tabulate(curves), claims.of_appendix_c(*curves))


def default_solver(experiments: Experiments) -> Exhibit:
    figure, axes = plots.canvas(3, 2)
    tables, found = [], []
    for study, row in ((QUADRATIC, axes[:3]), (SPECTRUM, axes[3:])):
        tuned, (default,) = experiments.tuned(study), experiments.default_solver(study).curves
        curves = [default, tuned.curve("pearl-svrg", TAU), tuned.curve("c-pearl-svrg", TAU)]
        for ax, cost in zip(row, ("round", "bits", "oracle_calls"), strict=True):
            plots.convergence(curves, cost, ax=ax, log_x=True, legend=False)
        _share_heights(row)
        _title(row[0], f"The {study.name} game")
        tables.append(tabulate(curves).assign(game=study.name))
        found += claims.of_default_solver(study.name, default, tuned.curves)
    lines = axes[0].get_lines()
    for line in lines[1:]:
        line.set_label(f"{line.get_label()}, τ = {TAU}, best step size")
    _legend(figure, lines)
    return Exhibit(figure, pd.concat(tables), found)


def _three_panels(runs: Sweep) -> Figure:
    figure, axes = plots.canvas(3)
    plain = [curve for curve in runs.curves if curve.name in PLAIN]
    four = [runs.curve(name, TAU) for name in (*PLAIN, *COMPRESSED)]
    panels: list[tuple[list[Curve], str, str]] = [
        (plain, "round", "(a) By rounds"),
        (plain, "oracle_calls", "(b) By oracle calls"),
        (four, "bits", f"(c) By bits, at τ = {TAU}"),
    ]
    for ax, (curves, cost, title) in zip(axes, panels, strict=True):
        _title(plots.convergence(curves, cost, ax=ax, legend=False), title)
    _share_heights(axes)
    lines = [*axes[0].get_lines(), *axes[2].get_lines()[len(PLAIN) :]]
    _legend(figure, lines, rows=len(plain) // len(PLAIN))
    return figure


def _title(ax: Axes, title: str) -> None:
    ax.set_title(title, loc="left", fontsize=10)


def _share_heights(axes: Sequence[Axes]) -> None:
    bottoms, tops = zip(*(ax.get_ylim() for ax in axes), strict=True)
    for ax in axes:
        ax.set(ylim=(min(bottoms), max(tops)), ylabel=ax.get_ylabel() if ax is axes[0] else "")


def _legend(figure: Figure, lines: Sequence[Line2D], rows: int = 1) -> None:
    """One legend under the panels, for which the figure grows."""
    figure.set_figheight(figure.get_figheight() + 0.1 + 0.2 * rows)
    columns = -(-len(lines) // rows)
    figure.legend(handles=lines, loc="outside lower center", ncols=columns, frameon=False, fontsize=9, handlelength=3.5)
