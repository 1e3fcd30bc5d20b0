"""What a player does between two messages."""
