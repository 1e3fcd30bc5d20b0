"""The `mpfl` command. Commands import JAX when they run, so that `--help` is quick."""

import io
import os
import sys
from typing import Annotated, Any

import platformdirs
import typer
from typer.core import TyperGroup

from mpfl.cli import federation, init, research, scenarios, solve
from mpfl.errors import InputError, MpflError
from mpfl.text import printable

_CACHE_BYTES = 32 << 20  # about 1,000 programs. JAX reads the age of each whenever it adds one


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
    keep_compiled_code()
    app(prog_name="mpfl")


def keep_compiled_code() -> None:
    """Have JAX keep what it compiles between runs. It runs what it finds there, so the folder must be private."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = platformdirs.user_cache_path("mpfl", appauthor=False) / "compiled"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if hasattr(os, "getuid") and folder.stat().st_uid != os.getuid():
                return
            folder.chmod(0o700)
            # A killed run may leave a program without its time of use, and JAX would then never add another.
            names = {path.name for path in folder.iterdir()}
            for name in {name.replace("-cache", "-atime") for name in names} - names:
                (folder / name).touch()
        except OSError:
            return  # with a read-only home, each run compiles again
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_CACHE_BYTES))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
