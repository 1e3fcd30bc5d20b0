"""The default solver against tuned methods, published games and generated ones.

Run as `python -m benchmarks.default_solver [--first-seed N] [--games N]`. All figures are counts, and so do not depend
on the machine.
"""

import argparse
import json
import sys

import numpy as np

import mpfl
from benchmarks.generated import generate
from benchmarks.harness import Target, print_table, report
from benchmarks.known import SHARED_DATA, published_games, quadratic_system, solve_system, spectrum_system

ERROR = 1e-10
"""The paper's error: ‖x − x*‖² / ‖x₀ − x*‖²."""
SEEDS = range(5)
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


def relative_error(found, expected):
    return np.linalg.norm(np.subtract(found, expected)) / (np.linalg.norm(expected) or 1.0)


def published_targets():
    for name, (game, answer, multipliers) in published_games().items():
        result = mpfl.solve(game)
        error = max(relative_error(np.concatenate(result.x), answer), relative_error(result.multipliers, multipliers))
        yield Target(f"{name}: error, multipliers too", error, at_most=1e-6, detail=f"{result.rounds} rounds")
    for name, expected in json.loads((SHARED_DATA / "rts_gmlc" / "expected.json").read_text()).items():
        result = mpfl.solve(mpfl.games.load(SHARED_DATA / "rts_gmlc" / f"{name}.toml").game)
        output = [expected["output_by_owner"][owner] for owner in result.names]
        yield Target(f"RTS-GMLC {name}: error", relative_error([x.sum(0) for x in result.x], output), at_most=1e-6)
        yield Target(f"RTS-GMLC {name}: rounds", result.rounds, at_most=60)


def twelve_player_target():
    game = mpfl.games.quadratic(players=12, dimension=20, coupling=2.0)
    result = mpfl.solve(game)
    error = relative_error(result.x, solve_system(game, quadratic_system))
    return Target("12 players, d = 20, coupling 2: error", error, at_most=1e-6, detail=f"{result.rounds} rounds")


def generated_targets(seeds):
    outcomes = []
    for seed in seeds:
        generated = generate(seed)
        result = mpfl.solve(generated.game, throw=False)
        outcomes.append((generated.traits["kind"], result.converged, generated.error(result), result.rounds))
        if not result.converged or outcomes[-1][2] > 1e-6:
            print(f"seed {seed}: error {outcomes[-1][2]:.1e}, {generated.traits}: {result.message}")
    kinds, converged, errors, rounds = map(np.array, zip(*outcomes, strict=True))
    rows = [
        (kind, chosen.sum(), converged[chosen].sum(), *np.percentile(rounds[chosen], [50, 90, 100]).astype(int))
        for kind in np.unique(kinds)
        for chosen in [kinds == kind]
    ]
    print_table("Generated games", ["Kind", "Games", "Solved", "Median rounds", "90th percentile", "Most"], rows)
    worst = f"largest error called converged: {errors[converged].max():.1e}"
    return [
        Target(f"{len(seeds)} generated games: % solved", 100 * (converged & (errors <= 1e-6)).mean(), at_least=99),
        Target("of them wrongly called converged", (converged & (errors > 1e-6)).sum(), at_most=0, detail=worst),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=200_000, help="lower seeds were used in development")
    parser.add_argument("--games", type=int, default=500)
    options = parser.parse_args()
    targets = [*paper_targets("quadratic", 150, 250), *paper_targets("spectrum", 30, 50), twelve_player_target()]
    if SHARED_DATA.is_dir():
        targets += published_targets()
    if options.games:
        targets += generated_targets(range(options.first_seed, options.first_seed + options.games))
    return report("The default solver", targets)


if __name__ == "__main__":
    sys.exit(main())
