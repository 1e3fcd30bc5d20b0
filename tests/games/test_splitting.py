import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mpfl
from mpfl.games import load, load_player, load_roster, load_terms, own_sheets, split
from mpfl.games.catalog import open_source
from mpfl.storage.description import describe_game, difference
from tests.games.samples import load_table, template

IN_PARTS = """\
from pathlib import Path
import numpy as np
import mpfl

roster = mpfl.Roster({"a": np.zeros(1), "b/../c": np.zeros(1)}, mpfl.Sum())

def files(name):
    return [f"data/{name[0]}.txt"] if name else []

def loss(own, others, sample):
    return ((own - sample) ** 2 + own * others).sum()

def player(name):
    return mpfl.Player(loss, np.zeros(1), np.loadtxt(Path(__file__).parent / files(name)[0]), name=name)
"""
# A value that only the first player may hold, and where it is planted.
MARKER = "21.987654"
PLANTED = {
    "cournot": ("generators.csv", "350,22,", f"350,{MARKER},"),
    "charging": ("vehicles.csv", "rate\n", f"rate\n=first,18:20,07:00,{MARKER},11\n"),
    "personalized": ("north.csv", "readmitted\n", f"readmitted\nN0,{MARKER},1,1,0,1\n"),
}


def whole_game(kind, folder):
    if kind == "python":
        (folder / "data").mkdir(parents=True)
        (folder / "data/a.txt").write_text(f"{MARKER}\n2\n")
        (folder / "data/b.txt").write_text("3\n4\n")
        (folder / "game.py").write_text(IN_PARTS)
        return folder / "game.py"
    shutil.copytree(template(kind).parent, folder)
    name, old, new = PLANTED[kind]
    (folder / name).write_text((folder / name).read_text().replace(old, new))
    (folder / "game.toml").write_text((folder / "game.toml").read_text().replace("# emissions_cap", "emissions_cap"))
    return folder / "game.toml"


def holds_marker(spec):
    return any(MARKER in path.read_text() for path in Path(spec).parent.rglob("*") if path.is_file())


def contents(player):
    return player.name, player.x0, player.data, player.params, player.constraint and vars(player.constraint)


def public(roster):
    shared = roster.shared and (roster.shared.matrix.toarray(), roster.shared.lower, roster.shared.upper)
    return roster.names, [shape.shapes for shape in roster.shapes], repr(roster.observe), shared


@pytest.mark.parametrize("kind", [*PLANTED, "python"])
def test_each_party_gets_its_own_part_and_nothing_else(tmp_path, kind):
    spec = whole_game(kind, tmp_path / "whole")
    game, terms = load(spec).game, load_terms(spec)
    np.testing.assert_equal(public(load_roster(spec)), public(game.roster))
    np.testing.assert_equal(contents(load_player(spec, game.players[1].name)), contents(game.players[1]))

    parts = split(spec, tmp_path / "parts")
    shutil.rmtree(tmp_path / "whole")
    assert list(parts.players) == game.roster.names
    for party in [parts.coordinator, *parts.players.values()]:
        assert Path(party).resolve().is_relative_to(tmp_path / "parts")
        assert holds_marker(party) == (party == parts.players[game.players[0].name])
        assert load_terms(party) == terms
        np.testing.assert_equal(public(load_roster(party)), public(game.roster))
    for player in game.players:
        np.testing.assert_equal(contents(load_player(parts.players[player.name], player.name)), contents(player))

    first, second = game.players[:2]
    assert bool(own_sheets(parts.players[first.name], first.name, first.x0)) == (kind != "python")
    for party in (parts.coordinator, parts.players[first.name]):
        with pytest.raises(mpfl.InputError):
            load_player(party, second.name)
        with pytest.raises(mpfl.InputError):
            load(party)


@pytest.mark.parametrize(("kind", "table"), [(kind, planted[0]) for kind, planted in PLANTED.items()])
def test_a_player_is_told_what_was_left_out_of_its_table(tmp_path, kind, table):
    spec = whole_game(kind, tmp_path / "whole")
    spec.with_name(table).write_text("An export\n" + spec.with_name(table).read_text())
    whole = load(spec)
    _, notes = open_source(spec, {}).build_player(whole.game.players[0].name)
    assert notes == whole.notes
    assert [table in note and "took 1 row above the header" in note for note in notes] == [True]


@pytest.mark.parametrize(
    ("kind", "table", "named"),
    [("cournot", "load.csv", "load.digest"), ("charging", "base_load.csv", "base_load.05:00")],
)
def test_parties_must_hold_the_same_load_in_whatever_form(tmp_path, kind, table, named):
    spec = whole_game(kind, tmp_path / "whole")
    days, keys = (
        np.random.default_rng(0).uniform(10, 20, (7, 24)).round(3),
        spec.read_text().replace("each-day", "mean-day"),
    )

    def described(name, write, days=days):
        write(pd.DataFrame(load_table(days)), spec.with_name(name))
        spec.write_text(keys.replace(f'"{table}"', f'"{name}"'))
        return describe_game(load_roster(spec), load_terms(spec))

    agreed = described("plain.csv", lambda frame, path: frame.to_csv(path, index=False))
    coordinator = split(spec, tmp_path / "parts").coordinator
    assert describe_game(load_roster(coordinator), load_terms(coordinator)) == agreed
    assert described("book.xlsx", lambda frame, path: frame.to_excel(path, index=False)) == agreed
    assert described("german.csv", lambda frame, path: frame[::-1].to_csv(path, sep=";", decimal=",")) == agreed
    # A spreadsheet keeps 15 digits.
    assert described("rounded.csv", pd.DataFrame.to_csv, days * (1 + 2e-15))["terms"] == agreed["terms"]

    days[3, 5] += 0.001
    assert difference(agreed, described("other.csv", pd.DataFrame.to_csv), ("", "")).startswith(f"terms.{named} is")


def test_an_owner_may_list_its_units_in_another_order_than_the_roster(tmp_path):
    spec = Path(split(template("cournot"), tmp_path).players["Northgrid"])
    before = load_player(spec, "Northgrid")
    header, *rows = spec.with_name("generators.csv").read_text().splitlines()
    spec.with_name("generators.csv").write_text("\n".join([header, *rows[::-1]]))
    np.testing.assert_equal(contents(load_player(spec, "Northgrid")), contents(before))


def test_a_site_must_state_the_order_of_the_features(tmp_path):
    spec = Path(split(template("personalized"), tmp_path).players["north"])
    spec.write_text(spec.read_text().replace("features =", "# features ="))
    with pytest.raises(mpfl.InputError, match="The key 'features' is missing"):
        load_player(spec, "north")


def test_what_cannot_be_split_safely_is_refused_and_nothing_is_left(tmp_path):
    spec = whole_game("python", tmp_path / "whole")
    with pytest.raises(mpfl.InputError, match="not an empty folder"):
        split(spec, tmp_path)
    for faulty in (IN_PARTS.replace("data/", "../whole/data/"), IN_PARTS.replace("else []", "else [None]")):
        spec.write_text(faulty)
        with pytest.raises(mpfl.InputError, match="not a file in its folder"):
            split(spec, tmp_path / "parts")
    spec.write_text(IN_PARTS.replace("roster =", "other ="))
    with pytest.raises(mpfl.InputError, match="cannot be split"):
        split(spec, tmp_path / "parts")
    assert not (tmp_path / "parts").exists()
