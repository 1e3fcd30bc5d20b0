"""How a player's loss and its derivatives are evaluated."""
