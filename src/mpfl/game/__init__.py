"""What a game is: players, what they observe, and their constraint sets."""
