"""Ready-made games, and games from users' files."""

# Five of these functions share a name with their module. Python binds a module to its name only when it first imports
# it, so importing them all here leaves the names to the functions for good.
from mpfl.games.catalog import load, load_player, load_roster, load_terms, own_sheets
from mpfl.games.charging import charging
from mpfl.games.cournot import cournot
from mpfl.games.personalized import personalized
from mpfl.games.quadratic import quadratic
from mpfl.games.scenarios import Scenario, Scenarios
from mpfl.games.source import LoadedGame
from mpfl.games.spectrum import spectrum
from mpfl.games.splitting import Split, split
from mpfl.summary import Chart, Sheet, Summary

__all__ = [
    "Chart",
    "LoadedGame",
    "Scenario",
    "Scenarios",
    "Sheet",
    "Split",
    "Summary",
    "charging",
    "cournot",
    "load",
    "load_player",
    "load_roster",
    "load_terms",
    "own_sheets",
    "personalized",
    "quadratic",
    "spectrum",
    "split",
]
