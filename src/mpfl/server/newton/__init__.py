"""The server's half of the Newton solver."""
