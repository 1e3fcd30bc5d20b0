"""What the server does with the messages."""
