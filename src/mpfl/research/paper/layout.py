"""The layout of the paper's figures.

Their labels are known, so places are fixed and formulas are plain text. Matplotlib's measuring of every label, its
parsing of formulas and the fonts that those embed would be most of the time that a figure takes.
"""

import math
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from mpfl.research import plots
from mpfl.research.sweep import Curve

_LEFT, _RIGHT, _ABOVE, _BELOW, _HEIGHT, _LEGEND_ROW = 0.8, 0.25, 0.28, 0.52, 2.25, 0.2  # inches
_READINGS = {"error": "‖x − x*‖² / ‖x₀ − x*‖²", "residual": "Relative size of the messages"}
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


class Layout:
    """Panels in reading order, over one legend. `width` is a panel's and `gap` is between two, in inches."""

    def __init__(
        self, columns: int = 1, rows: int = 1, legend_rows: int = 1, width: float = 2.9, gap: float = 0.6
    ) -> None:
        foot = 0.1 + legend_rows * _LEGEND_ROW
        size = _LEFT + columns * (width + gap) - gap + _RIGHT, rows * (_ABOVE + _HEIGHT + _BELOW) + foot
        self.figure, self._width, self._legend_rows = Figure(size), width, legend_rows
        self._grid = self.figure.add_gridspec(
            rows,
            columns,
            left=_LEFT / size[0],
            right=1 - _RIGHT / size[0],
            bottom=(foot + _BELOW) / size[1],
            top=1 - _ABOVE / size[1],
            wspace=gap / width,
            hspace=(_ABOVE + _BELOW) / _HEIGHT,
        )

    def draw(
        self, curves: Sequence[Curve], title: str, x: str = "round", y: str = "error", log_x: bool = False
    ) -> Axes:
        """Fill the next panel."""
        ax = self.figure.add_subplot(self._grid[len(self.figure.axes)])
        plots.convergence(curves, x, y, ax=ax, log_x=log_x, legend=False)
        ax.set_title(title, loc="left", fontsize=10, y=1)
        ax.set_ylabel(_READINGS[y])
        ax.xaxis.set_label_coords(0.5, -0.28 / _HEIGHT)
        ax.yaxis.set_label_coords(-0.52 / self._width, 0.5)
        ax.minorticks_off()
        for axis in (ax.xaxis, ax.yaxis) if log_x else (ax.yaxis,):
            axis.set_major_formatter(_power_of_ten)
        return ax

    def legend(self, lines: Sequence[Line2D]) -> None:
        columns = math.ceil(len(lines) / self._legend_rows)
        self.figure.legend(
            handles=lines, loc="lower center", ncols=columns, frameon=False, fontsize=9, handlelength=3.5
        )


def mark_as_quick(figure: Figure) -> None:
    """Say on each panel, since one may be cut out alone, that these are not the paper's settings."""
    for ax in figure.axes:
        mark = "Quick run: not the paper's settings"
        ax.text(0.02, 0.02, mark, transform=ax.transAxes, color="firebrick", fontsize=8, fontweight="bold")


def share_heights(axes: Sequence[Axes]) -> None:
    """Give a row of panels one y axis."""
    bottoms, tops = zip(*(ax.get_ylim() for ax in axes), strict=True)
    for ax in axes:
        ax.set(ylim=(min(bottoms), max(tops)), ylabel=ax.get_ylabel() if ax is axes[0] else "")


def _power_of_ten(value: float, _: float) -> str:
    return "10" + str(round(math.log10(value))).translate(_RAISED)
