"""A result, for people: the wording of its numbers, its charts, and the HTML page."""
