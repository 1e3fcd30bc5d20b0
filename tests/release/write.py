"""Writes `stored/`. Run it from this folder, with release 0.1.0 installed: `python write.py CHECKOUT_OF_0.1.0`."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import runs
from runs import END, PAUSE, STORED

import mpfl
from mpfl.runners.grpc import Authority, request_certificate


def write_games():
    folder = STORED / "games"
    folder.mkdir()
    for family in runs.FAMILIES:
        for arguments in (["init", family, family], ["solve", f"{family}/game.toml", "--out", f"{family}/saved"]):
            subprocess.run([sys.executable, "-m", "mpfl", *arguments], cwd=folder, check=True)
    for family in ("cournot", "charging"):  # one report is enough, and they are large
        (folder / family / "saved" / "report.html").unlink()


def write_credentials():
    folder = STORED / "throwaway-credentials"
    authority = Authority.create(folder / "coordinator")
    keys = {name: request_certificate(name, folder / name) for name in runs.NAMES}
    for name in runs.NAMES:
        authority.sign(name, folder / name / "player.csr", folder / name / "player.crt")
    dump(folder / "fingerprints.json", {"federation": authority.fingerprint, "players": keys})
    (folder / "README.md").write_text("Throwaway keys, made for a test and published with it. Never use them.\n")
    return folder


def write_checkpoints(credentials):
    for name in ("auto", "paper"):
        game, method, settings = runs.paused_run(name)
        end = settings | ({"max_rounds": END} if name == "paper" else {})
        folder = STORED / "checkpoints" / name
        paused = mpfl.solve(game, method, max_rounds=PAUSE, checkpoint=folder, throw=False, **settings)
        dump_run(folder, paused, mpfl.solve(game, method, **end))

        folder = STORED / "federation" / name
        paused, _ = runs.federate(game, method, credentials, folder, max_rounds=PAUSE, **settings)
        with TemporaryDirectory() as scratch:
            dump_run(folder, paused, runs.federate(game, method, credentials, Path(scratch), **end)[0])
    folder = STORED / "checkpoints" / "finished"
    finished = mpfl.solve(runs.game(), checkpoint=folder)
    dump_run(folder, finished, finished)


def write_manual(checkout):
    shutil.copytree(checkout / "examples", STORED / "manual" / "examples", ignore=shutil.ignore_patterns("__pycache__"))
    for page in [checkout / "README.md", *(checkout / "docs").rglob("*.md")]:
        if blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
            (STORED / "manual" / f"{page.stem}.py").write_text("\n".join(blocks))


def dump_run(folder, paused, unbroken):
    dump(folder.with_suffix(".json"), {"paused": runs.figures(paused), "unbroken": runs.figures(unbroken)})


def dump(path, content):
    path.write_text(json.dumps(content) + "\n")


if __name__ == "__main__":
    STORED.mkdir()
    write_manual(Path(sys.argv[1]))
    write_checkpoints(write_credentials())
    runs.sweep(STORED / "sweep" / "runs").save(STORED / "sweep")
    solved = {name: mpfl.solve(*run, tol=None, max_rounds=END, seed=7) for name, run in runs.paper_runs().items()}
    dump(STORED / "iterates.json", {name: runs.figures(result) for name, result in solved.items()})
    write_games()
