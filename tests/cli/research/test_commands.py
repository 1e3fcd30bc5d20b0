import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import matplotlib.colors
import matplotlib.image
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from mpfl.cli.app import app
from mpfl.research.paper import FIGURES
from mpfl.research.sweep import driver

DOCS = Path(__file__).parents[3] / "docs"
ROTATION = """
import numpy as np
import mpfl

def game(curvature=1.0, upper=np.inf):
    print("built")
    def loss(own, others, sample, sign):
        return (curvature * own**2 / 2 + sign * 2 * own * others).sum()
    box = mpfl.Box(upper=upper)
    return mpfl.Game([mpfl.Player(loss, np.ones(1), params={"sign": sign}, constraint=box) for sign in (1.0, -1.0)])
"""


def mpfl(command):
    return CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "rotation.py").write_text(ROTATION)
    monkeypatch.chdir(tmp_path)


def test_analyze_gives_the_values_worked_by_hand():
    # μ = 1 and ℓ = 5, so γ = 1/5 and the rate is 0.8, whose 62nd power is the first below 1e-6.
    printed = json.loads(mpfl("analyze rotation.py --local-steps 1 --json").stdout)
    known, sgd = printed["constants"], printed["methods"]["pearl-sgd"]
    assert (known["mu"], known["ell"], known["kappa"], known["smoothness"]) == pytest.approx((1, 5, 5, 1))
    assert (sgd["step_size"], sgd["rate"], sgd["target_rounds"]) == pytest.approx((0.2, 0.8, 62))
    assert (sgd["target_bits"], len(printed["methods"]), printed["notes"]) == (62 * 4 * 32, 4, [])
    assert re.search(r"Rounds to the target +62 ", mpfl("analyze rotation.py --local-steps 1").stdout)


@pytest.mark.parametrize(
    ("options", "note"),
    [
        ("--set curvature=0.0", "not strongly monotone"),
        ("--set upper=5.0", "without constraints"),
        ("--local-steps 1 --step-size 0.15", "past the limit of pearl-svrg, c-pearl-svrg,"),
    ],
)
def test_analyze_says_where_the_theory_ends(options, note):
    run = mpfl(f"analyze rotation.py {options}")
    assert (run.exit_code, note in run.stdout) == (0, True)
    assert note in json.loads(mpfl(f"analyze rotation.py {options} --json").stdout)["notes"][0]


def test_analyze_promises_nothing_for_methods_that_cannot_run_on_a_sampler():
    Path("drawn.py").write_text(
        "import jax, mpfl, numpy\n"
        "game = mpfl.Game([mpfl.Player(lambda x, _, s: ((x - s) ** 2).sum(), numpy.ones(1), jax.random.normal)])"
    )
    full, batched = (json.loads(mpfl(f"analyze drawn.py --json {more}").stdout) for more in ("", "--batch-size 4"))
    assert (list(full["methods"]), list(batched["methods"])) == ([], ["pearl-sgd", "c-pearl-sgd"])
    assert "--batch-size" in full["notes"][0]


COMPARE = "compare rotation.py --method pearl-sgd --local-steps 1 --step-size 0.1,theory --step-size 50 --max-rounds 20"


def test_compare_finds_the_best_step_saves_and_resumes():
    printed = json.loads(mpfl(f"{COMPARE} --out out --bound --json").stdout)
    (best,) = printed["best"]
    assert (best["step_size"], best["error"]) == pytest.approx((0.2, 0.8**20), rel=1e-5)
    assert [run["error"] is None for run in printed["runs"]] == [False] * 6 + [True] * 3
    assert pd.read_csv("out/curves.csv")["error"].iloc[-1] == pytest.approx(best["error"])
    assert all(Path(f"out/{name}.{kind}").exists() for name in ("comparison", "step-sizes") for kind in ("png", "pdf"))
    assert "9 of 9 runs were already finished" in mpfl(f"{COMPARE} --out out").stdout


def test_commands_share_a_folder_and_replace_only_their_own_files():
    solve, compare = "solve rotation.py --out .", "compare rotation.py --method auto --seeds 1 --max-rounds 5 --out ."
    assert mpfl(solve).exit_code == mpfl(f"{COMPARE} --out .").exit_code == 0
    before = {path.name for path in Path().iterdir()}
    assert {"result.npz", "report.html", "best.csv", "step-sizes.png"} < before
    assert mpfl(compare).exit_code == mpfl(solve).exit_code == 0
    assert {path.name for path in Path().iterdir()} == before - {"step-sizes.png", "step-sizes.pdf"}
    assert list(pd.read_csv("best.csv")["method"]) == ["auto"]


@pytest.mark.parametrize(
    ("command", "name"),
    [(COMPARE, "runs.csv"), ("reproduce 2 3", "figure-3.csv"), ("reproduce", "claims.md")],
)
def test_a_users_file_stops_a_command_before_any_run(command, name):
    Path(name).write_text("mine")
    run = mpfl(f"{command} --out .")
    assert (run.exit_code, f"Cannot save {name}" in run.stderr) == (2, True)
    assert Path(name).read_text() == "mine"
    assert {path.name for path in Path().iterdir()} == {name, "rotation.py"}


def test_compare_measures_from_a_saved_result():
    mpfl("solve rotation.py --method pearl-sgd --step-size 0.1 --local-steps 1 --max-rounds 20 --tol none --out saved")
    (best,) = json.loads(mpfl(f"{COMPARE} --reference saved --json").stdout)["best"]
    assert (best["step_size"], best["error"]) == (0.1, 0)


def test_compare_says_when_the_grid_is_too_narrow():
    command = "compare rotation.py --method pearl-sgd --local-steps 1 --seeds 1 --step-size"
    assert "the largest one tried" in mpfl(f"{command} 0.01,0.1").stdout
    assert "0e+00" not in mpfl(f"{command} 0.1").stdout  # one seed has no deviation
    assert "every step size diverged" in mpfl(f"{command} 10,100").stdout


def test_an_interrupted_comparison_says_how_to_resume(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(driver, "run_trial", interrupted)
    run = mpfl(f"{COMPARE} --out out")
    assert (run.exit_code, "the same command resumes" in run.stderr) == (130, True)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("analyze rotation.py --target 0", "--target takes"),
        ("analyze rotation.py --compressor topk:1", "biased"),
        ("analyze rotation.py --compressor randk:2", "keeps more coordinates"),
        ("compare rotation.py --method adam", "unknown method"),
        ("compare rotation.py --method pearl-prox", "needs --proximal"),
        ("compare rotation.py --method pearl-sgd --compressor natural", "None of the methods takes --compressor"),
        ("compare rotation.py --method pearl-sgd --proximal 1", "None of the methods takes --proximal"),
        ("compare rotation.py --method pearl-sgd --downlink natural", "None of the methods takes --downlink"),
        ("compare rotation.py --method auto --step-size 0.1", "None of the methods takes --step-size"),
        ("compare rotation.py --method auto --batch-size 2", "None of the methods takes --batch-size"),
        ("compare rotation.py --step-size fast", "--step-size takes"),
        ("compare rotation.py --step-size nan", "positive number"),
        ("compare rotation.py --local-steps 1.5", "--local-steps takes"),
        ("compare rotation.py --bound", "needs --out"),
        ("compare rotation.py --ray-address 127.0.0.1:1", "needs the runner 'ray'"),
        ("reproduce 9 --out out", "no figure '9'"),
        ("reproduce --out rotation.py/out", "Not a directory"),
    ],
)
def test_bad_input_is_one_line(command, message):
    run = mpfl(command)
    assert (run.exit_code, message in run.stderr, run.stderr.count("\n")) == (2, True, 1)


def test_the_quick_reproduction_is_marked_and_true_in_kind_and_judges_nothing():
    assert mpfl("reproduce --quick --out out").exit_code == 0
    for name in FIGURES:
        image = matplotlib.image.imread(f"out/{name}.png")
        assert image.std() > 0.05
        assert (np.abs(image[..., :3] - matplotlib.colors.to_rgb("firebrick")).max(-1) < 0.02).sum() > 20  # the mark
        assert Path(f"out/{name}.pdf").read_bytes().startswith(b"%PDF")
        curves = pd.read_csv(f"out/{name}.csv")
        assert np.isfinite(curves["error"]).all()
        assert curves["error"].min() < 1 == curves["error"][0]
    for name, converging, stuck in [
        ("figure-2", "c-pearl-sgd", "naive-pearl-sgd"),
        ("figure-3", "c-pearl-svrg", "c-pearl-sgd"),
        ("figure-3", "pearl-svrg", "pearl-sgd"),
        ("figure-4", "pearl-svrg", "pearl-sgd"),
        ("appendix-c", "DIANA", "QSGD"),
        ("appendix-c", "c-pearl-sgd", "QSGD"),
    ]:
        ends = pd.read_csv(f"out/{name}.csv").groupby("method")["error"].last()
        assert ends[converging] < ends[stuck] / 20
    claims = pd.read_csv("out/claims.csv")
    assert (set(claims["figure"]), set(claims["held"])) == (set(FIGURES), {"not judged"})
    page = (DOCS / "reproduction.md").read_text()
    assert [claim for claim in claims["claim"] if claim not in page] == []


def test_a_full_figure_is_judged_and_leaves_the_table_of_all_alone():
    for _ in range(2):  # the second replaces the first
        assert mpfl("reproduce appendix-c --out out").exit_code == 0
    assert list(pd.read_csv("out/appendix-c-claims.csv")["held"]) == ["yes"] * 3
    assert not Path("out/claims.csv").exists()
    assert b"/Type3" not in Path("out/appendix-c.pdf").read_bytes()
    # Ten sensors take a full gradient over 100 samples, whichever the method.
    assert list(pd.read_csv("out/appendix-c.csv").query("round == 1")["oracle_calls"]) == [1000] * 3


@pytest.mark.parametrize("page", ["how-to/compare-methods.md", "reference/theory.md"])
def test_the_commands_of_the_docs_work(page):
    text = (DOCS / page).read_text().replace("\\\n", "")
    commands = [command for command in re.findall(r"^mpfl (.*)$", text, re.MULTILINE) if "--runner ray" not in command]
    assert {mpfl(command).exit_code for command in commands} == {0}


def test_help_imports_nothing_heavy():
    code = "import sys, mpfl.cli.research; print({'jax', 'matplotlib', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
