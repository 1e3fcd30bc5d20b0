import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from mpfl.compile_cache import keep_compiled_code

NOISY = """\
import os
import numpy as np
import mpfl

print("from print")
os.write(1, b"from the file descriptor")
game = mpfl.Game([mpfl.Player(lambda own, *_: ((own["w"] - 2) ** 2).sum(), {"w": np.zeros(1)}, name="Zoë")])
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the cache follows XDG_CACHE_HOME on Linux")


def python(*arguments, cache):
    environment = {key: value for key, value in os.environ.items() if "CACHE" not in key} | {
        "XDG_CACHE_HOME": str(cache)
    }
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment, check=True
    )


def test_help_imports_nothing_heavy(tmp_path):
    run = python("-X", "importtime", "-m", "mpfl", "--help", cache=tmp_path)
    imported = {line.split("|")[-1].strip() for line in run.stderr.splitlines()}
    assert "solve" in run.stdout
    assert "typer" in imported
    assert not imported & {"jax", "numpy", "scipy", "matplotlib", "pydantic", "grpc", "cryptography"}


@linux_only
def test_json_is_alone_on_standard_output_and_compiled_code_is_kept_privately(tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY, "utf-8")
    run = python("-m", "mpfl", "solve", tmp_path / "noisy.py", "--json", cache=tmp_path)
    assert json.loads(run.stdout)["x"] == {"Zoë": {"w": [pytest.approx(2)]}}
    assert "from print" in run.stderr
    assert any((tmp_path / "mpfl/compiled").iterdir())
    assert (tmp_path / "mpfl/compiled").stat().st_mode & 0o777 == 0o700


@linux_only
def test_a_truncated_entry_is_replaced_without_a_warning(tmp_path):
    script = "from mpfl.compile_cache import keep_compiled_code as k; k(); import jax; jax.jit(lambda x: x + 1)(1)"
    python("-c", script, cache=tmp_path)
    entry = max(filter(Path.is_file, (tmp_path / "mpfl/compiled").iterdir()), key=lambda path: path.stat().st_size)
    entry.write_bytes(entry.read_bytes()[:100])
    assert "Warning" not in python("-c", script, cache=tmp_path).stderr
    assert entry.stat().st_size > 100


@linux_only
def test_a_cache_that_cannot_be_made_is_done_without(tmp_path):
    (tmp_path / "file").touch()
    with mock.patch.dict(os.environ, {"XDG_CACHE_HOME": str(tmp_path / "file")}, clear=True):
        keep_compiled_code()
        assert "JAX_COMPILATION_CACHE_DIR" not in os.environ
