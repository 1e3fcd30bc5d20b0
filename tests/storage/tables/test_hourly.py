import re
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import duckdb
import numpy as np
import pytest

from mpfl import InputError
from mpfl.storage.tables.hourly import read_hourly_load
from mpfl.storage.tables.spec import TableSpec

LOAD = np.arange(100.5, 148).reshape(2, 24)
MOMENTS = [datetime(2024, 2, 1) + timedelta(hours=hour) for hour in range(48)]


@pytest.fixture
def read(tmp_path):
    def read(header, times, loads=None, **options):
        loads = np.resize(LOAD, len(times)) if loads is None else loads
        rows = [f"{time};{load}" for time, load in zip(times, loads, strict=True)]
        (tmp_path / "load.csv").write_text("\n".join([f"{header};load", *rows]))
        return read_hourly_load(TableSpec(path=tmp_path / "load.csv", **options), positive=True)

    return read


SPELLINGS = {
    "hours from 0": ("day;hour", lambda t: f"{t.day};{t.hour}"),
    "hours from 1": ("day;hour", lambda t: f"{t:%a};{t.hour + 1}"),
    "month and day": ("month;day;hour", lambda t: f"{t.day};1;{t.hour}"),
    "date and time": ("Date;Time", lambda t: f"{t:%d.%m.%Y;%H:%M}"),
    "ISO": ("timestamp", lambda t: t.isoformat()),
    "offset": ("time", lambda t: f"{t.isoformat()}+01:00"),
    "UTC": ("Time (UTC)", lambda t: f"{t:%Y-%m-%dT%H:%M:%S}.000Z"),
    "day first": ("date", lambda t: f"{t:%d/%m/%Y %H:%M}"),
    "month first": ("datetime", lambda t: f"{t.month}/{t.day}/{t.year} {t:%I:%M:%S %p}"),
    "month by name": ("time", lambda t: f"{t:%d %b %Y %H:%M}"),
    "bare midnight": ("time", lambda t: f"{t:%Y/%m/%d %H:%M}".removesuffix(" 00:00")),
    "hour ending": ("time", lambda t: f"{t:%m/%d/%Y} {t.hour + 1:02}:00"),
}


@pytest.mark.parametrize(("header", "spell"), SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_of_time_gives_the_same_days(read, header, spell):
    np.testing.assert_array_equal(read(header, [spell(moment) for moment in MOMENTS]).values, LOAD)


def test_rows_may_come_in_any_order(read):
    np.testing.assert_array_equal(read("time", MOMENTS[::-1], LOAD.ravel()[::-1]).values, LOAD[::-1])


def test_one_day_needs_no_day_column(read):
    np.testing.assert_array_equal(read("hour", range(24)).values, LOAD[:1])


@pytest.mark.parametrize(
    ("header", "times", "message"),
    [
        ("time", MOMENTS[:29] + MOMENTS[30:], "row 31, column 'time': day 2024-02-02 lacks hour 5."),
        ("time", [*MOMENTS, MOMENTS[3]], "row 50, column 'time': day 2024-02-01 has hour 3 twice (also in row 5)"),
        ("time", [MOMENTS[0], "2024-02-01 00:15"], "row 3, column 'time': '2024-02-01 00:15' is not on the hour"),
        ("time", [MOMENTS[0], "Total"], "row 3, column 'time': 'Total' is not a timestamp"),
        ("time", [moment + timedelta(hours=1) for moment in MOMENTS], "write midnight as 24:00 of the day before"),
        ("time", [45323.0, 45323.04], "serial date"),
        ("hour", [*range(24), *range(24)], "has hour 0 twice (also in row 2). For several days, add a column 'day'"),
        ("hour", range(25), "has hour 0, but this table's hours run from 1 to 24"),
    ],
)
def test_a_broken_day_is_refused_with_its_row(read, header, times, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(header, times)


def test_a_time_zone_is_never_ignored(read):
    with pytest.raises(InputError, match="row 2, column 'hour': to be moved to time_zone"):
        read("hour", range(24), time_zone="Asia/Tokyo")


def test_a_load_of_zero_is_refused(read):
    with pytest.raises(InputError, match="row 2, column 'load': '0' must be above zero"):
        read("hour", range(24), range(24))


@pytest.mark.parametrize(("eve", "hours"), [(datetime(2024, 3, 30), 47), (datetime(2024, 10, 26), 49)])
def test_a_clock_change_is_refused_or_left_out_with_a_note(read, eve, hours):
    zone = ZoneInfo("Europe/Berlin")
    in_utc = [eve.replace(tzinfo=zone).astimezone(UTC) + timedelta(hours=hour) for hour in range(hours)]
    local = [moment.astimezone(zone) for moment in in_utc]
    with pytest.raises(InputError, match=r"hour 2.*Did the clocks change"):
        read("time", local)
    for times, options in [(local, {}), (in_utc, {"time_zone": "Europe/Berlin"})]:
        load = read("time", times, skip_incomplete_days=True, **options)
        np.testing.assert_array_equal(load.values, LOAD[:1])
        assert f"left out 1 incomplete day: {local[-1]:%Y-%m-%d}" in load.notes[0]


def test_parquet_timestamps_move_to_the_time_zone(tmp_path):
    rows = "SELECT TIMESTAMPTZ '2024-01-31 23:00:00+00' + to_hours(range) AS time, 100.5 + range AS load FROM range(48)"
    duckdb.sql(rows).write_parquet(str(tmp_path / "load.parquet"))
    spec = TableSpec(path=tmp_path / "load.parquet", time_zone="Europe/Paris")
    np.testing.assert_array_equal(read_hourly_load(spec, positive=True).values, LOAD)
