"""What the paper proves: a game's constants, and the guarantee that they give each PEARL method."""

from mpfl.research.reference import equilibrium
from mpfl.research.theory.bounds import Constants, Guarantee
from mpfl.research.theory.coverage import guarantee, with_theory_step
from mpfl.research.theory.measure import constants

__all__ = ["Constants", "Guarantee", "constants", "equilibrium", "guarantee", "with_theory_step"]
