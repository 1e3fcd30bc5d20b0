"""A whole federation on this machine: real processes and real TLS, with throwaway credentials."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType

import cloudpickle

from mpfl.errors import InputError, MpflError
from mpfl.game.game import Game
from mpfl.game.learner import Learner
from mpfl.game.weights import is_torch
from mpfl.rounds.result import Result
from mpfl.runners.grpc import settings
from mpfl.runners.grpc.authority import Authority
from mpfl.runners.grpc.coordinator import Coordinator
from mpfl.runners.grpc.hub import Hub
from mpfl.runners.grpc.identity import request_certificate
from mpfl.runners.grpc.launcher import Orders, holding, read_failure
from mpfl.runners.job import Job, Runner
from mpfl.runners.portable import Portable

MOST_PLAYERS = 128  # each is a process that holds JAX
_LAUNCH = "import mpfl.collector as c; c.collect_rarely(); from mpfl.runners.grpc.launcher import main; main()"
_TERMS = {"reveal": True, "rehearsal": True}


@dataclass(frozen=True)
class GrpcRunner(Runner):
    """Rehearses a federation: this process coordinates, and each player gets one of its own.

    Args:
        timeout: The most seconds to wait for a player.
    """

    timeout: float = settings.DEFAULT_TIMEOUT

    def __post_init__(self) -> None:
        settings.require_timeout(self.timeout)

    def run(self, game: Game, job: Job) -> Result:
        if len(game.players) > MOST_PLAYERS:
            raise InputError(
                f"the grpc runner starts a process for each player, and at most {MOST_PLAYERS}, not "
                f"{len(game.players):,}. Use the local runner or Ray"
            )
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mpfl-", ignore_cleanup_errors=True)))
            # First, so that its imports overlap with the work here.
            launcher = stack.enter_context(_launcher(len(game.players), folder))
            authority = Authority.create(folder / "coordinator")
            with Coordinator(job, authority, "127.0.0.1:0", _TERMS, self.timeout, scratch=folder) as coordinator:
                parts = _parts(game, job, authority, folder)
                assert launcher.stdin is not None
                with suppress(OSError), launcher.stdin:  # if it has gone, the watcher reports why
                    pickle.dump(Orders(coordinator.hub.address, folder, parts, _modules(game, job)), launcher.stdin)
                threading.Thread(target=_watch, args=(launcher, folder, coordinator.hub), daemon=True).start()
                return coordinator.run()


def _parts(game: Game, job: Job, authority: Authority, folder: Path) -> dict[str, bytes]:
    """The arguments of `join` for each player, pickled for our own child processes."""
    parts = {}
    with _by_value():
        for index, (name, player) in enumerate(zip(job.roster.names, game.players, strict=True)):
            own = folder / f"player-{index}"
            request_certificate(name, own)
            authority.sign(name, own / "player.csr", own / "player.crt")
            arguments = {
                "roster": job.roster,
                "player": player,
                "credentials": own,
                "method": job.method,
                "terms": _TERMS,
                "checkpoint": None if job.checkpoint is None else job.checkpoint / own.name,
                "private_seed": int(job.seed),
            }
            parts[name] = pickle.dumps(Portable(arguments, f"player {name!r}", cloudpickle))
    return parts


def _modules(game: Game, job: Job) -> list[str]:
    """The slow imports that this run needs and that mpfl puts off."""
    learners = [player for player in game.players if isinstance(player, Learner)]
    needed = {
        "mpfl.local.check": job.limits.tol is not None,
        "mpfl.server.separable": job.method.server is not None,
        "mpfl.server.newton.strategy": job.method.server is not None,
        "mpfl.local.privacy": any(each.privacy for each in learners),
        "scipy.optimize": game.shared is not None,
        "torch": any(is_torch(each.model) for each in learners),
    }
    return [module for module, is_needed in needed.items() if is_needed]


@contextmanager
def _by_value() -> Iterator[None]:
    """Pickle whole the functions of modules that were loaded from a path, which a new process could not import."""
    known, importable = cloudpickle.list_registry_pickle_by_value(), cache(_is_importable)
    modules = [
        module
        for name, module in sys.modules.copy().items()
        if type(module) is ModuleType
        and str(vars(module).get("__file__")).endswith(".py")
        and name == module.__name__ not in known
        and not importable(name.partition(".")[0])
    ]
    with ExitStack() as stack:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _is_importable(package: str) -> bool:
    return package == "__main__" or any(finder.find_spec(package, None) for finder in sys.meta_path)


@contextmanager
def _launcher(players: int, folder: Path) -> Iterator["subprocess.Popen[bytes]"]:
    """It ends its players when this block ends, so none outlives this process, even if that is killed."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    environment.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the players share any GPU
    for threads in "PJRT_NPROC", "OMP_NUM_THREADS":  # and the cores, in JAX and in PyTorch
        environment.setdefault(threads, str(max(1, (os.cpu_count() or 1) // players)))
    command = [sys.executable, "-P", "-c", _LAUNCH]
    # In a session of its own, Ctrl-C reaches the coordinator alone, which can then still collect the strategies.
    flags = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)  # which does the same on Windows
    launcher = subprocess.Popen(
        command, stdin=subprocess.PIPE, env=environment, start_new_session=True, creationflags=flags
    )
    try:
        with holding(folder):
            yield launcher
    finally:
        assert launcher.stdin is not None
        with suppress(OSError):  # a broken pipe, which is EINVAL on Windows
            launcher.stdin.close()
        if launcher.wait() < 0:  # killed, and so unable to end its players
            with suppress(ProcessLookupError):
                os.killpg(launcher.pid, signal.SIGKILL)


def _watch(launcher: "subprocess.Popen[bytes]", folder: Path, hub: Hub) -> None:
    if launcher.wait():
        hub.fail(read_failure(folder) or MpflError(f"the players' processes ended with status {launcher.returncode}"))
