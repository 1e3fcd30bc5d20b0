"""A seeded generator of games whose equilibria are known without mpfl.

Shapes come from a short menu and losses take their numbers as `params`, so that many games share a compilation.
"""

from contextlib import suppress
from functools import partial

import numpy as np

from benchmarks.generated import constructed, economic, networks
from benchmarks.generated.case import Generated, NoAnswer, flat

__all__ = ["CONVEX_KINDS", "KINDS", "Generated", "flat", "generate"]

# Each kind's share of the draws, and what draws it.
_CONVEX = {
    **{kind: (4, partial(constructed.plain, kind)) for kind in constructed.COUPLINGS},
    "polytope": (12, constructed.polytope),
    "curved sets": (8, constructed.curved_sets),
    "shared": (8, constructed.shared_rows),
    "kinks": (10, constructed.kinks),
    "degenerate": (8, constructed.degenerate),
    "near ties": (4, constructed.near_ties),
    "roads": (6, networks.roads),
    "network market": (6, networks.market),
    "merit order": (3, economic.merit_order),
    "public good": (1, economic.public_good),
    "price cap": (2, economic.price_cap),
    "matrix game": (2, economic.matrix_game),
}
_NOT_MONOTONE = {
    "logit pricing": (4, economic.logit_pricing),
    "contest": (3, economic.contest),
    "isoelastic": (2, economic.isoelastic),
    "withholding": (1, economic.withholding),
}
KINDS, CONVEX_KINDS = [*_CONVEX, *_NOT_MONOTONE], list(_CONVEX)


def generate(seed, kind=None):
    """The game of this seed, of the given kind or of a random one."""
    rng, menu = np.random.default_rng([seed, 0x6D70666C]), _CONVEX | _NOT_MONOTONE
    shares = np.array([share for share, _ in menu.values()])
    drawn = str(rng.choice(KINDS, p=shares / shares.sum()))
    kind = kind or drawn
    generated = None
    while generated is None:
        with suppress(NoAnswer):  # a few in a hundred road networks
            generated = menu[kind][1](rng)
    generated.traits, generated.convex = {"kind": kind, **generated.traits}, kind in _CONVEX
    return generated
