"""What the paper proves: a game's constants, and the guarantee that they give each PEARL method."""

from mpfl.analysis.reference import equilibrium
from mpfl.analysis.theory.bounds import Constants, Guarantee
from mpfl.analysis.theory.coverage import guarantee, with_theory_step
from mpfl.analysis.theory.measure import constants

__all__ = ["Constants", "Guarantee", "constants", "equilibrium", "guarantee", "with_theory_step"]
