"""Theory, checks, sweeps, plots and reports."""
