"""Real processes that start quickly: they fork from one that has done the imports."""

import atexit
import multiprocessing
import os
import socket
import time
from contextlib import ExitStack, suppress

import psutil

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["mpfl.runners.grpc.rehearsal", "mpfl.cli.app", "mpfl.cli.output", "scipy.optimize"])

_reserved = ExitStack()
atexit.register(_reserved.close)


def reserved_address():
    """A server can listen here, stop and listen again, and no other test is given the port in between."""
    holder = _reserved.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return f"127.0.0.1:{holder.getsockname()[1]}"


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
