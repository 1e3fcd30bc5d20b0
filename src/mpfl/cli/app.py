"""The `mpfl` command. Commands import JAX when they run, so that `--help` is quick."""

import io
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from mpfl.cli import federation, init, research, scenarios, solve
from mpfl.collector import collect_rarely
from mpfl.compile_cache import keep_compiled_code
from mpfl.errors import InputError, MpflError
from mpfl.text import printable


class _PlainErrors(TyperGroup):
    """Shows an error that users are meant to read as one line."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # Typer ends quietly when the reader has gone
        except (MpflError, OSError) as error:
            message = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
            typer.echo(f"Error: {printable(' '.join(str(message).split(chr(10))))}", err=True)
            raise typer.Exit(2 if isinstance(error, InputError | OSError) else 1) from error
        except (MemoryError, RuntimeError) as error:
            if not (isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)):  # as XLA says it
                raise
            typer.echo("Error: there is not enough memory for this game with these settings.", err=True)
            raise typer.Exit(1) from error


app = typer.Typer(cls=_PlainErrors, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(solve.solve)
app.command()(scenarios.scenarios)
app.command()(init.init)
app.add_typer(research.app)
app.add_typer(federation.app)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"mpfl {version('mpfl')}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Find Nash equilibria of games whose players cannot pool their data."""


def main() -> None:
    """Run the command line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot show must not end the run
    collect_rarely()
    keep_compiled_code()
    app(prog_name="mpfl")
