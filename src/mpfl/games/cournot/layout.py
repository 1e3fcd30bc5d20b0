"""Laying figures by day and hour out as tables and charts."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mpfl.storage.tables.hourly import HOUR_LABELS, HOURS
from mpfl.summary import Chart, Sheet

_MOST_DAYS_BY_HOUR = 31  # in a chart, beyond which each day is one value


@dataclass(frozen=True)
class Layout:
    """How a market's figures are labelled."""

    days: list[str] | None
    """A name for each day, if each has its own schedule."""
    measures: dict[str, str]
    """The units of `power` and `price`, where they are known."""

    @cached_property
    def hours(self) -> dict[str, list[str]]:
        """The columns that name each hour of the schedule."""
        if self.days is None:
            return {"hour": HOUR_LABELS}
        return {"day": [day for day in self.days for _ in HOUR_LABELS], "hour": HOUR_LABELS * len(self.days)}

    def quantity(self, name: str, measure: str, suffix: str = "") -> str:
        """The label of an axis."""
        return f"{name} ({self.measures[measure]}{suffix})" if self.measures.get(measure) else name

    def by_hour(self, name: str, title: str, columns: dict[str, np.ndarray], brief: bool = False) -> Sheet:
        """A table with a row for each hour."""
        return Sheet(name, title, [*self.hours, *columns], [*self.hours.values(), *columns.values()], brief)

    def by_name(self, name: str, title: str, names: dict[str, Any], values: np.ndarray) -> Sheet:
        """A table with a column for each hour, from values by day, name and hour."""
        labels = {heading: np.tile(np.array(column, dtype=object), len(values)) for heading, column in names.items()}
        if self.days is not None:
            labels = {"day": np.array(self.days, dtype=object).repeat(values.shape[1])} | labels
        return Sheet(name, title, [*labels, *HOUR_LABELS], [*labels.values(), *values.reshape(-1, HOURS).T])

    def chart(self, title: str, kind: Any, series: dict[str, Any], quantity: str, **guides: np.ndarray) -> Chart:
        """Series that run through all the hours. Over a long time, the chart has each day's mean."""
        if self.days is None or len(self.days) == 1:
            return Chart(title, kind, HOUR_LABELS, series, quantity, guides)
        if len(self.days) <= _MOST_DAYS_BY_HOUR:
            labels = [day if hour == HOUR_LABELS[0] else "" for day in self.days for hour in HOUR_LABELS]
            return Chart(title, kind, labels, series, quantity, guides)
        series, guides = (
            {name: row.reshape(-1, HOURS).mean(1) for name, row in each.items()} for each in (series, guides)
        )
        return Chart(f"{title}, as each day's mean", kind, self.days, series, quantity, guides)
