"""Real processes that start quickly: they fork from one that has done the imports."""

import multiprocessing
import os
import time
from contextlib import suppress

import psutil

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["mpfl.runners.grpc.rehearsal", "mpfl.cli.app", "mpfl.cli.output", "scipy.optimize"])

shared_value = _context.RawValue  # without a lock, which a killed process could keep for ever


def start(function, *arguments):
    process = _context.Process(target=function, args=arguments, daemon=True)
    process.start()
    return process


def await_end(process):
    """Of a `psutil.Process` that is not our child, so that nobody may ever collect it."""
    deadline = time.monotonic() + 120
    with suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline, f"{process} is still running"
            time.sleep(0.02)


def command(folder, *arguments):
    """`mpfl ARGUMENTS` in `folder`, which also gets the files `stdout` and `stderr`."""
    from mpfl.cli.app import app

    os.chdir(folder)
    for number, name in enumerate(["stdout", "stderr"], start=1):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), number)
    app(list(arguments), prog_name="mpfl")
