"""The players' part of an equilibrium's derivative: their optimality conditions, linearised on what binds."""
