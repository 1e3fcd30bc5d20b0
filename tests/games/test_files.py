"""Made-up files in the shapes in which such tables are published. `expected.txt` in each folder derives its answer."""

from pathlib import Path

import numpy as np
import pytest

import mpfl
from mpfl.games import load

FILES = Path(__file__).with_name("files")
HOURS = np.arange(24)
FLAT, PEAK, SUN = np.full(24, 250), 250 + 250 * (HOURS == 18), (HOURS >= 8) & (HOURS < 16)
# The price, and what the first of two owners makes. The second makes 50 less, or 100 less at the peak.
MARKETS = {
    "gap-in-skipped-day": (60, PEAK),
    "generators-heat-rate": (60, FLAT),
    "half-hourly-load": (60, PEAK),
    "hour-ending-midnight": (60, PEAK),
    "load-by-region": (60, PEAK),
    "matpower-inf": (60, FLAT),
    "matpower-piecewise": (60, FLAT),
    "parquet-decimal": (60, FLAT),
    "solar-availability": (60 - 20 / 3 * SUN, FLAT - 100 / 3 * SUN),
}
SITES = {
    "site-categories": [[1.43549, 1.41846, 0.30557], [1.76475, 1.46967, 0.06369]],
    "site-graded-target": [[0.87917, 0.21575], [1.26688, 0.10114]],
    "site-missing-values": [[0.96865, 0.06983], [1.34419, -0.05877]],
}
REFUSED = {
    "totals-and-units-rows/game.toml": r"gentotal.csv, row 4.*a row of totals",
    "totals-and-units-rows/loadtotal.toml": r"loadtotal.csv, row 26.*a row of totals",
    "totals-and-units-rows/units.toml": r"genunits.csv, row 2.*a row of units",
    "xlsx-uncalculated-formulas/game.toml": "row 2, column 'cost': the formula was never calculated",
}


@pytest.mark.parametrize("name", MARKETS)
def test_markets(name):
    market, (price, output) = load(FILES / name / "game.toml"), MARKETS[name]
    summary = market.summarize(mpfl.solve(market.game)).values
    np.testing.assert_allclose(summary["price"], price, rtol=1e-6)
    for by in ("output_by_owner", "output_by_unit"):
        np.testing.assert_allclose(list(summary[by].values())[:2], [output, output - 50 - 50 * (output == 500)], 1e-6)


@pytest.mark.parametrize("name", SITES)
def test_sites(name):
    np.testing.assert_allclose(mpfl.solve(load(FILES / name / "game.toml").game).x, SITES[name], atol=1e-5)


@pytest.mark.parametrize("name", ["game.toml", "norate.toml"])
def test_a_log_of_charging_sessions(name):
    expected = [2 * ((HOURS >= 8) & (HOURS < 12)), 3 * ((HOURS >= 22) | (HOURS < 4))]
    np.testing.assert_allclose(mpfl.solve(load(FILES / "charging-session-log" / name).game).x, expected, atol=1e-6)


@pytest.mark.parametrize("name", REFUSED)
def test_refusals(name):
    with pytest.raises(mpfl.InputError, match=REFUSED[name]):
        load(FILES / name)
