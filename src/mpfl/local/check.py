"""The players' answers to the equilibrium check."""

import numpy as np

from mpfl.arrays import Array
from mpfl.local.deviation import find_deviations
from mpfl.local.hosted import Hosted
from mpfl.messages.message import Values


def answers(hosted: Hosted, x: np.ndarray, others: list[Array], prices: np.ndarray, size: float, tol: float) -> Values:
    """Hold each player's distance from a best response against `size`. `others` has a matrix for each group.

    A best response can magnify an error in the others' strategies, so it is allowed to lie 100·tol away. Fresh samples
    get no such allowance, since they are the only measure of the sampling error.
    """
    grouping, feasible = hosted.grouping, hosted.feasible(x)
    known = zip(hosted.groups, grouping.split(feasible), others, grouping.split(prices), strict=True)
    found = [find_deviations(*each, hosted.private_seed) for each in known]
    gains, distances, sampled = map(grouping.by_player, zip(*found, strict=True))
    outside = grouping.by_player([np.linalg.norm(rows, axis=1) for rows in grouping.split(x - feasible)])
    distances = (distances + outside) / size
    allowed = np.where(sampled, tol, max(min(100 * tol, np.sqrt(tol)), 1e-11))
    return {"gains": gains, "distances": distances, "content": distances <= allowed, "sampled": sampled}
