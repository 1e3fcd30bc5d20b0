"""Derivatives of equilibria, and designing games: `python -m benchmarks.what_if [--games N] [--seed S]`."""

import argparse
import sys
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy.optimize import minimize

import mpfl
from benchmarks.generated import flat, generate
from benchmarks.harness import Target, best_seconds, report
from benchmarks.perturbed import differences, family_of


def compare(seed):
    """The relative error of one game's derivative, or why there is none to give.

    A refusal is borne out if the differences find no slope either.
    """
    build, direction, found = family_of(generate(seed)), np.array([1.0, 0.5, 0.3]), None
    with suppress(mpfl.NotDifferentiable):
        found = flat(jax.jvp(mpfl.equilibrium_of(build), (np.zeros(3),), (direction,))[1])
    try:
        slope, uncertainty, bend, size = differences(build, direction)
    except mpfl.InputError:  # a set is empty on one side
        return "refused" if found is None else np.inf
    if found is None:
        return "refused" if max(uncertainty, bend) > 1e-4 * size else "refused, though the differences settle"
    return np.linalg.norm(found - slope) / size


def accuracy_targets(seeds):
    errors, others = [], Counter()
    for seed in seeds:
        try:
            outcome = compare(seed)
        except mpfl.NotConverged:
            outcome = "unsolved"
        if isinstance(outcome, str):
            others[outcome] += 1
        else:
            errors.append(outcome)
        if isinstance(outcome, str) or outcome > 1e-6:
            print(f"seed {seed}: {outcome}", flush=True)
    detail = "; ".join([f"median {np.median(errors):.0e}", *(f"{count} {why}" for why, count in others.items())])
    yield Target(f"{len(errors)} generated games: largest error beside differences", max(errors), None, 1e-6, detail)


def _cournot_loss(own, others, sample, cost):
    return own @ (cost - 100 + own + others + 0.01 * own**2)


def gradient_targets():
    for firms, goods in [(10, 100), (1000, 1)]:

        def build(costs, goods=goods):
            players = [mpfl.Player(_cournot_loss, np.zeros(goods), None, {"cost": c}, mpfl.Box(0, 50)) for c in costs]
            return mpfl.Game(players, mpfl.Sum())

        def concentration(costs, equilibrium=mpfl.equilibrium_of(build)):  # noqa: B008
            return jnp.sum(equilibrium(costs)[0] ** 2)

        costs = np.random.default_rng(0).uniform(5, 30, (firms, goods))
        costs[0] = 5.0
        solve, both = (
            best_seconds(lambda f=f, costs=costs: f(costs), 4, time.process_time)
            for f in (concentration, jax.value_and_grad(concentration))
        )
        name = f"Gradient in 1,000 costs of {firms:,} firms: further time / a solve"
        yield Target(name, both / solve - 1, at_most=1, detail=f"{solve:.2f} s, and {both:.2f} s with it")


def _logit_loss(own, others, sample, cost, quality):
    appeal = jnp.exp(quality - own / 2)
    return (cost - own) @ appeal / (1 + appeal.sum() + others)


def logit_market(firms=3, products=8):
    """Prices, qualities, and the costs at which those prices are the equilibrium."""
    random = np.random.default_rng(0)
    prices, shares = random.uniform(5, 15, (firms, products)), random.dirichlet(np.full(firms * products, 3.0))
    shares = 0.7 * shares.reshape(firms, products)
    return prices, np.log(shares / 0.3) + prices / 2, prices - 2 / (1 - shares.sum(1, keepdims=True))


def logit_fit():
    """`build`, the misfit of its prices, a start, and the true costs."""
    prices, qualities, costs = logit_market()

    def firm(cost, quality):
        def appeal(own):
            return jnp.exp(quality - own / 2).sum()

        params = {"cost": cost, "quality": quality}
        return mpfl.Player(_logit_loss, np.full(len(cost), 10.0), None, params, mpfl.Box(0, 100), contribution=appeal)

    def build(costs):
        return mpfl.Game(map(firm, costs, qualities), mpfl.Sum())

    def misfit(x, costs):
        return ((jnp.stack(x) - prices) ** 2).sum()

    return build, misfit, prices / 2, costs


def design_targets():
    build, misfit, start, costs = logit_fit()
    found, solves = mpfl.design(build, misfit, start, (0, None)), []
    error = np.abs(found.parameters / costs - 1).max()
    yield Target("Fitting 24 costs: solves", found.solves, at_most=15, detail=f"largest error {error:.0e}")

    def outer(vector):
        solves.append(vector)
        return float(misfit(mpfl.solve(build(vector.reshape(start.shape)), tol=1e-10).x, None))

    began = time.process_time()
    theirs = minimize(outer, ravel_pytree(start)[0], method="L-BFGS-B", bounds=[(0, None)] * start.size).x
    slow = time.process_time() - began
    quick = best_seconds(lambda: mpfl.design(build, misfit, start, (0, None)), 2, time.process_time)
    error = np.abs(theirs / costs.ravel() - 1).max()
    detail = f"{quick:.1f} s against {slow:.1f} s for {len(solves)} solves, with error {error:.0e}"
    yield Target("The same: time of L-BFGS-B on differences / design", slow / quick, at_least=10, detail=detail)


def _logit_for_nashopt():
    _, qualities, _ = logit_market()

    def loss(index, x, costs):
        appeal = jnp.exp(qualities - x / 2).sum(1)
        return _logit_loss(x[index], appeal.sum() - appeal[index], None, costs[index], qualities[index])

    return logit_fit(), loss


def _cournot_fit(firms=24):
    """Each firm's cost is fitted to its output."""
    outputs = np.random.default_rng(0).uniform(1, 5, (firms, 1))

    def build(costs):
        return mpfl.Game(
            [mpfl.Player(_cournot_loss, np.full(1, 10.0), None, {"cost": c}, mpfl.Box(0, 100)) for c in costs],
            mpfl.Sum(),
        )

    def misfit(x, costs):
        return ((jnp.stack(x) - outputs) ** 2).sum()

    def loss(index, x, costs):
        return _cournot_loss(x[index], x.sum(0) - x[index], None, costs[index])

    return (build, misfit, np.full((firms, 1), 20.0), 100 - outputs.sum() - outputs - 0.03 * outputs**2), loss


def peer_target(name, fit, loss):
    """NashOpt minimises the objective plus a penalty on the KKT conditions, with all the data in one place.

    Both are timed on their second call, for which mpfl compiles nothing.
    """
    from nashopt import ParametricGNEP

    (build, misfit, start, costs), errors = fit, {}
    (firms, size), zeros = start.shape, np.zeros(start.size)

    def shaped(function):
        return lambda x, parameters: function(x.reshape(start.shape), parameters.reshape(start.shape))

    def theirs():
        losses = [shaped(partial(loss, index)) for index in range(firms)]
        game = ParametricGNEP([size] * firms, losses, lb=zeros, ub=zeros + 100, npar=start.size)
        settings = {"p0": start.ravel(), "x0": zeros + 10, "maxiter": 5000, "verbose": False}
        found = game.solve(shaped(lambda x, p: misfit(list(x), p)), zeros, zeros + 100, **settings).p
        errors["NashOpt"] = np.abs(found / costs.ravel() - 1).max()

    def ours():
        errors["design"] = np.abs(mpfl.design(build, misfit, start, (0, 100)).parameters / costs - 1).max()

    slow, quick = (best_seconds(each, 2, time.process_time) for each in (theirs, ours))
    detail = f"{quick:.1f} s against {slow:.1f} s, with errors {errors['design']:.0e} and {errors['NashOpt']:.0e}"
    return Target(f"{name}: time of NashOpt / design", slow / quick, at_least=10, detail=detail)


def peer_targets():
    if find_spec("nashopt") is not None:
        yield peer_target("Fitting 24 Cournot costs", *_cournot_fit())
        yield peer_target("Fitting 24 logit costs", *_logit_for_nashopt())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", type=int, default=100)
    parser.add_argument("--seed", type=int, default=200_000, help="of the first game")
    games, seed = vars(parser.parse_args()).values()
    with jax.enable_x64(True):
        accuracy = accuracy_targets(range(seed, seed + games)) if games else []
        return report("What if", [*gradient_targets(), *design_targets(), *peer_targets(), *accuracy])


if __name__ == "__main__":
    sys.exit(main())
