"""Nash equilibria of games whose players cannot pool their data."""

import lazy_loader

# The public names are listed in __init__.pyi and load on first use, so `mpfl --help` does not import JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
