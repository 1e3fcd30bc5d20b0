"""Many runs of many methods under one budget."""

from mpfl.analysis.sweep.curve import Curve
from mpfl.analysis.sweep.driver import sweep
from mpfl.analysis.sweep.outcome import Sweep

__all__ = ["Curve", "Sweep", "sweep"]
