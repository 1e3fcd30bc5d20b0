"""Players and sweeps on a Ray cluster."""
