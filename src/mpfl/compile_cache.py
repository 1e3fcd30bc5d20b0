"""Keeping what JAX compiles from one run of the command to the next."""

import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

_FOLDER_VARIABLE = "JAX_COMPILATION_CACHE_DIR"
_MOST_BYTES = 32 << 20  # about 1,000 programs. JAX reads the age of each whenever it adds one


def keep_compiled_code() -> None:
    """Turn on JAX's cache, before JAX is imported. It runs what it finds there, so the folder must be private."""
    if _FOLDER_VARIABLE not in os.environ:
        folder = _own_folder()
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if hasattr(os, "getuid") and folder.stat().st_uid != os.getuid():
                return
            folder.chmod(0o700)
        except OSError:
            return  # with a read-only home, each run compiles again
        os.environ[_FOLDER_VARIABLE] = str(folder)
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_MOST_BYTES))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    start_afresh_on_damage()


def start_afresh_on_damage() -> None:
    """JAX warns of a damaged entry and compiles again, but never replaces it. Our own folder is then emptied.

    Another folder is not ours to empty, and there the damage costs one compilation in each run.
    """
    show = warnings.showwarning

    def show_or_empty(message: Warning | str, *place: Any, **more: Any) -> None:
        if "persistent compilation cache entry" not in str(message):
            show(message, *place, **more)
        elif os.environ.get(_FOLDER_VARIABLE) == str(_own_folder()):
            for path in _own_folder().glob("[!.]*"):
                with suppress(OSError):
                    path.unlink()

    warnings.showwarning = show_or_empty


def _own_folder() -> Path:
    return platformdirs.user_cache_path("mpfl", appauthor=False) / "compiled"
