"""A federation in threads of this process, over real streams and real TLS. Threads share their compiled code."""

import threading
from concurrent.futures import Future
from dataclasses import replace

import jax

from mpfl.runners.grpc.authority import Authority
from mpfl.runners.grpc.coordinator import Coordinator
from mpfl.runners.grpc.hub import Hub
from mpfl.runners.grpc.identity import Identity, request_certificate
from mpfl.runners.grpc.member import Member
from mpfl.runners.planning import plan
from tests.runners.grpc.processes import reserved_address

PATIENCE = 120


def enrol(authority, name, folder, **options):
    request_certificate(name, folder)
    authority.sign(name, folder / "player.csr", folder / "player.crt", **options)
    return folder


def in_thread(function, *arguments, **keywords):
    future = Future()

    def run():
        try:
            with jax.enable_x64(True):
                future.set_result(function(*arguments, **keywords))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Dismissed(Exception):
    """Ends a member's thread when its test is over."""


class Federation:
    def __init__(self, folder, game):
        self.folder, self.game, self.names = folder, game, game.roster.names
        self.authority = Authority.create(folder / "coordinator")
        for name in self.names:
            enrol(self.authority, name, folder / name)
        self.address, self.over, self.agreed = reserved_address(), False, {}

    def coordinator(
        self,
        method=None,
        *,
        timeout=PATIENCE,
        terms=None,
        reveal=False,
        metrics=None,
        checkpoint_seconds=5.0,
        **settings,
    ):
        """A later one listens where the first did. Players agree to its method and `reveal`, unless told otherwise."""
        self.agreed = {"method": method, "reveal": reveal}
        job = replace(plan(self.game.roster, method, **settings), checkpoint_seconds=checkpoint_seconds)
        return Coordinator(job, self.authority, self.address, terms, timeout, reveal=reveal, metrics=metrics)

    def join(self, name, *, tamper=None, game=None, credentials=None, private_seed=0, **options):
        """A player's future outcome. `tamper(member, request)` may answer in place of `member.honest_answer`."""
        game, federation, options = game or self.game, self, self.agreed | options

        class TestedMember(Member):
            honest_answer = Member._answer

            def _answer(self, request):
                return tamper(self, request) if tamper else self.honest_answer(request)

            def _channel(self, *arguments, **keywords):
                if federation.over:
                    raise Dismissed
                return super()._channel(*arguments, **keywords)

        def play():
            player, identity = game.players[game.roster.names.index(name)], Identity(credentials or self.folder / name)
            member = TestedMember(game.roster, player, identity, private_seed=private_seed, **options)
            return member.play(self.address, PATIENCE)

        return in_thread(play)

    def run(self, method=None, *, players=None, **settings):
        """The result, and each player's outcome. `players` has further arguments of `join` by name."""
        with self.coordinator(method, **settings) as coordinator:
            outcomes = [self.join(name, **(players or {}).get(name, {})) for name in self.names]
            result = coordinator.run()
        return result, [outcome.result(PATIENCE) for outcome in outcomes]


def pooled(result, own_results):
    """A masked coordinator's result, with the strategies that only the players have."""
    return replace(result, x=[getattr(each, "result", each).x[0] for each in own_results])


def tap(monkeypatch):
    """Record every message on the coordinator's streams, as `(certificate, direction, bytes)`."""
    messages, play = [], Hub._play

    def tapped(self, incoming, context):
        certificate = context.auth_context()["x509_subject_alternative_name"][0].decode().rpartition(":")[2]

        def recorded(stream, direction):
            for message in stream:
                messages.append((certificate, direction, message))
                yield message

        yield from recorded(play(self, recorded(incoming, "up"), context), "down")

    monkeypatch.setattr(Hub, "_play", tapped)
    return messages
