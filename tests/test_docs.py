import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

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


def test_the_command_reference_is_current(tmp_path):
    subprocess.run(
        ["make", "--silent", "command-reference", f"BIN={Path(sys.executable).parent}", f"PAGE={tmp_path}/page.md"],
        cwd=ROOT,
        check=True,
    )
    page = ROOT / "docs" / "reference" / "command.md"
    assert (tmp_path / "page.md").read_text() == page.read_text(), "run `make command-reference`"
