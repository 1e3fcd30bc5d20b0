import csv

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import LinearConstraint

import mpfl
from mpfl.storage.tables import writing

COUNT, SIZE = 7, 3
RANDOM = np.random.default_rng(0)
WISHES, UPPER = RANDOM.uniform(0, 2, (COUNT, SIZE)), RANDOM.uniform(0.5, 1, (COUNT, SIZE))
AMOUNTS = RANDOM.uniform(0.5, 1, COUNT)


def loss(own, others, _, wish, crowding):
    return ((own - wish) ** 2 / 2 + crowding * own * others).sum()


def population(**changes):
    settings = {"x0": np.zeros((COUNT, SIZE)), "params": {"wish": WISHES, "crowding": 0.1}}
    return mpfl.Population(**{"loss": loss} | settings | changes)


def player(place, **changes):
    return mpfl.Player(loss, np.zeros(SIZE), params={"wish": WISHES[place], "crowding": 0.1}, **changes)


def unconstrained():
    return np.linalg.solve(0.9 * np.eye(COUNT) + 0.1, WISHES)


def test_it_has_an_entry_and_a_name_for_each_player():
    result = mpfl.solve(mpfl.Game([population()], mpfl.Sum()))
    np.testing.assert_allclose(result.x, unconstrained(), atol=1e-9)
    assert result.names == [f"player-{place}" for place in range(COUNT)]
    assert len(result.check.gains) == COUNT


@pytest.mark.parametrize(
    ("together", "alone"),
    [
        (mpfl.Box(0, UPPER), lambda i: mpfl.Box(0, UPPER[i])),
        (mpfl.Box(upper=AMOUNTS), lambda i: mpfl.Box(upper=AMOUNTS[i])),
        (mpfl.FixedTotal(0, UPPER, AMOUNTS), lambda i: mpfl.FixedTotal(0, UPPER[i], AMOUNTS[i])),
        (mpfl.Simplex(AMOUNTS), lambda i: mpfl.Simplex(AMOUNTS[i])),
        (mpfl.Ball(AMOUNTS, UPPER), lambda i: mpfl.Ball(AMOUNTS[i], UPPER[i])),
        (
            [mpfl.Box(0, UPPER), LinearConstraint([1, -1, 0], ub=0.1)],
            lambda i: [mpfl.Box(0, UPPER[i]), LinearConstraint([1, -1, 0], ub=0.1)],
        ),
    ],
    ids=["box", "a bound for each", "total", "simplex", "ball", "rows"],
)
def test_its_sets_are_those_of_single_players(together, alone):
    many = mpfl.solve(mpfl.Game([population(constraint=together)], mpfl.Sum()))
    single = mpfl.solve(mpfl.Game([player(i, constraint=alone(i)) for i in range(COUNT)], mpfl.Sum()))
    np.testing.assert_allclose(many.x, single.x, atol=1e-8)


def test_it_stands_among_other_players():
    middle = population().part(1, 5)
    game = mpfl.Game([player(0, name="first"), middle, player(5), player(6)], mpfl.Sum())
    np.testing.assert_allclose(mpfl.solve(game).x, unconstrained(), atol=1e-9)
    assert game.roster.names[:2] == ["first", "player-1"]
    assert [each.params["wish"][0] for each in game.players[3:6]] == list(WISHES[3:6, 0])
    assert game.players[-1].params["wish"][0] == WISHES[6, 0]


def test_tables_pytrees_and_a_paper_method_draw_as_single_players_do():
    rows = RANDOM.standard_normal((COUNT, 20, 2))

    def fit(own, others, row):
        return (own["w"] @ row["x"] + own["b"] - row["y"]) ** 2 + ((own["w"] - others["w"]) ** 2).sum()

    data, x0 = {"x": rows, "y": rows.sum(2) + AMOUNTS[:, None]}, {"w": np.zeros((COUNT, 2)), "b": 0.0}
    alone = [
        mpfl.Player(fit, {"w": np.zeros(2), "b": 0.0}, jax.tree.map(lambda a, i=i: a[i], data)) for i in range(COUNT)
    ]
    results = [
        mpfl.solve(mpfl.Game(players, mpfl.Mean()), mpfl.pearl_sgd(0.05, 3, 4), tol=None, max_rounds=20)
        for players in (alone, [mpfl.Population(fit, x0, data)], [mpfl.Population(fit, x0, mpfl.Loader(lambda: data))])
    ]
    for result in results[1:]:
        jax.tree.map(np.testing.assert_allclose, result.x, results[0].x)


def test_contributions_under_a_cap_on_their_total():
    def spend(own, others, _, wish):
        return ((own - wish) ** 2).sum() / 2

    many = population(loss=spend, params={"wish": WISHES}, contribution=jnp.sum)
    result = mpfl.solve(mpfl.Game([many], mpfl.Sum(), mpfl.OnTotal(LinearConstraint([1], ub=10))))
    np.testing.assert_allclose(result.x, WISHES - (WISHES.sum() - 10) / WISHES.size, atol=1e-8)
    assert result.total == pytest.approx(10)


def test_a_param_that_steers_python_code():
    def steered(own, others, _, kind):
        return ((own - (1.0 if kind else -1.0)) ** 2).sum()

    result = mpfl.solve(mpfl.Game([mpfl.Population(steered, np.zeros(4), params={"kind": [0, 1, 1, 0]})]))
    np.testing.assert_allclose(result.x, [-1, 1, 1, -1])


def test_no_player_is_built_for_each_member(monkeypatch, tmp_path):
    built, build = [], mpfl.Population.player
    monkeypatch.setattr(mpfl.Population, "player", lambda *arguments: built.append(0) or build(*arguments))
    wishes = RANDOM.uniform(0, 2, (500, SIZE))
    many = population(x0=0 * wishes, params={"wish": wishes, "crowding": 1e-3}, constraint=mpfl.Box(0, 1))
    game = mpfl.Game([many], mpfl.Sum())
    result = mpfl.solve(game)
    mpfl.save_result(result, tmp_path)
    loaded = mpfl.load_result(tmp_path, like=game)
    np.testing.assert_array_equal(loaded.x, result.x)
    assert mpfl.check_equilibrium(game, loaded).passed
    assert len(built) < 10


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"params": {"wish": WISHES[0], "crowding": 0.1}}, "x0 is for 7 players, but its params for 3"),
        ({"names": ["a", "b"]}, "its names for 2"),
        ({"names": list("abcdefa")}, "two players are named 'a'"),
        ({"x0": 0.0, "params": None}, "at least one player"),
        (
            {"params": {"wish": np.where(np.arange(COUNT)[:, None] == 4, np.nan, WISHES), "crowding": 0}},
            "'player-4'.*NaN",
        ),
        ({"constraint": mpfl.Box(np.arange(COUNT), 4.5)}, "'player-5': its box is empty"),
        ({"constraint": mpfl.Box(0, np.ones((COUNT, 2)))}, "'player-0': its constraint does not fit"),
    ],
)
def test_a_fault_is_named(changes, message):
    with pytest.raises(mpfl.InputError, match=message):
        mpfl.solve(mpfl.Game([population(**changes)], mpfl.Sum()))


def test_a_long_result_is_saved_as_a_short_one_is(tmp_path, monkeypatch):
    names = ["=1+1", 'a "b", c', "é", *"defg"]
    result = mpfl.solve(mpfl.Game([population(names=names)], mpfl.Sum()))
    mpfl.save_result(result, tmp_path / "short")
    monkeypatch.setattr(writing, "_LONG", 1)
    mpfl.save_result(result, tmp_path / "long")

    def cells(folder, name):
        with (tmp_path / folder / name).open(encoding="utf-8", newline="") as file:
            return [float(cell) if cell[0] in "-0123456789" else cell for row in csv.reader(file) for cell in row]

    for name in ("strategies.csv", "check.csv"):
        assert cells("long", name) == cells("short", name)
    assert cells("long", "strategies.csv")[3:6] == ["'=1+1", "x[0]", result.x[0][0]]
