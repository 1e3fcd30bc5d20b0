"""Dates, times of day and intervals, as people write them."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime

from mpfl.storage.tables.spelling import PLAIN_SIGNS

_TIME = r"(?P<hour>\d{1,2}):(?P<minute>[0-5]\d)(:(?P<second>[0-5]\d(\.\d+)?))? ?(?P<half>[AaPp]\.?[Mm]\.?)?"
_DATE = (
    r"(\d{1,4}[-/.] ?\d{1,2}[-/.] ?\d{1,4}|\d{1,2}\.?[- ][^\W\d]{3,9}\.?[- ]\d{2,4}|[^\W\d]{3,9}\.? \d{1,2},? \d{4})"
)
_ZONE = r"(Z|\(?[A-Z]{3,4}\)?|[+-]\d\d(:?\d\d)?)"
_TIME_OF_DAY = re.compile(_TIME)
_TIMESTAMP = re.compile(rf"([^\W\d]{{2,9}}\.?,? )??(?P<day>{_DATE})((T|,? )(?P<time>{_TIME}) ?{_ZONE}?)?")
# After a date, a dash without spaces starts an offset from UTC, unless a second date follows.
_INTERVAL = re.compile(
    rf"(.*\d.*?)(?: [-–] | to |–)\d.*|(.*:\d\d.*?)[-/]{_DATE}[T ].*|(\d\d?(?::\d\d){{0,2}})-\d\d?(?::\d\d){{0,2}}"
)
_DATE_FORMATS = (
    *("%Y %m %d", "%Y%m%d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y"),
    *("%d %b %Y", "%d %B %Y", "%d %b %y", "%b %d %Y", "%B %d %Y"),
)


def read_time_of_day(text: str) -> float:
    """The hours since midnight of `18:30` or `6:30 PM`, or NaN."""
    found = _TIME_OF_DAY.fullmatch(text.translate(PLAIN_SIGNS))
    if not found:
        return math.nan
    hour = int(found["hour"])
    if found["half"]:
        if not 1 <= hour <= 12:
            return math.nan
        hour = hour % 12 + 12 * (found["half"][0] in "Pp")
    return hour + int(found["minute"]) / 60 + float(found["second"] or 0) / 3600


def read_timestamp(text: str) -> tuple[str, float]:
    """The date as it is written and the hours since its midnight, or no date and NaN."""
    found = _TIMESTAMP.fullmatch(text)
    # Spreadsheets write midnight as the date alone.
    return (found["day"], read_time_of_day((found["time"] or "0:00").strip())) if found else ("", math.nan)


def interval_start(text: str) -> str | None:
    """The start of `start - end`, or nothing if the text is no interval."""
    found = _INTERVAL.fullmatch(text) if len(text) < 100 else None
    return found and (found[1] or found[2] or found[4])


def date_readings(labels: Iterable[str]) -> list[dict[str, date]]:
    """Each way to read all the labels as dates of one format. `01/02/2024` alone has two, and `Monday` none."""
    words = {label: " ".join(re.findall(r"[^\W_]+", label)) for label in dict.fromkeys(labels)}
    readings = []
    for form in _DATE_FORMATS:
        with suppress(ValueError):
            readings.append({label: datetime.strptime(text, form).date() for label, text in words.items()})
    return readings
