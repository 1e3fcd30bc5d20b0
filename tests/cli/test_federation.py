"""The commands of a federation, each party a real process in a folder with only its own files."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import wait
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import mpfl
from mpfl.cli.app import app
from mpfl.games import load_roster, load_terms
from mpfl.runners.grpc.authority import Authority
from mpfl.runners.grpc.coordinator import Coordinator
from mpfl.runners.grpc.member import Member
from mpfl.runners.planning import plan
from tests.games.samples import template
from tests.runners.grpc import processes
from tests.runners.grpc.federation import Dismissed, Federation
from tests.runners.grpc.games import trio

GUIDE = Path(__file__).parents[2] / "docs/how-to/federation.md"
PATIENCE = 600


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def set_up(spec, folder):
    """The coordinator's folder and each player's, moved apart so that no path leads from one to another."""
    dealt = mpfl.games.split(spec, folder / "dealt")
    specs = [dealt.coordinator, *dealt.players.values()]
    homes = [Path(shutil.move(Path(each).parent, folder / f"machine-{place}")) for place, each in enumerate(specs)]
    assert run("credentials", "init", "--credentials", homes[0] / "credentials").exit_code == 0
    for name, home in zip(dealt.players, homes[1:], strict=True):
        own = home / "credentials"
        assert run("credentials", "request", name, "--credentials", own).exit_code == 0
        files = own / "player.csr", own / "player.crt"
        assert run("credentials", "sign", name, *files, "--credentials", homes[0] / "credentials").exit_code == 0
    return homes, Path(dealt.coordinator).name


@pytest.fixture
def start():
    started = []

    def start(home, *arguments):
        started.append(processes.start(processes.command, home, *arguments))
        return started[-1]

    yield start
    for process in started:
        process.kill()


def logged(home, pattern, process):
    deadline = time.monotonic() + PATIENCE
    while not ((home / "stderr").exists() and (found := re.search(pattern, (home / "stderr").read_text()))):
        assert process.is_alive(), (home / "stderr").read_text()
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def federate(spec, folder, start):
    """The coordinator's printed result, after checking that each player got its own part of it."""
    (coordinator, *players), file = set_up(spec, folder)
    server = start(coordinator, "serve", file, "--listen", "127.0.0.1:0", "--json", "--out", "out")
    address = logged(coordinator, r"listening on (\S+) ", server)[1]
    members = [start(home, "join", file, address, "--json", "--out", "out") for home in players]
    for home, process in zip([*players, coordinator], [*members, server], strict=True):
        process.join(PATIENCE)
        assert process.exitcode == 0, (home / "stderr").read_text()
    printed = json.loads((coordinator / "stdout").read_text())
    assert (printed["x"], printed["check"], mpfl.load_result(coordinator / "out").x) == (None, None, None)
    assert (coordinator / "out/report.html").exists()
    printed["x"] = {}
    for home in players:
        saved, own = mpfl.load_result(home / "out"), json.loads((home / "stdout").read_text())
        verdict = {"status": "converged", "rounds": printed["rounds"], "converged": True}
        assert own == json.loads((home / "out/strategy.json").read_text())
        assert own == {"name": saved.names[0], "x": saved.x[0].tolist(), **verdict}
        assert saved.check.passed
        np.testing.assert_array_equal(saved.multipliers, printed["multipliers"])
        assert (home / "out/report.html").stat().st_mode & 0o077 == 0
        printed["x"][own["name"]] = own["x"]
    assert mpfl.load_result(coordinator / "out").rounds == printed["rounds"]
    assert not list(coordinator.glob("credentials/checkpoints/*"))

    local = mpfl.solve(mpfl.games.load(spec).game)
    for name, x in zip(local.names, local.x, strict=True):
        np.testing.assert_allclose(printed["x"][name], x, rtol=0, atol=1e-6)
    np.testing.assert_allclose(printed["multipliers"], local.multipliers, atol=1e-6)
    return printed


def test_four_hospitals(shared_data, tmp_path, start):
    printed = federate(shared_data / "heart_disease/hospitals.toml", tmp_path, start)
    for name, model in json.loads((shared_data / "heart_disease/expected.json").read_text())["x"].items():
        np.testing.assert_allclose(printed["x"][name], model, atol=1e-6)


def test_three_owners(shared_data, tmp_path, start):
    printed = federate(shared_data / "rts_gmlc/areas.toml", tmp_path, start)
    for name, output in json.loads((shared_data / "rts_gmlc/expected.json").read_text())["areas"][
        "output_by_owner"
    ].items():
        np.testing.assert_allclose(np.sum(printed["x"][name], axis=0), output, rtol=1e-6)


def test_vehicles_behind_a_feeder(tmp_path, start):
    (tmp_path / "vehicles.csv").write_text("vehicle,arrival,departure,energy,rate\nvan,0,6,20,7\ncar,1,8,15,7\n")
    (tmp_path / "base.csv").write_text("hour,load\n" + "".join(f"{hour},{10 + hour / 2}\n" for hour in range(24)))
    keys = 'game = "charging"\nvehicles = "vehicles.csv"\nbase_load = "base.csv"\nprice_slope = 0.01\nwear = 0.01\n'
    (tmp_path / "game.toml").write_text(keys + "feeder_limit = 22\n")
    assert len(federate(tmp_path / "game.toml", tmp_path, start)["multipliers"]) == 24


def test_a_python_game(tmp_path, start):
    (tmp_path / "game.py").write_text(
        re.search(r"```python\n(.*?)```", GUIDE.with_name("python-game.md").read_text(), re.S)[1]
    )
    (tmp_path / "alder.txt").write_text("8\n10\n")
    (tmp_path / "birch.txt").write_text("5\n7\n")
    printed = federate(tmp_path / "game.py", tmp_path, start)
    np.testing.assert_allclose(list(printed["x"].values()), [[4.0], [1.0]], atol=1e-6)


def in_threads(folder):
    """`mpfl serve`'s arguments for a small game, and a function that has its players join."""
    (folder / "game.py").write_text("from tests.runners.grpc.games import trio as game")
    federation = Federation(folder, trio())
    arguments = "serve", folder / "game.py", "--credentials", folder / "coordinator", "--listen", federation.address
    return arguments, lambda: [federation.join(name) for name in federation.names]


def test_a_paused_run_does_not_replace_the_start_that_it_needs_to_resume(tmp_path):
    (serve, join_all), out = in_threads(tmp_path), tmp_path / "out"
    solve = "solve", serve[1], "--checkpoint", tmp_path / "run"
    for command, start in [(serve, out), (solve, out / "result.npz")]:
        assert run("solve", serve[1], "--max-rounds", 3, "--out", out).exit_code == 1
        for budget, status in [(4, 1), (1000, 0)]:
            outcomes = join_all() if command is serve else []
            ended = run(*command, "--start", start, "--out", out, "--max-rounds", budget)
            assert ended.exit_code == status, ended.stderr
            assert mpfl.load_result(out).converged == (status == 0)
            assert all(outcome.result(PATIENCE).converged == (status == 0) for outcome in outcomes)


def test_a_result_that_a_player_missed_and_nobody_saved_is_not_thrown_away(tmp_path, monkeypatch):
    def leave_early(member, finish):
        if member._identity.name == "birch":
            raise Dismissed
        return outcome(member, finish)

    (serve, join_all), outcome = in_threads(tmp_path), Member._outcome
    with monkeypatch.context() as patch:
        patch.setattr(Member, "_outcome", leave_early)
        patch.setattr("mpfl.runners.grpc.coordinator._FAREWELL_SECONDS", 3)  # time enough to tell the others
        first = join_all()
        assert "Not every player has its strategy" in run(*serve).stderr
        wait(first, PATIENCE)
    second, again = join_all(), run(*serve)
    assert "resuming at round" in again.stderr
    assert all(each.result(PATIENCE).converged for each in second)
    assert not list(tmp_path.glob("coordinator/checkpoints/*"))


def test_no_party_saves_over_its_own_table(tmp_path, start):
    (tmp_path / "cars.csv").write_text("vehicle,arrival,departure,energy,rate\nvan,0,6,20,7\n")
    (tmp_path / "base.csv").write_text("hour,load\n" + "".join(f"{hour},10\n" for hour in range(24)))
    keys = 'game = "charging"\nvehicles = "cars.csv"\nbase_load = "base.csv"\nprice_slope = 0.01\nwear = 0.01\n'
    (tmp_path / "game.toml").write_text(keys)
    (coordinator, van), file = set_up(tmp_path / "game.toml", tmp_path)
    tables = {}
    for home, old, new in [(coordinator, "base_load.csv", "history.csv"), (van, "vehicles.csv", "schedule.csv")]:
        tables[home / new] = (home / old).rename(home / new).read_bytes()
        (home / file).write_text((home / file).read_text().replace(old, new))

    address = processes.reserved_address()
    serve = "serve", coordinator / file, "--credentials", coordinator / "credentials", "--listen", address
    assert "history.csv is one of the game's own files" in run(*serve, "--out", coordinator, "--timeout", 1).stderr
    member = start(van, "join", file, address, "--out", ".")
    assert run(*serve).exit_code == 0
    member.join(PATIENCE)
    assert "schedule.csv is one of the game's own files" in (van / "stderr").read_text()
    assert json.loads((van / "strategy.json").read_text())["converged"]
    assert {path: path.read_bytes() for path in tables} == tables


def test_a_player_may_share_the_coordinators_folder_start_from_its_result_and_ask_for_reveal(tmp_path):
    (tmp_path / "cars.csv").write_text("vehicle,arrival,departure,energy,rate\nvan,0,6,20,7\n")
    (tmp_path / "base.csv").write_text("hour,load\n" + "".join(f"{hour},{hour}\n" for hour in range(24)))
    keys = 'game = "charging"\nvehicles = "cars.csv"\nbase_load = "base.csv"\nprice_slope = 0.01\nwear = 0.01\n'
    (tmp_path / "game.toml").write_text(keys + "reveal = true\n")
    (coordinator, van), file = set_up(tmp_path / "game.toml", tmp_path)
    address, out = processes.reserved_address(), tmp_path / "out"
    method = "--method", "pearl-sgd", "--step-size", "0.1", "--local-steps", "1", "--out", out

    def play(rounds, *options):
        serve = "serve", coordinator / file, "--credentials", coordinator / "credentials", "--listen", address
        member = processes.start(processes.command, van, "join", file, address, *map(str, (*method, *options)))
        assert run(*serve, *method, "--tol", "none", "--max-rounds", rounds).exit_code == 0
        member.join(PATIENCE)
        assert member.exitcode == 0, (van / "stderr").read_text()
        return mpfl.load_result(out).x

    first = play(3)
    assert "NOT MASKED, since reveal is on" in (van / "stderr").read_text()
    np.testing.assert_array_equal(mpfl.load_result(out / "own-result.npz").x, first)
    assert {"own-report.html", "report.html", "schedule.csv", "strategy.json"} < {path.name for path in out.iterdir()}
    np.testing.assert_allclose(play(0, "--start", out), first, atol=1e-12)


def test_a_player_with_another_load_is_refused_and_told_what_was_left_out(tmp_path):
    (coordinator, owner, *_), file = set_up(template("cournot"), tmp_path)
    days = (owner / "load.csv").read_text().splitlines(keepends=True)
    (owner / "load.csv").write_text("".join(["An export\n", *days[:-24]]))
    job, terms = plan(load_roster(coordinator / file)), load_terms(coordinator / file)
    with Coordinator(job, Authority(coordinator / "credentials"), "127.0.0.1:0", terms) as waiting:
        refused = run("join", owner / file, waiting.hub.address, "--credentials", owner / "credentials")
    assert refused.exit_code == 2
    assert re.match(r"Note: .*load\.csv: took 1 row above the header", refused.stderr)
    assert "terms.load.days is 3 at the coordinator, but 2 at the player" in refused.stderr.splitlines()[-1]


def test_a_player_learns_before_it_joins_that_a_users_file_is_in_the_way(tmp_path):
    (_, north, *_), file = set_up(template("personalized"), tmp_path)
    (north / "strategy.json").write_text("mine")
    options = "--credentials", north / "credentials", "--out", north, "--timeout", 1
    refused = run("join", north / file, processes.reserved_address(), *options)
    assert (refused.exit_code, "Cannot save strategy.json" in refused.stderr) == (2, True)
    assert (north / "strategy.json").read_text() == "mine"


def test_errors_are_one_line_with_the_right_status(tmp_path, monkeypatch):
    (coordinator, north, *_), file = set_up(template("personalized"), tmp_path)
    monkeypatch.chdir(coordinator)
    failures = {
        ("serve", file, "--listen", "127.0.0.1:0", "--timeout", "0.2"): (
            1,
            "no answer from players 'north', 'harbour'",
        ),
        ("serve", file, "--listen", "localhost"): (2, "HOST:PORT"),
        ("serve", file, "--timeout", "0"): (2, "positive number of seconds"),
        ("serve", file, "--credentials", north / "credentials"): (2, "holds no authority"),
        ("serve", file, "--method", "pearl-sgd", "--step-size", "theory", "--local-steps", "2"): (2, "whole game"),
        ("join", file): (2, "holds no player's key"),
        ("join", file, "--credentials", north / "credentials"): (2, "has nothing for north"),
        ("credentials", "init"): (2, "holds an authority already"),
        ("credentials", "remove", "south"): (2, "admits no player 'south'"),
        ("credentials", "sign", "north", file, "answer"): (2, "not a certificate request"),
    }
    for arguments, (status, message) in failures.items():
        failed = run(*arguments)
        assert (failed.exit_code, failed.stdout) == (status, "")
        assert re.fullmatch(f"Error: .*{message}.*", failed.stderr.splitlines()[-1])


def test_help_imports_neither_jax_nor_grpc():
    script = "import sys, mpfl.cli.federation; print({'jax', 'grpc', 'cryptography'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_the_guide_works_as_written(tmp_path):
    page = GUIDE.read_text().replace("127.0.0.1:7361", processes.reserved_address())
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    *walk_through, management = re.findall(r"```sh\n(.*?)```", page, re.S)
    for name, script in zip(["coordinator", "player"], re.findall(r"```py\n(.*?)```", page, re.S), strict=True):
        (tmp_path / f"{name}.py").write_text(script)
    from_python = """
        for name in north harbour valley; do (cd parties/players/$name && python ../../../player.py $name) & done
        (cd parties/coordinator && python ../../coordinator.py)
        wait
    """
    script = "".join([*walk_through, from_python, management])
    done = subprocess.run(
        ["sh", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=PATIENCE
    )

    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Equilibrium found") == 2
    assert done.stdout.count("converged [") == 3
    assert not re.findall(r":\d\d WARNING (?!waiting for).*", done.stderr)
    assert (tmp_path / "parties/players/north/out/models.csv").exists()
