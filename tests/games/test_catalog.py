import inspect
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import pytest

import mpfl
from mpfl.games import load, load_player
from tests.games.samples import EXAMPLE, result_at, template

MARKET = EXAMPLE.read_text()


def test_builders_stay_functions_once_their_modules_are_imported():
    for name in ("quadratic", "spectrum", "cournot.file", "charging.file", "personalized.file"):
        import_module(f"mpfl.games.{name}")
        assert inspect.isfunction(getattr(mpfl.games, name.removesuffix(".file")))
    assert type(mpfl.games) is type(re)
    assert len(load("spectrum", seed=1).game.players) == 10


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MARKET.replace("elasticity =", "elasticty ="), "There is no key 'elasticty'. Did you mean 'elasticity'?"),
        (MARKET.replace("elasticity = 0.5", ""), "The key 'elasticity' is missing"),
        (MARKET.replace('load = "load.csv"', ""), "The key 'load' is missing"),
        (MARKET.replace("0.5", "-0.5"), "elasticity = -0.5: it should be greater than 0"),
        (MARKET.replace("0.5", "nan"), "it should be a finite number"),
        (MARKET + "emissions_cap = false", "give a number, or leave the key out"),
        (MARKET.replace('"load.csv"', '{ path = "load.csv", shet = "a" }'), "'load.shet'. Did you mean 'sheet'?"),
        (MARKET.replace('"load.csv"', '{ path = "load.csv", time_zone = "Paris" }'), "invalid timezone"),
        (MARKET.replace('"load.csv"', '"C:\\Users\\load.csv"'), "Write a path with / or in single quotes"),
        (MARKET.replace('"cournot"', '"Cournot"'), "Did you mean 'cournot'?"),
        (MARKET.replace("game =", "gaem ="), "Is 'gaem' meant to be it?"),
        (MARKET.replace("version = 1", "version = 2"), "has version 2, and this mpfl reads version 1"),
        (MARKET.replace("0.5", "0,5"), "in 'elasticity = 0,5'"),
        ("a = " + "[" * 100_000, "nests its values too deeply"),
        ("a." * 100_000 + "a = 1", "nests its values too deeply"),
        ("a = { " + "'b'.\"c\" . " * 50_000 + "d = 1 }", "nests its values too deeply"),
        ("a = " + "1" * 5_000, "is not valid TOML"),
        (template("personalized").read_text() + "holdout_seed = 3", "'holdout_seed' stands below [sites]"),
        (template("personalized").read_text() + "east = { pth = 'a' }", "'sites.east.pth'. Did you mean 'path'?"),
        (template("personalized").read_text() + "[privacy]\nclip = 1", "'privacy.clip'. The keys are epsilon, delta."),
    ],
    ids=range(20),
)
def test_a_wrong_game_file_is_refused_with_the_key(tmp_path, text, message):
    shutil.copytree(EXAMPLE.parent, tmp_path, dirs_exist_ok=True)
    (tmp_path / "game.toml").write_text(text)
    with pytest.raises(mpfl.InputError, match=f"game.toml.*{re.escape(message)}"):
        load(tmp_path / "game.toml")


def test_a_game_file_from_notepad_loads(tmp_path):
    shutil.copytree(EXAMPLE.parent, tmp_path, dirs_exist_ok=True)
    (tmp_path / "GAME.TOML").write_text(MARKET, encoding="utf-8-sig", newline="\r\n")
    assert load(tmp_path / "GAME.TOML").description == "Cournot market: 3 owners, 6 units, 7 days"


@pytest.mark.parametrize(
    ("spec", "settings", "message"),
    [
        ("quadratc", {}, "Did you mean 'quadratic'?"),
        ("quadratic", {"sead": 1}, "has no setting 'sead'. Did you mean 'seed'?"),
        ("charging", {}, "mpfl init charging DIR"),
        (EXAMPLE.parent, {}, "is a folder. Name the game file in it"),
        (EXAMPLE.with_name("markets.toml"), {}, "Did you mean 'market.toml'?"),
    ],
)
def test_a_spec_that_names_no_game_gets_advice(spec, settings, message):
    with pytest.raises(mpfl.InputError, match=re.escape(message)):
        load(spec, **settings)


SCRIPT = """\
import dataclasses
import numpy as np
import mpfl

@dataclasses.dataclass
class Size:
    players: "int"

def make(players=2):
    return mpfl.Game([mpfl.Player(lambda own, *_: own @ own, np.ones(1)) for _ in range(Size(players).players)])

if __name__ == "__main__":
    raise SystemExit("not for mpfl")
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "restored")

    def write(lines):
        (tmp_path / "mine.py").write_text(SCRIPT + lines)
        return str(tmp_path / "mine.py")

    return write


def test_a_python_file_gives_its_game_by_convention_or_by_name(script):
    assert len(load(script("game = make(3)\nother = make(4)")).game.players) == 3
    assert len(load(script("only = make(4)")).game.players) == 4
    assert len(load(script("") + ":make", players=5).game.players) == 5
    assert load_player(script("game = make"), "player-1").name == "player-1"


def test_a_roster_keeps_its_shared_constraint(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "capped.py").write_text(
        "import mpfl, numpy as np, scipy.optimize\n"
        "cap = scipy.optimize.LinearConstraint([[1, 1]], ub=2)\n"
        "roster = mpfl.Roster({'3': np.zeros(1), '5': np.zeros(1)}, shared=cap)\n"
        "player = lambda name: mpfl.Player(lambda x, *_: (x[0] - int(name)) ** 2, np.zeros(1), name=name)"
    )
    result = mpfl.solve(load(tmp_path / "capped.py").game)
    # Each gives up 3, at a price of 6.
    assert [*result.x[0], *result.x[1], *result.multipliers] == pytest.approx([0, 2, 6], abs=1e-5)


def test_a_python_file_may_load_another(script, tmp_path):
    variant = tmp_path / "variant.py"
    variant.write_text(f"import mpfl\ngame = mpfl.games.load({script('game = make(3)')!r}).game\n{SCRIPT}")
    assert len(load(variant).game.players) == 3


def test_a_python_file_may_import_its_neighbours_and_summarise(script, tmp_path):
    (tmp_path / "beside_the_game.py").write_text("PLAYERS = 3")
    lines = "from beside_the_game import PLAYERS\ngame = make(PLAYERS)\nsummary = lambda result: {'n': len(result.x)}"
    assert load(script(lines)).summarize(result_at([1, 2, 3], "abc")).values == {"n": 3}


@pytest.mark.parametrize(
    ("lines", "name", "message"),
    [
        ("game = mak()", "", "mine.py, line 14: NameError: name 'mak' is not defined"),
        ("game = (", "", "mine.py, line 14: SyntaxError"),
        ("game = lambda: make('two')", "", "mine.py, line 10: TypeError"),
        ("game = make(0)", "", "mine.py, line 10: a game needs at least one player"),
        ("mpfl.games.Sheet('a', 'A', ['x', 'y'], [[1], [1, 2]])", "", "line 14: the table 'a' needs one column for"),
        ("mpfl.games.Chart('A', 'lines', ['x'], {'s': [1, 2]}, 'q')", "", "line 14: the chart 'A' needs series with"),
        ("raise SystemExit(0)", "", "mine.py, line 14: SystemExit"),
        ("a, b = make(), make()", "", "defines the games a, b"),
        ("game = [1]", "", "`game` gives a list, where a Game is needed"),
        ("", ":mack", "defines no `mack`. Did you mean 'make'?"),
    ],
)
def test_a_fault_in_a_python_file_is_one_line_with_its_place(script, lines, name, message):
    with pytest.raises(mpfl.InputError, match=re.escape(message)):
        load(script(lines) + name)


def test_python_files_load_in_several_threads_and_within_each_other(script, tmp_path):
    inner = script("import time; time.sleep(0.05); game = make()")
    (outer := tmp_path / "outer.py").write_text(f"import mpfl; game = mpfl.games.load({inner!r}).game")
    with ThreadPoolExecutor() as threads:
        assert all(each.game.players for each in threads.map(load, [inner, inner, outer]))
