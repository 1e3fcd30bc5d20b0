"""How an equilibrium moves with a game's parameters, and choosing those parameters."""
