"""One round (propose, combine, commit), and the loop that repeats it."""
