"""The commands for researchers. Each imports JAX and Matplotlib only when it runs."""

import typer

from mpfl.cli.research import analyze, compare, reproduce

app = typer.Typer()
app.command()(analyze.analyze)
app.command()(compare.compare)
app.command()(reproduce.reproduce)
