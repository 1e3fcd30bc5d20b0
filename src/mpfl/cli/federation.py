"""`mpfl split`, `mpfl serve`, `mpfl join` and `mpfl credentials`."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mpfl.cli import options
from mpfl.cli.sensitivity import Derivatives
from mpfl.errors import InputError
from mpfl.runners.grpc.settings import DEFAULT_ADDRESS, DEFAULT_DAYS, DEFAULT_TIMEOUT
from mpfl.text import printable
from mpfl.validation import MOST_SECONDS, MOST_SEED

if TYPE_CHECKING:
    from mpfl.game.player import Player
    from mpfl.games.source import Source
    from mpfl.rounds.result import Result
    from mpfl.storage.folder import Destination
    from mpfl.summary import Summary

app = typer.Typer()
credentials_app = typer.Typer(no_args_is_help=True, help="Make and manage a federation's keys and certificates.")
app.add_typer(credentials_app, name="credentials", rich_help_panel="Federation")

_FOLDER = Path("credentials")
_OWN = "own-"
"""Goes before the names of a player's files where the coordinator, or anyone else, has the usual ones."""

Credentials = Annotated[
    Path, typer.Option("--credentials", metavar="DIR", file_okay=False, help="This party's keys and certificates.")
]
Reveal = Annotated[
    bool, typer.Option("--reveal", help="Let the coordinator have every strategy. All parties must give it.")
]
Sensitivity = Annotated[
    str | None,
    typer.Option(
        metavar="KEY", help="Give the coordinator the derivatives of the total and the prices in this public setting."
    ),
]
PlayerName = Annotated[str, typer.Argument(metavar="NAME", help="The player's name in the game.")]


@app.command(rich_help_panel="Federation")
def split(
    game: options.GameSpec,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
) -> None:
    """Deal a whole game's files out: a folder for the coordinator, and one for each player with only its own data."""
    from mpfl.games.splitting import split as split_game

    dealt = split_game(game, folder)
    for party, spec in [("the coordinator", dealt.coordinator), *dealt.players.items()]:
        typer.echo(printable(f"{party}: {spec}"))


@app.command(rich_help_panel="Federation")
@options.solving
def serve(
    run: options.Solving,
    game: options.GameSpec,
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Use 0.0.0.0:7361 to let other machines in.")
    ] = DEFAULT_ADDRESS,
    credentials: Credentials = _FOLDER,
    timeout: Annotated[
        float,
        typer.Option(min=0, max=MOST_SECONDS, metavar="SECONDS", help="Stop if a player is silent for this long."),
    ] = DEFAULT_TIMEOUT,
    checkpoint: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            file_okay=False,
            help="Keep checkpoints here. By default they are kept with the credentials, until the run has a verdict.",
        ),
    ] = None,
    checkpoint_seconds: Annotated[
        float | None,
        typer.Option(min=0, max=MOST_SECONDS, metavar="SECONDS", help="The least time between two checkpoints."),
    ] = None,
    reveal: Reveal = False,
    sensitivity: Sensitivity = None,
    metrics: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Answer /metrics, for Prometheus, and /health here.")
    ] = None,
) -> None:
    """Coordinate a federation, from the game's public description alone. Run it again to resume."""
    budget = run.budget()

    from mpfl.cli import output
    from mpfl.games.catalog import open_source
    from mpfl.rounds.result import Status
    from mpfl.runners.grpc.authority import Authority
    from mpfl.runners.grpc.coordinator import Coordinator
    from mpfl.runners.planning import plan
    from mpfl.runners.remote.dispatch import compute_inline
    from mpfl.storage.archive import CheckpointStore
    from mpfl.storage.results import FILES, load_result, result_destination, write_result

    compute_inline()
    with output.stdout_kept_clean(run.as_json), _logging_to_stderr():
        recipe, authority, source = run.recipe(), Authority(credentials), open_source(game, {})
        derivatives = Derivatives(game, [sensitivity] if sensitivity else [])
        recipe = derivatives.settings[0].method(recipe) if sensitivity else recipe
        if run.out:
            result_destination(run.out, source.inputs()).prepare(FILES)
        folder, start = checkpoint or credentials / "checkpoints", load_result(run.start) if run.start else None
        job = plan(
            source.build_roster(), recipe, seed=run.seed, start=start, checkpoint=folder, progress=False, **budget
        )
        if checkpoint_seconds is not None:
            job = replace(job, checkpoint_seconds=checkpoint_seconds)
        terms = source.terms()
        with Coordinator(job, authority, listen, terms, timeout, reveal=reveal, metrics=metrics) as coordinator:
            result = coordinator.run()
            out = run.destination(result, folder)
            if out:  # before the players leave, so that a crash here costs no second meeting
                with result_destination(out, source.inputs()).saving() as draft:
                    write_result(result, draft)
            summary = derivatives.added(
                _public_summary(source, result), result, lambda each: each.of_federation(result)
            )
            title = f"A federation of {len(result.names):,} players"
            if out:
                with result_destination(out, source.inputs()).saving(same_run=True) as draft:
                    output.write_summary(result, summary, draft, title)

    if run.as_json:
        output.print_json(result, summary, **derivatives.as_json())
    else:
        output.print_result(result, summary, title, out)
    if result.status is Status.INTERRUPTED:
        typer.echo("The players are waiting. Run the same command to resume.", err=True)
    elif not (coordinator.everyone_told or (result.x is not None and (out or run.as_json))):
        # The checkpoints are the only way to its strategy.
        typer.echo("Not every player has its strategy. Serve again, and have them all join.", err=True)
    elif checkpoint is None and result.status is not Status.BUDGET_SPENT:
        CheckpointStore(folder).keep_only(set())
    raise typer.Exit(0 if result.status.is_success and derivatives.complete else 1)


@app.command(rich_help_panel="Federation")
def join(
    game: options.GameSpec,
    address: Annotated[str, typer.Argument(metavar="HOST:PORT", help="The coordinator.")] = DEFAULT_ADDRESS,
    credentials: Credentials = _FOLDER,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", file_okay=False, help="Save this player's result and report here.")
    ] = None,
    as_json: options.AsJson = False,
    timeout: Annotated[
        float,
        typer.Option(
            min=0, max=MOST_SECONDS, metavar="SECONDS", help="Give up if the coordinator is away for this long."
        ),
    ] = DEFAULT_TIMEOUT,
    checkpoint: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            file_okay=False,
            help="Keep checkpoints and the audit log here, and not with the credentials.",
        ),
    ] = None,
    private_seed: Annotated[
        int | None,
        typer.Option(min=0, max=MOST_SEED, metavar="N", help="Fix this player's sampling, which is secret otherwise."),
    ] = None,
    start: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Start from this player's own result, saved with --out.")
    ] = None,
    reveal: Reveal = False,
    sensitivity: Sensitivity = None,
    method: options.MethodName = "auto",
    step_size: options.StepSize = None,
    local_steps: options.LocalSteps = None,
    batch_size: options.BatchSize = None,
    compressor: options.CompressorName = None,
    downlink: options.Downlink = None,
    proximal: options.Proximal = None,
    max_rounds: options.MaxRounds = None,
) -> None:
    """Play in a federation as the player whom the certificate names, from its own files alone.

    It accepts only the method that is named here, and says what will leave this machine before it connects.
    """
    from mpfl.cli import output
    from mpfl.games.catalog import open_source
    from mpfl.runners.grpc.identity import Identity
    from mpfl.runners.grpc.member import join as join_federation
    from mpfl.runners.remote.dispatch import compute_inline
    from mpfl.storage.folder import Destination
    from mpfl.storage.results import to_json

    compute_inline()
    with output.stdout_kept_clean(as_json), _logging_to_stderr():
        recipe = options.chosen_method(method, step_size, local_steps, batch_size, compressor, proximal, downlink)
        recipe = Derivatives(game, [sensitivity]).settings[0].method(recipe) if sensitivity else recipe
        name, source = Identity(credentials).name, open_source(game, {})
        player, notes = source.build_player(name)
        player = _starting_from(player, name, start) if start else player
        output.print_notes(notes)
        destination = out and Destination(out, f"strategy of {name}", source.inputs())
        if destination:
            destination.prepare(["strategy.json"])
        outcome = join_federation(
            source.build_roster(),
            player,
            address,
            credentials=credentials,
            method=recipe,
            terms=source.terms(),
            reveal=reveal,
            max_rounds=max_rounds,
            checkpoint=checkpoint,
            timeout=timeout,
            private_seed=private_seed,
        )
        own = {"name": name, "x": outcome.x, "status": str(outcome.status), "rounds": outcome.rounds}
        content = to_json(own | {"converged": outcome.converged})
        if destination:
            _save_own(destination, source, outcome.result, content, notes)

    if as_json:
        typer.echo(json.dumps(content))
    else:
        typer.echo(f"The run has ended after {outcome.rounds:,} rounds: {outcome.status.replace('_', ' ')}.")
        typer.echo(printable(f"The strategy of {name} is " + (f"saved in {out}." if out else json.dumps(content["x"]))))
    raise typer.Exit(0 if outcome.result.status.is_success else 1)


def _starting_from(player: "Player", name: str, folder: Path) -> "Player":
    from mpfl.game.learner import Learner
    from mpfl.game.roster import Roster
    from mpfl.runners.planning import strategies_of
    from mpfl.storage.results import load_result

    shared = folder / f"{_OWN}result.npz"
    result, alone = load_result(shared if shared.exists() else folder), Roster({name: player.x0})
    [x] = strategies_of(result, alone, "to start from")
    if isinstance(player, Learner):
        return player.starting_from(x, result.privacy.get(name))
    return replace(player, x0=alone.unravel(alone.ravel([x], "the start"))[0])


def _public_summary(source: "Source", result: "Result") -> "Summary":
    import numpy as np

    from mpfl.summary import Summary

    with np.errstate(all="ignore"):  # a diverged run's numbers overflow
        return Summary() if result.total is None else source.public_summary(result)


def _save_own(destination: "Destination", source: "Source", result: "Result", strategy: Any, notes: list[str]) -> None:
    """The strategy and the result first, so that a fault in the tables cannot lose them."""
    from mpfl.cli.output import write_summary
    from mpfl.storage.results import FILES, write_json, write_result

    [name], prefix = result.names, ""
    try:
        destination.prepare([*FILES, "report.html", "summary.json"])
    except InputError:
        prefix = _OWN

    def keep_private(draft: Path, unprefixed: list[str]) -> None:
        for path in list(draft.iterdir()):
            path.chmod(0o600)
            path.rename(path if path.name in unprefixed else path.with_name(prefix + path.name))

    with destination.saving() as draft:
        write_json(draft / "strategy.json", strategy)
        write_result(result, draft)
        keep_private(draft, ["strategy.json"])
    with destination.saving(same_run=True) as draft:
        public, own = _public_summary(source, result), source.own_sheets(name, result.x[0])
        files = [sheet.file_name for sheet in own]
        sheets = [*own, *(sheet for sheet in public.sheets if sheet.file_name not in files)]
        write_summary(result, replace(public, sheets=sheets), draft, f"Player {name}", notes)
        keep_private(draft, files)


@credentials_app.command("init")
def make_authority(credentials: Credentials = _FOLDER) -> None:
    """As the coordinator: make the federation's certificate authority."""
    from mpfl.runners.grpc.authority import Authority

    typer.echo(f"Made the authority of federation {Authority.create(credentials).fingerprint} in {credentials}.")


@credentials_app.command()
def request(name: PlayerName, credentials: Credentials = _FOLDER) -> None:
    """As a player: make a key, which stays here, and a request for the coordinator to sign."""
    from mpfl.runners.grpc.identity import request_certificate

    key = request_certificate(name, credentials)
    typer.echo(
        f"Send {credentials / 'player.csr'} to the coordinator, and save its answer as {credentials / 'player.crt'}."
    )
    typer.echo(f"Your key's fingerprint is {key}.")


@credentials_app.command()
def sign(
    name: PlayerName,
    request: Annotated[Path, typer.Argument(metavar="REQUEST", help="The player's player.csr.")],
    answer: Annotated[Path, typer.Argument(metavar="ANSWER", dir_okay=False, help="The file to send back.")],
    credentials: Credentials = _FOLDER,
    days: Annotated[
        float, typer.Option(min=0, max=3650, metavar="N", help="How long the certificate lasts.")
    ] = DEFAULT_DAYS,
    replace: Annotated[bool, typer.Option("--replace", help="Lock out this player's earlier key.")] = False,
) -> None:
    """As the coordinator: admit a player, by signing its request."""
    from mpfl.runners.grpc.authority import Authority

    admitted = Authority(credentials).sign(name, request, answer, days=days, replace=replace)
    typer.echo(printable(f"Admitted {name} until {admitted.expires:%Y-%m-%d}. Send {answer} back to it."))
    typer.echo(f"Check with it that its key's fingerprint is {admitted.fingerprint}.")


@credentials_app.command()
def remove(name: PlayerName, credentials: Credentials = _FOLDER) -> None:
    """As the coordinator: stop accepting a player's certificate, in a run that is under way too."""
    from mpfl.runners.grpc.authority import Authority

    Authority(credentials).remove(name)
    typer.echo(printable(f"Removed {name}."))


@credentials_app.command("list")
def list_players(credentials: Credentials = _FOLDER) -> None:
    """As the coordinator: show who is admitted."""
    from mpfl.runners.grpc.authority import Authority

    authority = Authority(credentials)
    typer.echo(f"Federation {authority.fingerprint}")
    for name, key, expires in authority.players():
        typer.echo(printable(f"{key}  until {expires:%Y-%m-%d}  {name}"))


class _Printable(logging.Formatter):
    """Another party's words must not reach a terminal as control characters, nor a log as lines of their own."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("mpfl"), logging.StreamHandler()
    handler.setFormatter(_Printable("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S"))
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
