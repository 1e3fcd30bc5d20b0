import re
from datetime import datetime, timedelta

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mpfl
from mpfl.games import charging, load
from tests.games import central
from tests.games.samples import load_table, result_at, template

BASE = 100 + 40 * np.cos((np.arange(24) - 17) * np.pi / 12)
PRICES = {"base_price": 0.1, "price_slope": 0.002, "wear": 0.05}


def one_vehicle(**changes):
    row = {"vehicle": "van", "arrival": 18, "departure": 6, "energy": 20, "rate": 4} | changes
    return {"vehicles": {name: [value] for name, value in row.items()}, "base_load": load_table(BASE), **PRICES}


@pytest.mark.parametrize("limit", [None, 158.0])
def test_a_fleet_matches_a_central_solve(limit):
    random, count = np.random.default_rng(0), 50
    arrival, stay = random.integers(14, 23, count), random.integers(8, 15, count)
    rate, need = random.choice([3.7, 7.4, 11.0], count), random.uniform(5, 28, count)
    vehicles = {"vehicle": range(count), "arrival": arrival, "departure": (arrival + stay) % 24, "energy": need}
    fleet = load(
        "charging", vehicles=vehicles | {"rate": rate}, base_load=load_table(BASE), feeder_limit=limit, **PRICES
    )
    result = mpfl.solve(fleet.game)
    summary = fleet.summarize(result).values

    most = rate[:, None] * ((np.arange(24) - arrival[:, None]) % 24 < stay[:, None])
    charge, feeder_price = central.fleet(most, need, BASE, **PRICES, limit=limit)
    np.testing.assert_allclose(result.x, charge, atol=1e-5)
    np.testing.assert_allclose(summary["total_load"], BASE + charge.sum(axis=0), rtol=1e-6)
    if limit:
        assert feeder_price.max() > 0.01
        np.testing.assert_allclose(summary["feeder_price"], feeder_price, atol=1e-6)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.integers(0, 1439), st.integers(1, 1439))
def test_a_vehicle_may_charge_in_exactly_the_minutes_that_it_is_plugged_in(arrival, stay):
    times = ["{}:{:02}".format(*divmod(minute % 1440, 60)) for minute in (arrival, arrival + stay)]
    [van] = charging(**one_vehicle(arrival=times[0], departure=times[1], energy=4 * stay / 60)).players
    minutes = np.bincount(np.arange(arrival, arrival + stay) % 1440 // 60, minlength=24)
    np.testing.assert_allclose(van.constraint.upper, 4 * minutes / 60, atol=1e-12)
    assert van.constraint.total <= van.constraint.upper.sum()


@pytest.mark.parametrize("form", ["%F %H:%M", "%d.%m.%Y %H:%M", "%m/%d/%y %I:%M %p", "%d %b %Y %H:%M:%S"])
@pytest.mark.parametrize("stay", [2, 12, 24, 30])
def test_a_stay_with_dates_lasts_as_long_as_they_say_up_to_the_whole_day(form, stay):
    came = datetime(2024, 3, 4, 18)
    times = {"arrival": f"{came:{form}}", "departure": f"{came + timedelta(hours=stay):{form}}"}
    fleet = load("charging", **one_vehicle(**times, energy=1))
    np.testing.assert_array_equal(fleet.game.players[0].constraint.upper, 4 * ((np.arange(24) - 18) % 24 < stay))
    assert any("cut 1 stay" in note for note in fleet.notes) == (stay > 24)


def test_the_summary_compares_with_charging_on_arrival():
    fleet = load("charging", **one_vehicle(arrival=16.5, energy=4))
    charge = 4.0 * (np.arange(24) == 5)
    summary = fleet.summarize(result_at([charge], ["van"])).values
    assert summary["peak_load"] == pytest.approx(140)
    assert summary["peak_load_on_arrival"] == pytest.approx(142)
    assert summary["bill"] == pytest.approx(4 * (0.1 + 0.002 * 64))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            one_vehicle(energy=49),
            "row 1, column 'energy': vehicle 'van' needs 49, but 12 hours at a rate of 4 give only 48",
        ),
        (one_vehicle(departure=18), "column 'departure': 18 is also the time of arrival"),
        (one_vehicle(arrival=1830), "column 'arrival': 1830 is not a time of day"),
        (one_vehicle(arrival="2024-01-01 18:00"), "is not an hour like 18, 18.5 or 18:30"),
        (one_vehicle(arrival="2024-01-01 18:00", departure="2024-01-01 06:00"), "is not after the arrival"),
        (one_vehicle(arrival="18.30", departure="06.00"), "column 'arrival': '18.30' could be hours and minutes"),
        (one_vehicle(arrival=0.75, departure=0.25), "'0.75' could be a spreadsheet's fraction of a day"),
        (one_vehicle(rate=0), "column 'rate': 0 must be above zero"),
        (one_vehicle() | {"feeder_limit": 139}, "the base load alone is 140 at 17:00"),
        (
            one_vehicle(arrival=0, departure=24, energy=2000, rate=200) | {"feeder_limit": 150},
            "need 2000 in all, but feeder_limit leaves only 1200",
        ),
        (
            one_vehicle(arrival=22, departure=2, energy=41, rate=50)
            | {"base_load": load_table(np.full(24, 100)), "feeder_limit": 110},
            "need 41 from 22:00 to 02:00, but feeder_limit leaves only 40",
        ),
    ],
)
def test_a_fleet_that_cannot_be_charged_is_refused(keys, message):
    with pytest.raises(mpfl.InputError, match=re.escape(message)):
        charging(**keys)


def test_a_limit_that_leaves_just_enough_is_accepted():
    keys = one_vehicle(arrival=22, departure=1, energy=0.3) | {"base_load": load_table(np.full(24, 100.2))}
    [charge] = mpfl.solve(charging(**keys, feeder_limit=100.3)).x
    np.testing.assert_allclose(charge, 0.1 * np.isin(np.arange(24), [22, 23, 0]), atol=1e-6)


def test_times_that_are_said_to_be_decimal_hours_are_read_so_also_after_a_split(tmp_path):
    (tmp_path / "vehicles.csv").write_text("vehicle,arrival,departure,energy,rate\nvan,18.15,6.45,20,4\n")
    (tmp_path / "load.csv").write_text("hour,load\n" + "".join(f"{hour},5\n" for hour in range(24)))
    vehicles = 'vehicles = { path = "vehicles.csv", decimal = "." }'
    (tmp_path / "game.toml").write_text(f'game = "charging"\nbase_load = "load.csv"\nprice_slope = 1\n{vehicles}')
    parts = mpfl.games.split(tmp_path / "game.toml", tmp_path / "parties")
    van = mpfl.games.load_player(parts.players["van"], "van")
    np.testing.assert_allclose(van.constraint.upper[[18, 6]], [4 * 0.85, 4 * 0.45])


def test_a_setting_of_none_lifts_the_files_limit():
    assert load(template("charging")).game.shared is not None
    assert load(template("charging"), feeder_limit="none").game.shared is None
