import re
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest

from mpfl import InputError
from mpfl.storage.tables.hourly import read_hourly_load
from mpfl.storage.tables.spec import TableSpec

LOAD = np.arange(100.5, 148).reshape(2, 24)
HOUR = timedelta(hours=1)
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
    "weekday": ("time", lambda t: f"{t:%a, %d %b %Y %H:%M}"),
    "up to midnight": ("time", lambda t: t + HOUR),
    "up to midnight, day first": ("date;time", lambda t: f"{t + HOUR:%d/%m/%Y;%H:%M}"),
    "up to midnight, month first": ("time", lambda t: f"{t + HOUR:%m/%d/%y %I:%M %p}"),
    "up to midnight, by weekday": ("day;hour", lambda t: f"{t + HOUR:%a;%H}"),
    "midnight under its own day": ("date;time", lambda t: f"{t:%d.%m.%Y};{t + HOUR:%H:%M}"),
    "ends by heading": ("Hour Ending", lambda t: t + HOUR),
    "intervals": ("Time (CET/CEST)", lambda t: f"{t:%d.%m.%Y %H:%M} - {t + HOUR:%d.%m.%Y %H:%M}"),
    "intervals with zones": ("time", lambda t: f"{t:%d/%m/%Y %H:%M:%S} (CET) - {t + HOUR:%d/%m/%Y %H:%M:%S} (CET)"),
    "intervals of ISO 8601": ("time", lambda t: f"{t:%Y-%m-%dT%H:%M}Z/{t + HOUR:%Y-%m-%dT%H:%M}Z"),
    "intervals of the clock": ("date;hour", lambda t: f"{t:%F;%H:%M}-{t + HOUR:%H:%M}"),
    "intervals of hours": ("date;hour", lambda t: f"{t:%F;%H} - {t + HOUR:%H}"),
    "offset to the west": ("time", lambda t: f"{t:%F %H:%M}-05:00"),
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
        ("time", [MOMENTS[0], "2024-02-01 00:15"], "row 3, column 'time': day 2024-02-01 lacks 00:30, 00:45, hour 1"),
        ("time", [moment + HOUR / 2 for moment in MOMENTS], "day 2024-02-01 lacks hour 0, hour 1"),
        ("time", [MOMENTS[0], "Total"], "row 3, column 'time': 'Total' is not a timestamp"),
        ("time", [45323.0, 45323.04], "serial date"),
        ("hour", [*range(24), *range(24)], "has hour 0 twice (also in row 2). For several days, add a column 'day'"),
        ("hour", range(25), "has hour 24 twice (also in row 2)"),
    ],
)
def test_a_broken_day_is_refused_with_its_row(read, header, times, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(header, times)


def test_a_time_zone_is_never_ignored(read):
    with pytest.raises(InputError, match="row 2, column 'hour': to be moved to time_zone"):
        read("hour", range(24), time_zone="Asia/Tokyo")


@pytest.mark.parametrize("gap", [0, "", "N/A", "-"])
def test_an_empty_or_zero_value_makes_its_day_incomplete(read, gap):
    loads = [*LOAD.ravel()[:30], gap, *LOAD.ravel()[31:]]
    with pytest.raises(InputError, match=r"row 32, column 'load': day 2024-02-02 lacks hour 6.*skip_incomplete_days"):
        read("time", MOMENTS, loads)
    np.testing.assert_array_equal(read("time", MOMENTS, loads, skip_incomplete_days=True).values, LOAD[:1])


@pytest.mark.parametrize("minutes", [5, 15, 30])
@pytest.mark.parametrize(
    ("header", "spell"),
    [
        ("time", lambda t, step: t),
        ("time", lambda t, step: t + step),
        ("time", lambda t, step: f"{t:%d.%m.%Y %H:%M} - {t + step:%d.%m.%Y %H:%M}"),
        ("date;period", lambda t, step: f"{t:%F};{(t - t.replace(hour=0, minute=0)) // step + 1}"),
        ("day;hour;minute", lambda t, step: f"{t:%d;%H;%M}"),
    ],
    ids=["starts", "ends", "intervals", "periods", "minutes"],
)
def test_steps_under_an_hour_are_averaged_and_none_may_be_missing(read, minutes, header, spell):
    step, steps = timedelta(minutes=minutes), 60 // minutes
    times = [spell(MOMENTS[0] + index * step, step) for index in range(48 * steps)]
    loads = np.random.default_rng(0).uniform(1, 2, len(times))
    means = loads.reshape(2, 24, steps).mean(axis=2)
    np.testing.assert_allclose(read(header, times, loads).values, means, rtol=1e-14)
    loads[3] = np.nan
    np.testing.assert_allclose(read(header, times, loads, skip_incomplete_days=True).values, means[1:], rtol=1e-14)


def test_the_step_may_change_from_one_day_to_the_next(read):
    times = MOMENTS[:24] + [moment + half * HOUR / 2 for moment in MOMENTS[24:] for half in range(2)]
    np.testing.assert_array_equal(read("time", times, [*LOAD[0], *LOAD[1].repeat(2)]).values, LOAD)


def test_ends_may_come_in_any_order(read):
    order = np.random.default_rng(0).permutation(48)
    load = read("time", [MOMENTS[index] + HOUR for index in order], LOAD.ravel()[order])
    np.testing.assert_array_equal(load.values[np.argsort(load.days)], LOAD)


@pytest.mark.parametrize(
    ("header", "times"),
    [
        ("time", [moment + HOUR for moment in MOMENTS[:-1]]),
        ("time", [moment + HOUR for moment in MOMENTS[5:]]),
        ("hour ending", MOMENTS),
        ("day;hour beginning", [f"{moment.day};{moment.hour + 1}" for moment in MOMENTS]),
    ],
)
def test_a_doubt_between_starts_and_ends_is_refused_even_if_days_may_be_skipped(read, header, times):
    with pytest.raises(InputError, match='stamps = "start"'):
        read(header, times, skip_incomplete_days=True)


@pytest.mark.parametrize(("stamps", "first"), [("start", 23), ("end", 0)])
def test_stamps_settles_the_doubt(read, stamps, first):
    times = [moment + HOUR for moment in MOMENTS[:-1]]
    load = read("time", times, stamps=stamps, skip_incomplete_days=True)
    np.testing.assert_array_equal(load.values, [LOAD.ravel()[first : first + 24]])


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
    times = pd.date_range("2024-01-31 23:00", periods=48, freq="h", tz="UTC")
    pd.DataFrame({"time": times, "load": LOAD.ravel()}).to_parquet(tmp_path / "load.parquet")
    spec = TableSpec(path=tmp_path / "load.parquet", time_zone="Europe/Paris")
    np.testing.assert_array_equal(read_hourly_load(spec, positive=True).values, LOAD)
