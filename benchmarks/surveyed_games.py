"""The games of the survey, at a usual size and at `scale` times that. The command loads this file as a user's."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse
from scipy.optimize import LinearConstraint, NonlinearConstraint

import mpfl
from benchmarks.scale import household_loss, sparse_graph
from mpfl.storage.tables.writing import write_csv

PLAYERS, HOURS = 8, 24
SETS = {
    "none": lambda size: None,
    "box": lambda size: mpfl.Box(0.0, 1.0),
    "simplex": lambda size: mpfl.Simplex(10.0),
    "ball": lambda size: mpfl.Ball(3.0),
    "fixed-total": lambda size: mpfl.FixedTotal(0.0, 1.0, 10.0),
    "projection": lambda size: lambda x: x - x.mean(),
    "linear": lambda size: LinearConstraint(
        sparse.diags_array([1.0, -1.0], offsets=[0, 1], shape=(size - 1, size)), -0.03, 0.03
    ),
    "nonlinear": lambda size: NonlinearConstraint(lambda own: (own**4).mean(), -np.inf, 0.3),
    "intersection": lambda size: [mpfl.Box(0.0, 0.9), mpfl.Ball(0.6 * size**0.5)],
}
SHARED = {
    "none": lambda size: None,
    "linear": lambda size: LinearConstraint(np.tile(np.eye(size), PLAYERS), ub=0.7 * PLAYERS),
    "nonlinear": lambda size: NonlinearConstraint(lambda joint: (joint**2).mean(), -np.inf, 0.4),
    "linear on total": lambda size: mpfl.OnTotal(LinearConstraint(np.eye(size), ub=0.7 * PLAYERS)),
    "nonlinear on total": lambda size: mpfl.OnTotal(NonlinearConstraint(lambda total: (total**2).mean(), -np.inf, 25)),
}


def _loss(own, others, sample, crowding):
    return (0.5 * (own - sample) ** 2 + crowding * own * others.reshape(-1, len(own)).sum(0)).sum()


def _kinked_loss(own, others, sample, crowding):
    return _loss(own, others, sample, crowding) + (0.1 * jnp.abs(own - 0.5) + 0.2 * jnp.maximum(own - 0.9, 0)).sum()


def consumers(scale=1, constraint="none", observe="sum", shared="none", kinks=False, crowding=0.05, count=PLAYERS):
    """A user's own game. Its strategies grow with `scale`, so that every runner can host it."""
    size, loss = HOURS * scale, _kinked_loss if kinks else _loss
    views = {"sum": mpfl.Sum(), "mean": mpfl.Mean(), "neighbors": mpfl.Neighbors(sparse_graph(count))}
    wishes = np.random.default_rng(0).uniform(0, 2, (count, 100, size)) * np.linspace(0.5, 1.5, size)
    own_set = SETS[constraint](size)
    players = [mpfl.Player(loss, np.zeros(size), table, {"crowding": crowding}, own_set) for table in wishes]
    return mpfl.Game(players, views.get(observe), SHARED[shared](size))


def members(scale=1):
    """It grows in its players, as the cost of masks does."""
    return consumers(count=2 * scale)


def owners(scale=1):
    """They have one or two plants, and contribute what is left of their output after losses."""

    def delivered(own):
        return (own - 0.05 * own**2).sum(0)

    def loss(own, others, _, cost):
        return (cost * own + own**2).sum() - (10 - 0.5 * (others + delivered(own))) @ delivered(own)

    random, box = np.random.default_rng(0), mpfl.Box(0.0, 1.5)
    costs = [random.uniform(1, 5, (1 + owner % 2, HOURS * scale)) for owner in range(PLAYERS)]
    players = [mpfl.Player(loss, 0 * cost, None, {"cost": cost}, box, contribution=delivered) for cost in costs]
    return mpfl.Game(players, mpfl.Sum())


def population(scale=1, separable=False):
    def quadratic(own, others, _, wish, crowding):
        return (0.5 * (own - wish) ** 2 + crowding * own * others).sum()

    wishes = np.random.default_rng(0).uniform(0, 2, ((5000 if separable else 500) * scale, HOURS))
    loss, params = quadratic if separable else household_loss, {"wish": wishes, "crowding": 0.5}
    return mpfl.Game([mpfl.Population(loss, 0 * wishes, None, params, mpfl.Box(0.0, 1.0))], mpfl.Mean())


def black_boxes(scale=1, gradient=False):
    def simulate(own, others, cost):
        return float(np.sum(cost * own**2 - own * (10 - own - others)))

    def slope(own, others, cost):
        return 2 * (cost + 1) * own - 10 + others

    box, costs = (
        mpfl.BlackBox(simulate, slope if gradient else None),
        np.random.default_rng(0).uniform(1, 2, (3, 4 * scale)),
    )
    return mpfl.Game([mpfl.Player(box, 0 * cost, None, {"cost": cost}, mpfl.Box(0, 10)) for cost in costs], mpfl.Sum())


def learners(scale=1, framework="jax", private=False):
    """Four clients with a hidden layer of 32 units for each unit of `scale`."""
    random, width = np.random.default_rng(0), 32 * scale
    if framework == "jax":
        model = [random.normal(0, 0.1, shape).astype(np.float32) for shape in ((50, width), (width, 1))]

        def loss(model, others, batch):
            guess = jax.nn.relu(batch[0] @ model[0]) @ model[1]
            return ((guess - batch[1]) ** 2).mean() + 0.05 * mpfl.distance(model, others)
    else:
        import torch

        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(50, width), torch.nn.ReLU(), torch.nn.Linear(width, 1))

        def loss(model, others, batch):
            return ((model(batch[0]) - batch[1]) ** 2).mean() + 0.05 * mpfl.distance(model, others)

    privacy = mpfl.Privacy(8, 1e-5) if private else None
    tables = [(x, np.abs(x[:, :1])) for x in random.standard_normal((4, 500, 50), np.float32)]
    return mpfl.Game([mpfl.Learner(loss, model, table, privacy=privacy) for table in tables], mpfl.Mean())


def write_market(folder, scale, days=None, schedule="mean-day", buses=0):
    """Its units have ramps if each day is solved, and stand around a ring if it has `buses`."""
    rng, units, days = np.random.default_rng(0), 30 * scale, days or 365 * scale
    columns = {"owner": [f"owner-{unit % 5}" for unit in range(units)], "unit": map(str, range(units))}
    columns |= zip(
        ("capacity", "cost", "cost_slope"), rng.uniform([20, 10, 0.01], [300, 60, 0.5], (units, 3)).T, strict=True
    )
    keys = 'generators = "generators.csv"\nload = "load.csv"\nreference_price = 30.0\nelasticity = 0.3\n'
    if schedule == "each-day":
        columns["ramp"] = columns["capacity"] / 20
    if buses:
        columns["bus"], keys = [1 + unit % buses for unit in range(units)], keys + 'network = "ring.m"\n'
        nodes = "".join(f"{bus + 1} 1 {1 + bus % 3}{' 0' * 10};\n" for bus in range(buses))
        limits = np.where(np.arange(buses) % 10, 2000, 30)
        lines = "".join(
            f"{bus + 1} {(bus + 1) % buses + 1} 0 0.1 0 {limits[bus]} 0 0 0 0 1 0 0;\n" for bus in range(buses)
        )
        case = f"function mpc = ring\nmpc.version = '2';\nmpc.bus = [\n{nodes}];\nmpc.branch = [\n{lines}];\n"
        (folder / "ring.m").write_text(case)
    write_csv(folder / "generators.csv", list(columns), zip(*columns.values(), strict=True))
    load = 80 * units * (1 + 0.2 * np.sin(np.arange(days * HOURS) * np.pi / 12)) * rng.uniform(0.9, 1.1, days * HOURS)
    write_csv(
        folder / "load.csv", ["day", "hour", "load"], ((i // HOURS + 1, i % HOURS, mw) for i, mw in enumerate(load))
    )
    (folder / "game.toml").write_text(f'game = "cournot"\nschedule = "{schedule}"\n' + keys)


def write_sites(folder, scale):
    rng = np.random.default_rng(0)
    for site in range(4):
        features = rng.standard_normal((2000 * scale, 15))
        labels = features[:, : 3 + site].sum(1) + rng.logistic(size=len(features)) > 0
        write_csv(folder / f"{site}.csv", [*(f"x{i}" for i in range(15)), "y"], np.c_[features, labels].tolist())
    sites = "".join(f'site-{site} = "{site}.csv"\n' for site in range(4))
    keys = 'task = "logistic"\ntarget = "y"\ncoupling = 0.1\nridge = 0.01\n[sites]\n'
    (folder / "game.toml").write_text('game = "personalized"\n' + keys + sites)
