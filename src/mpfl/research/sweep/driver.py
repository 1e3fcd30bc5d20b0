"""Running a sweep: here or on a cluster, afresh or from where it stopped."""

import os
import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from mpfl.arrays import PyTree
from mpfl.errors import InputError
from mpfl.game.game import Game
from mpfl.local.gradient_steps import StepSize
from mpfl.research.reference import NoEquilibrium, equilibrium
from mpfl.research.sweep.fingerprint import fingerprints
from mpfl.research.sweep.grid import Methods, list_seeds, list_settings, resolve
from mpfl.research.sweep.outcome import Series, Sweep
from mpfl.research.sweep.rerun import Rerunner
from mpfl.research.sweep.store import Store
from mpfl.research.sweep.trial import Outcome, Terms, run_trial
from mpfl.rounds.result import Result
from mpfl.rounds.run import Limits
from mpfl.runners.planning import strategies_of
from mpfl.validation import require_count

Map = Callable[[Callable[[Any, Any], Any], Any, Sequence[Any]], Generator[tuple[int, Any], None, None]]
"""(function, shared, items) → each item's index and `function(shared, item)`, in any order."""


def sweep(
    game: Game,
    methods: Methods,
    *,
    step_sizes: Iterable[StepSize] | StepSize | None = None,
    local_steps: Iterable[int] | int | None = None,
    seeds: int | Iterable[int] = 3,
    max_rounds: int | None = None,
    max_bits: float | None = None,
    reference: Result | Sequence[PyTree] | None = None,
    metric: str | None = None,
    maximize: bool | None = None,
    thin: bool = True,
    runner: str = "local",
    workers: int = 1,
    ray_address: str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Sweep:
    """Run methods × local steps × step sizes × seeds under one budget, and find each method's best step size.

    Each run is exactly the `solve` with those settings. One that diverges is a row of the table like any other.

    Args:
        game: The game.
        methods: A method, several, or a dict of them by the names to show.
        step_sizes: Numbers or `"theory"`, to try in place of each method's own.
        local_steps: The values of τ to try in place of each method's own.
        seeds: How many seeds, counted from 0, or the seeds themselves.
        max_rounds: The budget of rounds for each run.
        max_bits: The budget of bits for each run, up and down together. Give at least one of the two.
        reference: The equilibrium that errors are measured from. By default it is found.
        metric: For learners, the column of the history that picks the best run: by default `validation_loss`, or
            else `loss`. Their step sizes are `train`'s `learning_rate`, and their runs are not kept in a checkpoint.
        maximize: Whether higher is better in it, as in `train`.
        thin: Record every round up to 256 and then 128 for each doubling. Otherwise, every round.
        runner: `"local"`, or `"ray"` to spread whole runs over a cluster.
        workers: How many runs the local runner takes at a time, in threads.
        ray_address: The cluster. By default, the one that this process is connected to, or `RAY_ADDRESS`.
        checkpoint: A folder that keeps each run as it finishes. Runs found there are not run again.
        progress: Whether to show a progress bar. By default, when standard error is a terminal.

    Raises:
        InputError: Before any run, if the game or a setting cannot be used.
        KeyboardInterrupt: On Ctrl-C. The checkpoint has the runs that had finished.
    """
    if not isinstance(game, Game):
        raise InputError(f"sweep needs a Game, not a {type(game).__name__}")
    if max_rounds is None and max_bits is None:
        raise InputError("a sweep needs a budget: give max_rounds or max_bits")
    Limits(None, max_rounds or 0, max_bits)  # refuses a bad budget
    run_all = _find_map(runner, workers, ray_address)
    seeds = list_seeds(seeds)
    settings = list_settings(methods, step_sizes, local_steps, len(seeds))
    store = None if checkpoint is None else Store(Path(checkpoint))

    if game.roster.trains:
        if reference is not None or store is not None:
            raise InputError("a sweep of learners takes no reference and no checkpoint: it compares runs by a metric")
        metric = _measured(game, metric)
    elif metric is not None:
        raise InputError("metric is for learners: other games' runs are compared by their error")
    else:
        reference = _reference(game, reference)
        settings = resolve(settings, game, reference)
    budget = None if max_rounds is None else int(max_rounds), None if max_bits is None else int(max_bits)
    assert not isinstance(reference, Result)
    terms = Terms(game, reference, *budget, thin, Rerunner() if runner == "local" else "local")
    for setting in list({each.name: each for each in settings}.values())[1:]:
        run_trial(terms._replace(max_rounds=0), (setting.method, 0))  # so that a later method's fault shows now

    trials = [(setting.method, seed) for setting in settings for seed in seeds]
    prints = fingerprints(terms, settings) if store else [None] * len(settings)
    names = [each and f"{each}-{seed}" for each in prints for seed in seeds]
    done: dict[int, Outcome] = {
        place: found for place, name in enumerate(names) if store and name and (found := store.load(name))
    }
    resumed, pending = len(done), [place for place in range(len(trials)) if place not in done]
    if pending:
        with (
            _bar(progress) as bar,
            closing(run_all(run_trial, terms, [trials[place] for place in pending])) as finished,
        ):
            task = bar.add_task("runs", total=len(trials), completed=resumed)
            for index, outcome in finished:
                done[pending[index]] = outcome
                if store and (name := names[pending[index]]):
                    store.save(name, outcome)
                bar.advance(task)

    outcomes = (done[place] for place in range(len(trials)))
    series = [Series(setting, {seed: next(outcomes) for seed in seeds}, metric) for setting in settings]
    return Sweep(series, resumed, maximize)


def _reference(game: Game, given: Result | Sequence[PyTree] | None) -> Sequence[PyTree]:
    try:
        return strategies_of(equilibrium(game) if given is None else given, game.roster, "to measure from")
    except NoEquilibrium as error:
        raise InputError(f"{error}. To measure errors from a point that you know, give one as the reference") from None


def _measured(game: Game, metric: str | None) -> str:
    """The metric, or the default one, if the learners can have it."""
    scored: list[Any] = [each for each in game.players if getattr(each, "validation", None) is not None]
    names = ["loss", *["validation_loss"] * bool(scored)]
    if metric is None:
        return names[-1]
    metrics = (scored[0].metrics or {}) if scored else {}
    if not callable(metrics) and metric not in [*names, *metrics]:  # a function's names show only when it is called
        raise InputError(f"metric is one of {', '.join([*names, *metrics])}, not {metric!r}")
    return metric


def _find_map(runner: str, workers: int, ray_address: str | None) -> Map:
    require_count("workers", workers, most=1024)
    if runner == "ray":
        if workers != 1:
            raise InputError("workers is for the local runner: a Ray cluster uses all its cores")
        from mpfl.runners.ray.tasks import map_unordered

        return partial(map_unordered, address=ray_address)
    if runner != "local":
        raise InputError(f"a sweep's runner is 'local' or 'ray', not {runner!r}")
    if ray_address is not None:
        raise InputError("a Ray address needs the runner 'ray'")
    return _map_in_order if workers == 1 else partial(_map_in_threads, workers=workers)


def _map_in_order(
    function: Callable[[Any, Any], Any], shared: Any, items: Sequence[Any]
) -> Generator[tuple[int, Any], None, None]:
    for index, item in enumerate(items):
        yield index, function(shared, item)


def _map_in_threads(
    function: Callable[[Any, Any], Any], shared: Any, items: Sequence[Any], workers: int
) -> Generator[tuple[int, Any], None, None]:
    """Compiled rounds release the interpreter's lock, so threads run side by side and share their compilations."""
    pool = ThreadPoolExecutor(workers)
    try:
        futures = {pool.submit(function, shared, item): index for index, item in enumerate(items)}
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _bar(progress: bool | None) -> Progress:
    shown = sys.stderr.isatty() if progress is None else progress
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    return Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False, disable=not shown)
