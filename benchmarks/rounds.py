"""The time of a round of the paper's methods, and of compiling it. Run as `python -m benchmarks.rounds`."""

import dataclasses
import sys

import jax
import numpy as np

import mpfl
from benchmarks.baselines import numba_loop, plain_loop, stacked, users_loss
from benchmarks.harness import Target, best_seconds, report
from benchmarks.known import quadratic_system, solve_system
from mpfl.arrays import compile_with
from mpfl.messages.channel import Channel

STEP_SIZE, STEPS, BATCH, ROUNDS = 5e-4, 20, 10, 4000
WHOLE_SOLVE = 17_000
"""The rounds that PEARL-SVRG needs. The Numba loop has no set-up, so it is compared over a run of real length."""
COMPRESSORS = {
    "Rand-k": lambda d: mpfl.RandK(d // 2),
    "Top-k": lambda d: mpfl.TopK(d // 2),
    "Quantize(8)": lambda d: mpfl.Quantize(8),
    "Quantize(4)": lambda d: mpfl.Quantize(4),
    "Natural": lambda d: mpfl.Natural(),
}


def solver(game, method, rounds=ROUNDS):
    return lambda: mpfl.solve(game, method, tol=None, max_rounds=rounds, progress=False).x


def microseconds_a_round(actions, repeats=5, rounds=ROUNDS):
    """Warm timings, taken in turn so that a slow spell of the machine falls on all alike."""
    for action in actions.values():
        action()
    timings = [{name: best_seconds(action, 1) for name, action in actions.items()} for _ in range(repeats)]
    return {name: 1e6 * min(timing[name] for timing in timings) / rounds for name in actions}


def loop_targets(name, recipe, faster_built_in, faster_users):
    game, svrg = mpfl.games.quadratic(), recipe is mpfl.pearl_svrg
    users_game = mpfl.Game([dataclasses.replace(player, loss=users_loss) for player in game.players])
    (data, x0), method = stacked(game), recipe(STEP_SIZE, STEPS, BATCH)

    def plain():
        with jax.enable_x64(True):
            return np.asarray(plain_loop(data, x0, STEP_SIZE, ROUNDS, STEPS, BATCH, svrg))

    def by_numba(rounds=ROUNDS):
        return numba_loop(*data["a"].shape, STEPS, BATCH, svrg)(*data.values(), x0, STEP_SIZE, rounds)

    actions = {
        "built-in": solver(game, method),
        "user's": solver(users_game, method),
        "plain": plain,
        "Numba": by_numba,
    }
    answer = np.array(solve_system(game, quadratic_system))
    distances = [np.linalg.norm(action() - answer) for action in actions.values()]
    assert max(distances) < 1.5 * min(distances), "the loops must be doing the same work"
    times = microseconds_a_round(actions, repeats=3)
    whole = {"built-in": solver(game, method, WHOLE_SOLVE), "Numba": lambda: by_numba(WHOLE_SOLVE)}

    def ratio(times, slower, faster, **bound):
        detail = f"{times[slower]:.0f} µs / {times[faster]:.0f} µs"
        return Target(f"{name}: {slower} loop / {faster} loop", times[slower] / times[faster], **bound, detail=detail)

    return [
        ratio(times, "plain", "built-in", at_least=faster_built_in),
        ratio(times, "plain", "user's", at_least=faster_users),
        ratio(microseconds_a_round(whole, 3, WHOLE_SOLVE), "built-in", "Numba", at_most=1.5),
    ]


def compression_targets():
    game = mpfl.games.quadratic()
    methods = {name: mpfl.c_pearl_svrg(STEP_SIZE, STEPS, BATCH, make(10)) for name, make in COMPRESSORS.items()}
    methods["none"] = mpfl.pearl_svrg(STEP_SIZE, STEPS, BATCH)
    times = microseconds_a_round({name: solver(game, method) for name, method in methods.items()})
    for name, make in COMPRESSORS.items():
        yield Target(f"{name}: round / uncompressed round", times[name] / times["none"], at_most=1.25)
        small, large = (nanoseconds_a_coordinate(make(size), size) for size in (10_000, 1_000_000))
        detail = f"{large:.0f} ns / {small:.0f} ns"
        yield Target(f"{name}: time a coordinate, d = 1e6 / d = 1e4", large / small, at_most=2, detail=detail)


def _round_trip(channel, vector):
    return channel.decode(channel.encode(vector, 0, 0), 0, 0)


def nanoseconds_a_coordinate(compressor, size):
    with jax.enable_x64(True):
        trip = compile_with(_round_trip, Channel.of(np.arange(1), np.array([size]), compressor))
        vector = jax.device_put(np.random.default_rng(0).standard_normal(size))
        return 1e9 * best_seconds(lambda: trip(vector).block_until_ready(), 10) / size


def _follower(own, others, sample):
    return ((own + 0.5 * others - sample) ** 2).sum()


def compile_targets():
    def seconds(players=10, steps=10, rounds=10):
        game = mpfl.Game([mpfl.Player(_follower, np.zeros(4), np.ones((20, 4)))] * players, mpfl.Mean())
        spent = []

        def listen(event, duration, **_):
            if event.startswith("/jax/core/compile/") and "trace" not in event:
                spent.append(duration)

        def cold():
            jax.clear_caches()
            spent.clear()
            solver(game, mpfl.pearl_svrg(1e-3, steps, 4), rounds)()
            return sum(spent)

        jax.monitoring.register_event_duration_secs_listener(listen)
        return min(cold() for _ in range(3))

    base = seconds()
    for name, value in {"players": 1000, "steps": 1000, "rounds": 1000}.items():
        yield Target(
            f"compile time: 100x the {name}", seconds(**{name: value}) / base, at_most=1.5, detail=f"from {base:.2f} s"
        )


def main():
    jax.config.update("jax_enable_compilation_cache", False)
    targets = [*loop_targets("SGD", mpfl.pearl_sgd, 3, 1), *loop_targets("SVRG", mpfl.pearl_svrg, 8, 2)]
    title = f"A round of the quadratic game, τ = {STEPS}, batch {BATCH}"
    return report(title, [*targets, *compression_targets(), *compile_targets()])


if __name__ == "__main__":
    sys.exit(main())
