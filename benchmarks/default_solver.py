"""The default solver on hard games, against tuned methods, and on published and generated games.

Run as `python -m benchmarks.default_solver [PART ...] [--first-seed N] [--games N] [--kind KIND]`. All figures are
counts, and so do not depend on the machine.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import mpfl
from benchmarks import hard_games
from benchmarks.generated import KINDS, flat, generate
from benchmarks.generated.case import relative_error
from benchmarks.harness import Target, print_table, report
from benchmarks.invariance import variants
from benchmarks.known import SHARED_DATA, published_games, quadratic_system, solve_system, spectrum_system

ERROR = 1e-10
"""The paper's error: ‖x − x*‖² / ‖x₀ − x*‖²."""
SEEDS = range(5)
FIRST_RELEASE = Path(__file__).with_name("first_release.json")
"""The rounds and bits that release 0.1.0 took on the generated games that it solves, by seed."""
PAPER = {
    "quadratic": (mpfl.games.quadratic, quadratic_system, [1e-2, 1e-3, 1e-4, 1e-5], 10, mpfl.RandK(5), 60_000),
    "spectrum": (mpfl.games.spectrum, spectrum_system, [1e-3, 1e-4, 1e-5, 1e-6], 5, mpfl.RandK(4), 10_000),
}


def cost_to_reach(result):
    """Rounds and bits until the error first falls to `ERROR`."""
    reached = np.flatnonzero(result.history["error"] <= ERROR)
    return (reached[0], result.history["bits"][reached[0]]) if len(reached) else (np.inf, np.inf)


def tuned(cases, make_method, step_sizes, most_rounds):
    """The mean rounds and bits at the step size that needs the fewest. Later runs get no more than the best so far."""
    best = (np.inf, np.inf, None)
    for step_size in step_sizes:
        budget, costs = int(min(most_rounds, 2 * best[0])), []
        for seed, (game, answer) in enumerate(cases):
            run = {"tol": None, "max_rounds": budget, "seed": seed, "reference": answer, "throw": False}
            costs.append(cost_to_reach(mpfl.solve(game, make_method(step_size), **run)))
            if np.isinf(costs[-1][0]):
                break
        best = min(best, (*np.mean(costs, axis=0), step_size), key=lambda cost: cost[0])
    return best


def optimistic_gradient_rounds(game, answer, step_size, most_rounds=5000):
    jacobian, offset = quadratic_system(game)
    x, answer = np.concatenate([player.x0 for player in game.players]), np.concatenate(answer)
    start, before = ((x - answer) ** 2).sum(), jacobian @ x + offset
    for rounds in range(1, most_rounds):
        now = jacobian @ x + offset
        x, before = x - step_size * (2 * now - before), now
        error = ((x - answer) ** 2).sum() / start
        if not ERROR < error < 1e6:
            return rounds if error <= ERROR else np.inf
    return np.inf


def paper_targets(name, fewer_rounds, fewer_bits):
    make, system, grid, batch, compressor, most_rounds = PAPER[name]
    cases = [(game, solve_system(game, system)) for game in map(make, SEEDS)]
    results = [mpfl.solve(game, reference=answer) for game, answer in cases]
    rounds, bits = np.mean(list(map(cost_to_reach, results)), axis=0)
    methods = {
        "PEARL-SVRG": lambda step: mpfl.pearl_svrg(step, 20, batch),
        "C-PEARL-SVRG": lambda step: mpfl.c_pearl_svrg(step, 20, batch, compressor),
    }
    finer = [factor * step for step in grid[:2] for factor in (8, 5, 3, 2, 1.5, 1, 0.7, 0.5)]
    rows = [
        (f"auto: to its own verdict in {np.mean([r.rounds for r in results]):.0f}", "", f"{rounds:.0f}", f"{bits:,.0f}")
    ]
    costs = {}
    for label, method in methods.items():
        costs[label] = tuned(cases, method, grid, most_rounds)
        for grid_name, cost in [("paper's", costs[label]), ("finer", tuned(cases, method, finer, costs[label][0] * 2))]:
            rows.append((f"{label}, {grid_name} grid", f"{cost[2]:g}", f"{cost[0]:,.0f}", f"{cost[1]:,.0f}"))
    targets = [
        Target(f"{name}: rounds of tuned PEARL-SVRG / auto", costs["PEARL-SVRG"][0] / rounds, at_least=fewer_rounds),
        Target(f"{name}: bits of tuned C-PEARL-SVRG / auto", costs["C-PEARL-SVRG"][1] / bits, at_least=fewer_bits),
    ]
    if name == "quadratic":
        optimistic, step = min(
            (np.mean([optimistic_gradient_rounds(*case, step) for case in cases]), step)
            for step in np.arange(1, 51) / 100
        )
        rows.append(("optimistic gradient", f"{step:g}", f"{optimistic:,.0f}", ""))
        targets.append(Target(f"{name}: rounds of tuned optimistic gradient / auto", optimistic / rounds, at_least=5))
    print_table(
        f"{name}: mean of five seeds, to an error of {ERROR:g}", ["Method", "Step size", "Rounds", "Bits"], rows
    )
    return targets


def hard_targets():
    judged = [(label, *hard_games.judge(case)) for label, case in hard_games.cases(varied=True)]
    rows = [
        (label, verdict, r.status, r.rounds, f"{bits_of(r):,}", f"{error:.0e}") for label, r, error, verdict in judged
    ]
    print_table("Hard games", ["Game", "Judged", "Status", "Rounds", "Bits", "Error"], rows)
    failed = sum(verdict not in ("right", "refused") for *_, verdict in judged)
    yield Target(f"{len(judged)} hard games: wrong or unsolved", failed, at_most=0)
    yield Target("hard games: most rounds", max(result.rounds for _, result, *_ in judged), at_most=80)


def bits_of(result):
    return result.bits_up + result.bits_down


def published_targets():
    for name, (game, answer, multipliers) in published_games().items():
        result = mpfl.solve(game)
        error = max(relative_error(flat(result.x), answer), relative_error(result.multipliers, multipliers))
        yield Target(f"{name}: error, multipliers too", error, at_most=1e-6, detail=f"{result.rounds} rounds")
    game = mpfl.games.quadratic(players=12, dimension=20, coupling=2.0)
    result = mpfl.solve(game)
    error = relative_error(result.x, solve_system(game, quadratic_system))
    yield Target("12 players, d = 20, coupling 2: error", error, at_most=1e-6, detail=f"{result.rounds} rounds")


def rts_targets():
    if not SHARED_DATA.is_dir():
        return
    for name, expected in json.loads((SHARED_DATA / "rts_gmlc" / "expected.json").read_text()).items():
        result = mpfl.solve(mpfl.games.load(SHARED_DATA / "rts_gmlc" / f"{name}.toml").game)
        output = [expected["output_by_owner"][owner] for owner in result.names]
        yield Target(f"RTS-GMLC {name}: error", relative_error([x.sum(0) for x in result.x], output), at_most=1e-6)
        yield Target(f"RTS-GMLC {name}: rounds", result.rounds, at_most=20, detail=f"{bits_of(result):,} bits")


class Outcome(NamedTuple):
    seed: int
    kind: str
    convex: bool
    solved: bool
    wrong: bool
    """Called converged at a wrong point, or called diverged or infeasible, which no generated game is."""
    rounds: int
    bits: int


def outcomes(first_seed, convex_games, kind=None):
    """Solve one seed after another until that many were convex, or of `kind`. Each failure is printed."""
    seed = first_seed
    while convex_games > 0:
        generated = generate(seed, kind)
        result = mpfl.solve(generated.game, max_rounds=300, throw=False)
        error = generated.error(result)
        solved = bool(result.converged and error <= 1e-6)
        if not solved:
            print(f"seed {seed}: error {error:.1e}, {generated.traits}: {result.message}", flush=True)
        wrong = not solved and result.status in ("converged", "diverged", "infeasible")
        yield Outcome(seed, generated.traits["kind"], generated.convex, solved, wrong, result.rounds, bits_of(result))
        seed, convex_games = seed + 1, convex_games - (generated.convex or kind is not None)
        if seed % 200 == 0:
            jax.clear_caches()  # each compiled program maps memory, and Linux limits the maps of a process


def generated_targets(options):
    found = list(outcomes(options.first_seed, options.games, options.kind))

    def row(kind):
        chosen = [each for each in found if each.kind == kind]
        rounds = np.percentile([each.rounds for each in chosen], [50, 90, 100]).astype(int)
        bits = f"{np.median([each.bits for each in chosen]):,.0f}"
        return kind, len(chosen), sum(each.solved for each in chosen), *rounds, bits

    columns = ["Kind", "Games", "Solved", "Median rounds", "90th percentile", "Most", "Median bits"]
    print_table("Generated games", columns, [row(kind) for kind in KINDS if any(each.kind == kind for each in found)])
    if convex := [each for each in found if each.convex]:
        rounds = [each.rounds if each.solved else np.inf for each in convex]
        yield Target(f"{len(convex)} convex games: % solved", 100 * np.isfinite(rounds).mean(), at_least=99.5)
        yield Target("convex games: median rounds", np.median(rounds), at_most=20)
        yield Target("convex games: % solved within 60 rounds", 100 * (np.array(rounds) <= 60).mean(), at_least=99)
    yield Target(f"{len(found)} games: wrong verdicts", sum(each.wrong for each in found), at_most=0)


def earlier_targets():
    """The generated games that release 0.1.0 solves, beside its rounds and bits."""
    earlier = json.loads(FIRST_RELEASE.read_text())["solved"]
    found = [next(outcomes(int(seed), 1)) for seed in earlier]
    costs = {"0.1.0": np.array(list(earlier.values())), "Now": np.array([(each.rounds, each.bits) for each in found])}
    rows = [(name, *(f"{each:,.0f}" for each in np.median(cost, axis=0))) for name, cost in costs.items()]
    rows.append(("Ratio", *(f"{each:.2g}" for each in np.median(costs["Now"] / costs["0.1.0"], axis=0))))
    print_table(f"Medians over {len(found)} games that 0.1.0 solves", ["", "Rounds", "Bits"], rows)
    yield Target("games that 0.1.0 solves and this does not", sum(not each.solved for each in found), at_most=0)


def invariance_targets(options):
    """One game of each kind that has a known answer, each written in every other way."""
    changed = tried = 0
    for kind in [options.kind] if options.kind else KINDS:
        generated = generate(options.first_seed, kind)
        original = mpfl.solve(generated.game, max_rounds=300, throw=False)
        for name, variant in variants(generated.game, original.x).items() if original.converged else []:
            result = variant.solve(max_rounds=300, throw=False)
            tried += 1
            if not (result.converged and generated.error(result) <= 1e-6):
                changed += 1
                print(f"{kind}, {name}: error {generated.error(result):.1e}: {result.message}", flush=True)
    yield Target(f"{tried} rewritten games: verdicts changed", changed, at_most=0)


PARTS = {
    "hard": lambda _: hard_targets(),
    "paper": lambda _: [*paper_targets("quadratic", 3000, 800), *paper_targets("spectrum", 500, 150)],
    "published": lambda _: [*published_targets(), *rts_targets()],
    "generated": generated_targets,
    "earlier": lambda _: earlier_targets(),
    "invariance": invariance_targets,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--first-seed", type=int, default=201_000, help="lower seeds are for development")
    parser.add_argument("--games", type=int, default=1000, help="how many convex games to generate")
    parser.add_argument("--kind", choices=KINDS, help="generate only this kind")
    options = parser.parse_args()
    return report("The default solver", [target for part in options.parts or PARTS for target in PARTS[part](options)])


if __name__ == "__main__":
    sys.exit(main())
