"""Many runs of many methods under one budget."""

from mpfl.research.sweep.curve import Curve
from mpfl.research.sweep.driver import sweep
from mpfl.research.sweep.outcome import Sweep

__all__ = ["Curve", "Sweep", "sweep"]
