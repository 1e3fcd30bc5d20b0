"""The figures, each with its data and its claims."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mpfl.research.paper import claims
from mpfl.research.paper.experiments import COMPRESSED, PLAIN, QUADRATIC, SPECTRUM, TAU, Experiments
from mpfl.research.paper.layout import Layout, share_heights
from mpfl.research.sweep import Sweep
from mpfl.research.sweep.outcome import tabulate


class Exhibit(NamedTuple):
    figure: Figure
    curves: pd.DataFrame
    """The numbers drawn."""
    claims: list[claims.Claim]
    runs: pd.DataFrame | None = None
    """Every run of the search for step sizes."""


def figure_2(experiments: Experiments) -> Exhibit:
    runs = experiments.increments_and_strategies
    layout = Layout(width=3.9)
    layout.legend(layout.draw(runs.curves, "Compressing increments, or strategies").get_lines())
    return Exhibit(layout.figure, tabulate(runs.curves), claims.of_figure_2(runs))


def figure_3(experiments: Experiments) -> Exhibit:
    runs = experiments.tuned(QUADRATIC)
    return Exhibit(_three_panels(runs), tabulate(runs.curves), claims.of_figure_3(runs), runs.table)


def figure_4(experiments: Experiments) -> Exhibit:
    runs = experiments.tuned(SPECTRUM)
    return Exhibit(_three_panels(runs), tabulate(runs.curves), claims.of_figure_4(runs), runs.table)


def appendix_c(experiments: Experiments) -> Exhibit:
    curves = experiments.what_to_compress
    layout = Layout(columns=2, gap=0.85)
    left = layout.draw(curves, "(a) Distance from the solution")
    layout.draw(curves, "(b) What is sent", y="residual")
    for line, setting in zip(left.get_lines(), ("minimisation", "minimisation", "game"), strict=True):
        line.set_label(f"{line.get_label()} ({setting})")
    layout.legend(left.get_lines())
    return Exhibit(layout.figure, tabulate(curves), claims.of_appendix_c(*curves))


def default_solver(experiments: Experiments) -> Exhibit:
    layout = Layout(columns=3, rows=2)
    tables, found = [], []
    for study in (QUADRATIC, SPECTRUM):
        tuned, (default,) = experiments.tuned(study), experiments.default_solver(study).curves
        curves = [default, tuned.curve("pearl-svrg", TAU), tuned.curve("c-pearl-svrg", TAU)]
        titles = {"round": f"The {study.name} game", "bits": "", "oracle_calls": ""}
        axes = [layout.draw(curves, title, cost, log_x=True) for cost, title in titles.items()]
        share_heights(axes)
        for ax in axes:
            _mark_first_round(ax)
        tables.append(tabulate(curves).assign(game=study.name))
        found += claims.of_default_solver(study.name, default, tuned.curves)
    lines = layout.figure.axes[0].get_lines()
    for line in lines[1:]:
        line.set_label(f"{line.get_label()}, τ = {TAU}, best step size")
    layout.legend(lines)
    return Exhibit(layout.figure, pd.concat(tables), found)


def _mark_first_round(ax: Axes) -> None:
    """A logarithmic axis has no place for the start, and the default solver does nearly all in its first round."""
    line = ax.get_lines()[0]
    line.set(markevery=1, markersize=9)
    ax.annotate("after one round", tuple(np.asarray(line.get_xydata())[0]), (6, 4), textcoords="offset points", size=8)


def _three_panels(runs: Sweep) -> Figure:
    plain = [curve for curve in runs.curves if curve.name in PLAIN]
    four = [runs.curve(name, TAU) for name in (*PLAIN, *COMPRESSED)]
    layout = Layout(columns=3, legend_rows=len(plain) // len(PLAIN))
    axes = [
        layout.draw(plain, "(a) By rounds"),
        layout.draw(plain, "(b) By oracle calls", "oracle_calls"),
        layout.draw(four, f"(c) By bits, at τ = {TAU}", "bits"),
    ]
    share_heights(axes)
    layout.legend([*axes[0].get_lines(), *axes[2].get_lines()[len(PLAIN) :]])
    return layout.figure
