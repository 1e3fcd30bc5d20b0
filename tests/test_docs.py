import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

from mpfl.cli.app import app

ROOT = Path(__file__).resolve().parents[1]
EXAMPLES = {
    str(page.relative_to(ROOT)): "\n".join(blocks)
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_a_pages_python_runs(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "page.py").write_text(EXAMPLES[page])
    finished = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr


def commands(command, name):
    yield name, command
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{name} {word}")


def test_the_command_reference_has_every_command_and_option():
    page = (ROOT / "docs" / "reference" / "command.md").read_text()
    sections = dict(re.findall(r"^#+ `(mpfl .*?)`\n(.*?)(?=^#|\Z)", page, re.DOTALL | re.MULTILINE))
    found = {name: command for name, command in commands(get_command(app), "mpfl") if name != "mpfl"}
    assert sections.keys() == found.keys(), "run `make command-reference`"
    for name, command in found.items():
        options = [each.opts[0] for each in command.params if each.opts[0].startswith("--") and not each.hidden]
        assert all(option in sections[name] for option in options), "run `make command-reference`"
