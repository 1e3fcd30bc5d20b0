"""The server's half of the first-order strategy."""
