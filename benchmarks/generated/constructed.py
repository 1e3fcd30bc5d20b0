"""Monotone games whose equilibrium is known by construction.

The answer, its active rows and their multipliers are drawn first. The linear terms are then set so that they satisfy
the KKT conditions, and a draw is kept only if that point is the unique solution.
"""

import numpy as np
from scipy.linalg import block_diag, null_space

from benchmarks.generated.case import Generated, Shared, pick, relative_error
from benchmarks.generated.couplings import COUPLINGS, FEATURES, draw_coupling
from benchmarks.generated.losses import KINKED_LOSSES, KINKS, smooth_loss, smooth_slopes
from benchmarks.generated.rows import ISOTROPIC, Drawer, Rows
from benchmarks.known import affine_loss

LAYOUTS = {
    "2x1": [1, 1],
    "2x4": [4, 4],
    "2x12": [12, 12],
    "4x3": [3] * 4,
    "10x1": [1] * 10,
    "6x8": [8] * 6,
    "30x2": [2] * 30,
    "200x1": [1] * 200,
    "ragged-3": [2, 5, 1],
    "ragged-9": [3, 1, 7, 3, 1, 1, 7, 3, 2],
    "3x24": [24] * 3,
    "ragged-4": [3, 8, 3, 8],
}
_POLYTOPES = ["polytope", "polytope and box", "ramps", "storage"]
_SAMPLES = 20


def plain(coupling, rng):
    """Boxes, totals and linear shared rows, with everything observed."""
    layout = pick(rng, list(LAYOUTS)[:10])
    sets = pick(rng, ["none", "box", "total" if min(LAYOUTS[layout]) >= 3 else "box"], [0.4, 0.45, 0.15])
    shared = pick(rng, ["none", "linear"], [0.7, 0.3])
    return _construct(rng, coupling=coupling, layout=layout, observation="everything", sets=sets, shared=shared)


def polytope(rng):
    return _construct(rng, sets=pick(rng, _POLYTOPES))


def curved_sets(rng):
    return _construct(rng, sets=pick(rng, ["ball", "ball and box", "nonlinear", "nonlinear and box", "projection"]))


def shared_rows(rng):
    shared = pick(rng, ["nonlinear", "linear + nonlinear", "linear total", "nonlinear total", "linear + linear total"])
    return _construct(rng, shared=shared)


def kinks(rng):
    on = pick(rng, ["coordinates", "rows", "samples"])
    return _construct(rng, kink=pick(rng, KINKS), on=on, sets=pick(rng, ["none", "box", "ramps"], [0.45, 0.45, 0.1]))


def degenerate(rng):
    margins, redundant = pick(rng, [("none", False), ("wide", True), ("none", True)])
    sets, shared = pick(rng, ["box", "total", *_POLYTOPES]), pick(rng, ["none", "linear"])
    return _construct(rng, margins=margins, redundant=redundant, sets=sets, shared=shared)


def near_ties(rng):
    return _construct(rng, margins="narrow", sets=pick(rng, ["box", "total", *_POLYTOPES]))


def _construct(rng, **given):
    for _ in range(100):
        traits = _traits(rng, given)
        for _ in range(20):
            if (generated := _draw(rng, traits)) is not None:
                return generated
        given.pop("layout", None)  # some, such as a bilinear game of odd size, never have one answer
    raise RuntimeError(f"no game with a unique answer has the traits {given}")


def _traits(rng, given):
    """The given traits, and random ones that fit them."""
    totals = ["sum", "mean", "contribution"]
    observations = totals if "total" in given.get("shared", "") else ["everything", "neighbors", *totals]
    traits = {"observation": pick(rng, observations), "margins": "wide", "redundant": False, "kink": None} | given
    ragged = traits["observation"] in ("everything", "contribution")
    # Without strict complementarity, it takes strong monotonicity to make the answer unique.
    bilinear = traits["observation"] == "everything" and traits["margins"] == "wide" and not traits["kink"]
    traits = {
        "coupling": pick(rng, [each for each in COUPLINGS if each != "bilinear" or bilinear]),
        "layout": pick(rng, ["4x3", "6x8", "3x24", *["ragged-4"] * ragged]),
        "sets": pick(rng, ["none", "box"]),
        "shared": pick(rng, ["none", "linear"], [0.7, 0.3]),
        "far": bool(rng.random() < 0.15),
    } | traits
    traits["nonlinear"] = bool(rng.random() < 0.35) and traits["coupling"] != "bilinear" and not traits["kink"]
    units = pick(rng, ["same", "by coordinate", "by player"], [0.5, 0.35, 0.15])
    unfit = (units == "by coordinate" and traits["sets"] in ISOTROPIC) or (units == "by player" and not ragged)
    return traits | {"units": "same" if unfit else units}


def _units(rng, traits, sizes):
    def spread(count):
        return 10 ** rng.permutation(np.linspace(-2, 2, count))

    if traits["units"] == "by player":
        return np.repeat(spread(len(sizes)), sizes)
    if traits["units"] == "same":
        return np.ones(sum(sizes))
    added_up = traits["observation"] in ("sum", "mean", "neighbors")
    return np.tile(spread(sizes[0]), len(sizes)) if added_up else spread(sum(sizes))


def _draw(rng, traits):
    sizes = LAYOUTS[traits["layout"]]
    blocks = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    coupling = draw_coupling(rng, traits["observation"], traits["coupling"], sizes)
    answer, units = rng.standard_normal(sum(sizes)), _units(rng, traits, sizes)
    contributes = traits["observation"] == "contribution"

    drawer = Drawer(rng, traits["margins"], traits["redundant"])
    own_rows = [drawer.draw(traits["sets"], answer[own], units[own]) for own in blocks]
    shared = _shared(drawer, traits["shared"], coupling, answer, units, contributes)
    terms = [_kinks(rng, traits, answer[own], units[own]) for own in blocks]
    private = block_diag(
        *[np.vstack([rows.normals[rows.prices != 0], term[-1]]) for rows, term in zip(own_rows, terms, strict=True)]
    )
    binding = shared.normals[shared.prices != 0]
    if not _unique(coupling.jacobian(), private, binding):
        return None

    shift, weights = rng.standard_normal(FEATURES), 10 ** rng.uniform([-1, -3], [1, -0.5]) * traits["nonlinear"]
    start = rng.standard_normal(len(answer)) * (100 if traits["far"] else rng.choice([0, 1])) * units
    charges = shared.prices @ shared.normals

    def player(index):
        own, rows, seen = blocks[index], own_rows[index], coupling.seen[index]
        own_block, cross = coupling.own_blocks[index], coupling.cross[index]
        own_features, other_features = coupling.own_features[index], coupling.other_features[index]
        x, others, scale = answer[own], seen @ answer, units[own]
        others_scale = seen @ units if traits["observation"] == "everything" else 1.0 if contributes else scale
        kink_params, data, kink_gradient, _ = terms[index]
        slopes = smooth_slopes(own_features @ x + other_features @ others + shift, weights)
        gradient = own_block @ x + cross @ others + slopes @ own_features + kink_gradient
        params = {
            "own_block": own_block / scale / scale[:, None],
            "cross": cross / others_scale / scale[:, None],
            "linear": -(gradient + rows.prices @ rows.normals + charges[own]) / scale,
        }
        if traits["nonlinear"]:
            params |= {"own_features": own_features / scale, "other_features": other_features / others_scale}
            params |= {"shift": shift, "weights": weights}
        return {
            "loss": KINKED_LOSSES.get(traits["kink"], smooth_loss if traits["nonlinear"] else affine_loss),
            "x0": start[own],
            "data": data,
            "params": params | kink_params,
            "constraint": rows.constraints[0] if len(rows.constraints) == 1 else rows.constraints or None,
        } | ({"contribution": _linear_map(coupling.contributions[index] / scale)} if contributes else {})

    def distance(x):
        """The larger of the errors in the game's own units and with the units taken out."""
        return max(relative_error(x, answer * units), relative_error(x / units, answer))

    multipliers = shared.prices if traits["margins"] == "wide" and not traits["redundant"] else None
    players = [player(index) for index in range(len(sizes))]
    return Generated(players, coupling.observe, shared.constraints, traits, answer * units, distance, multipliers)


def _linear_map(matrix):
    return lambda own: matrix @ own


def _shared(drawer, names, coupling, answer, units, contributes):
    found = drawer.none(answer, units)
    for name in names.split(" + "):
        form, _, on_total = name.partition(" ")
        adding = np.hstack(coupling.contributions) if on_total else np.eye(len(answer))
        scale = np.ones(len(adding)) if on_total and contributes else units[: len(adding)]
        rows = drawer.draw(form, adding @ answer, scale)
        found += Rows([Shared(each, bool(on_total)) for each in rows.constraints], rows.normals @ adding, rows.prices)
    return found


def _kinks(rng, traits, point, units):
    """A kinked term's params and data, one of its subgradients, and the rows that rest strictly inside a kink."""
    size = len(point)
    if not traits["kink"]:
        return {}, None, np.zeros(size), np.zeros((0, size))
    on, slope = traits["on"], KINKS[traits["kink"]][1]
    rows = np.eye(size) if on == "coordinates" else rng.standard_normal((_SAMPLES if on == "samples" else size, size))
    resting = rng.permutation(len(rows)) < rng.integers(size // 2 + 1)
    residuals, weight = rng.standard_normal(len(rows)) * ~resting, 10 ** rng.uniform(-1, 0.5)
    left, right = slope(residuals - 1e-300), slope(residuals + 1e-300)
    subgradient = weight * (left + rng.uniform(0.1, 0.9, len(rows)) * (right - left)) @ rows
    offsets, held = rows @ point - residuals, rows[right - left > 0.1]
    if on == "samples":
        return {"weight": weight}, (rows / units, offsets), subgradient / _SAMPLES, held
    params = {"weight": weight, "rows": 1 / units if on == "coordinates" else rows / units, "offsets": offsets}
    return params, None, subgradient, held


def _unique(jacobian, private, shared):
    """Whether the priced rows leave one equilibrium and one price for each shared row, by a clear margin."""
    active = np.vstack([private, shared])
    spectrum = np.linalg.svd(active, compute_uv=False) if len(active) else np.ones(0)
    spectrum = spectrum[spectrum > 1e-12]
    rank = np.linalg.matrix_rank(private, 1e-12) if len(private) else 0
    if len(spectrum) != rank + len(shared) or (len(spectrum) and spectrum[0] > 1e3 * spectrum[-1]):
        return False
    free = null_space(active, 1e-9) if len(active) else np.eye(len(jacobian))
    return bool(free.size) and np.linalg.norm(free.T @ jacobian @ free, -2) >= 1e-4 * np.linalg.norm(jacobian, 2)
