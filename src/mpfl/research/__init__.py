"""Theory, sweeps, plots and the paper's figures."""

import lazy_loader

# `mpfl.plots` and `mpfl.theory` are looked up here, and load on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["plots", "theory"])
