import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from mpfl.cli.app import app
from mpfl.games import load

HOW_TO = Path(__file__).parents[2] / "docs" / "how-to"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (HOW_TO / f"{page}.md").read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", ["cournot", "personalized", "charging", "python-game"])
def test_each_how_to_works_from_an_empty_folder(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for command in "".join(blocks(page, "sh")).splitlines():
        run = CliRunner().invoke(app, shlex.split(command)[1:], catch_exceptions=False)
        assert run.exit_code == 0, run.output
    [report] = tmp_path.glob("*/out/report.html")
    assert "Equilibrium found" in report.read_text("utf-8")
    for mentioned in re.findall(r"`(\w+/out/[\w.]+)`", (HOW_TO / f"{page}.md").read_text("utf-8")):
        assert Path(mentioned).is_file()


def test_the_how_tos_game_in_parts_loads_whole(tmp_path):
    (tmp_path / "game.py").write_text(blocks("python-game", "python")[0])
    for name in ("alder", "birch"):
        (tmp_path / f"{name}.txt").write_text("80\n100\n")
    assert load(tmp_path / "game.py").game.roster.names == ["alder", "birch"]


def test_init_replaces_nothing(tmp_path):
    (tmp_path / "load.csv").write_text("mine")
    run = CliRunner().invoke(app, ["init", "cournot", str(tmp_path)])
    assert (run.exit_code, "load.csv" in run.stderr) == (2, True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
