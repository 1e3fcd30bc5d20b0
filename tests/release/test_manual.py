"""The Python examples in the manual of release 0.1.0 still run."""

import subprocess
import sys

import pytest

from tests.release.runs import STORED
from tests.test_docs import EXAMPLES

PAGES = {path.name: path.read_text() for path in sorted((STORED / "manual").glob("*.py"))}
# This example counts on the solver to be slow.
PAGES["checkpoints.py"] = PAGES["checkpoints.py"].replace("max_rounds=20", "max_rounds=1")


# A page that is the same in today's manual runs in that one's test.
@pytest.mark.parametrize("page", [page for page, code in PAGES.items() if code not in EXAMPLES.values()])
def test_a_page_runs(page, stored):
    (stored / "manual" / "page.py").write_text(PAGES[page])
    command = [sys.executable, "page.py"]
    finished = subprocess.run(command, cwd=stored / "manual", capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr
