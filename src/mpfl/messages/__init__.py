"""What travels, and in what form."""
