"""Nash equilibria of games whose players cannot pool their data."""

import lazy_loader

from mpfl.collector import collector_paused as _collector_paused

# The public names are listed in __init__.pyi and load on first use, so `mpfl --help` does not import JAX.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = _collector_paused()(_load)
