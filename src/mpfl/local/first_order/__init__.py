"""The players' half of the first-order strategy."""
